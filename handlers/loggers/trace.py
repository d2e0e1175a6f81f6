"""The handler that records a run, one line of JSON per event."""

import threading
from collections.abc import Callable
from typing import Any

import orjson

from rlbus.events import Bus, EpisodeStep, Event, Priority, StepEvent
from rlbus.traces.format.encoding import encode
from rlbus.traces.format.lines import Identity, Lines
from rlbus.traces.format.writing import Marks, TraceFile, checked_path
from rlbus.utils.types import StrPath


class Trace:
    """Appends a line to `path` for each event, or sends it to your structlog `logger`.

    Step events and `EpisodeStep` are left out unless `steps` is set. The file is opened when
    the trace is added to a bus, and a line is with the operating system before `emit` returns.
    """

    priority = Priority.LOG

    def __init__(
        self, path: StrPath | None = None, steps: bool = False, *, logger: Any = None
    ) -> None:
        if (path is None) == (logger is None):
            raise TypeError("Trace takes either a path or a logger")
        self.path = None if path is None else checked_path(path)
        self.exclude = () if steps else (StepEvent, EpisodeStep)
        self._logger = logger
        self._lock = threading.RLock()  # keeps the lines in the order of their `seq`
        self._lines: Lines | None = None
        self._file: TraceFile | None = None
        self._marks = Marks()
        self._send: Callable[..., object] = self._to_logger

    def attach(self, bus: Bus) -> None:
        with self._lock:
            if self._lines is not None:
                raise ValueError("this Trace is on a bus already; give each bus its own")
            if self.path is not None:
                import structlog  # slow to import, and not every program traces

                self._file = TraceFile(self.path)
                # Built directly, so that the application's configuration has no say in it.
                self._send = structlog.BoundLogger(self._file, [_render], {}).write
            self._lines, self._marks = Lines(bus), Marks()

    def on_event(self, event: Event) -> None:
        with self._lock:
            if self._lines is not None:
                self._send(self._lines.line(event), identity=self._lines.identity())

    def detach(self, bus: Bus) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            file, self._file, self._lines = self._file, None, None
            if file is not None:
                file.close()

    def _to_logger(self, line: dict[str, Any], identity: Identity) -> None:
        fields = orjson.loads(self._marks.add(encode(line), identity))
        self._logger.info(fields.pop("event"), **fields)
        self._marks.written(identity)


def _render(logger: Any, method: str, entry: Any) -> Any:
    return (encode(entry["event"]), entry["identity"]), {}
