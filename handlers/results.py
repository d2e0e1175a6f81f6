"""What the stock handlers share in reading and adding to results."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlbus.events import FILTERS, AlgorithmEnd, AlgorithmEvent, Bus, Clock, Every
from rlbus.handlers.callback import Callback
from rlbus.utils.checks import as_figure, as_number, check_count, check_instance
from rlbus.utils.text import misspelt, nearest
from rlbus.utils.trees import flat_items

_QUIET_RESULTS = 10
"""How many results may lack a metric before anything is said."""


class OnLiveRun:
    """Marks the handlers that change or read the run as it is now, so cannot run late."""


def flat_numbers(values: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    found = ((name, as_figure(value)) for name, value in flat_items(values, prefix))
    return {name: number for name, number in found if number is not None}


def refuse_twin(handler: Any, bus: Bus, attribute: str) -> None:
    """Two handlers that wrote the same keys would make the result depend on their order."""
    value = getattr(handler, attribute)
    for other in bus.handlers:
        is_twin = type(other) is type(handler) and other is not handler
        if is_twin and getattr(other, attribute) == value:
            raise ValueError(
                f"the bus has a {type(handler).__name__} with {attribute}={value!r} already, and "
                f"they would overwrite each other's figures; give this one another {attribute}. To "
                "replace a stock handler of rlbus.run, pass yours in its handlers="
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
    """Reads one metric from results, and raises if it will never come.

    That is known early only of a misspelling. Any other metric may be a rare one, so it gets a
    warning then, and the error when the run has gone its whole way without it.
    """

    def __init__(self, owner: str, metric: str) -> None:
        self._owner, self._metric = owner, check_instance(f"{owner}'s metric", metric, str)
        self._settled = self._awaited = self._has_warned = False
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
        if why := self._ask(bus, "why_withheld"):
            self._settled = True
            raise ValueError(f"{self._owner} waits for {self._metric!r}, but {why}")
        if not self._settled:
            if len(self._keys) < 10_000:
                self._keys.update(flat)
            self._awaited = self._is_awaited(bus)
            if not self._awaited:
                self._misses += 1
            if self._misses == _QUIET_RESULTS:
                self._complain(is_sure=misspelt(self._metric, self._keys))
        return None

    def finish(self, *, is_whole: bool) -> None:
        """Complain if no result had the metric. `is_whole` says that the run went all its way."""
        if not self._settled and (self._misses or self._keys):
            is_sure = is_whole or misspelt(self._metric, self._keys)
            self._complain(is_sure=is_sure and not self._awaited)
        self.settle()

    def settle(self) -> None:
        """Say no more."""
        self._settled = True

    def _complain(self, *, is_sure: bool) -> None:
        key = nearest(self._metric, self._keys)
        hint = "they were all empty" if key is None else f"the nearest key is {key!r}"
        if self._awaited:
            hint = "no evaluation has been due, or no episode has ended"
        message = f"{self._owner}: no result so far has had {self._metric!r}; {hint}"
        if is_sure:
            self._settled = True
            raise ValueError(message)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, stacklevel=2)

    def _is_awaited(self, bus: Bus) -> bool:
        """Whether it belongs to an evaluation that has yet to run, or to episodes yet to end."""
        head, slash, _ = self._metric.partition("/")
        is_evaluation = (
            bool(slash)
            and any(getattr(handler, "name", None) == head for handler in bus.handlers)
            and not any(key.startswith(head + slash) for key in self._keys)
        )
        return is_evaluation or bool(self._ask(bus, "will_report"))

    def _ask(self, bus: Bus, question: str) -> Any:
        """Return the first answer of the handlers that add figures to results."""
        asked = (getattr(handler, question, None) for handler in bus.handlers)
        return next(filter(None, (ask(self._metric) for ask in asked if ask)), None)


class Watching(Callback):
    """A handler that says, by the end of its run, which of its metrics never came."""

    hears_relayed: Any = {AlgorithmEvent: False}
    refuses_filters: Any = FILTERS
    _watches: Sequence[Watch] = ()

    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        """Raise for a metric that no result had, unless the run failed or was cut short."""
        if event.error is None:
            self.close()
        for watch in self._watches:  # or closing the bus would raise over the run's own error
            watch.settle()

    def close(self) -> None:
        """As `on_algorithm_end`."""
        run = self.bus.current_run
        is_cut_short = sys.exception() is not None or any(one.kind != "limit" for one in run.stops)
        for watch in self._watches:
            watch.finish(is_whole=not (run.resumed or is_cut_short))


def as_every(every: int | Every) -> Every:
    """Count results by the clock, which a restore sets, and not by a counter of one's own."""
    return every if isinstance(every, Every) else Every(iterations=check_count("every", every))


def result_gate(owner: str, every: Every, clock: Clock) -> Callable[[], bool]:
    """Return a function to ask on each result whether it is time."""
    due = every.gate(clock)

    def is_due() -> bool:
        if every.steps or every.episodes:
            clock.require_steps(f"{owner}(every={every})")
        return due()

    return is_due
