"""Writing a bus's events down: each at once, or the last few on demand."""

import threading
from collections import deque
from contextlib import closing
from pathlib import Path
from typing import Any

import orjson

from rlbus.events import (
    AlgorithmEnd,
    AlgorithmInit,
    Bus,
    EpisodesAborted,
    EpisodesEnded,
    Event,
    HandlerFailed,
)
from rlbus.traces.format.copying import NotSmall, copy_of_data
from rlbus.traces.format.lines import Lines, Stamp, data_of, line_of
from rlbus.traces.format.writing import Marks, TraceFile, lock_of
from rlbus.utils.lock import Locked, WriterLock
from rlbus.utils.types import StrPath


class TraceWriter:
    """Appends the events that it is given to a trace, stamped with a bus's clock and run.

    `rlbus.handlers.Trace` is this, with the choice of events. Any thread may write.

    Args:
        bus: The bus that they are emitted on.
        path: The file. It is opened now, and its folder is made if it is missing.
        logger: A structlog logger, in place of `path`.
    """

    def __init__(self, bus: Bus, path: StrPath | None = None, *, logger: Any = None) -> None:
        self._bus, self._logger = bus, logger
        self._lines, self._marks = Lines(bus), Marks()
        self._turn = threading.RLock()  # keeps the lines in the order of their `seq`
        self._file = None if path is None else TraceFile(Path(path), self._lines.identity)
        self._lock: WriterLock | None = None
        if self._file is not None and self._file.path.is_file():  # many may share a device
            self._lock = WriterLock(lock_of(self._file.path), temporary=True)
        self._has_written = self._was_refused = self._is_closed = False

    def write(self, event: Event, *, singly: bool = False, rank: int | None = None) -> None:
        """Append an event's lines. Once it is closed, do nothing.

        Args:
            event: Of `EpisodesAborted`, only episodes that failed, or took a step and were cut by
                a reset, are written, each on its own line.
            singly: Whether each episode of `EpisodesEnded` gets a line, as a game's always does.
            rank: The rank that the event happened on, to be noted in its lines.

        Raises:
            RuntimeError: The file has another writer.
        """
        with self._turn:
            if self._is_closed or (self._lock is not None and not self._hold(self._lock, event)):
                return
            for line in self._lines_of(event, singly):
                raw = self._lines.encode(line if rank is None else line | {"rank": rank})
                if self._file is None:
                    self._log(raw)
                else:
                    self._file.write(raw)

    def close(self) -> None:
        """Close the file, and let another writer have it."""
        with self._turn:
            self._is_closed = True
            if self._file is not None:
                self._file.close()
            if self._lock is not None:
                self._lock.release()

    def _lines_of(self, event: Event, singly: bool) -> list[dict[str, Any]]:
        lines = self._lines
        if isinstance(event, EpisodesEnded) and (singly or event.agent_ids is not None):
            return lines.of_each(event)
        if isinstance(event, EpisodesAborted):
            cut = [] if event.closing else event.singly()
            return [line for one in cut if one.reason or len(one.episode) for line in lines.of(one)]
        return lines.of(event)

    def _hold(self, lock: WriterLock, event: Event) -> bool:
        """Only a writer locks: among ranks all open the file, if `Distributed` is added late."""
        if not lock.is_held:
            try:
                if self._has_written:
                    raise Locked("another run in this process")
                lock.take_soon(self._bus)
            except Locked as who:
                if self._was_refused and isinstance(event, HandlerFailed | AlgorithmEnd):
                    return False  # they tell of the refusal
                self._was_refused = True
                assert self._file is not None
                raise RuntimeError(
                    f"{who} is writing {self._file.path}, and a trace takes one writer at a time; "
                    "stop that one, or give this run a path of its own"
                ) from None
            self._has_written = True
        is_busy = self._bus.run_name is not None and not isinstance(event, AlgorithmEnd)
        lock.busy_for = self._bus if is_busy else None
        return True

    def _log(self, raw: bytes) -> None:
        identity = self._lines.identity()
        fields = orjson.loads(self._marks.add(raw, identity))
        self._logger.info(fields.pop("event"), **fields)
        self._marks.written(identity)


class LastEvents:
    """A bus's last events, as they were when they came. `rlbus.handlers.FlightRecorder` uses it.

    Args:
        bus: The bus that they are emitted on.
        count: How many to keep.
    """

    def __init__(self, bus: Bus, count: int) -> None:
        self._lines = Lines(bus)
        self._kept: deque[bytes | tuple[Stamp, dict[str, Any]]] = deque(maxlen=count)
        self._turn = threading.RLock()

    def keep(self, event: Event) -> None:
        """Add an event, and drop the oldest if there are too many."""
        with self._turn:
            stamp = self._lines.stamp(event)
            # Loops reuse their arrays, so the event cannot be kept. Nearly every line is dropped
            # unread, though, and copying small values is much cheaper than encoding them.
            try:
                # A config is encoded at once, so that its secrets are known in a later error.
                copy = None if isinstance(event, AlgorithmInit) else copy_of_data(event)
            except NotSmall:
                copy = None
            if copy is None:
                self._kept.append(self._lines.encode(line_of(stamp, data_of(event))))
            else:
                self._kept.append((stamp, copy))

    def write(self, path: StrPath) -> None:
        """Append them to a trace, as an excerpt that is no run of its own, and forget them."""
        lines = self._lines
        with self._turn, closing(TraceFile(Path(path), lines.identity, excerpt=True)) as file:
            for kept in self._kept:
                file.write(kept if isinstance(kept, bytes) else lines.encode(line_of(*kept)))
            self._kept.clear()
