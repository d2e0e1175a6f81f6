"""Naming a function, and checking that a call would run it."""

import functools
import inspect
from typing import Any


def name_of(fn: Any) -> str:
    """Name a function, a method or a callable object as its author would."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    if inspect.ismethod(fn) and not isinstance(fn.__self__, type):
        return f"{type(fn.__self__).__name__}.{fn.__name__}"
    return str(getattr(fn, "__qualname__", type(fn).__name__)).rpartition("<locals>.")[2]


def check_callable(fn: Any, *args: Any, **kwargs: Any) -> None:
    """Raise `TypeError` unless calling `fn` with such arguments would run its body."""
    if not callable(fn):
        raise TypeError(f"expected a function of one event, found {fn!r}; objects go to bus.add")
    if any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__))):
        raise TypeError(
            f"{name_of(fn)} is async, and the bus does not await; "
            "wrap it in rlbus.handlers.Background"
        )
    check_arguments(fn, *args, **kwargs)


def check_arguments(fn: Any, *args: Any, **kwargs: Any) -> None:
    """As `check_callable`, for a caller that awaits what it returns."""
    for body in (fn, type(fn).__call__):
        if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
            raise TypeError(f"{name_of(fn)} is a generator, so a call would run none of it")
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except ValueError:  # some built-ins have no signature to check
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        wanted = "(source, event=event)" if kwargs else "one event"
        raise TypeError(f"{name_of(fn)}{signature} cannot take {wanted}: {error}") from None
