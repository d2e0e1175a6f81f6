"""Rules that ask the loop to stop, each with its reason."""

import math
import os
import re
import signal
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

import numpy as np

from rlbus.checkpoints.directory import is_better
from rlbus.events import (
    AlgorithmInit,
    Bus,
    EnvironmentCreated,
    EpisodeTracker,
    Event,
    LearnEnd,
    Priority,
    TrainResult,
)
from rlbus.events.bus.hooks import local_only
from rlbus.handlers.callback import Callback
from rlbus.handlers.results import NeedsSteps, Watch, Watching
from rlbus.utils import arrays
from rlbus.utils.checks import as_number, check_choice, check_count, check_number
from rlbus.utils.containers import force_list
from rlbus.utils.trees import flat_items, is_container, leaves
from rlbus.utils.types import State


class EarlyStop(Watching):
    """Stops when a metric is `at_least` or `at_most` a value, or has stopped improving.

    A run that had met the rule stops at once when it is resumed, unless the rule is changed.

    Args:
        metric: The key in results. `"a/b"` also finds `result["a"]["b"]`.
        at_least: Stop when the metric is this or more.
        at_most: Stop when the metric is this or less.
        patience: Stop when this many results in a row fail to beat `best`. A result that lacks the
            metric does not count, and NaN counts as a failure.
        mode: Whether `"max"` or `"min"` is better.
        source: Whose results to read.

    Attributes:
        best: The best value so far, or `None`.
        waited: How many results have come since that one.
        state_key: The mode, metric and source, by which a checkpoint finds its state.

    Raises:
        ValueError: None of `at_least`, `at_most` and `patience` is given, or one is not valid.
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
        """Read the metric, and judge it."""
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
        """Stop a resumed run that had met the rule already."""
        if self._restored:
            self._restored = self.bus.run_name is None
            self._judge()

    on_checkpoint_loaded = on_algorithm_init

    def close(self) -> None:
        """Warn if no result ever had the metric."""
        if self._last is None:
            super().close()

    def state_dict(self) -> State:
        """Return the best value, the last, and the results waited."""
        return {"best": self.best, "waited": self.waited, "last": self._last}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""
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
    """Stops when the clock reaches any of its limits. The clock includes the runs it resumes.

    Args:
        steps: The most environment steps.
        episodes: The most ended episodes.
        iterations: The most results.
        seconds: The most time.

    Attributes:
        limits: The limits that were given, by unit.

    Raises:
        ValueError: No limit is given, or one is not a number of at least 0.
    """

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
        """Look at the clock, and warn once if a limit on steps has none to count."""
        if event.source == "train":
            self._steps.check(self.bus.clock)
        self._judge(event)

    def _judge(self, event: Event) -> None:
        """Ask for a stop if the clock has reached a limit."""
        for unit, limit in self.limits.items():
            if getattr(self.bus.clock, unit) >= limit:
                self.bus.request_stop(f"reached {limit:,.12g} {unit}")

    on_algorithm_init = on_checkpoint_loaded = on_env_step = on_sample_end = _judge


class StopOnNaN(Watching):
    """Stops when a result or an update's metrics hold NaN or infinity, in arrays and tensors too.

    `Checkpoint` then marks what it writes as broken, and `FlightRecorder` writes its events.

    Args:
        keys: The only metrics to look at, for frameworks that report NaN to mean "nothing yet".

    Attributes:
        keys: As given, as a list.
        found: What it found in this run, such as `"loss is nan"`, or `None`.
    """

    priority = Priority.STOP

    def __init__(self, keys: str | list[str] | tuple[str, ...] | None = None) -> None:
        self.keys = None if keys is None else force_list(keys)
        self.found: str | None = None
        self._watches = [Watch("StopOnNaN", key) for key in self.keys or ()]

    def on_train_result(self, event: TrainResult) -> None:
        """Look through the result."""
        self._judge(event.result)

    def on_learn_end(self, event: LearnEnd) -> None:
        """Look through the update's metrics."""
        self._judge(event.metrics)

    @local_only
    def on_algorithm_init(self, event: Event) -> None:
        """Forget what was found before this run, or before a restore."""
        self.found = None

    on_checkpoint_loaded = on_algorithm_init

    def _judge(self, values: Mapping[str, Any]) -> None:
        if self.keys is not None:
            found = [watch.find(values, self.bus) for watch in self._watches]
            values = dict(zip(self.keys, found, strict=True))
        for key, value in flat_items(values):
            if number := next(filter(None, map(_not_finite, leaves(value, is_container))), None):
                self.found = self.found or f"{key} is {number}"
                self.bus.request_stop(self.found)
                return


def _not_finite(value: Any) -> float | None:
    if arrays.is_array(value) and arrays.dtype_of(value).kind == "f":
        if arrays.all_finite(value):
            return None
        host = arrays.to_host(value)
        value = np.ma.compressed(host[~np.isfinite(host)])[:1]
    number = as_number(value)
    return number if isinstance(number, float) and not math.isfinite(number) else None


def nan_found(bus: Bus, reason: str | None) -> str | None:
    """Return what `StopOnNaN` found. On another rank, only the stop's `reason` tells of it."""
    if reason is not None and re.search(r" is (nan|-?inf)$", reason):
        return reason
    rules = (one for one in bus.handlers if isinstance(one, StopOnNaN))
    return next((rule.found for rule in rules if rule.found), None)


class StopOnSignal(Callback):
    """Turns signals into a stop, for as long as it is on the bus.

    Terminals and schedulers signal a whole process group, so it moves the forked workers of a
    wrapped vector environment into groups of their own. If a signal kills them all the same, the
    run fails, and `Checkpoint` still saves it.

    Args:
        *signals: The signals to catch. By default, SIGTERM.

    Attributes:
        signals: The signals that it catches.
        received: The last signal that came, or `None`.

    Raises:
        ValueError: From `bus.add`, if a signal cannot be caught.
        RuntimeError: From `bus.add`, outside the main thread.
    """

    priority = Priority.STOP

    def __init__(self, *signals: int) -> None:
        self.signals = tuple(dict.fromkeys(map(signal.Signals, signals or (signal.SIGTERM,))))
        self.received: signal.Signals | None = None
        self._previous: dict[int, Any] = {}
        self._pid = os.getpid()

    def attach(self, bus: Bus) -> None:
        """Install the signal handlers."""
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("add StopOnSignal in the main thread, which alone gets signals")
        super().attach(bus)
        self._pid, self.received = os.getpid(), None
        try:
            for number in self.signals:
                self._previous[number] = signal.signal(number, self._receive)
        except OSError as error:
            self.detach(bus)
            raise ValueError(f"{number.name} cannot be caught") from error
        for handler in bus.handlers:
            if isinstance(handler, EpisodeTracker):
                _shelter_workers(handler.env)

    def detach(self, bus: Bus) -> None:
        """Put back the signal handlers that there were before."""
        while self._previous:
            number, previous = self._previous.popitem()
            if signal.getsignal(number) == self._receive:
                signal.signal(number, signal.SIG_DFL if previous is None else previous)

    def on_algorithm_init(self, event: AlgorithmInit) -> None:
        """Stop for a signal that came during the set-up, since a new run clears the request."""
        self._request()

    @local_only
    def on_environment_created(self, event: EnvironmentCreated) -> None:
        """Take the environment's workers out of this process group."""
        _shelter_workers(event.env)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked worker inherits this, and must stay killable
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.received = signal.Signals(number)
        self._request()

    def _request(self) -> None:
        if self.received is not None:
            self.bus.request_stop(f"received {self.received.name}")


def _shelter_workers(env: Any) -> None:
    """They stay killable by their ids, and end by themselves once their pipes close."""
    # gymnasium's AsyncVectorEnv and Stable-Baselines3's SubprocVecEnv both list them so.
    workers = getattr(getattr(env, "unwrapped", None), "processes", None)
    if sys.platform != "win32" and isinstance(workers, list):
        for worker in workers:
            with suppress(OSError, AttributeError):  # only a forked child can be moved
                os.setpgid(worker.pid, worker.pid)


def was_signalled(bus: Bus) -> bool:
    """Tell whether a `StopOnSignal` has caught a signal."""
    return any(isinstance(one, StopOnSignal) and one.received for one in bus.handlers)


def lost_workers(error: BaseException | None) -> bool:
    """Tell whether this error came of a vector environment's workers having died."""
    while error is not None:  # closing a broken environment raises further errors
        if isinstance(error, EOFError | ConnectionError):
            return True
        error = error.__context__
    return False
