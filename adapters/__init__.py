"""`Stream` for a simulator of your own, and a package for each outside system."""

from rlbus.adapters.stream import Stream, StreamStep

__all__ = ["Stream", "StreamStep"]
