"""What the stock handlers share in reading and adding to results."""

import difflib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rlbus.events import Bus, Clock, Every
from rlbus.utils.reductions import as_number, check_count

_QUIET_RESULTS = 10
"""How many results may lack a metric before the warning. It comes at the run's end otherwise."""


def flat_items(
    values: Mapping[Any, Any], prefix: str = "", _above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of a nested dict, under names such as `"a/b"`."""
    above = (*_above, id(values))
    for key, value in values.items():
        if not isinstance(value, Mapping):
            yield f"{prefix}{key}", value
        elif id(value) not in above:
            yield from flat_items(value, f"{prefix}{key}/", above)


def flat_numbers(values: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    found = ((name, as_number(value)) for name, value in flat_items(values, prefix))
    return {name: number for name, number in found if number is not None}


def check_mode(mode: str) -> str:
    if mode not in ("max", "min"):
        raise ValueError(f"mode must be 'max' or 'min', found {mode!r}")
    return mode


def refuse_twin(handler: Any, bus: Bus, attribute: str) -> None:
    """Two handlers that wrote the same keys would make the result depend on their order."""
    value = getattr(handler, attribute)
    for other in bus.handlers:
        if type(other) is type(handler) and other is not handler:
            if getattr(other, attribute) != value:
                continue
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
        if not isinstance(metric, str):
            raise TypeError(f"{owner} takes the name of a metric, found {metric!r}")
        self._owner, self._metric = owner, metric
        self._settled = self._awaited = False
        self._misses = 0
        self._keys: set[str] = set()

    def read(self, result: Mapping[str, Any], bus: Bus) -> float | None:
        flat = result if self._metric in result else dict(flat_items(result))
        if flat.get(self._metric) is not None:
            self._settled = True
            number = as_number(flat[self._metric])
            if number is None:
                raise TypeError(
                    f"{self._owner}: {self._metric!r} must be one number, "
                    f"found {flat[self._metric]!r:.80}"
                )
            return number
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
        nearest = difflib.get_close_matches(self._metric, sorted(self._keys), n=1, cutoff=0)
        hint = f"the nearest key is {nearest[0]!r}" if nearest else "they were all empty"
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


def warn_if_no_steps(rule: str, clock: Clock) -> None:
    if not clock.steps and not clock.episodes:
        warnings.warn(
            f"{rule} has seen a result but no steps, so it may never fire; wrap the environment, "
            "or call bus.clock.advance(steps=..., episodes=...)",
            stacklevel=2,
        )


def as_every(every: int | Every) -> Every:
    """Count results by the clock, which a restore sets, and not by a counter of one's own."""
    return every if isinstance(every, Every) else Every(iterations=check_count("every", every))


def result_gate(owner: str, every: Every, clock: Clock) -> Callable[[], bool]:
    """Return a function to ask on each result whether it is time."""
    due, unchecked = every.gate(clock), bool(every.steps or every.episodes)

    def is_due() -> bool:
        nonlocal unchecked
        if unchecked:
            unchecked = False
            warn_if_no_steps(f"{owner}(every={every})", clock)
        return due()

    return is_due
