"""Rules that ask the loop to stop, each with its reason."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rlbus.checkpoints import is_better
from rlbus.events import (
    FILTERS,
    AlgorithmEnd,
    AlgorithmInit,
    EnvStep,
    Event,
    LearnEnd,
    Priority,
    TrainResult,
)
from rlbus.handlers.callback import Callback
from rlbus.handlers.results import Watch, Watching
from rlbus.utils import arrays
from rlbus.utils.checks import as_number, check_choice, check_count, check_number
from rlbus.utils.containers import force_list
from rlbus.utils.moved import moved_to
from rlbus.utils.trees import flat_items, is_container, leaves
from rlbus.utils.types import State

__getattr__ = moved_to("rlbus.handlers", "StopOnSignal")


class _Record(NamedTuple):
    best: float | None = None
    waited: int = 0


class EarlyStop(Watching):
    """Stops when a metric is `at_least` or `at_most` a value, or has stopped improving.

    A run that had met the rule stops at once when it is resumed, unless the rule is changed.

    Args:
        metric: The key in results. `"a/b"` also finds `result["a"]["b"]`.
        at_least: Stop when the metric is this or more.
        at_most: Stop when the metric is this or less.
        patience: Stop when this many results in a row fail to beat `best`. A result that lacks the
            metric does not count, and NaN counts as a failure.
        mode: Whether `"max"` or `"min"` is better. By default `"min"` if `at_most` is the only
            bound, and otherwise `"max"`.
        source: Whose results to read.

    Attributes:
        state_key: The mode, metric and source, by which a checkpoint finds its state.

    Raises:
        TypeError: A limit is not a number.
        ValueError: None of `at_least`, `at_most` and `patience` is given, one is not valid, or
            `patience` has both bounds and no `mode`. Later, the metric has never come.
    """

    priority = Priority.STOP

    def __init__(
        self,
        metric: str,
        *,
        at_least: float | None = None,
        at_most: float | None = None,
        patience: int | None = None,
        mode: str | None = None,
        source: str = "train",
    ) -> None:
        if at_least is None and at_most is None and patience is None:
            raise ValueError("EarlyStop needs at_least, at_most or patience")
        self._watches, self.metric = [Watch("EarlyStop", metric)], metric
        self.at_least = None if at_least is None else check_number("at_least", at_least)
        self.at_most = None if at_most is None else check_number("at_most", at_most)
        self.patience = None if patience is None else check_count("patience", patience)
        if mode is None and None not in (at_least, at_most, patience):
            raise ValueError('EarlyStop has both bounds, so patience needs mode="max" or "min"')
        by_bound = "min" if at_least is None and at_most is not None else "max"
        self.mode = check_choice("mode", by_bound if mode is None else mode, ("max", "min"))
        self.source, self.hears_source = source, {TrainResult: source}
        # The state does not depend on the limits, so a resumed run may change them, and two rules
        # on one metric share it. They may set the mode, so both modes are followed.
        self._keyed, self._opposite = ("min", "max") if mode == "min" else ("max", "min")
        self.state_key = f"{self._keyed} {metric}" + ("" if source == "train" else f" of {source}")
        self._records = dict.fromkeys(("max", "min"), _Record())
        self._last: float | None = None
        self._restored = False

    @property
    def best(self) -> float | None:
        """The best value so far, or `None`."""
        return self._records[self.mode].best

    @property
    def waited(self) -> int:
        """How many results have come since that one."""
        return self._records[self.mode].waited

    def on_train_result(self, event: TrainResult) -> None:
        """Read the metric, and judge it."""
        value = self._watches[0].read(event.result, self.bus)
        if value is None:
            return
        self._last, self._restored = value, False
        for mode, (best, waited) in self._records.items():
            improves = not math.isnan(value) and (best is None or is_better(value, best, mode))
            self._records[mode] = _Record(value) if improves else _Record(best, waited + 1)
        self._judge()

    def on_algorithm_init(self, event: Event) -> None:
        """Stop a resumed run that had met the rule already."""
        if self._restored:
            self._restored = self.bus.run_name is None
            self._judge()

    on_checkpoint_loaded = on_algorithm_init

    def close(self) -> None:
        """Raise if no result ever had the metric."""
        if self._last is None:
            super().close()

    def state_dict(self) -> State:
        """Return the best value, the last, and the results waited."""
        opposite = list(self._records[self._opposite])
        return self._records[self._keyed]._asdict() | {"last": self._last, "opposite": opposite}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""
        self._records[self._keyed] = _Record(state["best"], state["waited"])
        self._records[self._opposite] = _Record(*state.get("opposite", ()))
        self._last, self._restored = state["last"], True

    def _judge(self) -> None:
        value = self._last
        if value is None:
            return
        if self.at_least is not None and value >= self.at_least:
            self.bus.request_stop(
                f"{self.metric} is {value:g}, at least {self.at_least:g}", "limit"
            )
        elif self.at_most is not None and value <= self.at_most:
            self.bus.request_stop(f"{self.metric} is {value:g}, at most {self.at_most:g}", "limit")
        elif self.patience is not None and self.waited >= self.patience:
            self.bus.request_stop(
                f"{self.metric} has not improved in {self.waited} result(s)", "limit"
            )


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
        TypeError: A limit is not a number.
        ValueError: No limit is given, or one is negative.
        RuntimeError: From a result, if the limits are on steps or episodes and none is counted.
    """

    # After the tracker, which takes a lost life off the clock's episodes.
    priority = {Event: Priority.STOP, EnvStep: Priority.TRACK - 1}
    refuses_filters = FILTERS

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

    def on_train_result(self, event: TrainResult) -> None:
        """Look at the clock."""
        if self.limits.keys() & {"steps", "episodes"}:
            self.bus.clock.require_steps("StopAfter")
        self._judge(event)

    def _judge(self, event: Event) -> None:
        """Ask for a stop if the clock has reached a limit."""
        for unit, limit in self.limits.items():
            if getattr(self.bus.clock, unit) >= limit:
                self.bus.request_stop(f"reached {limit:,.12g} {unit}", "limit")

    on_algorithm_init = on_checkpoint_loaded = _judge
    on_env_step = on_sample_end = on_rollout_end = _judge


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
    hears_relayed = {AlgorithmInit: False, AlgorithmEnd: False}
    refuses_filters = ("when", "every", "once", "exclude")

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
                self.bus.request_stop(self.found, "nan")
                return


def _not_finite(value: Any) -> float | None:
    if arrays.is_array(value) and arrays.dtype_of(value).kind == "f":
        if arrays.all_finite(value):
            return None
        host = arrays.to_host(value)
        value = np.ma.compressed(host[~np.isfinite(host)])[:1]
    number = as_number(value)
    return number if isinstance(number, float) and not math.isfinite(number) else None


def lost_workers(error: BaseException | None) -> bool:
    """Tell whether this error came of a vector environment's workers having died."""
    while error is not None:  # closing a broken environment raises further errors
        if isinstance(error, EOFError | ConnectionError):
            return True
        error = error.__context__
    return False
