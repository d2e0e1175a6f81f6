"""The base of the handlers that send a run's results to an experiment tracker."""

import threading
import time
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from attrs import evolve

from rlbus.events import AlgorithmEnd, AlgorithmInit, Bus, EvaluateEnd, Priority, TrainResult
from rlbus.handlers.callback import Callback
from rlbus.handlers.results import flat_numbers
from rlbus.traces import as_recorded, without_secrets
from rlbus.utils.text import as_utf8

NEEDS_THE_END = ("source", "every", "once")
"""The filters that would have a failed run recorded as completed, with no config."""

_QUICK_SECONDS = 1.0
_REST = 10  # after a slow failure, as a multiple of what it took
_MAX_UNSENT = 10_000


class Row(NamedTuple):
    """The numbers of one result."""

    step: int
    time: float
    numbers: dict[str, float]


class Tracker(Callback, ABC):
    """Decides what a tracker is told and when. A subclass only says how.

    The tracker's run is opened by the first thing to send, and not by `AlgorithmInit`: a restore
    may follow that, and decides which run this is.
    """

    priority = Priority.LOG
    hears_relayed = False
    rank_zero_only = True

    def __init__(self) -> None:
        self._init: AlgorithmInit | None = None
        self._config: Any = None  # as given, to find its secrets in other text
        self._open_id: str | None = None
        self._unsent = deque[Row](maxlen=_MAX_UNSENT)
        self._restored: dict[str, float] | None = None
        self._undone_after: int | None = None  # until the tracker has been told
        self._has_warned = False
        self._rest_until = 0.0
        self._turn = threading.RLock()  # any thread may emit a result

    @abstractmethod
    def _open(self, run_id: str, name: str | None, config: dict[str, Any]) -> None:
        """Begin the tracker's run for this `bus.run_id`, or take it up again."""

    @abstractmethod
    def _write(self, row: Row) -> None:
        """Send one result."""

    @abstractmethod
    def _finish(self, end: AlgorithmEnd) -> None:
        """Record how the run ended, and let go of it."""

    def _drop_after(self, step: int) -> None:
        """Take back the points that a restore undid, if the tracker can."""

    def _write_video(self, step: int, path: Path) -> None:
        """Send a video, if the tracker takes them."""

    def _is_open(self) -> bool:
        return self._open_id == self.bus.run_id

    def _step(self) -> int:
        return self.bus.clock.steps or self.bus.clock.iterations

    def _hidden(self, text: str) -> str:
        return str(without_secrets(text, self._config))

    def on_algorithm_init(self, event: AlgorithmInit) -> None:
        """Keep the run's name and config, as they are now."""
        self._config = event.config
        config = as_recorded({} if event.config is None else event.config)
        config = config if isinstance(config, dict) else {"config": config}
        self._init = AlgorithmInit(name=self._hidden(str(event.name)), config=config)
        self._has_warned = False

    def on_train_result(self, event: TrainResult) -> None:
        """Send every number in the result. Those of another source get its name before theirs."""
        with self._guarded():
            self._follow_restore()
            prefix = "" if event.source == "train" else f"{event.source}/"
            found = flat_numbers(event.result, prefix)
            numbers = {as_utf8(key): float(value) for key, value in found.items()}
            self._unsent.append(Row(self._step(), time.time(), numbers))
            if time.monotonic() >= self._rest_until:
                self._catch_up()

    def on_evaluate_end(self, event: EvaluateEnd) -> None:
        """Send the evaluation's video."""
        if event.video is not None and time.monotonic() >= self._rest_until:
            with self._guarded():
                self._catch_up()
                self._write_video(self._step(), Path(event.video))

    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        """Record the run's status and reason."""
        # A script that restores only to play must not rewrite how the training ended.
        is_news = not self.bus.resumed or event.status == "failed"
        if is_news and self._open_id != self.bus.run_id:
            with self._guarded():
                self._catch_up()
        self._end(evolve(event, reason=event.reason and self._hidden(event.reason)))
        self._init = self._config = None

    def detach(self, bus: Bus) -> None:
        """As `close`."""
        self.close()

    def close(self) -> None:
        """End, as completed, a run that no `AlgorithmEnd` has ended."""
        self._end(AlgorithmEnd())

    def _follow_restore(self) -> None:
        restored = self.bus.clock.restored
        if restored is not None and restored is not self._restored:
            self._restored = restored
            self._undone_after = step = int(restored["steps"] or restored["iterations"])
            while self._unsent and self._unsent[-1].step > step:
                self._unsent.pop()

    def _catch_up(self) -> None:
        """Open the run if need be, and send what waits."""
        if not self._is_open():
            self._let_go(AlgorithmEnd())
            bus, init = self.bus, self._init
            self._open(bus.run_id, init.name if init else bus.run_name, init.config if init else {})
            self._open_id = bus.run_id
        if self._undone_after is not None:
            self._drop_after(self._undone_after)
            self._undone_after = None
        while self._unsent:
            self._write(self._unsent[0])
            self._unsent.popleft()

    def _end(self, end: AlgorithmEnd) -> None:
        if self._unsent:
            with self._guarded():
                self._catch_up()
            self._unsent.clear()
        self._let_go(end)

    def _let_go(self, end: AlgorithmEnd) -> None:
        if self._open_id is not None:
            self._open_id = None
            with self._guarded():
                self._finish(end)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            with self._turn:
                yield
        except Exception as error:
            # A server that is down makes each call wait out its timeout.
            if (took := time.monotonic() - began) > _QUICK_SECONDS:
                self._rest_until = time.monotonic() + _REST * took
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{type(self).__name__} failed at step {self._step():,}; training goes on, and "
                    "it gets the results if it works again before the run ends. "
                    f"{type(error).__name__}: {self._hidden(str(error))}",
                    stacklevel=3,
                )
