"""The frames of one leaf of a `History`, on the host or on a device."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlbus import kernels
from rlbus.connectors.errors import ConnectorError
from rlbus.utils import arrays
from rlbus.utils.types import Array, Flags, Slots


class Track:
    """`frames` is `(slots, outer, depth, inner)`, a ring along the depth that begins at `oldest`.

    They lie where the last values came from. Those of a torch tensor on the CPU are NumPy's.
    """

    def __init__(self, blank: NDArray[Any], depth: int, axis: int | None, repeat: bool) -> None:
        shape = blank.shape
        split = 0 if axis is None or not shape else axis % len(shape)
        outer, inner = math.prod(shape[:split]), math.prod(shape[split:])
        self.dtype, self._shape, self._depth, self._repeats = blank.dtype, shape, depth, repeat
        self._window_shape = (depth, *shape)
        if axis is not None and shape:
            self._window_shape = (*shape[:split], depth * shape[split], *shape[split + 1 :])
        self._host_blank = blank.reshape(outer, 1, inner).copy()
        self.use(np.empty((0, outer, depth, inner), blank.dtype))

    def use(self, frames: Array) -> None:
        """Take these frames, oldest first."""
        self.frames, self._oldest = frames, 0
        self._blank = arrays.like(self._host_blank, frames)
        self._example: Array = None  # of the values, if they are tensors

    def on_host(self) -> NDArray[Any]:
        """Return a copy of the frames, oldest first."""
        return np.array(np.roll(arrays.to_host(self.frames), -self._oldest, axis=2), self.dtype)

    def resize(self, size: int) -> None:
        kept = self.frames[: min(size, self.frames.shape[0]), ...]
        shape = (size - kept.shape[0], *kept.shape[1:])
        self.frames = arrays.concat([kept, arrays.namespace(kept).broadcast_to(self._blank, shape)])

    def push(self, values: Array, slots: Slots | None, fresh: Flags) -> Array:
        """Add a value for each row, and return the rows' windows."""
        is_plain = type(values) is np.ndarray and self._example is None
        if not (is_plain and values.dtype == self.dtype and values.shape[1:] == self._shape):
            self._follow(values)
            values = self._fitted(values, len(fresh))
        self.frames, self._oldest, windows = kernels.push_frame(
            self.frames, self._oldest, values, slots, fresh, None if self._repeats else self._blank
        )
        if self._example is None:
            return windows.reshape(len(fresh), *self._window_shape)
        return self._as_given(arrays.reshape(windows, (len(fresh), *self._window_shape)))

    def gather(self, values: Array, first: Flags, rows: Slots) -> Array:
        """Return the windows of some rows of consecutive steps. Its own frames stay as they are."""
        frames = arrays.reshape(values, (len(first), *self._host_blank.shape))
        blank = None if self._repeats else arrays.like(self._host_blank, values)
        windows = kernels.gather_frames(frames, first, rows, self._depth, blank)
        return arrays.reshape(windows, (len(rows), *self._window_shape))

    def latest(self, slots: Slots, fresh: Flags) -> Array:
        newest = arrays.take(self.frames[:, :, self._oldest - 1, :], slots)
        if kernels.any_set(fresh):
            newest = arrays.where_rows(fresh, self._blank[:, 0, :], newest)
        return self._as_given(arrays.reshape(newest, (len(slots), *self._shape)))

    def replace_latest(self, values: Array, slots: Slots) -> None:
        _, outer, _, inner = self.frames.shape
        newest = arrays.reshape(self._fitted(values, len(slots)), (len(slots), outer, inner))
        if arrays.is_tensor(self.frames):  # these are never turned, so the newest come last
            newest = arrays.with_rows(self.frames[:, :, -1, :], slots, newest)
            self.frames = arrays.concat([self.frames[:, :, :-1, :], newest[:, :, None, :]], axis=2)
        else:
            self.frames[slots, :, self._oldest - 1] = newest

    def take_back(self, slots: Slots) -> None:
        """Undo a push. The oldest frame stays lost, and the next push would have dropped it."""
        if self._oldest:
            self.frames, self._oldest = self.on_host(), 0
        rows = arrays.take(self.frames, slots)
        rows = arrays.concat([rows[:, :, :1, :], rows[:, :, :-1, :]], axis=2)
        self.frames = arrays.put_rows(self.frames, slots, rows)

    def _follow(self, values: Array) -> None:
        if arrays.alike(values, self._example):
            return
        example = arrays.like(np.zeros(0, bool), values) if arrays.is_tensor(values) else None
        self.use(arrays.like(self.on_host(), example if arrays.is_on_device(example) else None))
        self._example = example

    def _fitted(self, values: Array, rows: int) -> Array:
        """Return the values where the frames lie, in their dtype and with a row for each slot."""
        values = arrays.beside("History", values, self.frames)
        if self.dtype.kind in "US" and (values.astype(self.dtype) != values).any():
            raise ConnectorError(
                f"History: text would be cut to fit {self.dtype}; give it a longer blank"
            )
        values = arrays.astype(values, self.dtype)
        if tuple(values.shape) != (rows, *self._shape):
            values = arrays.namespace(values).broadcast_to(values, (rows, *self._shape))
        return values

    def _as_given(self, values: Array) -> Array:
        return values if self._example is None else arrays.like(values, self._example)
