"""Thinning a curve without losing its spikes, and putting several on one grid."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rlbus.traces.analysis.inference import TAILS
from rlbus.traces.analysis.runs import Rows


def thin(values: Rows, limit: int) -> NDArray[np.intp]:
    """Choose at most `limit` places: both ends, and each stretch's lowest, highest and a gap.

    >>> thin(np.array([5.0, 5, 9, 5, 5, 1, 5, 5]), 5)
    array([0, 2, 5, 7])
    """
    size = len(values)
    if size <= limit:
        return np.arange(size)
    width = -(-size // max((limit - 2) // 3, 1))
    blocks = np.pad(values, (0, -size % width), "edge").reshape(-1, width)
    finite = np.isfinite(blocks)
    offsets = np.arange(len(blocks)) * width
    chosen = (
        np.where(finite, blocks, np.inf).argmin(axis=1) + offsets,
        np.where(finite, blocks, -np.inf).argmax(axis=1) + offsets,
        (finite.argmin(axis=1) + offsets)[~finite.all(axis=1)],
        np.array([0, size - 1]),
    )
    return np.unique(np.concatenate(chosen))


def common_grid(curves: Sequence[Rows], limit: int) -> Rows:
    """Return at most `limit` places that span all these x values: their own, if they are few.

    >>> common_grid([np.array([1.0, 5.0]), np.array([2.0, 5.0, 9.0])], 3)
    array([1., 5., 9.])
    """
    places = np.unique(np.concatenate(curves))
    return places if len(places) <= limit else np.linspace(places[0], places[-1], limit)


def on_grid(x: Rows, y: Rows, grid: Rows) -> tuple[int, Rows]:
    """Return the first place of the grid that a curve covers, and its values from there on.

    A value is the mean of the points since the place before or, with none, lies on the line
    between its neighbours. No place before the curve's start or past its end gets one.

    >>> on_grid(np.array([1.0, 1.0, 5.0]), np.array([0.0, 4.0, 10.0]), np.arange(0.0, 9.0, 2))
    (1, array([2., 8.]))
    """
    start, end = np.searchsorted(grid, x[0]), np.searchsorted(grid, x[-1], "right")
    places, where = np.unique(x, return_inverse=True)
    bins = np.searchsorted(grid, x)
    counts = np.bincount(bins, minlength=len(grid))
    with np.errstate(all="ignore"):  # what is not finite stays so, and is drawn as a gap
        between = np.interp(grid, places, np.bincount(where, y) / np.bincount(where))
        values = np.where(counts, np.bincount(bins, y, len(grid)) / counts, between)
    return int(start), values[start:end]


def mean_curve(curves: Sequence[tuple[Rows, Rows]], limit: int) -> tuple[Rows, Rows, Rows, Rows]:
    """Return places that all the curves cover, their mean there, and its bootstrap interval.

    Unlike Student's interval, this never leaves the range of the curves.
    """
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    if first >= last:  # as when each run has one value, and they end a few steps apart
        grid = np.array([first])
        values = np.array([np.interp(grid, x, y) for x, y in curves])
    else:
        grid = common_grid([x[(x >= first) & (x <= last)] for x, _ in curves], limit)
        values = np.array([_over(x, y, grid) for x, y in curves])
    draws = np.random.default_rng(0).multinomial(len(curves), [1 / len(curves)] * len(curves), 2000)
    with np.errstate(all="ignore"):
        low, high = np.quantile(draws @ values / len(curves), TAILS, axis=0)
        return grid, values.mean(axis=0), low, high


def _over(x: Rows, y: Rows, grid: Rows) -> Rows:
    """As `on_grid`, for a curve that may reach past both ends of the grid."""
    start, values = on_grid(x, y, np.concatenate([[grid[0] - 1], grid, [x[-1] + 1]]))
    return values[1 - start :]
