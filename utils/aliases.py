"""Letting a function take RLlib's names for its arguments too."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def also_takes(**aliases: str | None) -> Callable[[F], F]:
    """Map each of RLlib's keywords to ours, or to `None` if it means nothing here.

    On a class, that is done to its constructor.
    """

    def decorate(target: Any) -> Any:
        if isinstance(target, type):
            cast(Any, target).__init__ = decorate(cast(Any, target).__init__)
            return target

        @functools.wraps(target)
        def renamed(*args: Any, **kwargs: Any) -> Any:
            for theirs in aliases.keys() & kwargs.keys():
                value, ours = kwargs.pop(theirs), aliases[theirs]
                if ours in kwargs:
                    raise TypeError(f"{target.__qualname__} got both {ours} and {theirs}")
                kwargs |= {} if ours is None else {ours: value}
            return target(*args, **kwargs)

        return renamed

    return decorate
