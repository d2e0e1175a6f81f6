"""Subscriptions, their options, and the filters that stand before a handler."""

import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from typing import Any, Literal, Self, TypedDict, get_args

from attrs import evolve, field, frozen

from rlbus.events.bus.clock import Clock, Every
from rlbus.events.bus.hooks import StreamHandler
from rlbus.events.bus.scope import Scope, by_class
from rlbus.events.types.base import Event, check_event_class
from rlbus.events.types.episode import EpisodeEvent
from rlbus.events.types.run import AlgorithmEvent, TrainResult
from rlbus.events.types.step import StepEvent
from rlbus.utils.callables import check_callable
from rlbus.utils.checks import check_choice, check_count

OnError = Literal["raise", "log", "disable"]
Priorities = float | Mapping[type[Event], float]

_QUIET_EVENTS = 4


class Priority(IntEnum):
    """Where the stock handlers run. Higher runs first, and any number will do.

    Attributes:
        CONNECT: Pipelines, so that the other handlers see transformed values.
        EVALUATE: `Evaluate`.
        METRICS: The handlers that add figures to a result.
        DEFAULT: Your own handlers.
        STOP: The stop rules, which read the finished result.
        CHECKPOINT: `Checkpoint`.
        LOG: The handlers that write what the others have done.
        TRACK: `EpisodeTracker`, so that episode events follow the step that causes them.
    """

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


@frozen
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
    scope: Scope = field(factory=Scope)

    @classmethod
    def of(cls, handler: object, given: OptionArguments) -> "Options":
        """Join what `bus.add` was given with the handler's own attributes."""
        cls(**given).refuse_for(handler)
        own = {n: getattr(handler, n) for n in ("priority", "exclude") if hasattr(handler, n)}
        options = cls(**{**own, **given}, scope=Scope.of(handler))
        is_stream = isinstance(handler, StreamHandler)
        return evolve(options, source="train") if is_stream and options.source is None else options

    def __attrs_post_init__(self) -> None:
        priorities = self.priority if isinstance(self.priority, Mapping) else {Event: self.priority}
        for cls, number in priorities.items():
            check_event_class(cls)
            if not isinstance(number, numbers.Real) or math.isnan(number):
                raise TypeError(f"priority must be a number, found {number!r}")
        if not isinstance(self.source, str | None):
            raise TypeError(f"source must be a string or None, found {self.source!r}")
        if self.when is not None:
            if inspect.iscoroutinefunction(self.when):
                raise TypeError("when must answer at once, so it cannot be async")
            check_callable(self.when, None)
        if not isinstance(self.every, Every | None):
            check_count("every", self.every)
        check_choice("on_error", self.on_error, get_args(OnError))

    def priority_for(self, cls: type[Event]) -> float:
        priority: float = by_class(self.priority, cls, 0)
        return priority

    @property
    def is_filtered(self) -> bool:
        return self.when is not None or self.every is not None or self.once

    def refuse_for(self, handler: object) -> None:
        """Raise `TypeError` for a filter that the handler lists in `refuses_filters`."""
        filters = self._filters() | ({"exclude": "exclude"} if self.exclude else {})
        if self.source not in (None, getattr(handler, "source", "train")):
            filters["source"] = f"source={self.source!r}"
        listed = getattr(handler, "refuses_filters", ())
        if refused := ", ".join(text for name, text in filters.items() if name in listed):
            name = type(handler).__name__
            if isinstance(handler, StreamHandler):
                raise TypeError(f"{name} must hear every step, so it refuses {refused}")
            raise TypeError(
                f"{name} would miss events that it depends on, so bus.add refuses {refused} for "
                f"it; what it can leave out is set by its own arguments: see help({name})"
            )

    def notes(self, cls: type[Event]) -> list[str]:
        """Name what can keep an event of this class from the handler."""
        source = self.source or self.scope.source_for(cls)
        return [*([] if source is None else [f"source={source!r}"]), *self._filters().values()]

    def _filters(self) -> dict[str, str]:
        texts = {
            "when": self.when is not None and "when",
            "every": self.every is not None and f"every={self.every}",
            "once": self.once and "once",
            "on_error": self.on_error != "raise" and f"on_error={self.on_error!r}",
        }
        return {name: text for name, text in texts.items() if text}


def _ignore(event: Event) -> None:
    pass


class Entry:
    """One function on one event class. `emit` calls `call`, and cancelling swaps it."""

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

    def join(self, subscription: "Subscription", cls: type[Event], clock: Clock) -> None:
        """Become part of a subscription, and put `when`, `every` and `once` before the function."""
        self.subscription = subscription
        subscription.entries.append(self)
        if not self.options.is_filtered:
            return
        fn, when, every, once = self.fn, self.options.when, self.options.every, self.options.once
        due = None if every is None else _gate(every, clock, self.name)
        if every and not isinstance(every, Every) and cls is TrainResult and when is None:
            due = _result_gate(every, clock)
        calls = itertools.count()  # `next` is atomic, so one thread alone is the first

        def filtered(event: Event) -> None:
            if (when is not None and not when(event)) or (due is not None and not due(event)):
                return
            if once:
                if next(calls):
                    return
                self.retire()
            fn(event)

        self.call = filtered


def _result_gate(every: int, clock: Clock) -> Callable[[Event], bool]:
    """Go by the clock where it counts, so that the same results pass after a resume."""
    others = itertools.count(1)

    def is_due(event: Event) -> bool:
        is_counted = event.source == "train" and event.runner is None
        return (clock.iterations if is_counted else next(others)) % every == 0

    return is_due


def _gate(every: int | Every, clock: Clock, name: str) -> Callable[[Event], bool]:
    passed = itertools.count(1)
    if not isinstance(every, Every):
        return lambda event: next(passed) % every == 0
    due, needs_steps = every.gate(clock), bool(every.steps or every.episodes)

    def is_due(event: Event) -> bool:
        if needs_steps and not clock.steps:
            # Any number of the events that set a run up may precede a step.
            is_work = not isinstance(event, AlgorithmEvent | EpisodeEvent | StepEvent)
            is_late = is_work and next(passed) > _QUIET_EVENTS
            clock.require_steps(f"{name} with every={every}", is_late=is_late)
        return due()

    return is_due


class Subscription:
    """What `bus.subscribe` and `bus.add` return. Leaving `with subscription:` cancels it.

    Attributes:
        name: The `name` option, or else the function's or the object's own.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.entries: list[Entry] = []
        self._on_cancel: list[Callable[[], object]] = []

    @property
    def active(self) -> bool:
        """Whether any of its functions can still be called."""
        return any(entry.active for entry in self.entries)

    def on_cancel(self, undo: Callable[[], object]) -> None:
        """Have `cancel` call `undo()`, once."""
        self._on_cancel.append(undo)

    def cancel(self) -> None:
        """Start no more calls, not even in an emit that is under way. Repeating it is harmless."""
        for entry in self.entries:
            entry.retire()
        undos, self._on_cancel = self._on_cancel, []
        self.entries = []
        for undo in undos:
            undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()

    def __repr__(self) -> str:
        return f"<Subscription {self.name}{'' if self.active else ', cancelled'}>"
