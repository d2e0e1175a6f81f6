"""Rules that ask the loop to stop, each with its reason."""

import math
import os
import signal
import threading
from collections.abc import Mapping
from types import FrameType
from typing import Any

import numpy as np

from rlbus.checkpoints.directory import is_better
from rlbus.events import AlgorithmInit, Bus, Event, LearnEnd, Priority, TrainResult
from rlbus.events.bus.hooks import local_only
from rlbus.handlers.callback import Callback
from rlbus.handlers.results import NeedsSteps, Watch, Watching
from rlbus.utils.checks import as_number, check_choice, check_count, check_number
from rlbus.utils.containers import force_list
from rlbus.utils.trees import flat_items, is_container, leaves


class EarlyStop(Watching):
    """Stops when a metric is `at_least` or `at_most` a value, or has stopped improving.

    `patience` is how many results in a row may fail to beat `.best`, in the direction of `mode`;
    the last of them stops the run. Results that lack the metric do not count.
    """

    priority = Priority.STOP

    def __init__(
        self,
        metric: str,
        *,
        at_least: float | None = None,
        at_most: float | None = None,
        patience: int | None = None,
        mode: str = "max",
        source: str = "train",
    ) -> None:
        if at_least is None and at_most is None and patience is None:
            raise ValueError("EarlyStop needs at_least, at_most or patience")
        self._watches, self.metric = [Watch("EarlyStop", metric)], metric
        self.at_least = None if at_least is None else check_number("at_least", at_least)
        self.at_most = None if at_most is None else check_number("at_most", at_most)
        self.patience = None if patience is None else check_count("patience", patience)
        self.mode, self.source = check_choice("mode", mode, ("max", "min")), source
        # The state does not depend on the limits, so a resumed run may change them.
        self.state_key = f"{mode} {metric}" + ("" if source == "train" else f" of {source}")
        self.best: float | None = None
        self.waited = 0
        self._last: float | None = None
        self._restored = False

    @local_only
    def on_train_result(self, event: TrainResult) -> None:
        if event.source != self.source:
            return
        value = self._watches[0].read(event.result, self.bus)
        if value is None:
            return
        self._last, self._restored = value, False
        if not math.isnan(value) and (self.best is None or is_better(value, self.best, self.mode)):
            self.best, self.waited = value, 0
        else:
            self.waited += 1
        self._judge()

    def on_algorithm_init(self, event: Event) -> None:
        if self._restored:  # a run that had met its rule does not go on when it is resumed
            self._restored = self.bus.run_name is None
            self._judge()

    on_checkpoint_loaded = on_algorithm_init

    def close(self) -> None:
        if self._last is None:
            super().close()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited, "last": self._last}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best, self.waited, self._last = state["best"], state["waited"], state["last"]
        self._restored = True

    def _judge(self) -> None:
        value = self._last
        if value is None:
            return
        if self.at_least is not None and value >= self.at_least:
            self.bus.request_stop(f"{self.metric} is {value:g}, at least {self.at_least:g}")
        elif self.at_most is not None and value <= self.at_most:
            self.bus.request_stop(f"{self.metric} is {value:g}, at most {self.at_most:g}")
        elif self.patience is not None and self.waited >= self.patience:
            self.bus.request_stop(f"{self.metric} has not improved in {self.waited} result(s)")


class StopAfter(Callback):
    """Stops when the clock reaches any of its limits. The clock includes the runs it resumes."""

    priority = Priority.STOP

    def __init__(
        self,
        *,
        steps: float | None = None,
        episodes: float | None = None,
        iterations: float | None = None,
        seconds: float | None = None,
    ) -> None:
        given = {"steps": steps, "episodes": episodes, "iterations": iterations, "seconds": seconds}
        self.limits = {unit: limit for unit, limit in given.items() if limit is not None}
        if not self.limits:
            raise ValueError("StopAfter needs steps, episodes, iterations or seconds")
        for unit, limit in self.limits.items():
            check_number(unit, limit, at_least=0)
        self._steps = NeedsSteps("StopAfter", steps is not None or episodes is not None)

    def on_train_result(self, event: TrainResult) -> None:
        if event.source == "train":
            self._steps.check(self.bus.clock)
        self._judge(event)

    def _judge(self, event: Event) -> None:
        for unit, limit in self.limits.items():
            if getattr(self.bus.clock, unit) >= limit:
                self.bus.request_stop(f"reached {limit:,.12g} {unit}")

    on_algorithm_init = on_checkpoint_loaded = on_env_step = on_sample_end = _judge


class StopOnNaN(Watching):
    """Stops when a result or an update's metrics hold NaN or infinity.

    `keys` narrows it to some metrics, for frameworks that report NaN to mean "nothing yet".
    """

    priority = Priority.STOP

    def __init__(self, keys: str | list[str] | tuple[str, ...] | None = None) -> None:
        self.keys = None if keys is None else force_list(keys)
        self._watches = [Watch("StopOnNaN", key) for key in self.keys or ()]

    def on_train_result(self, event: TrainResult) -> None:
        self._judge(event.result)

    def on_learn_end(self, event: LearnEnd) -> None:
        self._judge(event.metrics)

    def _judge(self, values: Mapping[str, Any]) -> None:
        for watch in self._watches:
            watch.read(values, self.bus)
        for key, value in flat_items(values):
            if (self.keys is None or key in self.keys) and (found := _not_finite(value)):
                self.bus.request_stop(f"{key} is {found}")


def _not_finite(value: Any) -> float | None:
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        value = value[~np.isfinite(value)][:1].tolist()
    numbers = map(as_number, leaves(value, is_container))
    return next((x for x in numbers if isinstance(x, float) and not math.isfinite(x)), None)


class StopOnSignal(Callback):
    """Turns SIGTERM, or the given signals, into a stop, for as long as it is on the bus."""

    priority = Priority.STOP

    def __init__(self, *signals: int) -> None:
        self.signals = tuple(dict.fromkeys(map(signal.Signals, signals or (signal.SIGTERM,))))
        self._previous: dict[int, Any] = {}
        self._reason: str | None = None
        self._pid = os.getpid()

    def attach(self, bus: Bus) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("add StopOnSignal in the main thread, which alone gets signals")
        super().attach(bus)
        self._pid, self._reason = os.getpid(), None
        try:
            for number in self.signals:
                self._previous[number] = signal.signal(number, self._receive)
        except OSError as error:
            self.detach(bus)
            raise ValueError(f"{number.name} cannot be caught") from error

    def on_algorithm_init(self, event: AlgorithmInit) -> None:
        if self._reason is not None:  # it came during the set-up, and the run cleared the request
            self.bus.request_stop(self._reason)

    def detach(self, bus: Bus) -> None:
        while self._previous:
            number, previous = self._previous.popitem()
            if signal.getsignal(number) == self._receive:
                signal.signal(number, signal.SIG_DFL if previous is None else previous)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked worker inherits this, and must stay killable
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._reason = f"received {signal.Signals(number).name}"
        self.bus.request_stop(self._reason)
