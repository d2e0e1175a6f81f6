"""The handler that keeps a run's last events, to write them down if it fails."""

import operator
import threading
from collections import deque
from contextlib import closing
from typing import Any

import numpy as np

from rlbus.events import AlgorithmEnd, Bus, EpisodeStep, Event, Priority
from rlbus.traces.encoding import encode
from rlbus.traces.lines import Lines
from rlbus.traces.writing import TraceFile, checked_path
from rlbus.utils.files import StrPath

_MAX_COPIED = 4096  # bytes of one array; a larger one is summarised at once
_MAX_KEYS = 128
_FIXED = frozenset({type(None), bool, int, float, np.bool_, np.int64, np.float32, np.float64})


class FlightRecorder:
    """Keeps the `last` events, steps included, and appends them to `path` when a run fails.

    It leaves out `EpisodeStep`, each of which repeats a row of an `EnvStep`. To keep those too,
    add it with `exclude=()`.
    """

    priority = Priority.LOG
    exclude = (EpisodeStep,)

    def __init__(self, path: StrPath, last: int = 200) -> None:
        if operator.index(last) < 1:
            raise ValueError(f"last must be at least 1, found {last}")
        self.path = checked_path(path)
        self._kept: deque[bytes | dict[str, Any]] = deque(maxlen=operator.index(last))
        self._lock = threading.RLock()
        self._lines: Lines | None = None

    def attach(self, bus: Bus) -> None:
        if self._lines is not None:
            raise ValueError("this FlightRecorder is on a bus already; give each bus its own")
        self._lines = Lines(bus)

    def detach(self, bus: Bus) -> None:
        with self._lock:
            self._lines = None
            self._kept.clear()

    def on_event(self, event: Event) -> None:
        with self._lock:
            if self._lines is None:
                return
            line = self._lines.line(event)
            # Loops reuse their arrays, so the event cannot be kept. Nearly every line is dropped
            # unread, though, and copying small values is much cheaper than encoding them.
            try:
                line["data"] = _copy(line["data"], _MAX_KEYS)[0]
                self._kept.append(line)
            except _NotSmall:
                self._kept.append(encode(line))
            if isinstance(event, AlgorithmEnd) and event.status == "failed":
                self._write()

    def _write(self) -> None:
        with closing(TraceFile(self.path)) as file:
            for line in self._kept:
                file.write(line if isinstance(line, bytes) else encode(line))
        self._kept.clear()


class _NotSmall(Exception):
    pass


def _copy(data: dict[Any, Any], room: int) -> tuple[dict[Any, Any], int]:
    """Copy a dict of small values, and return it with the number of keys that may still follow."""
    room -= len(data)
    if room < 0:
        raise _NotSmall
    copy = data.copy()
    for key, value in data.items():
        kind = type(value)
        if kind in _FIXED:
            continue
        if kind is np.ndarray and value.nbytes <= _MAX_COPIED and not value.dtype.hasobject:
            copy[key] = value.copy()
        elif kind is dict:
            copy[key], room = _copy(value, room)
        elif kind is not str or len(value) > _MAX_COPIED:
            raise _NotSmall
    return copy, room
