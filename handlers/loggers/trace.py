"""The handler that records a run, one line of JSON per event."""

import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, Literal

import orjson

from rlbus.events import (
    Bus,
    EnvAction,
    EnvReset,
    EnvStep,
    EpisodeAborted,
    EpisodeCreated,
    EpisodeEnd,
    EpisodesEnded,
    EpisodeStart,
    EpisodeStep,
    Event,
    Priority,
    StepEvent,
)
from rlbus.traces.format.encoding import encode
from rlbus.traces.format.lines import Lines
from rlbus.traces.format.writing import Marks, TraceFile, checked_path
from rlbus.utils.checks import check_choice
from rlbus.utils.types import StrPath

_STEPS = (EnvReset, EnvAction, EnvStep, EpisodeStep)
_SINGLES = (EpisodeCreated, EpisodeStart, EpisodeEnd, EpisodeAborted)
_ENDS_TO_JUDGE, _LARGE_SHARE = 2000, 0.2


class Trace:
    """Appends a line to `path` for each event, or sends it to your structlog `logger`.

    The file is opened when the trace is added to a bus, and a line is with the operating system
    before `emit` returns. Among ranks, only rank 0 writes.

    Args:
        path: The file. Its folder is made if it is missing.
        steps: Whether to record step events and `EpisodeStep` too.
        logger: A structlog logger, in place of `path`.
        episodes: `"each"` gives an episode three lines, and warns once if those take a large share
            of the run. `"batched"` gives one line to all that end on one step, with their returns,
            lengths and flags, and without their ids, durations and `custom_data`.

    Attributes:
        path: As given, or `None`.

    Raises:
        TypeError: Both or neither of `path` and `logger` are given.
        ValueError: `path` ends in `.gz`, or `episodes` is neither of the two.
    """

    priority = Priority.LOG

    def __init__(
        self,
        path: StrPath | None = None,
        steps: bool = False,
        *,
        logger: Any = None,
        episodes: Literal["each", "batched"] = "each",
    ) -> None:
        if (path is None) == (logger is None):
            raise TypeError("Trace takes either a path or a logger")
        self.path = None if path is None else checked_path(path)
        self._is_batched = check_choice("episodes", episodes, ("each", "batched")) == "batched"
        self.exclude = () if steps else _STEPS
        self.passive_to = _SINGLES if self._is_batched else ()
        self._steps, self._logger = steps, logger
        self._lock = threading.RLock()  # keeps the lines in the order of their `seq`
        self._lines: Lines | None = None
        self._file: TraceFile | None = None
        self._marks = Marks()
        self._send: Callable[..., object] = self._to_logger
        self._cost = _Cost()

    def attach(self, bus: Bus) -> None:
        """Open the file. Raises `ValueError` if this trace is on a bus already."""
        with self._lock:
            if self._lines is not None:
                raise ValueError("this Trace is on a bus already; give each bus its own")
            lines = Lines(bus)
            if self.path is not None and not bus.rank:
                import structlog  # slow to import, and not every program traces

                self._file = TraceFile(self.path, lines.identity)
                # Built directly, so that the application's configuration has no say in it.
                self._send = structlog.BoundLogger(self._file, [_render], {}).write
            self._lines, self._marks = lines, Marks()

    def on_event(self, event: Event) -> None:
        """Record the event."""
        if isinstance(event, StepEvent):
            if self._wants(event):
                self._write(event)
        elif self._is_batched:
            if not isinstance(event, _SINGLES) or _needs_own_line(event):
                self._write(event)
        elif isinstance(event, EpisodeEnd) and event.more:
            began = time.perf_counter()
            self._write(event)
            self._cost.add(began)
        else:
            self._write(event)

    def detach(self, bus: Bus) -> None:
        """As `close`."""
        self.close()

    def close(self) -> None:
        """Close the file."""
        with self._lock:
            file, self._file, self._lines = self._file, None, None
            if file is not None:
                file.close()

    def _wants(self, event: StepEvent) -> bool:
        if isinstance(event, EpisodesEnded):
            return not event.announced or (self._is_batched and event.agent_ids is None)
        return self._steps or isinstance(event, _STEPS)  # those come only if `exclude` was changed

    def _write(self, event: Event) -> None:
        with self._lock:
            if (lines := self._lines) is not None and not lines.bus.rank:
                for line in lines.of(event):
                    self._send(line)

    def _to_logger(self, line: dict[str, Any]) -> None:
        assert self._lines is not None
        identity = self._lines.identity()
        fields = orjson.loads(self._marks.add(encode(line), identity))
        self._logger.info(fields.pop("event"), **fields)
        self._marks.written(identity)


def _needs_own_line(event: Event) -> bool:
    """Say whether a batched trace would otherwise lose an ending, or a game's agents."""
    if isinstance(event, EpisodeEnd):
        return not event.in_batch or event.episode.agent_id is not None
    return isinstance(event, EpisodeAborted) and not event.closing and len(event.episode) > 0


class _Cost:
    """Warns once if the lines of episodes that end in crowds take a large share of the time."""

    def __init__(self) -> None:
        self._since, self._spent, self._ends = 0.0, 0.0, 0
        self._has_warned = False

    def add(self, began: float) -> None:
        """Note one episode's last line. Its two earlier ones are taken to cost as much."""
        now = time.perf_counter()
        self._since, self._spent = self._since or began, self._spent + 3 * (now - began)
        self._ends += 1
        if self._ends == _ENDS_TO_JUDGE and not self._has_warned:
            share = min(self._spent / (now - self._since), 1)
            self._since, self._spent, self._ends = 0.0, 0.0, 0
            self._has_warned = share >= _LARGE_SHARE
            if self._has_warned:
                warnings.warn(
                    f"Trace spends about {share:.0%} of the run on lines for single episodes; "
                    'Trace(path, episodes="batched") writes one for all that end on a step',
                    stacklevel=2,
                )


def _render(logger: Any, method: str, entry: Any) -> bytes:
    return encode(entry["event"])
