"""The kernels in Array API code: the reference for the compiled form, and the path for devices.

Flags, slots, rewards and returns are NumPy arrays, since events keep those on the host.
"""

import math
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from rlbus.utils import arrays
from rlbus.utils.types import Flags, Slots

Floats = NDArray[np.float64]
# A named tuple: the count of some rows, their mean, and their summed squared deviations.
M = TypeVar("M", bound=tuple[int, Floats, Floats])

EPSILON = 1e-6
"""What is added to a deviation before dividing by it."""
TOO_LARGE = 1e140
"""From here on, the squares of values would overflow in their sum."""

_KINDS = {"b": np.dtype(bool), "d": np.dtype(np.float64), "q": np.dtype(np.int64)}


def any_set(*flags: Flags) -> bool:
    """Say whether any flag of these arrays is set."""
    return any(map(np.count_nonzero, flags))


def all_set(flags: Flags, /) -> bool:
    """Say whether every flag is set."""
    return bool(np.count_nonzero(flags) == flags.size)


def any_equal(one: Flags, other: Flags, /) -> bool:
    """Say whether two arrays of flags agree on any row."""
    return any_set(one == other)


def are_columns(kinds: str, /, *columns: Any) -> bool:
    """Say whether these are plain NumPy vectors of one length, each of its letter's kind.

    `b` is flags, `d` float64, `q` int64, and `n` any real numbers or flags.
    """
    for kind, column in zip(kinds, columns, strict=True):
        if type(column) is not np.ndarray or column.ndim != 1 or len(column) != len(columns[0]):
            return False
        if not (column.dtype.kind in "fiub" if kind == "n" else column.dtype == _KINDS[kind]):
            return False
    return True


def count_transitions(terminated: Flags, truncated: Flags, first: Flags, /) -> tuple[int, int]:
    """Return how many rows are not `first`, and how many of those end their episode."""
    ended = (terminated | truncated) & ~first
    return len(first) - int(np.count_nonzero(first)), int(np.count_nonzero(ended))


def is_increasing(slots: NDArray[Any], /) -> bool:
    """Say whether each number is larger than the one before it."""
    return all_set(slots[1:] > slots[:-1])


def clear_rows(reward: NDArray[Any], first: Flags, /) -> NDArray[Any]:
    """Return the rewards with 0 on the `first` rows. They are copied only if one must change."""
    if not np.count_nonzero(reward[first]):
        return reward
    cleared = reward.copy()
    cleared[first] = 0
    return cleared


def advance_episodes(
    returns: Floats, reward: NDArray[Any], terminated: Flags, truncated: Flags, first: Flags, /
) -> tuple[Floats, Slots, Slots]:
    """Return the episodes' returns after one step, the rows that begin one, and those that end."""
    ended = (terminated | truncated) & ~first
    return np.where(first, 0.0, returns + reward), first.nonzero()[0], ended.nonzero()[0]


def advance_slots(
    waiting: Flags, terminated: Flags, truncated: Flags, first: Flags, /
) -> tuple[Flags, Flags]:
    """Return which rows wait for a new episode after one step, and which begin one on it.

    A row that was waiting begins an episode whether or not it is marked as `first`.
    """
    return (terminated | truncated) & ~first, waiting | first


def in_range(rows: Any, /) -> bool:
    """Say whether every value is a number that statistics can take: smaller than `TOO_LARGE`."""
    xp = arrays.namespace(rows)
    return _all_small(xp, xp.asarray(rows, dtype=xp.float64))


def _all_small(xp: Any, values: Any) -> bool:
    return bool(xp.count_nonzero(xp.abs(values) < TOO_LARGE) == math.prod(values.shape))


def update_moments(moments: M, rows: Any, left_out: Flags | None, /) -> M | None:
    """Return the moments with `(rows, features)` more samples, bar the rows that are left out.

    Returns None unless all rows are `in_range`.
    """
    xp, (before, mean, squares) = arrays.namespace(rows), moments
    rows = xp.asarray(rows, dtype=xp.float64)
    if not _all_small(xp, rows):
        return None
    if left_out is not None:
        rows = arrays.take(rows, ~left_out)
    if 0 in rows.shape:
        return moments
    # Sums of distances from a value near the mean, so that a large offset costs no precision.
    origin = mean if before else rows[0, :]
    gaps, ones = rows - origin, xp.ones_like(rows[:, 0])
    count, total = before + rows.shape[0], ones @ gaps
    shift = total / count
    gained = xp.maximum(ones @ (gaps * gaps) - total * shift, 0.0)
    return cast(M, cast(Any, type(moments))(count, origin + shift, squares + gained))


def normalize(
    moments: tuple[int, Floats, Floats], rows: Any, demean: bool, destd: bool, limit: float, /
) -> Any:
    """Return `(rows - mean) / (deviation + EPSILON)` as float32, within `limit` of 0."""
    xp = arrays.namespace(rows)
    rows = xp.asarray(rows, dtype=xp.float64)
    if demean:
        rows = rows - moments[1]
    if destd:
        rows = rows * _factor(moments)
    return xp.astype(xp.maximum(xp.minimum(rows, limit), -limit), xp.float32)


def _factor(moments: tuple[int, Floats, Floats]) -> Any:
    count, _, squares = moments
    xp = arrays.namespace(squares)
    return 1 / (xp.sqrt(squares * (1 / (count - 1) if count > 1 else 0.0)) + EPSILON)


def scale_rewards(
    moments: M,
    returns: Floats,
    reward: NDArray[np.floating[Any]],
    first: Flags,
    gamma: float,
    limit: float,
    learn: bool,
    /,
) -> tuple[M, Floats, NDArray[Any]] | None:
    """Divide rewards by the deviation of the discounted returns, and keep them within `limit`.

    Returns the new moments (the old ones unless it is to `learn`), the new returns, and the scaled
    rewards in their own dtype; or None unless the new returns are `in_range`. The rewards of
    `first` rows count as 0, and those rows stay out of the moments.
    """
    reward = clear_rows(reward, first)
    returns = returns * gamma + reward
    if not in_range(returns):
        return None
    if learn:
        moments = update_moments(moments, returns[:, None], first) or moments
    scaled = np.maximum(np.minimum(reward * _factor(moments), limit), -limit)
    return moments, returns, scaled.astype(reward.dtype, copy=False)


def push_frame(
    frames: Any, oldest: int, values: Any, slots: Slots | None, fresh: Flags, blank: Any, /
) -> tuple[Any, int, Any]:
    """Add a frame to some slots. Return the new `frames` and `oldest`, and those slots' windows.

    The memory of `frames` may be reused, so do not read the argument afterwards.

    Args:
        frames: `(slots, outer, depth, inner)`, a ring along the depth.
        oldest: Where on that ring the oldest frames lie.
        values: A frame for each row, in any shape that has `outer * inner` values a row.
        slots: The slot of each row. None means all, in order.
        fresh: The rows whose earlier frames are to be replaced with `blank`.
        blank: `(outer, 1, inner)`, or None to use the row's own new frame.
    """
    if oldest:
        frames = arrays.namespace(frames).roll(frames, -oldest, axis=2)
    _, outer, _, inner = frames.shape
    newest = arrays.reshape(values, (len(fresh), outer, 1, inner))
    rows = frames if slots is None else arrays.take(frames, slots)
    if any_set(fresh):
        rows = arrays.where_rows(fresh, newest if blank is None else blank, rows)
    rows = arrays.shifted(rows, newest)
    if slots is None:
        return rows, 0, arrays.copy(rows)
    return arrays.put_rows(frames, slots, rows), 0, rows


def gather_frames(frames: Any, first: Flags, rows: Slots, depth: int, blank: Any, /) -> Any:
    """Return the windows that `push_frame` would give for some rows of consecutive steps.

    Args:
        frames: `(steps, outer, 1, inner)`, one episode after another.
        first: The steps that begin an episode. The very first counts as one.
        rows: The steps whose windows are wanted.
        depth: How many frames a window holds.
        blank: `(outer, 1, inner)`, or None to pad with the episode's first frame.
    """
    xp = arrays.namespace(frames)
    starts = np.maximum.accumulate(np.arange(len(first)) * first)[rows]
    sources = rows + np.arange(1 - depth, 1)[:, None]
    sources = np.where(sources < starts, starts if blank is None else len(first), sources)
    frames = frames if blank is None else xp.concat([frames, blank[None, ...]])
    return xp.concat([xp.take(frames, arrays.like(one, frames), axis=0) for one in sources], axis=2)


def continuing(terminated: Any, truncated: Any, first: Any, /) -> Any:
    """Say for each row of a `(T, slots)` batch whether the next row is of the same episode."""
    xp = arrays.namespace(first)
    next_is_first = xp.concat([first[1:, :], xp.ones_like(first[:1, :])])
    return ~(terminated | truncated | first | next_is_first)


def temporal_differences(
    rewards: Any, values: Any, next_values: Any, terminated: Any, first: Any, gamma: float, /
) -> Any:
    """Return `rewards + gamma * next_values - values` in the device's widest floats.

    The value after a termination is not read, and a `first` row gives 0.
    """
    xp = arrays.namespace(rewards)
    rewards, values, next_values = (arrays.astype(x, float) for x in (rewards, values, next_values))
    zeros = xp.zeros_like(rewards)
    later = xp.where(terminated, zeros, next_values)  # not a product: an unused value may be NaN
    return xp.where(first, zeros, later * gamma + rewards - values)


def estimate_advantages(
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    first: Any,
    gamma: float,
    lambda_: float,
    /,
) -> Any:
    """Return the generalised advantages of a `(T, slots)` batch, in the device's widest floats."""
    xp = arrays.namespace(rewards)
    deltas = temporal_differences(rewards, values, next_values, terminated, first, gamma)
    if not deltas.shape[0]:
        return deltas
    weights = xp.astype(continuing(terminated, truncated, first), deltas.dtype) * (gamma * lambda_)
    sums = [xp.zeros_like(deltas[0, :])]
    for step in reversed(range(deltas.shape[0])):
        sums.append(deltas[step, :] + weights[step, :] * sums[-1])
    return xp.stack(sums[:0:-1])
