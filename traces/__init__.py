"""Reading traces: line by line, as a table, or as events again."""

import importlib
from typing import TYPE_CHECKING, Any

from rlbus.utils import moved  # noqa: F401  (keeps the released module paths importable)

__all__ = ["RecordedError", "TraceError", "TraceWarning", "read_table", "read_trace", "replay"]

if TYPE_CHECKING:
    from rlbus.traces.analysis.tables import read_table
    from rlbus.traces.format.reading import TraceError, TraceWarning, read_trace
    from rlbus.traces.replaying import RecordedError, replay
else:
    _HOMES = {
        "read_table": "analysis.tables",
        **dict.fromkeys(["TraceError", "TraceWarning", "read_trace"], "format.reading"),
        **dict.fromkeys(["RecordedError", "replay"], "replaying"),
    }

    def __getattr__(name: str) -> Any:
        """Import the readers on first use: a training run needs only the writer."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
