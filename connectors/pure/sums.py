"""Running statistics as values, which compiled code can carry in float32.

Each figure is the sum of two floats, as in `kernels.compensated`. They are not stacked as they are
there, since a compiler gains nothing from fewer calls, and XLA's stacks double the time of a step.
"""

from typing import Any, NamedTuple

import numpy as np

from rlbus.connectors.state.statistics import Moments
from rlbus.utils.types import Array


class Pair(NamedTuple):
    """A rounded value, and what the rounding lost."""

    high: Array
    low: Array

    def plus(self, other: Array) -> "Pair":
        other = self.low + other
        total = self.high + other
        part = total - self.high
        return Pair(total, (self.high - (total - part)) + (other - part))


class Sums(NamedTuple):
    """The number of some rows, their mean, and their summed squared deviations."""

    samples: Pair
    mean: Pair
    squares: Pair

    @staticmethod
    def of(moments: Moments, dtype: Any) -> "Sums":
        """Return moments in NumPy arrays of this dtype."""
        exact = [np.asarray(figure, float) for figure in moments]
        return Sums(*(Pair(x.astype(dtype), np.asarray(x - x.astype(dtype), dtype)) for x in exact))

    def to_data(self) -> dict[str, Any]:
        """Return what `Moments.from_data` takes."""
        samples, mean, squares = (np.asarray(high, float) + np.asarray(low) for high, low in self)
        return {"count": round(float(samples)), "mean": mean, "squares": np.maximum(squares, 0)}

    def plus(self, xp: Any, rows: Array, kept: Array) -> "Sums":
        """Return these with the `(rows, features)` that are `kept`."""
        before, added = self.samples.high, xp.sum(xp.astype(kept, rows.dtype))
        # Distances from a value near the mean, so that a large offset costs no precision.
        example = xp.take(rows, xp.reshape(xp.argmax(kept), (1,)), axis=0)[0, :]
        origin = xp.where((before == 0) & (added > 0), example, self.mean.high)
        gaps = xp.where(kept[:, None], (rows - origin) - self.mean.low, 0.0)
        total = xp.sum(gaps, axis=0)
        shift = total / xp.maximum(before + added, 1.0)
        gained = xp.maximum(xp.sum(gaps * gaps, axis=0) - total * shift, 0.0)
        mean = Pair(origin, self.mean.low).plus(shift)
        return Sums(self.samples.plus(added), mean, self.squares.plus(gained))
