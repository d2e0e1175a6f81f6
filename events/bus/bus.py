"""The bus: subscribing, emitting, and the run that the handlers take part in."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, Self, TypeVar, Unpack, get_args

from blinker import Signal

from rlbus.events.bus.clock import Clock, Every
from rlbus.events.bus.errors import HeldErrors, error_text
from rlbus.events.bus.failures import Failures
from rlbus.events.bus.forms import Forms
from rlbus.events.bus.hooks import HandlerGroup, StreamHandler, check_handler, hooks_of
from rlbus.events.bus.profile import Profile, Timer
from rlbus.events.bus.protocols import Ranks
from rlbus.events.bus.roster import Roster
from rlbus.events.bus.routing import Route, Router
from rlbus.events.bus.run import Run
from rlbus.events.bus.scope import Scope, by_class
from rlbus.events.bus.signal import EventSignal
from rlbus.events.bus.subscription import (
    Entry,
    OnError,
    OptionArguments,
    Options,
    Priorities,
    Subscription,
)
from rlbus.events.types.base import Event, check_event, check_event_class
from rlbus.events.types.run import (
    AlgorithmEnd,
    AlgorithmInit,
    HandlerFailed,
    Status,
    Stop,
    StopKind,
    TrainResult,
)
from rlbus.events.types.step import EnvStep
from rlbus.utils.callables import check_callable, name_of
from rlbus.utils.checks import check_choice

E = TypeVar("E", bound=Event)
R = TypeVar("R")


class Bus:
    """Carries a run's events to its handlers. Leaving `with Bus() as bus:` closes it.

    Any thread may emit and subscribe. A bus belongs to one process, and does not pickle.

    >>> from rlbus.events import TrainResult
    >>> bus = Bus()
    >>> _ = bus.subscribe(TrainResult, lambda event: print("second"))
    >>> _ = bus.subscribe(TrainResult, lambda event: print("first"), priority=10)
    >>> _ = bus.emit(TrainResult(result={"loss": 0.5}))
    first
    second

    Attributes:
        clock: The run's counts of steps, episodes and results.
        closed: Whether `close` has been called.
        current_run: The run under way, or else the last or the coming one.
        ranks: What `Distributed` offers the other handlers, or `None` without it.
        added: A `blinker.Signal` that is sent each object as it is added. Raising refuses it.
        closing: One that is sent the bus as it begins to close, while all is still in place.
    """

    def __init__(self) -> None:
        self.clock = Clock()
        self.closed = False
        self.current_run = Run()
        self.ranks: Ranks | None = None
        self.added, self.closing = Signal(), Signal()
        self._after_run: BaseException | None = None
        self._lock = threading.RLock()
        ticks: dict[type[Event], Entry] = {
            EnvStep: Entry(self.clock.count_step, "clock", Options()),
            TrainResult: Entry(self.clock.count_result, "clock", Options()),
        }
        self._router = Router(self._lock, ticks, Forms(self.hears, self._tell).entries)
        self._routes = self._router.routes
        self._roster = Roster(self, self._lock)
        self._failures = Failures(self._report)

    def subscribe(
        self,
        event_class: type[E],
        fn: Callable[[E], object],
        priority: Priorities = 0,
        source: str | None = None,
        when: Callable[[E], object] | None = None,
        every: int | Every | None = None,
        once: bool = False,
        exclude: type[Event] | Iterable[type[Event]] = (),
        on_error: OnError = "raise",
        name: str | None = None,
    ) -> Subscription:
        """Call `fn(event)` for each event of this class or a subclass that passes the filters.

        The filters apply in the order `source`, `when`, `every`, `once`.

        Args:
            event_class: The class to hear, such as `EpisodeEnd`, or a family's base class.
            fn: A function of one event. It is held strongly, and what it returns is ignored. A
                callable object with an `attach` method is also attached and closed, as by `add`.
                A method has its object's `reads_steps`.
            priority: Higher runs first, and ties run in the order of subscribing. It is a number,
                or a dict of numbers by event class.
            source: The one source to hear. `None` hears them all.
            when: A function that says whether an event passes.
            every: `N` passes the Nth event, the 2Nth and so on. An `Every` goes by the clock, as
                does `N` on `TrainResult` with no `when`, so a resume changes nothing.
            once: Whether to cancel the subscription at the first event that passes.
            exclude: The subclasses not to hear.
            on_error: If `fn` raises, `"raise"` propagates the error, `"log"` logs it and goes on,
                and `"disable"` also cancels the subscription.
            name: What errors, `describe` and profiles call it.

        Raises:
            TypeError: `fn` cannot take one event or is async, or an option has the wrong type.
            ValueError: An option is out of range.
            RuntimeError: The bus is closed.
        """
        check_event_class(event_class)
        check_callable(fn, None)
        if isinstance(fn, StreamHandler):
            raise TypeError(f"{type(fn).__name__} must hear every step: pass it to bus.add")
        scope = Scope(reads_steps=getattr(getattr(fn, "__self__", fn), "reads_steps", True))
        options = Options(priority, source, when, every, once, exclude, on_error, name, scope)
        self._check_open()
        subscription = Subscription(name or name_of(fn))
        with _cancelled_on_error(subscription):
            if is_object := hasattr(type(fn), "attach"):
                self._roster.attach(fn, options, subscription)
            self._hold(event_class, Entry(fn, subscription.name, options), subscription)
            if is_object:
                self.added.send(fn)
        return subscription

    def on(
        self, event_class: type[E], **options: Unpack[OptionArguments]
    ) -> Callable[[Callable[[E], R]], Callable[[E], R]]:
        """Subscribe the decorated function, with `subscribe`'s options, and return it unchanged."""
        check_event_class(event_class)

        def decorate(fn: Callable[[E], R]) -> Callable[[E], R]:
            self.subscribe(event_class, fn, **options)
            return fn

        return decorate

    def add(self, handler: object, **options: Unpack[OptionArguments]) -> Subscription:
        """Subscribe every `on_<event>` method of an object, after calling its `attach(bus)`.

        Args:
            handler: An object with hooks, or a `HandlerGroup`. It may have any part of the
                `Handler` and `Stateful` protocols, and declare its scope in `hears_source`,
                `hears_relayed` and `rank_zero_only`. With `reads_steps = False` it says that it
                reads only the totals of episodes, so their old rewards are not kept for it.
            **options: As for `subscribe`. `priority` and `exclude` default to the object's
                attributes of those names, and `every` and `once` count for each method apart.

        Raises:
            TypeError: A hook is misspelt or cannot take one event, the object has nothing to
                call, or it is given one of its `refuses_filters`. Nothing is added.
            ValueError: The object would hear an event twice.
            RuntimeError: The bus is closed.
        """
        self._check_open()
        members = list(HandlerGroup([handler]).handlers())
        for member in members:  # find the mistakes before anything is attached
            check_handler(member)
            Options.of(member, options)
        subscription = Subscription(options.get("name") or type(handler).__name__)
        with _cancelled_on_error(subscription):
            for member in members:
                self._add_one(member, options, subscription)
        return subscription

    def emit(self, event: E) -> E:
        """Call the event's handlers, highest priority first, and return the event.

        An emit inside a handler runs at once. What a handler raises follows its `on_error`.

        Raises:
            TypeError: This is not an instance of an event class.
            RuntimeError: The bus is closed.
        """
        try:
            route = self._routes[type(event)][event.source]
        except (KeyError, AttributeError):
            self._check(event)
            route = self._router.route(type(event), event.source)
        if event.runner is not None:  # whoever relays it advances the clock
            return self.relay(event)
        failures = self._failures.count
        for entry in route:  # as `_call` does, which would cost each emit a call
            call = entry.call
            try:
                call(event)
            except BaseException as error:
                self._failures.handle(error, entry, event, route, failures)
        return event

    def relay(self, event: E) -> E:
        """As `emit`, for an event that has been counted already: the clock does not tick."""
        self._check(event)
        is_relayed = event.runner is not None
        self._call(self._router.uncounted[type(event), event.source, is_relayed], event)
        return event

    def hears(self, event_class: type[Event], source: str = "train", relayed: bool = False) -> bool:
        """Tell whether any handler would hear such an event, its `when` and `every` aside."""
        return bool(self._router.audiences[event_class, source, relayed])

    def count_handlers(self, event_class: type[Event], source: str = "train") -> int:
        """Return how many handlers would hear such an event, their `when` and `every` aside."""
        return len(self._router.audiences[event_class, source, False])

    def reads_steps(self, event_class: type[Event], source: str = "train") -> bool:
        """Tell whether a handler of such an event reads more of an episode than its totals."""
        audience = self._router.audiences[event_class, source, False]
        return any(by_class(one.options.scope.reads_steps, event_class, True) for one in audience)

    @property
    def handlers(self) -> tuple[Any, ...]:
        """The added objects, in order. A closed pipeline stays until its source has another."""
        return self._roster.handlers()

    def describe(self) -> str:
        """Return, for each event class that is heard, its handlers in the order that they run."""
        return self._router.describe()

    def signal(self, event_class: type[Event]) -> EventSignal:
        """Return the `blinker.Signal` that holds this class's subscriptions."""
        check_event_class(event_class)
        return self._router.signal(event_class)

    @contextmanager
    def profile(self) -> Iterator[Profile]:
        """Time every handler within the block. Outside it, nothing is timed or checked.

        Raises:
            RuntimeError: The bus is being profiled already.
        """
        profile, router = Profile(), self._router
        with self._lock:
            if router.timer is not None:
                raise RuntimeError("this bus is being profiled already")
            router.timer = Timer(profile)
            router.forget()
        try:
            yield profile
        finally:
            with self._lock:
                router.timer = None
                router.forget()

    @property
    def rank(self) -> int:
        """This process's rank: 0, unless `Distributed` sets it. Only rank 0 writes files."""
        return self._router.rank

    @rank.setter
    def rank(self, rank: int) -> None:
        with self._lock:
            self._router.rank = rank
            self._router.forget()

    @property
    def run_name(self) -> str | None:
        """The name of the run under way, or `None` outside `bus.run`."""
        return self.current_run.name

    @property
    def run_id(self) -> str:
        """The run's identity. Setting it resumes that run; otherwise each `bus.run` has its own."""
        return self.current_run.id

    @run_id.setter
    def run_id(self, run_id: str) -> None:
        self.current_run.resume(run_id)

    @property
    def resumed(self) -> bool:
        """Whether the run continues another, as after a restore."""
        return self.current_run.resumed

    @property
    def stop_requested(self) -> bool:
        """Whether `request_stop` has been called since the run began. Your loop reads this."""
        return bool(self.current_run.stops)

    @property
    def stop_reason(self) -> str | None:
        """The first reason given to `request_stop`, or `None`. `current_run.stops` has them all."""
        return next((stop.reason for stop in self.current_run.stops), None)

    def request_stop(self, reason: str = "stop requested", kind: StopKind = "user") -> None:
        """Ask the loop to stop. Every request is kept. Safe in a signal handler.

        Under `Distributed` the request takes effect at the next result, on all ranks at once.

        Args:
            reason: Words for people.
            kind: `"limit"`, `"signal"`, `"nan"`, `"pruned"` or `"user"`. After `"nan"`, checkpoints
                are marked as broken, and comparisons count the run as diverged.
        """
        stop = Stop(check_choice("kind", kind, get_args(StopKind)), str(reason))
        if self.ranks is None:
            self.current_run.add_stop(stop)
        else:
            self.ranks.defer_stop(stop)

    def raise_after_run(self, error: BaseException) -> None:
        """Have `bus.run` raise this after `AlgorithmEnd`, unless the run raises by itself."""
        self._after_run = error

    @contextmanager
    def run(self, name: str, config: object = None) -> Iterator[Self]:
        """Emit `AlgorithmInit`, run the block, and emit `AlgorithmEnd` however it ends.

        A new run clears the stop requests, and not the clock.

        Args:
            name: What traces and reports call the run.
            config: Its settings, usually a dict.

        Raises:
            RuntimeError: Another run is under way, or the bus is closed.
        """
        with self._lock:
            self._check_open()
            if self.run_name is not None:
                raise RuntimeError(f"run {self.run_name!r} is under way; runs do not nest")
            run = self.current_run = Run() if self.current_run.is_over else self.current_run
            run.take_stops()
            run.name, self._after_run = str(name), None
        errors = HeldErrors()
        try:
            with errors:
                self.emit(AlgorithmInit(name=name, config=config))
                yield self
            errors.call(self.emit, self._end_by(errors.first))
        finally:
            run.name, run.is_over = None, True
        errors.raise_first()
        if self._after_run is not None:
            raise self._after_run

    def close(self) -> None:
        """Close the added handlers, all of them even if one raises. Then the bus emits no more."""
        errors = HeldErrors()
        if not self.closed:
            errors.call(self.closing.send, self)
        self._roster.close(errors)
        with self._lock:
            self.closed = True
            self._router.retire_all()
        errors.raise_first()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Bus cannot be pickled or copied, nor can a wrapped environment or a handler that "
            "is on one; make the bus in the process that uses it (wrap the vector environment, "
            "not its members), and save a run's state with Checkpoint"
        )

    def _check_open(self) -> None:
        if self.closed:
            raise RuntimeError("the bus is closed")

    def _check(self, event: Event) -> None:
        check_event(event)
        self._check_open()

    def _call(self, route: Route, event: Event) -> None:
        failures = self._failures.count
        for entry in route:
            try:
                entry.call(event)
            except BaseException as error:
                self._failures.handle(error, entry, event, route, failures)

    def _tell(self, event: Event) -> None:
        """Call the handlers alone."""
        is_relayed = event.runner is not None
        self._call(self._router.audiences[type(event), event.source, is_relayed], event)

    def _report(self, failed: HandlerFailed) -> None:
        if not self.closed:
            self.emit(failed)

    def _end_by(self, error: BaseException | None) -> AlgorithmEnd:
        stops = self.current_run.stops
        if error is None:
            status: Status = "stopped" if stops else "completed"
            return AlgorithmEnd(status=status, reason=self.stop_reason, stops=stops)
        failed = isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code)
        status = "failed" if failed else "interrupted"
        return AlgorithmEnd(status=status, reason=error_text(error), error=error, stops=stops)

    def _add_one(self, handler: object, given: OptionArguments, subscription: Subscription) -> None:
        options = Options.of(handler, given)
        is_stream = isinstance(handler, StreamHandler)
        if not is_stream and options.when is None:
            self._roster.refuse_repeat(handler, options.source)
        self._roster.attach(handler, options, subscription)
        options = Options.of(handler, given)  # `attach` may have set the attributes
        for cls, method in hooks_of(handler).items():
            hook = getattr(method, "__name__", "")
            name = f"{type(handler).__name__}.{hook}" if hook.startswith("on_") else name_of(method)
            entry = Entry(method, options.name or name, options, always=is_stream)
            self._hold(cls, entry, subscription)
        self.added.send(handler)

    def _hold(self, cls: type[Event], entry: Entry, subscription: Subscription) -> None:
        entry.join(subscription, cls, self.clock)
        self._router.signal(cls).hold(entry)


@contextmanager
def _cancelled_on_error(subscription: Subscription) -> Iterator[None]:
    try:
        yield
    except BaseException:
        subscription.cancel()
        raise
