"""The statistics of a comparison. Each takes a list of scores for every task, weighed alike."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rlbus.utils.extras import needs_extra

CONFIDENCE = 0.95
TAILS = ((1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2)

_RESAMPLES = 5000

Strata = Sequence[Sequence[float]]


def mean(tasks: Strata) -> float:
    """
    >>> mean([[0, 0, 0], [1]])
    0.5
    """
    return float(statistics.mean(map(statistics.mean, tasks)))  # which cannot overflow


def mean_interval(tasks: Strata) -> tuple[float, float] | None:
    """Return Student's interval of `mean`, which a task with one run leaves unknown."""
    if not _has_repeats(tasks):
        return None
    variance, freedom = _variance(tasks)
    half = t_quantile(freedom) * math.sqrt(variance) / len(tasks) if variance else 0.0
    return mean(tasks) - half, mean(tasks) + half


def t_quantile(freedom: float) -> float:
    """Return how many standard errors an interval reaches each way."""
    with needs_extra("report"):
        from scipy import special  # type: ignore[import-untyped]

    return float(special.stdtrit(freedom, TAILS[1]))


def welch(one: Strata, other: Strata) -> float | None:
    """Return the two-sided p-value of equal means, or `None` with no spread to judge by."""
    with needs_extra("report"):
        from scipy import special

    if not _has_repeats([*one, *other]):
        return None
    variance, freedom = _variance([*one, *other])
    if not variance:
        return None
    t = abs(mean(one) - mean(other)) * len(one) / math.sqrt(variance)
    return float(2 * special.stdtr(freedom, -t))


def adjusted(p: float, rows: int) -> float:
    """Apply Bonferroni's correction for every pair of rows, since any might have been the best.

    Sharper corrections lean on normal scores. With bounded ones, they err several times as often.

    >>> adjusted(0.01, 2), adjusted(0.01, 5)
    (0.01, 0.1)
    """
    return min(p * math.comb(rows, 2), 1.0)


def iqm(tasks: Strata) -> float:
    """Return the interquartile mean. With as many runs in each task, it is SciPy's `trim_mean`.

    >>> iqm([[1, 2, 4, 100]])
    3.0
    """
    return float(_middle_means(np.concatenate(tasks, dtype=float)[None], tasks)[0])


def iqm_interval(tasks: Strata) -> tuple[float, float] | None:
    """Return the percentile bootstrap interval of `iqm`, drawing runs within each task."""
    if not _has_repeats(tasks):
        return None
    random = np.random.default_rng(0)
    # Sorted, so that the order of the files does not show in the figures.
    drawn = [random.choice(sorted(task), (_RESAMPLES, len(task))) for task in tasks]
    low, high = np.quantile(_middle_means(np.hstack(drawn), tasks), TAILS)
    return float(low), float(high)


def chance_higher(one: Strata, other: Strata) -> float:
    """Return the chance that a run of `one` is above a run of `other`. A tie counts half.

    >>> chance_higher([[1, 2]], [[0, 2]])
    0.625
    """
    signs = (np.sign(np.subtract.outer(a, b)).mean() for a, b in zip(one, other, strict=True))
    return (1 + statistics.fmean(signs)) / 2


def _has_repeats(tasks: Strata) -> bool:
    return min(map(len, tasks)) > 1


def _variance(tasks: Strata) -> tuple[float, float]:
    """Return the variance of the sum of the tasks' means, and its degrees of freedom."""
    # Exactly 0 for equal scores, where NumPy's may not be.
    errors = [statistics.stdev(task) / math.sqrt(len(task)) for task in tasks]
    if not (total := math.hypot(*errors)):
        return 0.0, math.inf
    shares = ((error / total) ** 4 / (len(t) - 1) for error, t in zip(errors, tasks, strict=True))
    return total * total, 1 / sum(shares)


def _middle_means(rows: NDArray[np.float64], tasks: Strata) -> NDArray[np.float64]:
    """Cut a quarter of each row's weight from both ends. Its columns are the tasks' runs."""
    size = rows.shape[1]
    weights = np.concatenate([np.full(len(task), size / len(tasks) / len(task)) for task in tasks])
    order = rows.argsort(axis=1)
    reached = weights[order].cumsum(axis=1).clip(size // 4, size - size // 4)
    kept = np.diff(reached, axis=1, prepend=size // 4)
    means: NDArray[np.float64] = np.average(np.take_along_axis(rows, order, 1), 1, kept)
    return means
