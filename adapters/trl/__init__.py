"""TRL: a `GRPOTrainer` or an `RLOOTrainer` on the bus."""

from rlbus.utils.extras import needs_extra

with needs_extra("trl"):
    from rlbus.adapters.trl.attaching import attach

__all__ = ["attach"]
