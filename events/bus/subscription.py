"""Subscriptions, their options, and the filters that stand before a handler."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from typing import Any, Literal, Self, TypedDict, get_args

from attrs import field, frozen

from rlbus.events.bus.clock import Clock, Every
from rlbus.events.bus.hooks import check_callable
from rlbus.events.types.base import Event, check_event_class

OnError = Literal["raise", "log", "disable"]
Priorities = float | Mapping[type[Event], float]


class Priority(IntEnum):
    """Where the stock handlers run. Higher runs first, and any number will do."""

    CONNECT = 100
    EVALUATE = 60
    METRICS = 50
    DEFAULT = 0
    STOP = -50
    CHECKPOINT = -60
    LOG = -100
    TRACK = -200


class OptionArguments(TypedDict, total=False):
    """The keyword arguments of `bus.on` and `bus.add`."""

    priority: Priorities
    source: str | None
    when: Callable[[Any], Any] | None
    every: int | Every | None
    once: bool
    exclude: type[Event] | Iterable[type[Event]]
    on_error: OnError
    name: str | None


def _event_classes(exclude: Any) -> tuple[type[Event], ...]:
    classes = tuple(exclude) if isinstance(exclude, Iterable) else (exclude,)
    for cls in classes:
        check_event_class(cls)
    return classes


@frozen(kw_only=True)
class Options:
    """A subscription's options, checked."""

    priority: Priorities = 0
    source: str | None = None
    when: Callable[[Any], Any] | None = None
    every: int | Every | None = None
    once: bool = False
    exclude: tuple[type[Event], ...] = field(default=(), converter=_event_classes)
    on_error: OnError = "raise"
    name: str | None = None

    def __attrs_post_init__(self) -> None:
        by_class = self.priority if isinstance(self.priority, Mapping) else {Event: self.priority}
        for cls, number in by_class.items():
            check_event_class(cls)
            if not isinstance(number, numbers.Real) or math.isnan(number):
                raise TypeError(f"priority must be a number, found {number!r}")
        if not isinstance(self.source, str | None):
            raise TypeError(f"source must be a string or None, found {self.source!r}")
        if self.when is not None:
            check_callable(self.when, None)
        every: Any = self.every
        if not isinstance(every, Every | None):
            if isinstance(every, bool) or not isinstance(every, numbers.Integral):
                raise TypeError(f"every must be an integer or an Every, found {every!r}")
            if every < 1:
                raise ValueError(f"every must be at least 1, found {every}")
        if self.on_error not in get_args(OnError):
            raise ValueError(f"on_error must be in {get_args(OnError)}, found {self.on_error!r}")

    def priority_for(self, cls: type[Event]) -> float:
        if not isinstance(self.priority, Mapping):
            return self.priority
        return next((self.priority[base] for base in cls.__mro__ if base in self.priority), 0)

    def skipping(self) -> list[str]:
        """Name the options that can keep an event of its source from the handler."""
        named = {
            "when": self.when is not None,
            f"every={self.every}": self.every is not None,
            "once": self.once,
            f"on_error={self.on_error!r}": self.on_error != "raise",
        }
        return [name for name, is_set in named.items() if is_set]


def _ignore(event: Event) -> None:
    pass


class Entry:
    """One function on one event class. `emit` calls `call`, and cancelling swaps it."""

    __slots__ = ("always", "call", "fn", "name", "options", "order", "subscription", "unlink")
    _orders = itertools.count()

    def __init__(
        self, fn: Callable[[Any], Any], name: str, options: Options, *, always: bool = False
    ) -> None:
        self.fn = self.call = fn
        self.name = name
        self.options = options
        self.always = always
        self.order = next(self._orders)
        self.subscription: Subscription | None = None
        self.unlink: Callable[[], None] = lambda: None

    def __call__(self, source: str, /, *, event: Event) -> None:
        """Let blinker hold the entry as one of its receivers."""
        self.call(event)

    @property
    def active(self) -> bool:
        return self.call is not _ignore

    def retire(self) -> None:
        self.call = _ignore
        self.unlink()

    def install_filters(self, clock: Clock) -> None:
        """Put `when`, `every` and `once` before the function, if any of them is set."""
        fn, when, every, once = self.fn, self.options.when, self.options.every, self.options.once
        if when is None and every is None and not once:
            return
        due = None if every is None else _gate(every, clock)
        calls = itertools.count()  # `next` is atomic, so one thread alone is the first

        def filtered(event: Event) -> None:
            if (when is not None and not when(event)) or (due is not None and not due()):
                return
            if once:
                if next(calls):
                    return
                self.retire()
            fn(event)

        self.call = filtered


def _gate(every: int | Every, clock: Clock) -> Callable[[], bool]:
    if isinstance(every, Every):
        return every.gate(clock)
    passed = itertools.count(1)
    return lambda: next(passed) % every == 0


class Subscription:
    """What `bus.subscribe` and `bus.add` return. Leaving `with subscription:` cancels it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._entries: list[Entry] = []
        self._on_cancel: list[Callable[[], None]] = []

    @property
    def active(self) -> bool:
        """Whether any of its functions can still be called."""
        return any(entry.active for entry in self._entries)

    def cancel(self) -> None:
        """Start no more calls, not even in an emit that is under way. Repeating it is harmless."""
        for entry in self._entries:
            entry.retire()
        undos, self._on_cancel = self._on_cancel, []
        self._entries = []
        for undo in undos:
            undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()

    def __repr__(self) -> str:
        return f"<Subscription {self.name}{'' if self.active else ', cancelled'}>"
