"""The handler that keeps a run's last events, to write them down if it fails."""

import threading
from collections import deque
from contextlib import closing
from typing import Any

from rlbus.events import AlgorithmEnd, Bus, EpisodesEnded, EpisodeStep, Event, Priority
from rlbus.handlers.stopping import nan_found
from rlbus.traces.format.copying import NotSmall, copy_of_data
from rlbus.traces.format.encoding import encode
from rlbus.traces.format.lines import Lines, Stamp, data_of, line_of
from rlbus.traces.format.writing import TraceFile, checked_path
from rlbus.utils.checks import check_count
from rlbus.utils.types import StrPath


class FlightRecorder:
    """Keeps the last events, steps included, and writes them if the run fails or stops for a NaN.

    It leaves out `EpisodeStep`, each of which repeats a row of an `EnvStep`. To keep those too,
    add it with `exclude=()`.

    Args:
        path: The trace to append them to. A rank other than 0 adds `-rank<number>` to its stem.
        last: How many events to keep.
    """

    priority = Priority.LOG
    exclude = (EpisodeStep,)

    def __init__(self, path: StrPath, last: int = 200) -> None:
        self.path, last = checked_path(path), check_count("last", last)
        self._kept: deque[bytes | tuple[Stamp, dict[str, Any]]] = deque(maxlen=last)
        self._lock = threading.RLock()
        self._lines: Lines | None = None

    def attach(self, bus: Bus) -> None:
        """Begin to keep events. Raises `ValueError` if it is on a bus already."""
        if self._lines is not None:
            raise ValueError("this FlightRecorder is on a bus already; give each bus its own")
        self._lines = Lines(bus)

    def detach(self, bus: Bus) -> None:
        """Forget the events."""
        with self._lock:
            self._lines = None
            self._kept.clear()

    def on_event(self, event: Event) -> None:
        """Keep the event, and write them all if it ends a run that went wrong."""
        with self._lock:
            if (lines := self._lines) is None:
                return
            if isinstance(event, EpisodesEnded):
                self._kept.extend(() if event.announced else map(encode, lines.of(event)))
                return
            stamp = lines.stamp(event)
            # Loops reuse their arrays, so the event cannot be kept. Nearly every line is dropped
            # unread, though, and copying small values is much cheaper than encoding them.
            try:
                self._kept.append((stamp, copy_of_data(event)))
            except NotSmall:
                self._kept.append(encode(line_of(stamp, data_of(event))))
            if isinstance(event, AlgorithmEnd) and (
                event.status == "failed" or nan_found(lines.bus, event.reason)
            ):
                self._write(lines)

    def _write(self, lines: Lines) -> None:
        rank = lines.bus.rank
        path = self.path.with_stem(f"{self.path.stem}-rank{rank}") if rank else self.path
        with closing(TraceFile(path, lines.identity, excerpt=True)) as file:
            for kept in self._kept:
                file.write(kept if isinstance(kept, bytes) else encode(line_of(*kept)))
        self._kept.clear()
