"""The bus: who is subscribed, and the run that they take part in."""

import functools
import secrets
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar, Unpack

from attrs import define

from rlbus.events.bus.clock import Every
from rlbus.events.bus.dispatch import Dispatcher, first_of
from rlbus.events.bus.hooks import HandlerGroup, StreamHandler, check_callable, hooks_of, name_of
from rlbus.events.bus.protocols import Ranks
from rlbus.events.bus.subscription import (
    Entry,
    OnError,
    OptionArguments,
    Options,
    Priorities,
    Subscription,
)
from rlbus.events.types.base import Event, check_event_class, event_classes
from rlbus.events.types.run import AlgorithmEnd, AlgorithmInit

E = TypeVar("E", bound=Event)
F = TypeVar("F", bound=Callable[[Any], Any])


@define(eq=False)
class _Added:
    handler: Any
    options: Options
    subscription: Subscription | None  # None once cancelled, for a handler that outlives that


class Bus(Dispatcher):
    """Carries a run's events to its handlers.

    >>> from rlbus.events import TrainResult
    >>> bus = Bus()
    >>> _ = bus.subscribe(TrainResult, lambda event: print("second"))
    >>> _ = bus.subscribe(TrainResult, lambda event: print("first"), priority=10)
    >>> _ = bus.emit(TrainResult(result={"loss": 0.5}))
    first
    second
    """

    def __init__(self) -> None:
        super().__init__()
        self.run_name: str | None = None
        """The name of the run under way, or `None` outside `bus.run`."""
        self.stop_reason: str | None = None
        self.rank = 0
        self.ranks: Ranks | None = None
        self.resumed = False
        self._run_id, self._id_is_used = secrets.token_hex(8), False
        self._added: list[_Added] = []

    @property
    def run_id(self) -> str:
        """The run's identity. A restore sets it, and otherwise each `bus.run` has its own."""
        return self._run_id

    @run_id.setter
    def run_id(self, run_id: str) -> None:
        self._run_id, self._id_is_used = run_id, False
        self.resumed = True

    def needs(self, event_class: type[Event], source: str = "train") -> bool:
        """As `hears`, leaving out the passive hooks."""
        return self.hears(event_class, source)

    def subscribe(
        self,
        event_class: type[E],
        fn: Callable[[E], Any],
        priority: Priorities = 0,
        source: str | None = None,
        when: Callable[[E], Any] | None = None,
        every: int | Every | None = None,
        once: bool = False,
        exclude: type[Event] | Iterable[type[Event]] = (),
        on_error: OnError = "raise",
        name: str | None = None,
    ) -> Subscription:
        """Call `fn(event)` for each event of this class or a subclass that passes the filters.

        A callable object with an `attach` method is also attached and closed, as by `add`.
        """
        check_event_class(event_class)
        check_callable(fn, None)
        if isinstance(fn, StreamHandler):
            raise TypeError(f"{type(fn).__name__} must hear every step: pass it to bus.add")
        options = Options(
            priority=priority,
            source=source,
            when=when,
            every=every,
            once=once,
            exclude=exclude,
            on_error=on_error,
            name=name,
        )
        self._check_open()
        subscription = Subscription(name or name_of(fn))
        if hasattr(type(fn), "attach"):
            self._attach(fn, options, subscription)
        self._hold(event_class, Entry(fn, subscription.name, options), subscription)
        return subscription

    def on(self, event_class: type[Event], **options: Unpack[OptionArguments]) -> Callable[[F], F]:
        """Subscribe the decorated function, and return it unchanged."""
        check_event_class(event_class)

        def decorate(fn: F) -> F:
            self.subscribe(event_class, fn, **options)
            return fn

        return decorate

    def add(self, handler: Any, **options: Unpack[OptionArguments]) -> Subscription:
        """Subscribe every `on_<event>` method of an object, after calling its `attach(bus)`.

        `priority` and `exclude` default to its attributes. `every` and `once` count per method.
        Cancelling calls its `detach(bus)`, and closing the bus its `close()`, if it has them.
        """
        self._check_open()
        members = list(handler.handlers()) if isinstance(handler, HandlerGroup) else [handler]
        for member in members:  # find the mistakes before anything is attached
            _check_handler(member)
            _options_for(member, options)
        subscription = Subscription(options.get("name") or type(handler).__name__)
        try:
            for member in members:
                self._add_one(member, options, subscription)
        except BaseException:
            subscription.cancel()
            raise
        return subscription

    @property
    def handlers(self) -> tuple[Any, ...]:
        """The added objects in order, and the pipelines that were attached at some time."""
        with self._lock:
            return tuple({id(added.handler): added.handler for added in self._added}.values())

    def describe(self) -> str:
        """Return, for each event class that is heard, its handlers in the order that they run."""
        lines = []
        with self._lock:
            for cls in (cls for classes in event_classes().values() for cls in classes):
                entries = self._ordered(cls, None)
                if entries:
                    muted = cls in self._signals and self._signals[cls].is_muted
                    lines.append(cls.__name__ + (" (muted)" if muted else ""))
                for entry in entries:
                    options = entry.options
                    notes = [] if options.source is None else [f"source={options.source!r}"]
                    detail = ", ".join(notes + options.skipping())
                    line = f"  {options.priority_for(cls):>6g}  {entry.name}"
                    lines.append(f"{line}  ({detail})" if detail else line)
        return "\n".join(lines) or "no subscriptions"

    @property
    def stop_requested(self) -> bool:
        return self.stop_reason is not None

    def request_stop(self, reason: str = "stop requested") -> None:
        """Ask the loop to stop. The first reason is kept. Safe in a signal handler."""
        if self.ranks is not None:
            self.ranks.defer_stop(str(reason))
        elif self.stop_reason is None:
            self.stop_reason = str(reason)

    @contextmanager
    def run(self, name: str, config: Any = None) -> Iterator[Self]:
        """Emit `AlgorithmInit`, run the block, and emit `AlgorithmEnd` however it ends."""
        with self._lock:
            self._check_open()
            if self.run_name is not None:
                raise RuntimeError(f"run {self.run_name!r} is under way; runs do not nest")
            self.run_name, self.stop_reason = str(name), None
            if self._id_is_used:
                self._run_id, self.resumed = secrets.token_hex(8), False
        try:
            try:
                self.emit(AlgorithmInit(name=name, config=config))
                yield self
            except BaseException as error:
                try:
                    self.emit(_end_by(error))
                except BaseException as another:
                    if first_of(error, another) is another:
                        raise
                raise
            self.emit(
                AlgorithmEnd(
                    status="stopped" if self.stop_requested else "completed",
                    reason=self.stop_reason,
                )
            )
        finally:
            self.run_name, self._id_is_used = None, True

    def close(self) -> None:
        """Close the added handlers, all of them even if one raises. Then the bus emits no more."""
        with self._lock:
            added, self._added = self._added, []
        # Trackers go first, since they emit as they close, and logs last, so that they hear it.
        added.sort(
            key=lambda one: (
                not isinstance(one.handler, StreamHandler),
                -one.options.priority_for(AlgorithmEnd),
            )
        )
        steps = list({id(a.handler): getattr(a.handler, "close", None) for a in added}.values())
        steps += [one.subscription.cancel for one in added if one.subscription is not None]
        error = None
        for step in filter(callable, steps):
            try:
                step()
            except BaseException as another:
                error = first_of(error, another)
        with self._lock:
            self.closed = True
            for signal in self._signals.values():
                for entry in signal.all_entries():
                    entry.retire()
            self._forget_routes()
        if error is not None:
            raise error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _add_one(self, handler: Any, given: OptionArguments, subscription: Subscription) -> None:
        options = _options_for(handler, given)
        is_stream = isinstance(handler, StreamHandler)
        if not is_stream and options.when is None:
            self._refuse_repeat(handler, options.source)
        self._attach(handler, options, subscription)
        options = _options_for(handler, given)  # `attach` may have set the attributes
        for cls, method in hooks_of(handler).items():
            hook = getattr(method, "__name__", "")
            name = f"{type(handler).__name__}.{hook}" if hook.startswith("on_") else name_of(method)
            entry = Entry(method, options.name or name, options, always=is_stream)
            self._hold(cls, entry, subscription)

    def _refuse_repeat(self, handler: Any, source: str | None) -> None:
        for added in tuple(self._added):
            if added.handler is handler and (
                source is None or added.options.source in (None, source)
            ):
                raise ValueError(
                    f"this {type(handler).__name__} is on the bus already, "
                    "and would hear each event twice"
                )

    def _attach(self, handler: Any, options: Options, subscription: Subscription) -> None:
        added = _Added(handler, options, subscription)
        with self._lock:
            known = any(one.handler is handler and one.subscription for one in self._added)
            if isinstance(handler, StreamHandler):
                handler._bind(self, "train" if options.source is None else options.source)
                self._added = [one for one in self._added if one.handler is not handler]
            self._added.append(added)
        try:
            if not known and hasattr(handler, "attach"):
                handler.attach(self)
        except BaseException:
            with self._lock:
                self._added.remove(added)
            if isinstance(handler, StreamHandler):
                handler._unbind()
            raise
        subscription._on_cancel.append(functools.partial(self._detach, added))

    def _detach(self, added: _Added) -> None:
        handler = added.handler
        is_stream = isinstance(handler, StreamHandler)
        with self._lock:
            added.subscription = None
            if added in self._added and not (is_stream and handler.outlives_subscription):
                self._added.remove(added)
            if any(one.handler is handler and one.subscription for one in self._added):
                return
        if is_stream:
            handler._unbind()
        if hasattr(handler, "detach"):
            handler.detach(self)

    def _hold(self, cls: type[Event], entry: Entry, subscription: Subscription) -> None:
        entry.subscription = subscription
        entry.install_filters(self.clock)
        subscription._entries.append(entry)
        self.signal(cls).hold(entry)


def _check_handler(handler: Any) -> None:
    if isinstance(handler, type):
        raise TypeError(f"bus.add takes an object, found a class: pass {handler.__name__}()")
    hooks = hooks_of(handler)
    for method in hooks.values():
        check_callable(method, None)
    if not hooks and not any(hasattr(handler, name) for name in ("attach", "state_dict", "close")):
        raise TypeError(f"{name_of(handler)} has no on_<event> method; functions go to subscribe")


def _options_for(handler: Any, given: OptionArguments) -> Options:
    arguments: dict[str, Any] = {
        "priority": getattr(handler, "priority", 0),
        "exclude": getattr(handler, "exclude", ()),
        **given,
    }
    if not isinstance(handler, StreamHandler):
        return Options(**arguments)
    if arguments.get("source") is None:
        arguments["source"] = "train"
    options = Options(**arguments)
    if refused := options.skipping() + ["exclude"] * bool(options.exclude):
        raise TypeError(
            f"{type(handler).__name__} must hear every step, so it refuses {', '.join(refused)}"
        )
    return options


def _end_by(error: BaseException) -> AlgorithmEnd:
    failed = isinstance(error, Exception) or (isinstance(error, SystemExit) and bool(error.code))
    reason = traceback.format_exception_only(error)[0].strip()
    return AlgorithmEnd(status="failed" if failed else "interrupted", reason=reason, error=error)
