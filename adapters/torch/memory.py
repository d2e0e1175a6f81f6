"""All that an exported pipeline remembers, as the columns of one tensor."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlbus.connectors.spaces.layout import bounds

_EXACT = 2**24  # float32 holds every integer up to this


def dtype_of(space: Any) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, space.dtype)).dtype


def fits_float32(space: Any) -> bool:
    """Say whether float32 holds every value of an array space exactly."""
    if space.dtype.kind == "f":
        return bool(space.dtype.itemsize <= 4)
    low, high = bounds(space)
    return bool((low.astype(float) >= -_EXACT).all() and (high.astype(float) <= _EXACT).all())


class Cell(NamedTuple):
    """Where one remembered value lies in the state."""

    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Cells:
    """Hands out cells. The first column says whether the row's episode has begun."""

    def __init__(self) -> None:
        self.width, self.dtype = 1, torch.float32

    def reserve(self, space: Any, *times: int) -> Cell:
        """Make room for a value of an array space, with these axes before its own."""
        cell = Cell(self.width, (*times, *space.shape), dtype_of(space))
        self.width += math.prod(cell.shape)
        self.dtype = self.dtype if fits_float32(space) else torch.float64
        return cell


class Memory:
    """One call's state: as it came in, and the cells that have been written since."""

    def __init__(self, state: Tensor) -> None:
        self._state = state
        self._written = {0: torch.ones_like(state[:, :1])}

    def read(self, cell: Cell, initial: Tensor | None = None) -> Tensor:
        """Return the cell's value. Where an episode begins it is `initial`, or else zeros."""
        columns = self._state[:, cell.start : cell.start + math.prod(cell.shape)]
        value = columns.reshape(self._state.shape[0], *cell.shape)
        if initial is not None:
            value = torch.where(self.begun(value), value, initial.to(value.dtype))
        return value.to(cell.dtype)

    def write(self, cell: Cell, value: Tensor) -> None:
        flat = value.to(cell.dtype).reshape(self._state.shape[0], math.prod(cell.shape))
        self._written[cell.start] = flat.to(self._state.dtype)

    def begun(self, beside: Tensor) -> Tensor:
        """Return which rows are past their episode's start, in a shape that broadcasts."""
        return (self._state[:, 0] != 0).reshape(-1, *[1] * (beside.ndim - 1))

    def state(self) -> Tensor:
        return torch.cat([self._written[start] for start in sorted(self._written)], dim=1)
