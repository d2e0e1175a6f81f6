"""What the stock handlers share in reading and adding to results."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlbus.events import AlgorithmEnd, Bus, Clock, Every
from rlbus.events.bus.hooks import local_only
from rlbus.handlers.callback import Callback
from rlbus.utils.checks import as_number, check_count, check_instance
from rlbus.utils.text import nearest
from rlbus.utils.trees import flat_items

_QUIET_RESULTS = 10
"""How many results may lack a metric before the warning. It comes at the run's end otherwise."""


class OnLiveRun:
    """Marks the handlers that change or read the run as it is now, so cannot run late."""


def flat_numbers(values: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    found = ((name, as_number(value)) for name, value in flat_items(values, prefix))
    return {name: number for name, number in found if number is not None}


def refuse_twin(handler: Any, bus: Bus, attribute: str) -> None:
    """Two handlers that wrote the same keys would make the result depend on their order."""
    value = getattr(handler, attribute)
    for other in bus.handlers:
        is_twin = type(other) is type(handler) and other is not handler
        if is_twin and getattr(other, attribute) == value:
            raise ValueError(
                f"the bus has a {type(handler).__name__} with {attribute}={value!r} already, and "
                f"they would overwrite each other's figures; give this one another {attribute}"
            )


class Additions:
    """What one handler added to the last result."""

    def __init__(self) -> None:
        self._result: dict[str, Any] | None = None
        self._keys: list[str] = []

    def withdraw(self, result: dict[str, Any]) -> None:
        """Take them out of a dict that a loop uses again, where they would pass for new."""
        if result is self._result:
            for key in self._keys:
                result.pop(key, None)
        self._result = None

    def add(self, result: dict[str, Any], figures: Mapping[str, Any]) -> None:
        result.update(figures)
        self._result, self._keys = result, list(figures)


class Watch:
    """Reads one metric from results, and warns once if it does not appear."""

    def __init__(self, owner: str, metric: str) -> None:
        self._owner, self._metric = owner, check_instance(f"{owner}'s metric", metric, str)
        self._settled = self._awaited = False
        self._misses = 0
        self._keys: set[str] = set()

    def read(self, result: Mapping[str, Any], bus: Bus) -> float | None:
        """Return the metric, which must be one number, or `None` if this result lacks it."""
        value = self.find(result, bus)
        number = as_number(value)
        if number is None and value is not None:
            raise TypeError(
                f"{self._owner}: {self._metric!r} must be one number, found {value!r:.80}"
            )
        return number

    def find(self, result: Mapping[str, Any], bus: Bus) -> Any:
        flat = result if self._metric in result else dict(flat_items(result))
        if flat.get(self._metric) is not None:
            self._settled = True
            return flat[self._metric]
        if not self._settled:
            if len(self._keys) < 10_000:
                self._keys.update(flat)
            self._awaited = self._is_awaited(bus)
            if not self._awaited:
                self._misses += 1
            if self._misses >= _QUIET_RESULTS:
                self.warn()
        return None

    def warn(self) -> None:
        """Warn, if there were results and none of them had the metric."""
        if self._settled or not (self._misses or self._keys):
            return
        self._settled = True
        key = nearest(self._metric, self._keys)
        hint = "they were all empty" if key is None else f"the nearest key is {key!r}"
        if self._awaited:
            hint = "no evaluation has been due"
        warnings.warn(
            f"{self._owner}: no result so far has had {self._metric!r}; {hint}", stacklevel=2
        )

    def _is_awaited(self, bus: Bus) -> bool:
        """Whether it belongs to an evaluation that has yet to run."""
        head, slash, _ = self._metric.partition("/")
        return (
            bool(slash)
            and any(getattr(handler, "name", None) == head for handler in bus.handlers)
            and not any(key.startswith(head + slash) for key in self._keys)
        )


class Watching(Callback):
    """A handler that says, by the end of its run, which of its metrics never came."""

    _watches: Sequence[Watch] = ()

    @local_only
    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        """Warn of a metric that no result had, unless the run failed."""
        if event.error is None:
            self.close()

    def close(self) -> None:
        """Warn of a metric that no result had."""
        for watch in self._watches:
            watch.warn()


class NeedsSteps:
    """For a rule on steps or episodes: warns if its first result finds that none were counted."""

    def __init__(self, rule: str, applies: bool = True) -> None:
        self._rule, self._unchecked = rule, applies

    def check(self, clock: Clock) -> None:
        unchecked, self._unchecked = self._unchecked, False
        if unchecked and not clock.steps and not clock.episodes:
            warnings.warn(
                f"{self._rule} has seen a result but no steps, so it may never fire; wrap the "
                "environment, or call bus.clock.advance(steps=..., episodes=...)",
                stacklevel=2,
            )


def as_every(every: int | Every) -> Every:
    """Count results by the clock, which a restore sets, and not by a counter of one's own."""
    return every if isinstance(every, Every) else Every(iterations=check_count("every", every))


def result_gate(owner: str, every: Every, clock: Clock) -> Callable[[], bool]:
    """Return a function to ask on each result whether it is time."""
    due = every.gate(clock)
    steps = NeedsSteps(f"{owner}(every={every})", bool(every.steps or every.episodes))

    def is_due() -> bool:
        steps.check(clock)
        return due()

    return is_due
