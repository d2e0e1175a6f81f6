"""The per-slot history under every connector that looks back."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlbus.connectors.errors import ConnectorError
from rlbus.events import EnvStep
from rlbus.utils.trees import leaves, map_leaves


class _Track:
    """One leaf's buffer, laid out `(slots, outer, depth, inner)` so that it is the output."""

    def __init__(self, blank: NDArray[Any], depth: int, axis: int | None) -> None:
        shape = blank.shape
        split = 0 if axis is None or not shape else axis % len(shape)
        outer, self.inner = math.prod(shape[:split]), math.prod(shape[split:])
        self.value_shape = shape
        self.frame_shape = (-1, outer, self.inner)
        self.window_shape = (-1, depth, *shape)
        if axis is not None and shape:
            self.window_shape = (-1, *shape[:split], depth * shape[split], *shape[split + 1 :])
        self.blank = blank.reshape(outer, 1, self.inner)
        self.use(np.empty((0, outer, depth, self.inner), blank.dtype))

    def use(self, buffer: NDArray[Any]) -> None:
        self.buffer = buffer
        flat = buffer.reshape(-1)
        self._older, self._newer = flat[: max(flat.size - self.inner, 0)], flat[self.inner :]
        self._window = buffer.reshape(len(buffer), *self.window_shape[1:])
        self.newest = buffer[:, :, -1].reshape(len(buffer), *self.value_shape)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.use(self.buffer)  # copying parted the views from their buffer

    def resize(self, size: int) -> None:
        buffer = np.empty((size, *self.buffer.shape[1:]), self.buffer.dtype)
        kept = min(size, len(self.buffer))
        buffer[:kept] = self.buffer[:kept]
        buffer[kept:] = self.blank
        self.use(buffer)

    def push(self, values: Any, slots: Any, fresh: Any, repeat_first: bool) -> Any:
        if slots is not None:
            rows = self.buffer[slots]
            rows[:, :, :-1] = rows[:, :, 1:]
            if fresh is not None:
                rows[fresh] = self._padding(values, fresh, repeat_first)
            rows[:, :, -1] = values.reshape(self.frame_shape)
            self.buffer[slots] = rows
            return rows.reshape(self.window_shape)
        # One flat move shifts every slot. What spills into a neighbour lands on its newest frame.
        self._older[...] = self._newer
        if fresh is not None:
            self.buffer[fresh] = self._padding(values, fresh, repeat_first)
        self.newest[...] = values
        return self._window.copy()

    def _padding(self, values: Any, fresh: Any, repeat_first: bool) -> Any:
        return values[fresh].reshape(self.frame_shape)[:, :, None] if repeat_first else self.blank


class History:
    """The last `depth` values of each slot, oldest first. It never crosses an episode start.

    Keep one as an attribute of a connector, made in `setup`: saving, resuming, `frozen()` and
    serving then take care of it. `blank` is one value (an array, or dicts and tuples of them). It
    gives the shape and dtype, and pads before the start unless `repeat_first` is set. The values
    of a window lie on a new axis after the rows, or are joined on their own `axis`.

    >>> history = History(np.float32(0), depth=3)
    >>> _ = history.push(np.array([1.0]), EnvStep.start(np.zeros(1)))
    >>> history.push(np.array([2.0]), EnvStep(obs=np.zeros(1), reward=[0]))
    array([[0., 1., 2.]], dtype=float32)
    """

    def __init__(
        self,
        blank: Any,
        depth: int,
        *,
        axis: int | None = None,
        repeat_first: bool = False,
        owner: str = "History",
    ) -> None:
        self.depth = depth
        self._settings = blank, depth, axis, repeat_first, owner
        self._owner = owner
        self._repeat_first = repeat_first
        self._tracks = map_leaves(lambda leaf: _Track(np.asarray(leaf), depth, axis), blank)
        self.mark = 0
        """What `take_back` needs, as it is before a step: the number of pushes."""
        self._pushed: Any = None  # the slots of the last push
        self._size = 0  # the buffers may be longer, so that growing slot by slot stays linear
        self._waiting = np.zeros(0, bool)  # slots whose next row begins an episode
        self._settled = False  # no slot is waiting, and the buffers are exactly `_size` long

    def push(self, values: Any, event: EnvStep) -> Any:
        """Add a value for each of the event's rows, and return those slots' windows as copies."""
        slots, first = event.slots, event.first
        if self._settled and slots is None and len(first) == self._size:
            fresh = first.nonzero()[0] if 1 in first.tobytes() else None
        else:
            slots, fresh = self._admit(event)
        if 1 in event.terminated.tobytes() or 1 in event.truncated.tobytes():
            self._wait(event, (event.terminated | event.truncated) > first)
        windows = map_leaves(
            lambda track, leaf: track.push(leaf, slots, fresh, self._repeat_first),
            self._tracks,
            values,
        )
        self.mark, self._pushed = self.mark + 1, slots
        return windows

    def latest(self, event: EnvStep) -> Any:
        """Return each row's newest value, or the blank one where an episode begins."""
        slots = self._reach(event.slots, len(event.first))
        fresh = event.first | self._waiting[slots]

        def read(track: _Track) -> NDArray[Any]:
            values: NDArray[Any] = track.newest[slots]
            values[fresh] = track.blank.reshape(track.value_shape)
            return values

        return map_leaves(read, self._tracks)

    def replace_latest(self, values: Any, slots: Any = None) -> None:
        """Overwrite the newest value of these slots."""

        def write(track: _Track, leaf: Any) -> None:
            rows = self._reach(slots, len(leaf))  # first, as it may replace the buffer
            track.newest[rows] = leaf

        map_leaves(write, self._tracks, values)

    def emptied(self) -> "History":
        """Return a history like this one that has seen nothing."""
        blank, depth, axis, repeat_first, owner = self._settings
        return History(blank, depth, axis=axis, repeat_first=repeat_first, owner=owner)

    def state_dict(self) -> dict[str, Any]:
        size = self._size
        buffers = [track.buffer[:size].copy() for track in leaves(self._tracks)]
        return {"buffers": buffers, "waiting": self._waiting[:size].copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        tracks, waiting = list(leaves(self._tracks)), np.array(state["waiting"], bool)
        expected = [((len(waiting), *t.buffer.shape[1:]), t.buffer.dtype.name) for t in tracks]
        found = [(buffer.shape, buffer.dtype.name) for buffer in state["buffers"]]
        if found != expected:
            raise ConnectorError(f"{self._owner}: expected history {expected}, found {found}")
        for track, buffer in zip(tracks, state["buffers"], strict=True):
            track.use(np.array(buffer, order="C"))
        self._size, self._waiting, self._settled = len(waiting), waiting, False

    def _admit(self, event: EnvStep) -> tuple[Any, Any]:
        """Make room for the event's slots. Return them, and the rows that begin an episode."""
        slots, first = event.slots, event.first
        rows = len(first)
        if slots is None:
            if rows != self._size:
                # Only the start of episodes can change the number of rows.
                if self._size and not (first[self._size :] if rows > self._size else first).all():
                    raise ConnectorError(
                        f"{self._owner}: expected {self._size} rows, found {rows}; give `slots` "
                        "for a step of some slots, and begin a new slot with a `first` row"
                    )
                self._size = rows
            if len(self._waiting) != rows:
                self._resize(rows)
            fresh = (first | self._waiting).nonzero()[0]
            self._waiting.fill(False)
            self._settled = True
            return None, fresh
        self._reach(slots, rows)
        self._size = max(self._size, int(slots.max(initial=-1)) + 1)
        fresh = (first | self._waiting[slots]).nonzero()[0]
        self._waiting[slots] = False
        return slots, fresh

    def _reach(self, slots: Any, rows: int) -> Any:
        """Return the slots as an array, with the buffers long enough for them."""
        if slots is None:
            slots = np.arange(rows)
        needed = int(slots.max(initial=-1)) + 1
        if needed > len(self._waiting):
            self._resize(max(needed, 2 * len(self._waiting)))
        return slots

    def _resize(self, size: int) -> None:
        for track in leaves(self._tracks):
            track.resize(size)
        extra = np.ones(max(size - len(self._waiting), 0), bool)
        self._waiting = np.concatenate([self._waiting[:size], extra])
        self._settled = False

    def _wait(self, event: EnvStep, rows: Any) -> None:
        slots = rows.nonzero()[0] if event.slots is None else event.slots[rows]
        self._waiting[slots] = True
        self._settled = False

    def take_back(self, mark: int, event: EnvStep) -> None:
        """Forget a step that failed, but not that episodes began or ended on it."""
        self._reach(event.slots, len(event.first))
        if self.mark != mark:
            self.mark, slots = mark, self._reach(self._pushed, self._size)
            for track in leaves(self._tracks):
                # The oldest frame is lost, and the next push would have dropped it.
                track.buffer[slots, :, 1:] = track.buffer[slots, :, :-1]
        self._wait(event, event.first | event.terminated | event.truncated)
