"""Where an episode's values are kept."""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Protocol

from attrs import Factory, define

from rlbus.utils.trees import copy_arrays

Column = Literal["observations", "actions", "rewards", "infos"]
COLUMNS: tuple[Column, ...] = ("observations", "actions", "rewards", "infos")

Totals = tuple[float, int, float]
"""An episode's return, length and duration."""


class Store(Protocol):
    """Where an episode's values are: with the tracker while it runs, its own afterwards."""

    def total(self, slot: int) -> float: ...

    def length(self, slot: int) -> int: ...

    def duration(self, slot: int) -> float: ...

    def started(self, slot: int) -> bool: ...

    def span(self, slot: int, column: Column) -> int:
        """Return how many of the column's latest items are held."""

    def item(self, slot: int, column: Column, back: int) -> Any:
        """Return the item `back` places before the latest."""

    def items(self, slot: int, column: Column) -> Sequence[Any]:
        """Return the held items, oldest first."""

    def missing(self, column: Column) -> str:
        """Say why the other items are not held."""


@define
class Record:
    """The values of one episode that has stopped changing."""

    episode_return: float = 0.0
    steps: int = 0
    seconds: float = 0.0
    has_started: bool = False
    columns: dict[Column, Sequence[Any]] = Factory(dict)
    why: str = "only this episode's summary was recorded"

    def total(self, slot: int) -> float:
        return self.episode_return

    def length(self, slot: int) -> int:
        return self.steps

    def duration(self, slot: int) -> float:
        return self.seconds

    def started(self, slot: int) -> bool:
        return self.has_started

    def span(self, slot: int, column: Column) -> int:
        return len(self.items(slot, column))

    def item(self, slot: int, column: Column, back: int) -> Any:
        return self.columns[column][-1 - back]

    def items(self, slot: int, column: Column) -> Sequence[Any]:
        return self.columns.get(column, ())

    def missing(self, column: Column) -> str:
        return self.why


EMPTY = Record()


class Journal(Record):
    """The values of one episode that runs where there is no tracker, as in another framework.

    `keeper` is what a user gives a larger `history` to.
    """

    def __init__(self, history: int | None, keeper: str) -> None:
        depth = None if history is None else history + 1
        self._held: tuple[Any, ...] = (
            deque(maxlen=depth),
            deque(maxlen=history),
            [],
            deque(maxlen=depth),
        )
        self._began = time.monotonic()
        super().__init__(
            has_started=True,
            columns=dict(zip(COLUMNS, self._held, strict=True)),
            why=f"history={history} steps are kept; give {keeper} a larger history, or None",
        )

    def extend(self, totals: Totals, items: Iterable[Iterable[Any]]) -> None:
        """Take the totals so far, and each column's new items."""
        self.episode_return, self.steps, self.seconds = totals
        for column, new in zip(self._held, items, strict=True):
            column.extend(new)

    def add_step(self, obs: Any, action: Any, reward: float, info: Any) -> None:
        totals = self.episode_return + reward, self.steps + 1, time.monotonic() - self._began
        self.extend(totals, ([obs], [action], [reward], [info]))

    def span(self, slot: int, column: Column) -> int:
        return len(self.columns[column])

    def items(self, slot: int, column: Column) -> Sequence[Any]:
        return list(self.columns[column])


class Moment(Record):
    """A running episode's values at one step.

    Its lists are shared with the `earlier` moment of that episode, and only ever grow. So a
    moment at every step costs linear time, and readers get copies.
    """

    def __init__(self, store: Store, slot: int, earlier: "Moment | None") -> None:
        totals = store.total(slot), store.length(slot), store.duration(slot)
        super().__init__(*totals, True, why=store.missing("observations"))
        self.logs: dict[Column, list[Any]] = {}
        self.places: dict[Column, range] = {}
        new = self.steps - earlier.steps if earlier else 0
        for column in COLUMNS:
            span, log = store.span(slot, column), earlier.logs[column] if earlier else []
            known = earlier.places[column].stop if earlier else 0
            # Start again if an interrupted moment has added to the list, after a gap, or when
            # most of the list is older than `history`.
            if len(log) == known and new < span <= known + new <= 2 * span:
                log += [store.item(slot, column, back) for back in reversed(range(new))]
            else:
                log = list(store.items(slot, column))
            self.logs[column], self.places[column] = log, range(len(log) - span, len(log))

    def span(self, slot: int, column: Column) -> int:
        return len(self.places[column])

    def item(self, slot: int, column: Column, back: int) -> Any:
        return copy_arrays(self.logs[column][self.places[column][-1 - back]])

    def items(self, slot: int, column: Column) -> Sequence[Any]:
        return [copy_arrays(self.logs[column][place]) for place in self.places[column]]


def record_of(store: Store, slot: int) -> Record:
    """Return a slot's values as they are now."""
    if type(store) is Record:
        return store
    columns = {column: store.items(slot, column) for column in COLUMNS}
    totals = store.total(slot), store.length(slot), store.duration(slot)
    return Record(*totals, True, columns, store.missing("observations"))
