"""Reading traces: line by line, as a table, or as events again."""

from rlbus.traces.analysis.tables import read_table
from rlbus.traces.format.reading import TraceError, TraceWarning, read_trace
from rlbus.traces.replaying import RecordedError, replay

__all__ = ["RecordedError", "TraceError", "TraceWarning", "read_table", "read_trace", "replay"]
