"""What `History` is to a hook, for a pure form."""

from collections.abc import Iterable
from typing import Any

from gymnasium import Space

from rlbus.connectors.pure.form import PureCall
from rlbus.connectors.spaces.derived import repeated
from rlbus.utils.types import Array


class Window:
    """The last `depth` values of an array space, oldest first. The form declares its `memory_of`.

    They are joined on one of their own axes, or for `None` on a new one after the rows.
    """

    def __init__(
        self, name: str, leaf: Any, depth: int, axis: int | None = None, repeat_first: bool = False
    ) -> None:
        self.name, self.depth, self.repeat_first = name, depth, repeat_first
        self.axis = axis % len(leaf.shape) if axis is not None and leaf.shape else None
        self.leaf = leaf

    def push(self, call: PureCall, values: Array) -> Array:
        """Add a value for each row, and return the rows' windows."""
        xp, axis = call.xp, 1 + (self.axis or 0)
        newest = values[:, None, ...] if self.axis is None else values
        if self.depth == 1:
            return newest
        # All of a window is kept, so that a compiler sees one array in the state and the output.
        later = (*[slice(None)] * axis, slice(newest.shape[axis], None), ...)
        before = call.memory[self.name][later]
        if self.repeat_first:
            padding = xp.concat([newest] * (self.depth - 1), axis=axis)
            before = call.where(call.first, padding, before)
        window = call.memory[self.name] = xp.concat([before, newest], axis=axis)
        return window


def memory_of(windows: Iterable[Window]) -> dict[str, Space[Any]]:
    """Return the room that these need."""
    return {w.name: repeated(w.name, w.leaf, w.depth, w.axis) for w in windows if w.depth > 1}
