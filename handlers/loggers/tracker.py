"""The base of the handlers that send a run's results to an experiment tracker."""

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlbus.events import AlgorithmEnd, AlgorithmInit, Bus, EvaluateEnd, Priority, TrainResult
from rlbus.events.bus.hooks import local_only
from rlbus.handlers.callback import Callback
from rlbus.handlers.results import flat_numbers
from rlbus.traces.format.encoding import as_plain

_QUICK_SECONDS = 1.0
_REST = 10  # after a slow failure, as a multiple of what it took


class Tracker(Callback, ABC):
    """Decides what a tracker is told and when. A subclass only says how.

    The tracker's run is opened by the first thing to send, and not by `AlgorithmInit`: a restore
    may follow that, and decides which run this is.
    """

    priority = Priority.LOG

    def __init__(self) -> None:
        self._init: AlgorithmInit | None = None
        self._open_id: str | None = None
        self._has_warned = False
        self._rest_until = 0.0

    @abstractmethod
    def _open(self, run_id: str, name: str | None, config: dict[str, Any]) -> None:
        """Begin the tracker's run for this `bus.run_id`, or take it up again."""

    @abstractmethod
    def _write(self, step: int, numbers: dict[str, float]) -> None:
        """Send one result."""

    @abstractmethod
    def _finish(self, end: AlgorithmEnd) -> None:
        """Record how the run ended, and let go of it."""

    def _write_video(self, step: int, path: Path) -> None:
        """Send a video, if the tracker takes them."""

    def _step(self) -> int:
        return self.bus.clock.steps or self.bus.clock.iterations

    @local_only
    def on_algorithm_init(self, event: AlgorithmInit) -> None:
        """Keep the run's name and config, as they are now."""
        config = as_plain({} if event.config is None else event.config)
        config = config if isinstance(config, dict) else {"config": config}
        self._init = AlgorithmInit(name=str(event.name), config=config)
        self._has_warned = False

    @local_only
    def on_train_result(self, event: TrainResult) -> None:
        """Send every number in the result. Those of another source get its name before theirs."""
        with self._guarded():
            if self._is_ready():
                prefix = "" if event.source == "train" else f"{event.source}/"
                self._write(self._step(), flat_numbers(event.result, prefix))

    @local_only
    def on_evaluate_end(self, event: EvaluateEnd) -> None:
        """Send the evaluation's video."""
        with self._guarded():
            if event.video is not None and self._is_ready():
                self._write_video(self._step(), Path(event.video))

    @local_only
    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        """Record the run's status and reason."""
        # A script that restores only to play must not rewrite how the training ended.
        if not self.bus.resumed or event.status == "failed":
            with self._guarded():
                self._is_ready()
        self._end(event)
        self._init = None

    def detach(self, bus: Bus) -> None:
        """As `close`."""
        self.close()

    def close(self) -> None:
        """End, as completed, a run that no `AlgorithmEnd` has ended."""
        self._end(AlgorithmEnd())

    def _is_ready(self) -> bool:
        """Open the run if need be, and tell whether to send."""
        bus, init = self.bus, self._init
        if bus.rank or time.monotonic() < self._rest_until:
            return False
        if self._open_id != bus.run_id:
            self.close()
            self._open(bus.run_id, init.name if init else bus.run_name, init.config if init else {})
            self._open_id = bus.run_id
        return True

    def _end(self, end: AlgorithmEnd) -> None:
        if self._open_id is not None:
            self._open_id = None
            with self._guarded():
                self._finish(end)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        except Exception as error:
            # A server that is down makes each call wait out its timeout.
            if (took := time.monotonic() - began) > _QUICK_SECONDS:
                self._rest_until = time.monotonic() + _REST * took
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{type(self).__name__} failed at step {self._step():,}, and lacks what comes "
                    f"until it works again; training goes on. {type(error).__name__}: {error}",
                    stacklevel=3,
                )
