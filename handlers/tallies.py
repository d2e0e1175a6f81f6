"""Each open episode's sums and last values, of one source."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlbus.utils import arrays
from rlbus.utils.types import Array, Flags, Slots, State

Columns = Mapping[str, tuple[Array, Flags | None]]
"""By name, one step's values and the rows that were given one, or `None` for all."""


class Tallies(ABC):
    """A column of slots for each name.

    Values on a device wait there until an episode ends, and are then joined on the host. So
    nothing is ever uploaded, and a long episode's sum is not left to float32.
    """

    def __init__(self) -> None:
        self._size = 0
        self._waiting: dict[str, Array] = {}

    def __len__(self) -> int:
        return self._size

    def add(self, columns: Columns, slots: Slots | None, size: int, rows: Flags | None) -> None:
        """Take one step of `size` rows, of which only `rows` count, or with `None` all."""
        self._reserve(size if slots is None else _needed(slots))
        if {type(values) for values, _ in columns.values()} != {np.ndarray}:
            columns = self._on_host(columns, may_wait=slots is None and rows is None)
        if columns:
            self._settle()
            self._apply(columns, slots, rows)

    def take(self, slots: Slots) -> dict[str, Array]:
        """Return these slots' columns, masked where no value came, and begin their next ones."""
        if not self._size:
            return {}
        self._settle()
        self._reserve(_needed(slots))
        return self._take(slots)

    @abstractmethod
    def state_dict(self) -> State: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def _on_host(self, columns: Columns, *, may_wait: bool) -> Columns:
        """Return the columns that cannot wait on their device, in NumPy."""
        now = {}
        for name, (values, given) in columns.items():
            if may_wait and given is None and arrays.is_on_device(values):
                self._wait(name, arrays.astype(arrays.detach(values), float))
            else:
                now[name] = values
        moved = zip(now, arrays.to_host_together(*now.values()), strict=True)
        return {name: (values, columns[name][1]) for name, values in moved}

    def _wait(self, name: str, values: Array) -> None:
        self._waiting[name] = arrays.copy(values)

    def _settle(self) -> None:
        if self._waiting:
            waiting, self._waiting = self._waiting, {}
            moved = zip(waiting, arrays.to_host_together(*waiting.values()), strict=True)
            self._apply({name: (values, None) for name, values in moved}, None, None)

    @abstractmethod
    def _apply(self, columns: Columns, slots: Slots | None, rows: Flags | None) -> None: ...

    @abstractmethod
    def _take(self, slots: Slots) -> dict[str, Array]: ...

    @abstractmethod
    def _reserve(self, size: int) -> None: ...


class Sums(Tallies):
    """Values that add up. They share one table, so that an ending reads them all at once."""

    def __init__(self) -> None:
        super().__init__()
        self._table = np.zeros((0, 0))
        self._columns: dict[str, Any] = {}  # views of the table

    def state_dict(self) -> State:
        self._settle()
        return {"names": list(self._columns), "table": self._table.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._use(state["names"], state["table"].copy())
        self._waiting = {}

    def _use(self, names: Iterable[str], table: Array) -> None:
        self._table, self._size = table, table.shape[1]
        self._columns = dict(zip(names, table, strict=True))

    def _wait(self, name: str, values: Array) -> None:
        earlier = self._waiting.get(name)
        self._waiting[name] = arrays.copy(values) if earlier is None else earlier + values

    def _apply(self, columns: Columns, slots: Slots | None, rows: Flags | None) -> None:
        for name, (values, _) in columns.items():
            if values.dtype.kind not in "biuf":
                raise TypeError(f"FromInfo cannot sum {name!r}, which is not a number")
            if name not in self._columns:
                self._use([*self._columns, name], np.pad(self._table, ((0, 1), (0, 0))))
        if rows is None:
            self._add(columns, slots)
        else:  # to put a few rows back is quicker than to mask every column
            others = (~rows).nonzero()[0] if slots is None else slots[~rows]
            before = self._table.take(others, axis=1)
            self._add(columns, slots)
            self._table[:, others] = before

    def _add(self, columns: Columns, slots: Slots | None) -> None:
        for name, (values, given) in columns.items():
            column = self._columns[name]
            counted = values if given is None else np.where(given, values, 0)
            if slots is None and len(values) == self._size:
                column += counted
            else:
                column[slice(len(values)) if slots is None else slots] += counted

    def _take(self, slots: Slots) -> dict[str, Array]:
        taken = self._table.take(slots, axis=1)
        self._table[:, slots] = 0
        return dict(zip(self._columns, taken, strict=True))

    def _reserve(self, size: int) -> None:
        if size > self._size:
            self._use(self._columns, np.pad(self._table, ((0, 0), (0, size - self._size))))


class Lasts(Tallies):
    """Numbers or texts that replace each other."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, Any] = {}
        self._given: dict[str, Flags] = {}

    def state_dict(self) -> State:
        self._settle()
        return {
            name: (one.tolist(), self._given[name].copy()) for name, one in self._values.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._values, self._given, self._waiting, self._size = {}, {}, {}, 0
        for name, (values, given) in state.items():
            has_text = any(isinstance(value, str) for value in values)
            self._values[name] = np.array(values, object if has_text else float)
            self._given[name], self._size = given.copy(), len(given)

    def _apply(self, columns: Columns, slots: Slots | None, rows: Flags | None) -> None:
        for name, (values, given) in columns.items():
            if name not in self._values:
                self._values[name] = np.zeros(self._size)
                self._given[name] = np.zeros(self._size, bool)
            if values.dtype.kind not in "biuf":
                self._values[name] = self._values[name].astype(object, copy=False)
            counts = rows if given is None else given if rows is None else given & rows
            where: Any = slice(len(values)) if slots is None else slots
            if counts is not None:
                where = counts.nonzero()[0] if slots is None else slots[counts]
                values = values[counts]
            self._values[name][where], self._given[name][where] = values, True

    def _take(self, slots: Slots) -> dict[str, Array]:
        taken = {}
        for name, values in self._values.items():
            column, given = values[slots], self._given[name][slots]
            taken[name] = column if given.all() else np.ma.array(column, mask=~given)
            values[slots], self._given[name][slots] = 0, False
        return taken

    def _reserve(self, size: int) -> None:
        if size > self._size:
            for columns in (self._values, self._given):
                for name, column in columns.items():
                    columns[name] = np.append(column, np.zeros(size - self._size, column.dtype))
            self._size = size


def _needed(slots: Slots) -> int:
    """Return how long a column must be. `argmax` takes a fraction of the time of `max`."""
    return slots.item(slots.argmax()) + 1 if slots.size else 0
