"""The trace format: reading, replay, reports, and the `rlbus` command."""

from rlbus.traces.format.reading import TraceError, TraceWarning, read_trace
from rlbus.traces.replaying import RecordedError, replay

__all__ = ["RecordedError", "TraceError", "TraceWarning", "read_trace", "replay"]
