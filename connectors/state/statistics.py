"""Running means and variances that merge exactly."""

import math
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from rlbus import kernels
from rlbus.connectors import pickling
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.state.verdicts import refuse_where
from rlbus.events import EnvStep
from rlbus.kernels import compensated
from rlbus.kernels.compensated import Pairs
from rlbus.kernels.generic import Floats
from rlbus.utils import arrays
from rlbus.utils.types import Array, Flags, State


class Moments(NamedTuple):
    """The count, mean and summed squared deviations of some samples. Never changed in place."""

    samples: int
    mean: Floats
    squares: Floats

    def plus(self, other: "Moments") -> "Moments":
        if not other.samples or not self.samples:
            return other if other.samples else self
        count = self.samples + other.samples
        gap = other.mean - self.mean
        squares = self.squares + other.squares + gap * gap * (self.samples * other.samples / count)
        return Moments(count, self.mean + gap * (other.samples / count), np.maximum(squares, 0))

    def minus(self, part: "Moments") -> "Moments":
        """Return what must be added to `part` to give these."""
        count = self.samples - part.samples
        if not count or not part.samples:
            return self if count else NOTHING
        gap = (self.mean - part.mean) * (self.samples / count)
        between = gap * gap * (part.samples * count / self.samples)
        return Moments(count, part.mean + gap, self.squares - part.squares - between)

    def equals(self, other: "Moments") -> bool:
        return self.samples == other.samples and all(map(np.array_equal, self[1:], other[1:]))

    def to_data(self) -> dict[str, Any]:
        return {"count": self.samples, "mean": self.mean.copy(), "squares": self.squares.copy()}

    @staticmethod
    def from_data(data: Mapping[str, Any], owner: str) -> "Moments":
        count, mean, squares = data["count"], data["mean"], data["squares"]
        mean, squares = np.array(mean, np.float64), np.array(squares, np.float64)
        if not isinstance(count, int) or count < 0 or mean.ndim != 1 or mean.shape != squares.shape:
            raise ConnectorError(
                f"{owner}: expected a count and two vectors of one length, found {count!r}, "
                f"{mean.shape} and {squares.shape}"
            )
        if not (np.isfinite(mean).all() and np.isfinite(squares).all()):
            raise ConnectorError(f"{owner}: expected finite statistics, found NaN or infinity")
        return Moments(count, mean, squares) if count else NOTHING


NOTHING = Moments(0, np.zeros(1), np.zeros(1))  # broadcasts to any number of features


class RunningStats:
    """The mean and variance (float64, ddof 1) of rows of features.

    Keep one in a connector, made in `__init__`: it is then saved, shared with `frozen()` views and
    merged by `synchronize`. Update it only while the connector is `training`. It follows its rows
    to their device, where `update` and `normalize` bring nothing to the host. The rest does.

    >>> stats = RunningStats()
    >>> stats.update([[1.0], [3.0], [8.0]])
    >>> stats.count, stats.mean, stats.var
    (3, array([4.]), array([13.]))

    Args:
        concurrent: Whether pipelines on several threads update it. A step that fails then keeps
            its samples, as taking them back would take other threads' too.

    Attributes:
        concurrent: As given.
        lock: Held while it changes.
        mark: What `take_back` needs, as it is before a step.
    """

    def __init__(self, *, concurrent: bool = False) -> None:
        self.concurrent = concurrent
        self.lock = threading.RLock()
        self.mark: Moments | Pairs = NOTHING  # the statistics, where they were last updated
        self._moved: tuple[object, Any] = None, None  # some of those, and the same elsewhere
        self._shared = NOTHING  # the part that other pipelines have too
        self._loaded = NOTHING
        self._gathered = NOTHING  # the part that its workers have too, but nobody above it

    @property
    def moments(self) -> Moments:
        """The count, mean and summed squared deviations, on the host."""
        held = self.mark
        if isinstance(held, Moments):
            return held
        origin, moved = self._moved
        if origin is not held or not isinstance(moved, Moments):
            moved = Moments(*compensated.join(held))
            self._moved = held, (moved := moved if moved.samples else NOTHING)
        return moved

    @moments.setter
    def moments(self, moments: Moments) -> None:
        self.mark = moments

    @property
    def count(self) -> int:
        """How many rows it has taken."""
        return self.moments.samples

    @property
    def mean(self) -> Floats:
        """Each feature's mean."""
        return self.moments.mean.copy()

    @property
    def var(self) -> Floats:
        """Each feature's variance, or 0 until there are two rows."""
        count, _, squares = self.moments
        return squares / (count - 1) if count > 1 else np.zeros_like(squares)

    def update(self, rows: Array, left_out: Array = None) -> None:
        """Add a batch.

        Args:
            rows: `(rows, features)` numbers, in any library.
            left_out: A flag for each row that is not to count, such as `event.repeated`.

        Raises:
            ConnectorError: The shape does not fit, or a value is not finite. Nothing changes.
        """
        rows = self._checked(rows)
        left_out = None if left_out is None else np.asarray(arrays.to_host(left_out), bool)
        refusal = "RunningStats: expected finite values, found NaN or infinity"
        if not arrays.is_tensor(rows):
            if not self.absorb(rows, left_out):
                raise ConnectorError(refusal)
            return
        usable, xp = compensated.usable(rows), arrays.namespace(rows)
        refuse_where(~usable, lambda *place: refusal)
        kept = np.ones(rows.shape[0], bool) if left_out is None else ~left_out
        self.absorb_on_device(rows, arrays.like(kept, rows) & xp.all(usable))

    def normalize(
        self, rows: Array, demean: bool = True, destd: bool = True, clip: float | None = None
    ) -> Array:
        """Return `(rows - mean) / (deviation + 1e-6)` as float32, in the rows' own library.

        Args:
            rows: `(rows, features)` numbers.
            demean: Whether to subtract the mean.
            destd: Whether to divide by the deviation.
            clip: How far from 0 a result may be.

        Raises:
            ConnectorError: The shape does not fit.
        """
        limit, near = math.inf if clip is None else clip, self._checked(rows)
        if arrays.is_tensor(near):
            return compensated.normalize(self.beside(near), near, demean, destd, limit)
        return arrays.like(kernels.normalize(self.moments, near, demean, destd, limit), rows)

    def absorb(self, rows: Array, left_out: Flags | None) -> Moments | None:
        """Do `update` for NumPy rows that fit. Return the new moments, or `None` for no change."""
        with self.lock:
            moments = kernels.update_moments(self.moments, rows, left_out)
            self.mark = moments or self.mark
        return moments

    def absorb_on_device(self, rows: Array, kept: Array) -> None:
        """Do `update` for the rows of a tensor that a mask on its device keeps, with no check."""
        with self.lock:
            self.mark = compensated.update(self.beside(rows), rows, kept)

    def beside(self, rows: Array) -> Pairs:
        """Return the statistics on the device of these rows."""
        held = self.mark
        origin, moved = self._moved
        for known in (held, moved if origin is held else None):
            if isinstance(known, Pairs) and arrays.alike(known.high, rows):
                return known
        self._moved = held, (moved := compensated.split(self.moments, rows))
        return moved

    def check_width(self, features: int, owner: str) -> None:
        """Raise `ConnectorError` if it has samples of another number of features."""
        held = self.mark
        width = held.high.shape[1] if isinstance(held, Pairs) else held.samples and len(held.mean)
        if width and width != features:
            raise ConnectorError(
                f"{owner}: its statistics are of {width} values a row, found {features}"
            )

    def take_back(self, mark: Moments | Pairs, event: EnvStep) -> None:
        """Forget a step that failed, unless other threads' samples would go with it."""
        if not self.concurrent:
            self.mark = mark

    def take_new(self, known: Moments = NOTHING) -> Moments:
        """Return the samples that it has not passed on yet, and count them as shared.

        If this is a copy of a pipeline that holds `known`, what it was copied with is not new.
        """
        with self.lock:
            copied = known.samples > self._shared.samples and known.equals(self._loaded)
            new = self.moments.minus(known if copied else self._shared)
            new = new.plus(self._gathered)
            self._shared, self._loaded, self._gathered = self.moments, NOTHING, NOTHING
            return new

    def merge(self, new: Moments) -> Moments:
        """Add what workers have seen, and return the pooled statistics, for them to `adopt`."""
        with self.lock:
            self._gathered = self.take_new().plus(new)
            self.moments = self._shared = self.moments.plus(new)
            return self._shared

    def may_work_for(self, local: Self) -> bool:
        """Tell whether it is known which of its samples `local` lacks, once it has merged some."""
        with self.lock:
            if self._shared.equals(local._shared):
                self._gathered = NOTHING
            return not self._gathered.samples

    def adopt(self, pooled: Moments) -> None:
        """Take on the pooled statistics, keeping any samples that have not been shared yet."""
        with self.lock:
            self.moments = pooled.plus(self.moments.minus(self._shared))
            self._shared, self._loaded = pooled, NOTHING

    def state_dict(self) -> State:
        """Return the statistics, and how much of them other pipelines have."""
        with self.lock:
            return {**self.moments.to_data(), "shared": self._shared.to_data()}

    def load_state_dict(self, state: Mapping[str, Any], owner: str = "RunningStats") -> None:
        """Take back what `state_dict` gave, or raise a `ConnectorError` that names `owner`."""
        moments, shared = Moments.from_data(state, owner), Moments.from_data(state["shared"], owner)
        if (moments.squares < 0).any():
            raise ConnectorError(f"{owner}: expected variances of 0 or more, found a negative one")
        with self.lock:
            self.moments, self._shared, self._loaded = moments, shared, moments
            self._gathered = NOTHING

    def __reduce__(self) -> tuple[Any, ...]:
        data = {**self.state_dict(), "concurrent": self.concurrent}
        return pickling.reduced(self, pickling.stamped(data))

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        pickling.format_of(state)
        RunningStats.__init__(self, concurrent=state.get("concurrent", False))
        self.load_state_dict(state)

    def _checked(self, rows: Array) -> Array:
        """Return the rows as a NumPy array, unless they are on a device."""
        if (view := arrays.host_view(rows)) is not None or not arrays.is_tensor(rows):
            rows = np.asarray(rows if view is None else view)
            rows = rows if rows.dtype == np.float32 else rows.astype(np.float64, copy=False)
        if rows.ndim != 2:
            raise ConnectorError(
                f"RunningStats: expected (rows, features), found {tuple(rows.shape)}"
            )
        self.check_width(rows.shape[1], "RunningStats")
        return arrays.detach(rows)
