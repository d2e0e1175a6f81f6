"""Smoothing a curve, and thinning it without losing its spikes."""

import numpy as np
from numpy.typing import NDArray

from rlbus.traces.analysis.runs import Rows


def trailing_mean(values: Rows, window: int) -> Rows:
    """Return the mean of each value and those just before it, `window` in all.

    >>> trailing_mean(np.array([2.0, 4.0, 9.0, 1.0]), 2)
    array([2. , 3. , 6.5, 5. ])
    """
    size = len(values)
    # A window is the end of one block and the start of the next. One running sum would be
    # simpler, but a single NaN or 1e30 in it would spoil every mean after.
    blocks = np.append(values, np.zeros(-size % window)).reshape(-1, window)
    with np.errstate(all="ignore"):
        sums = blocks.cumsum(axis=1)
        sums[1:, :-1] += blocks[:-1, :0:-1].cumsum(axis=1)[:, ::-1]
    means: Rows = sums.ravel()[:size] / np.minimum(np.arange(1, size + 1), window)
    return means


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
