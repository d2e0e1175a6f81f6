"""rsl_rl: its vector environments on a bus, and a runner's iterations as results."""

from rlbus.utils.extras import needs_extra

with needs_extra("rsl-rl"):
    from rlbus.adapters.rsl_rl.env import BusVecEnv, wrap
    from rlbus.adapters.rsl_rl.runner import RunnerState, learn

__all__ = ["BusVecEnv", "RunnerState", "learn", "wrap"]
