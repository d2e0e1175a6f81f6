"""Checking a batch against its space by shapes alone, which compiled code knows."""

from typing import Any

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pure.form import PureCall
from rlbus.connectors.spaces.layout import Layout, bounds
from rlbus.utils.types import Array, Tree

_EXACT = 2**24  # float32 holds every integer up to this


def checked_leaves(layout: Layout, batch: Tree) -> list[Array]:
    """Return the batch's leaves, unless one is not rows of its space's shape."""
    leaves = layout.split(batch)
    for index, (leaf, space) in enumerate(zip(leaves, layout.leaves, strict=True)):
        if not hasattr(leaf, "shape"):
            raise ConnectorError(
                f"{layout.name(index)}: expected an array, found {type(leaf).__name__}"
            )
        if leaf.ndim == 0 or tuple(leaf.shape[1:]) != space.shape:
            raise ConnectorError(
                f"{layout.name(index)}: expected rows of {space.shape}, "
                f"found shape {tuple(leaf.shape)}"
            )
    return leaves


def fits_float32(space: Any) -> bool:
    """Say whether float32 holds every value of an array space exactly."""
    if space.dtype.kind == "f":
        return bool(space.dtype.itemsize <= 4)
    low, high = bounds(space)
    return bool((low.astype(float) >= -_EXACT).all() and (high.astype(float) <= _EXACT).all())


class Fitter:
    """Gives a batch's leaves in the dtypes of their spaces."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout.require_arrays()
        self._dtypes = [leaf.dtype.name for leaf in layout.leaves]

    def __call__(self, call: PureCall, batch: Tree) -> list[Array]:
        leaves = checked_leaves(self.layout, batch)
        return [call.cast(leaf, dtype) for leaf, dtype in zip(leaves, self._dtypes, strict=True)]
