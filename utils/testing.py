"""Assertions for tests of training code."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from rlbus.utils import arrays
from rlbus.utils.aliases import also_takes
from rlbus.utils.checks import as_number

R = TypeVar("R", bound=Mapping[str, Any])

_EPISODE_KEYS = (
    "episode_return_min",
    "episode_return_mean",
    "episode_return_max",
    "episode_len_mean",
)


def check(
    x: Any,
    y: Any,
    decimals: int = 5,
    atol: float | None = None,
    rtol: float | None = None,
    false: bool = False,
) -> None:
    """Assert that two nested values are equal or, with `false`, that they differ somewhere.

    Lists, tuples and arrays are interchangeable, a single number stands for any shape, and NaN
    equals NaN. Integers are exact. Other numbers must be within `1.5 * 10**-decimals`, or, if
    either is given, within `atol` (0) plus `rtol` (1e-7) times `y`.

    >>> check({"a": [1.0, 2.0]}, {"a": (1.000001, 2)})
    """
    if atol is None and rtol is None:
        atol, rtol = math.nextafter(1.5 * 10.0**-decimals, 0), 0.0
    found = difference(x, y, atol or 0.0, 1e-7 if rtol is None else rtol)
    if false and found is None:
        raise AssertionError(f"expected a difference, but both are {x!r:.200}")
    if not false and found is not None:
        raise AssertionError(found)


def difference(x: Any, y: Any, atol: float = 0, rtol: float = 0, at: str = "x") -> str | None:
    """Describe the first place where two nested values differ, if there is one."""
    x, y = _plain(x), _plain(y)
    pairs: list[tuple[Any, Any, Any]]
    if isinstance(x, Mapping) and isinstance(y, Mapping):
        if x.keys() != y.keys():
            return f"{at} has the keys {list(x)}, expected {list(y)}"
        pairs = [(key, x[key], y[key]) for key in x]
    elif isinstance(x, list) or isinstance(y, list):
        sizes = {len(side) for side in (x, y) if _has_rows(side)}
        lone = [side for side in (x, y) if not _has_rows(side)]
        if len(sizes) > 1 or (lone and (sizes == {0} or not _is_numeric(lone[0]))):
            return f"{at} is {x!r:.200}, expected {y!r:.200}"
        pairs = [
            (row, x[row] if _has_rows(x) else x, y[row] if _has_rows(y) else y)
            for row in range(sizes.pop())
        ]
    else:
        return None if _same(x, y, atol, rtol) else f"{at} is {x!r:.200}, expected {y!r:.200}"
    found = (difference(one, other, atol, rtol, f"{at}[{key!r}]") for key, one, other in pairs)
    return next(filter(None, found), None)


def _plain(value: Any) -> Any:
    value = arrays.to_host(value)
    if isinstance(value, np.ndarray) and not _is_numeric(value):
        return value.tolist()
    return list(value) if isinstance(value, tuple | deque) else value


def _has_rows(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_numeric(value: Any) -> bool:
    is_number = isinstance(value, int | float | complex | np.ndarray | np.generic)
    return is_number and np.asarray(value).dtype.kind in "biufc"


def _same(x: Any, y: Any, atol: float, rtol: float) -> bool:
    if not (_is_numeric(x) and _is_numeric(y)):
        return not _has_rows(x) and not _has_rows(y) and bool(x == y)
    x, y = np.asarray(x), np.asarray(y)
    if x.shape != y.shape and (not (x.size and y.size) or (x.ndim and y.ndim)):
        return False
    if x.dtype.kind in "biu" and y.dtype.kind in "biu":
        return bool(np.all(x == y))
    return bool(np.allclose(x, y, rtol, atol, equal_nan=True))


@also_takes(train_results="results")
def check_train_results(results: R) -> R:
    """Assert that a result holds the figures of `Metrics`, as numbers that agree, and return it.

    The episode figures may be absent together, as they are until an episode has ended.
    """
    has_episodes = any(key in results for key in _EPISODE_KEYS)
    for key in ("steps_per_second", *(_EPISODE_KEYS if has_episodes else ())):
        if key not in results:
            raise AssertionError(f"the result has no {key!r}; its keys are {list(results)}")
        number = as_number(results[key])
        if number is None or not math.isfinite(number):
            raise AssertionError(f"{key!r} should be a finite number, found {results[key]!r}")
    if has_episodes:
        low, mean, high = (results[key] for key in _EPISODE_KEYS[:3])
        if not low <= mean <= high:
            raise AssertionError(f"the mean return {mean} is not between {low} and {high}")
    return results
