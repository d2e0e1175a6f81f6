"""Sampling on Ray actors, with one bus, one clock and exact statistics on the driver."""

from rlbus.utils.extras import needs_extra

with needs_extra("ray"):
    from rlbus.adapters.ray.group import RunnerGroup
    from rlbus.adapters.ray.messages import RunnerError
    from rlbus.adapters.ray.runner import Runner

__all__ = ["Runner", "RunnerError", "RunnerGroup"]
