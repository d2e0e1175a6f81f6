"""The latest row of each slot, when rows come for some slots at a time."""

from typing import Any

import numpy as np

from rlbus.utils import arrays
from rlbus.utils.trees import is_batch, map_leaves, take_rows, with_rows
from rlbus.utils.types import Flags, Slots, Tree


class Latest:
    """Keeps the batches that it is given, and joins them only when asked. Nobody may edit them."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._whole: Tree = None
        self._is_own = False
        self._newer: tuple[Slots, Tree] | None = None

    def put(self, rows: Tree, slots: Slots | None = None) -> None:
        if slots is None:
            self._whole, self._is_own, self._newer = rows, False, None
        elif self._whole is None:  # the other slots hold filler
            self._whole = take_rows(rows, np.zeros(self._size, np.intp))
            self._is_own, self._newer = True, (slots, rows)
        else:
            self.whole()
            self._newer = slots, rows

    def whole(self) -> Tree:
        """Return a batch of every slot, or `None`. The next `put` of some slots may change it."""
        if self._newer is not None:
            (slots, rows), self._newer = self._newer, None
            if not self._is_own:
                self._whole, self._is_own = with_rows(self._whole, slots, rows), True
            else:
                self._whole = map_leaves(
                    lambda leaf, new: _put(leaf, slots, new), self._whole, rows, branch=is_batch
                )
        return self._whole


class Pending:
    """Each slot's action, and the policy's, from `act` until that slot's step."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._both: tuple[Tree, Tree] = None, None  # while every call has all slots
        self._by_slot = Latest(size)
        self._acted: Flags | None = None

    def keep(self, sent: Tree, chosen: Tree, slots: Slots | None) -> None:
        if slots is None:
            self._both, self._acted = (sent, chosen), None
        else:
            self._part()[slots] = True
            self._by_slot.put((sent, chosen), slots)

    def take(self, slots: Slots | None, first: Flags) -> tuple[Tree, Tree]:
        """Return these rows' actions, or `None` unless every transition has one."""
        if slots is None and self._acted is None:
            both, self._both = self._both, (None, None)
            return both
        rows = np.arange(self._size) if slots is None else slots
        acted = self._part()
        is_known = acted[rows].any() and (acted[rows] | first).all()
        acted[rows] = False
        sent, chosen = take_rows(self._by_slot.whole(), rows) if is_known else (None, None)
        return sent, chosen

    def forget(self, slots: Slots | None) -> None:
        if slots is None:
            self._both, self._acted = (None, None), None
        elif self._acted is not None or self._both[0] is not None:
            self._part()[slots] = False

    def _part(self) -> Flags:
        if self._acted is None:
            self._acted = np.full(self._size, self._both[0] is not None)
            self._by_slot.put(None if self._both[0] is None else self._both)
            self._both = None, None
        return self._acted


def _put(leaf: Any, slots: Slots, new: Any) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.dtype == getattr(new, "dtype", None):
        return arrays.put_rows(leaf, slots, new)
    return with_rows(leaf, slots, new)
