"""The per-slot history under every connector that looks back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlbus import kernels
from rlbus.connectors import pickling
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.state.track import Track
from rlbus.events import EnvStep
from rlbus.utils import arrays
from rlbus.utils.trees import count_rows, leaves, map_leaves, tensor_in
from rlbus.utils.types import Array, Flags, Slots, State, Tree


class History:
    """The last `depth` values of each slot, oldest first. It never crosses an episode start.

    Keep one in a connector, made in `setup`: saving, resuming, `frozen()` and serving then take
    care of it. While the observations are tensors, values that are tensors stay on their device.

    >>> history = History(np.float32(0), depth=3)
    >>> _ = history.push(np.array([1.0]), EnvStep.start(np.zeros(1)))
    >>> history.push(np.array([2.0]), EnvStep(obs=np.zeros(1), reward=[0]))
    array([[0., 1., 2.]], dtype=float32)

    Args:
        blank: One value: an array, or dicts and tuples of them. It gives the shapes and dtypes,
            and pads the time before an episode's start.
        depth: How many values a window holds.
        axis: The values' own axis on which a window joins them. By default they lie on a new
            axis, after the rows.
        repeat_first: Whether to pad with the episode's first value in place of `blank`.
        owner: The name that errors begin with.

    Attributes:
        depth: As given.
        mark: What `take_back` needs, as it is before a step.
    """

    def __init__(
        self,
        blank: Tree,
        depth: int,
        *,
        axis: int | None = None,
        repeat_first: bool = False,
        owner: str = "History",
    ) -> None:
        self.depth = depth
        self.mark = 0  # the number of pushes
        self._settings = blank, depth, axis, repeat_first, owner
        self._owner = owner
        self._tracks = map_leaves(
            lambda leaf: Track(np.asarray(arrays.to_host(leaf)), depth, axis, repeat_first), blank
        )
        self._pushed: Slots | None = None  # the slots of the last push
        self._size = 0  # the tracks may be longer, so that growing slot by slot stays linear
        self._waiting = np.zeros(0, bool)  # the slots whose next row begins an episode

    def push(self, values: Tree, event: EnvStep) -> Tree:
        """Add a value for each of the event's rows, and return those slots' windows as copies.

        Raises:
            ConnectorError: The number of rows has changed in the middle of the episodes.
        """
        slots, flags = event.slots, (event.terminated, event.truncated, event.first)
        if slots is None:
            if not len(event.first) == self._size == len(self._waiting):
                self._admit_all(event.first)
            self._waiting, fresh = kernels.advance_slots(self._waiting, *flags)
        else:
            self._size = max(self._size, self._reach(slots))
            self._waiting[slots], fresh = kernels.advance_slots(self._waiting[slots], *flags)
        if type(values) is np.ndarray and type(self._tracks) is Track:
            windows = self._tracks.push(values, slots, fresh)
        else:
            if tensor_in(event.obs) is None:
                values = map_leaves(arrays.to_host, values)
            windows = map_leaves(
                lambda one, leaf: one.push(leaf, slots, fresh), self._tracks, values
            )
        self.mark, self._pushed = self.mark + 1, slots
        return windows

    def windows_in(self, values: Tree, first: Flags, rows: Slots) -> Tree:
        """Return the windows that `push` would give for some rows of consecutive steps.

        Args:
            values: A row for each step, of one episode after another.
            first: The rows that begin an episode.
            rows: The rows whose windows are wanted.
        """
        return map_leaves(lambda track, leaf: track.gather(leaf, first, rows), self._tracks, values)

    def latest(self, event: EnvStep) -> Tree:
        """Return each row's newest value, or the blank one where an episode begins.

        They are of the kind that was last pushed: NumPy's before any push, and after a restore.
        """
        slots = self._slots(event.slots, len(event.first))
        fresh = event.first | self._waiting[slots]
        return map_leaves(lambda track: track.latest(slots, fresh), self._tracks)

    def replace_latest(self, values: Tree, slots: Array = None) -> None:
        """Overwrite the newest value of these slots, or of all."""
        rows = self._slots(slots, count_rows(values))
        map_leaves(lambda track, leaf: track.replace_latest(leaf, rows), self._tracks, values)

    def take_back(self, mark: int, event: EnvStep) -> None:
        """Forget a step that failed, but not that episodes began or ended on it."""
        slots = self._slots(event.slots, len(event.first))
        if self.mark != mark:
            self.mark = mark
            for track in leaves(self._tracks):
                track.take_back(self._slots(self._pushed, self._size))
        self._waiting[slots[event.first | event.terminated | event.truncated]] = True

    def emptied(self) -> "History":
        """Return a history like this one that has seen nothing."""
        blank, depth, axis, repeat_first, owner = self._settings
        return History(blank, depth, axis=axis, repeat_first=repeat_first, owner=owner)

    def state_dict(self) -> State:
        """Return every slot's values, in NumPy arrays."""
        buffers = [track.on_host()[: self._size] for track in leaves(self._tracks)]
        return {"buffers": buffers, "waiting": self._waiting[: self._size].copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave.

        Raises:
            ConnectorError: It is of other shapes or dtypes. Nothing changes.
        """
        tracks, waiting = list(leaves(self._tracks)), np.array(state["waiting"], bool)
        expected = [((len(waiting), *t.frames.shape[1:]), t.dtype.name) for t in tracks]
        found = [(buffer.shape, buffer.dtype.name) for buffer in state["buffers"]]
        if found != expected:
            raise ConnectorError(f"{self._owner}: expected history {expected}, found {found}")
        for track, buffer in zip(tracks, state["buffers"], strict=True):
            track.use(np.array(buffer, order="C"))
        self._size, self._waiting = len(waiting), waiting

    def __reduce__(self) -> tuple[Any, ...]:
        data = {"settings": self._settings, **self.state_dict()}
        return pickling.reduced(self, pickling.stamped(data))

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickling.upgrade_history(state)
        blank, depth, axis, repeat_first, owner = state["settings"]
        History.__init__(self, blank, depth, axis=axis, repeat_first=repeat_first, owner=owner)
        self.load_state_dict(state)

    def _admit_all(self, first: Flags) -> None:
        """Have exactly a slot for each row. Only the start of episodes can change their number."""
        rows, size = len(first), self._size
        if size not in (0, rows) and not (first[size:] if rows > size else first).all():
            raise ConnectorError(
                f"{self._owner}: expected {size} rows, found {rows}; give `slots` "
                "for a step of some slots, and begin a new slot with a `first` row"
            )
        self._resize(rows)
        self._size = rows

    def _slots(self, slots: Array, rows: int) -> Slots:
        array: Slots = np.arange(rows) if slots is None else np.asarray(arrays.to_host(slots))
        self._reach(array)
        return array

    def _reach(self, slots: Slots) -> int:
        """Make the tracks long enough for these slots, and return how long that is."""
        needed = slots.item(slots.argmax()) + 1 if slots.size else 0
        if needed > len(self._waiting):
            self._resize(max(needed, 2 * len(self._waiting)))
        return needed

    def _resize(self, size: int) -> None:
        for track in leaves(self._tracks):
            track.resize(size)
        extra = np.ones(max(size - len(self._waiting), 0), bool)
        self._waiting = np.concatenate([self._waiting[:size], extra])
