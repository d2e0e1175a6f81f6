"""Running means and variances that merge exactly."""

import functools
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlbus.connectors.errors import ConnectorError
from rlbus.events import EnvStep

Floats = NDArray[np.float64]

EPSILON = 1e-6
_EPSILON = np.array(EPSILON)  # NumPy takes longer to convert a Python float than to add it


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

    def divisor(self) -> Floats:
        """Return the deviation (ddof 1) plus `EPSILON`."""
        divisor: Floats = self.squares * (1 / (self.samples - 1) if self.samples > 1 else 0.0)
        np.sqrt(divisor, divisor)
        divisor += _EPSILON
        return divisor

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


@functools.lru_cache(maxsize=64)
def _ones(rows: int) -> Floats:
    return np.ones(rows)


class RunningStats:
    """The mean and variance (float64, ddof 1) of rows of features.

    Keep one as an attribute of a connector, made in `__init__`: it is then saved, shared with
    `frozen()` views and merged by `synchronize`. Update it only while the connector is `training`.

    >>> stats = RunningStats()
    >>> stats.update([[1.0], [3.0], [8.0]])
    >>> stats.count, stats.mean, stats.var
    (3, array([4.]), array([13.]))
    """

    def __init__(self, *, concurrent: bool = False) -> None:
        self.concurrent = concurrent
        self.moments = NOTHING
        self.lock = threading.RLock()
        self._shared = NOTHING  # the part of `moments` that other pipelines have too
        self._loaded = NOTHING

    @property
    def count(self) -> int:
        return self.moments.samples

    @property
    def mean(self) -> Floats:
        return self.moments.mean.copy()

    @property
    def var(self) -> Floats:
        count, _, squares = self.moments
        return squares / (count - 1) if count > 1 else np.zeros_like(squares)

    def update(self, rows: Any) -> None:
        """Add a batch of shape `(rows, features)`. If it is not all finite, nothing changes."""
        rows = np.array(rows, np.float64)
        if rows.ndim != 2:
            raise ConnectorError(f"RunningStats: expected (rows, features), found {rows.shape}")
        self.check_width(rows.shape[1], "RunningStats")
        if not np.isfinite(np.vdot(rows, rows)):
            raise ConnectorError("RunningStats: expected finite values, found NaN or infinity")
        if len(rows):
            with self.lock:
                self.absorb(rows)

    def absorb(self, rows: Floats) -> Moments:
        """`update` for checked, finite rows, which become their deviations from the new mean."""
        before, mean, squares = self.moments
        added = len(rows)
        count = before + added
        if not before:
            # Two passes, so that a large offset costs no precision.
            mean = _ones(added).dot(rows) / count
            rows -= mean
            gained = _ones(added).dot(rows * rows)
        elif added == 1:
            row = rows[0]
            gained = row - mean
            mean = mean + gained / count
            row -= mean
            gained *= row
        else:
            # Welford's update for a batch. A dot product sums the first axis faster than `sum`.
            ones = _ones(added)
            gaps = rows - mean
            shift = ones.dot(gaps)
            shift /= float(count)  # NumPy is slower to convert an int
            mean = mean + shift
            np.subtract(gaps, shift, rows)
            gaps *= rows
            gained = ones.dot(gaps)
        gained += squares
        self.moments = moments = Moments(count, mean, gained)
        return moments

    def check_width(self, features: int, owner: str) -> None:
        count, mean, _ = self.moments
        if count and len(mean) != features:
            raise ConnectorError(
                f"{owner}: its statistics are of {len(mean)} values a row, found {features}"
            )

    @property
    def mark(self) -> Moments:
        """What `take_back` needs, as it is before a step."""
        return self.moments

    def take_back(self, mark: Moments, event: EnvStep) -> None:
        """Forget a step that failed, unless other threads' samples would go with it."""
        if not self.concurrent:
            self.moments = mark

    def take_new(self, known: Moments = NOTHING) -> Moments:
        """Return the samples that no other pipeline has yet, and count them as shared.

        If this is a copy of a pipeline that holds `known`, what it was copied with is not new.
        """
        with self.lock:
            copied = known.samples > self._shared.samples and known.equals(self._loaded)
            new = self.moments.minus(known if copied else self._shared)
            self._shared, self._loaded = self.moments, NOTHING
            return new

    def adopt(self, pooled: Moments) -> None:
        """Take on the pooled statistics, keeping any samples that have not been shared yet."""
        with self.lock:
            self.moments = pooled.plus(self.moments.minus(self._shared))
            self._shared, self._loaded = pooled, NOTHING

    def state_dict(self) -> dict[str, Any]:
        with self.lock:
            return {**self.moments.to_data(), "shared": self._shared.to_data()}

    def load_state_dict(self, state: Mapping[str, Any], owner: str = "RunningStats") -> None:
        moments, shared = Moments.from_data(state, owner), Moments.from_data(state["shared"], owner)
        if (moments.squares < 0).any():
            raise ConnectorError(f"{owner}: expected variances of 0 or more, found a negative one")
        with self.lock:
            self.moments, self._shared, self._loaded = moments, shared, moments

    def __getstate__(self) -> dict[str, Any]:
        return {**self.state_dict(), "concurrent": self.concurrent}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.concurrent, self.lock = state.get("concurrent", False), threading.RLock()
        self.load_state_dict(state)
