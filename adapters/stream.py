"""The former home of `Feed`, until its users have moved."""

from rlbus.adapters.feed import Feed as Stream
from rlbus.adapters.feed import attached_pipelines

__all__ = ["Stream", "attached_pipelines"]
