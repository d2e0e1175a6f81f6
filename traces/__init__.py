"""Reading traces line by line, as a table or as events again, and writing them."""

import importlib
from typing import TYPE_CHECKING, Any

from rlbus.utils import moved  # noqa: F401  (keeps the released module paths importable)

__all__ = [
    "LastEvents",
    "RecordedError",
    "Status",
    "StatusFile",
    "TraceError",
    "TraceWarning",
    "TraceWriter",
    "TranscriptWriter",
    "as_recorded",
    "read_rollouts",
    "read_table",
    "read_trace",
    "replay",
    "trace_path",
    "without_secrets",
]

if TYPE_CHECKING:
    from rlbus.traces.analysis.frames import read_table
    from rlbus.traces.format.hiding import as_recorded, without_secrets
    from rlbus.traces.format.reading import TraceError, TraceWarning, read_trace
    from rlbus.traces.format.writing import trace_path
    from rlbus.traces.live import Status, StatusFile
    from rlbus.traces.recording import LastEvents, TraceWriter
    from rlbus.traces.replaying import RecordedError, replay
    from rlbus.traces.transcripts.finding import read_rollouts
    from rlbus.traces.transcripts.writing import TranscriptWriter
else:
    _HOMES = {
        "read_rollouts": "transcripts.finding",
        "TranscriptWriter": "transcripts.writing",
        "read_table": "analysis.frames",
        **dict.fromkeys(["as_recorded", "without_secrets"], "format.hiding"),
        **dict.fromkeys(["Status", "StatusFile"], "live"),
        "trace_path": "format.writing",
        **dict.fromkeys(["LastEvents", "TraceWriter"], "recording"),
        **dict.fromkeys(["TraceError", "TraceWarning", "read_trace"], "format.reading"),
        **dict.fromkeys(["RecordedError", "replay"], "replaying"),
    }

    def __getattr__(name: str) -> Any:
        """Import each name on first use: a training run needs only the writer."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
