"""Checks of arguments. Each returns the value in its plain form, or says what is wrong with it.

`name` begins the message, and `error` is the class to raise in place of the usual one.
"""

import math
import numbers
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

from rlbus.utils import arrays

T = TypeVar("T")
Error = type[Exception] | None


def as_number(value: Any) -> float | None:
    """Return a number, or a one-element array or tensor, as a Python number; otherwise `None`."""
    if type(value) is float or type(value) is int:
        return value
    if (isinstance(value, np.generic) or arrays.is_array(value)) and math.prod(value.shape) == 1:
        value = arrays.to_host(value).item()
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def as_figure(value: Any) -> float | None:
    """As `as_number`, but an integer that no float can hold is an id, such as a digest."""
    number = as_number(value)
    return None if type(number) is int and number.bit_length() > 1023 else number


def _refusal(name: str, wanted: str, value: Any, error: type[Exception]) -> Exception:
    return error(f"{name} must be {wanted}, found {value!r:.200}")


def check_count(name: str, value: Any, least: int = 1, *, error: Error = None) -> int:
    """Accept a whole number of at least `least`."""
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or value < least:
        usual = ValueError if is_whole else TypeError
        raise _refusal(name, f"an integer of at least {least}", value, error or usual)
    return int(value)


def check_number(
    name: str,
    value: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    finite: bool = False,
    error: Error = None,
) -> float:
    """Accept a number within the given bounds. NaN is within none."""
    number = None if isinstance(value, bool) else as_number(value)
    if (
        number is not None
        and (math.isfinite(number) if finite else not math.isnan(number))
        and (at_least is None or number >= at_least)
        and (above is None or number > above)
        and (at_most is None or number <= at_most)
    ):
        return float(number)
    if at_least is not None and at_most is not None:
        wanted = f"a number from {at_least} to {at_most}"
    else:
        bounds = {"of at least": at_least, "above": above, "at most": at_most}
        given = [f" {words} {bound}" for words, bound in bounds.items() if bound is not None]
        wanted = "a number" + " and".join(given)
    raise _refusal(name, wanted, value, error or (TypeError if number is None else ValueError))


def check_limit(name: str, value: Any, *, error: Error = None) -> float | None:
    """Accept a positive number, or `None` for no limit, which infinity also gives."""
    if value is None:
        return None
    limit = check_number(name, value, above=0, error=error)
    return limit if math.isfinite(limit) else None


def check_flag(name: str, value: Any, *, error: Error = None) -> bool:
    """Accept `True` or `False`."""
    if value not in (True, False):
        raise _refusal(name, "True or False", value, error or TypeError)
    return bool(value)


def check_choice(name: str, value: T, choices: Collection[Any], *, error: Error = None) -> T:
    """Accept one of `choices`."""
    if value not in tuple(choices):
        *others, last = map(repr, choices)
        wanted = f"{', '.join(others)} or {last}" if others else last
        raise _refusal(name, wanted, value, error or ValueError)
    return value


def check_list(name: str, value: Any, *, error: Error = None) -> list[Any]:
    """Accept a list or a tuple. A lone string is a common slip, and is refused."""
    if not isinstance(value, list | tuple):
        raise _refusal(name, "a list", value, error or TypeError)
    return list(value)


def check_function(name: str, value: T, *, error: Error = None) -> T:
    """Accept anything that can be called."""
    if not callable(value):
        raise _refusal(name, "a function", value, error or TypeError)
    return value


def check_instance(name: str, value: Any, cls: type[T], *, error: Error = None) -> T:
    """Accept an instance of `cls`."""
    if not isinstance(value, cls):
        raise _refusal(name, f"a {cls.__name__}", value, error or TypeError)
    return value
