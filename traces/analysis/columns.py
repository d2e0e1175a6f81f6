"""Rows of a table, turned into columns a few at a time.

They are then still in the processor's cache, and floats take a quarter of the memory.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from rlbus.traces.analysis.tables import Row

_ROWS = 256


class Block(NamedTuple):
    """Some rows in a row. A column is an array if it is all floats, and otherwise a list."""

    shapes: list[tuple[str, ...]]
    """The keys of each row."""
    columns: dict[str, Any]


class Columns:
    """Takes rows in turn. `check` is shown all their keys so far, and may refuse so many."""

    def __init__(self, check: Callable[[Collection[str]], None]) -> None:
        self._check = check
        self._keys: set[str] = set()
        self._rows: list[Row] = []
        self._blocks: list[Block] = []

    def append(self, row: Row) -> None:
        self._rows.append(row)
        if len(self._rows) == _ROWS:
            self._turn()

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        """Yield these rows. No more may be appended afterwards."""
        if self._rows:
            self._turn()
        for at in range(start - start % _ROWS, stop, _ROWS):
            shapes, columns = self._blocks[at // _ROWS]
            own = slice(max(start - at, 0), stop - at)
            yield Block(shapes[own], {key: column[own] for key, column in columns.items()})

    def _turn(self) -> None:
        rows, self._rows = self._rows, []
        shapes = [keys for keys, same in groupby(rows, tuple) for _ in same]
        self._keys.update(keys := keys_of(shapes))
        self._check(self._keys)
        self._blocks.append(Block(shapes, {key: _column(rows, key) for key in keys}))


def keys_of(shapes: Iterable[tuple[str, ...]]) -> Collection[str]:
    """Return every key, in the order of their first rows. Most rows have those of the last."""
    return dict.fromkeys(chain.from_iterable(keys for keys, _ in groupby(shapes)))


def joined(blocks: Sequence[Block], key: str) -> Any:
    """Return one column of them all, with NaN where a row lacks the key."""
    parts = [
        columns[key] if key in columns else np.full(len(shapes), math.nan)
        for shapes, columns in blocks
    ]
    if list not in map(type, parts):
        return np.concatenate(parts)
    return list(chain.from_iterable(one if type(one) is list else one.tolist() for one in parts))


def _column(rows: list[Row], key: str) -> Any:
    values = [row.get(key, math.nan) for row in rows]
    return np.array(values, float) if set(map(type, values)) == {float} else values
