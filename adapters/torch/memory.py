"""All that an exported pipeline remembers, as the columns of one tensor."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rlbus.connectors.pure.batches import fits_float32
from rlbus.connectors.pure.chain import ByStage


class _Cell(NamedTuple):
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Columns:
    """Where each remembered value lies. The first column says whether the episode has begun."""

    def __init__(self, spaces: ByStage) -> None:
        self.width, self.dtype = 1, torch.float32
        self._cells: dict[str, dict[str, _Cell]] = {label: {} for label in spaces}
        for label, named in spaces.items():
            for name, space in named.items():
                dtype = getattr(torch, space.dtype.name)
                self._cells[label][name] = _Cell(self.width, space.shape, dtype)
                self.width += math.prod(space.shape)
                self.dtype = self.dtype if fits_float32(space) else torch.float64

    def read(self, state: Tensor) -> ByStage:
        if state.ndim != 2 or state.shape[1] != self.width:
            raise ValueError(
                f"expected a state of shape (rows, {self.width}), found {tuple(state.shape)}; "
                "begin with initial_state(rows)"
            )
        return {
            label: {name: _value(state, cell) for name, cell in cells.items()}
            for label, cells in self._cells.items()
        }

    def written(self, memory: ByStage, before: Tensor) -> Tensor:
        """Return the state that follows `before`, and holds this memory."""
        columns = [
            memory[label][name].reshape(before.shape[0], math.prod(cell.shape)).to(before.dtype)
            for label, cells in self._cells.items()
            for name, cell in cells.items()
        ]
        return torch.cat([torch.ones_like(before[:, :1]), *columns], dim=1)


def _value(state: Tensor, cell: _Cell) -> Tensor:
    columns = state[:, cell.start : cell.start + math.prod(cell.shape)]
    return columns.reshape(state.shape[0], *cell.shape).to(cell.dtype)
