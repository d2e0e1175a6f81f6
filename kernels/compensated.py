"""Running statistics that stay on a device, never wait for it, and need no float64.

Each figure is the sum of two floats: its rounded value, and what the rounding lost. In float32 that
keeps about 14 digits, so a mean of 1e5 still shows a change of 1e-9.
"""

from typing import Any, NamedTuple

import numpy as np

from rlbus.kernels.generic import EPSILON, TOO_LARGE, Floats
from rlbus.utils import arrays

TOO_LARGE_FOR_FLOAT32 = 1e14
"""The squares of smaller values can be summed over a billion samples."""


class Pairs(NamedTuple):
    """Two `(3, features)` arrays. Their rows are the count, the mean and the squared deviations."""

    high: Any
    low: Any


def split(moments: tuple[int, Floats, Floats], rows: Any) -> Pairs:
    """Put moments on the device of these `(rows, features)`, in its widest floats."""
    exact = np.stack([np.broadcast_to(part, rows.shape[1]) for part in moments], dtype=float)
    dtype = arrays.held_dtype(float, rows)
    if np.abs(exact).max(initial=0) > np.finfo(dtype).max:
        raise OverflowError(f"these statistics are too large for {arrays.describe(rows)}")
    high = exact.astype(dtype)
    return Pairs(arrays.like(high, rows), arrays.like((exact - high).astype(dtype), rows))


def join(pairs: Pairs) -> tuple[int, Floats, Floats]:
    """Undo `split`, in one transfer."""
    high, low = arrays.to_host_together(*pairs)
    count, mean, squares = high.astype(float) + low
    return round(count[0]), mean, np.maximum(squares, 0)


def usable(rows: Any) -> Any:
    """Say for each value whether it is a number that the statistics of its device can take."""
    rows = arrays.astype(rows, float)
    limit = TOO_LARGE if arrays.dtype_of(rows) == np.float64 else TOO_LARGE_FOR_FLOAT32
    return arrays.namespace(rows).abs(rows) < limit


def update(pairs: Pairs, rows: Any, kept: Any) -> Pairs:
    """Return the statistics with the rows that are `kept`, a mask on the device."""
    xp, (high, low) = arrays.namespace(rows), pairs
    rows = xp.where(kept[:, None], xp.astype(rows, high.dtype, copy=False), 0.0)
    weights, before = xp.astype(kept[:, None], high.dtype), high[0, :]
    added = xp.sum(weights)
    divisor = xp.clip(added, min=1.0)
    # With no samples yet, start from a rough mean: distances from 0 would round the spread away.
    origin = xp.where(before > 0, high[1, :], xp.sum(rows, axis=0) / divisor)
    gaps = ((rows - origin) - low[1, :]) * weights
    gap, share = xp.sum(gaps, axis=0) / divisor, added / xp.clip(before + added, min=1.0)
    gained = xp.sum((gaps - gap * weights) ** 2, axis=0) + gap * gap * (before * share)
    high = xp.stack([before, origin, high[2, :]])
    return _two_sum(high, low + xp.stack([xp.zeros_like(gap) + added, gap * share, gained]))


def _two_sum(one: Any, other: Any) -> Pairs:
    """Return a rounded sum and its exact error."""
    total = one + other
    part = total - one
    return Pairs(total, (one - (total - part)) + (other - part))


def normalize(pairs: Pairs, rows: Any, demean: bool, destd: bool, limit: float) -> Any:
    """Do what `generic.normalize` does."""
    xp, (high, low) = arrays.namespace(rows), pairs
    rows = xp.astype(rows, high.dtype, copy=False)
    if demean:
        rows = (rows - high[1, :]) - low[1, :]
    if destd:
        rows = rows / (xp.sqrt(high[2, :] / xp.clip(high[0, :] - 1, min=1.0)) + EPSILON)
    return xp.astype(xp.clip(rows, min=-limit, max=limit), xp.float32)
