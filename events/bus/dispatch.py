"""Getting an event to its handlers in order, and what happens when one raises."""

import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from rlbus.events.bus.clock import Clock
from rlbus.events.bus.profile import Profile
from rlbus.events.bus.signal import EventSignal
from rlbus.events.bus.subscription import Entry, Options
from rlbus.events.types.base import Event, check_event_class
from rlbus.events.types.run import AlgorithmEnd, HandlerFailed, TrainResult
from rlbus.events.types.step import EnvStep

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

E = TypeVar("E", bound=Event)

_NOTE = "rlbus: raised in handler"


class Dispatcher:
    """The half of `Bus` that emits."""

    def __init__(self) -> None:
        self.clock = Clock()
        self.closed = False
        self._lock = threading.RLock()
        self._signals: dict[type[Event], EventSignal] = {}
        self._routes: dict[type[Event], dict[str, tuple[Entry, ...]]] = {}
        self._counts: dict[type[Event], dict[str, int]] = {}
        self._ticks: dict[type[Event], Entry] = {
            EnvStep: Entry(self.clock._tick_step, "clock", Options()),
            TrainResult: Entry(self.clock._tick_result, "clock", Options()),
        }
        self._profile: Profile | None = None
        self._thread = threading.local()

    def emit(self, event: E) -> E:
        """Call the event's handlers, highest priority first, and return the event."""
        try:
            route = self._routes[type(event)][event.source]
        except KeyError:
            route = self._route_of(event)
        for entry in route:
            call = entry.call  # Python specialises this load, and not `entry.call(event)`
            try:
                call(event)
            except BaseException as error:
                self._failed(entry, event, error, route)
        return event

    def relay(self, event: E) -> E:
        """Emit an event that has been counted already: the clock does not tick."""
        route = self._route_of(event)
        for entry in route[self._ticks_first(route) :]:
            try:
                entry.call(event)
            except BaseException as error:
                self._failed(entry, event, error, route)
        return event

    def hears(self, event_class: type[Event], source: str = "train") -> bool:
        """Tell whether any handler is subscribed to such an event, its filters aside."""
        try:
            return self._counts[event_class][source] > 0
        except KeyError:
            return self.count_handlers(event_class, source) > 0

    def count_handlers(self, event_class: type[Event], source: str = "train") -> int:
        """Return how many handlers are subscribed to such an event, their filters aside."""
        try:
            return self._counts[event_class][source]
        except KeyError:
            with self._lock:
                counts = self._counts.setdefault(event_class, {})
                route = () if self.closed else self._route(event_class, source)
                counts[source] = len(route) - self._ticks_first(route)
                return counts[source]

    def signal(self, event_class: type[Event]) -> EventSignal:
        """Return the `blinker.Signal` that holds this class's subscriptions."""
        check_event_class(event_class)
        with self._lock:
            if event_class not in self._signals:
                self._signals[event_class] = EventSignal(self._lock, self._forget_routes)
            return self._signals[event_class]

    @contextmanager
    def profile(self) -> Iterator[Profile]:
        """Time every handler within the block. Outside it, nothing is timed or checked."""
        profile = Profile()
        with self._lock:
            if self._profile is not None:
                raise RuntimeError("this bus is being profiled already")
            self._profile = profile
            self._forget_routes()
        try:
            yield profile
        finally:
            with self._lock:
                self._profile = None
                self._forget_routes()

    def _forget_routes(self) -> None:
        self._routes, self._counts = {}, {}

    def _ticks_first(self, route: tuple[Entry, ...]) -> bool:
        return bool(route) and route[0] in self._ticks.values()

    def _route_of(self, event: Event) -> tuple[Entry, ...]:
        if not isinstance(event, Event):
            raise TypeError(f"expected an event (an instance of an event class), found {event!r}")
        return self._route(type(event), event.source)

    def _route(self, cls: type[Event], source: str) -> tuple[Entry, ...]:
        check_event_class(cls)
        if not isinstance(source, str):
            raise TypeError(f"an event's source must be a string, found {source!r}")
        with self._lock:
            self._check_open()
            # Held from the start: a weak receiver that dies meanwhile discards this very dict.
            routes = self._routes.setdefault(cls, {})
            if source not in routes:
                entries = []
                if cls not in self._signals or not self._signals[cls].is_muted:
                    entries = self._ordered(cls, source)
                if self._profile is not None:
                    entries = [self._profile._timed(entry) for entry in entries]
                if source == "train":
                    entries[:0] = [t for base, t in self._ticks.items() if issubclass(cls, base)]
                routes[source] = tuple(entries)
            return routes[source]

    def _ordered(self, cls: type[Event], source: str | None) -> list[Entry]:
        """Return who hears `cls` from `source`, or from any source if that is `None`."""
        entries: list[Entry] = []
        for base in cls.__mro__:
            if (signal := self._signals.get(base)) is not None:
                entries += signal.all_entries() if source is None else signal.entries_for(source)
        entries = [entry for entry in entries if not issubclass(cls, entry.options.exclude)]
        return sorted(entries, key=lambda entry: (-entry.options.priority_for(cls), entry.order))

    def _check_open(self) -> None:
        if self.closed:
            raise RuntimeError("the bus is closed")

    def _failed(
        self, entry: Entry, event: Event, error: BaseException, route: tuple[Entry, ...]
    ) -> None:
        """Return if the emit goes on; otherwise call who must still hear the event, and raise."""
        if not self._propagates(entry, event, error):
            return
        for later in route[route.index(entry) + 1 :]:
            if later.always or isinstance(event, AlgorithmEnd):
                try:
                    later.call(event)
                except BaseException as another:
                    if self._propagates(later, event, another):
                        error = first_of(error, another)
        raise error

    def _propagates(self, entry: Entry, event: Event, error: BaseException) -> bool:
        if not isinstance(error, Exception):
            return True
        policy = entry.options.on_error
        if policy == "disable" and entry.subscription is not None:
            entry.subscription.cancel()
        if getattr(self._thread, "reporting", False):
            # Raising here would hide the first error, and reporting might never end.
            _warn(entry, event, error)
            return False
        notes = getattr(error, "__notes__", ())
        if not any(note.startswith(_NOTE) for note in notes):
            if policy == "raise":
                error.add_note(f"{_NOTE} {entry.name}, on {type(event).__name__}")
            self._report(entry, event, error)
        if policy != "raise":
            _warn(entry, event, error)
        return policy == "raise"

    def _report(self, entry: Entry, event: Event, error: Exception) -> None:
        if self.closed:
            return
        self._thread.reporting = True
        try:
            self.emit(
                HandlerFailed(
                    handler=entry.name, failed_event=event, error=error, source=event.source
                )
            )
        finally:
            self._thread.reporting = False


def first_of(error: BaseException | None, another: BaseException) -> BaseException:
    """Of two errors, return the one to raise: the first, unless the second is an interrupt."""
    if error is None or (isinstance(error, Exception) and not isinstance(another, Exception)):
        return another
    if another is not error:
        _log().warning("a further error is hidden by the first", error=_describe(another))
    return error


def _describe(error: BaseException) -> str:
    text = traceback.format_exception_only(error)[0].strip()  # safe for a failing __str__
    frames = traceback.extract_tb(error.__traceback__)
    return f"{text} ({frames[-1].filename}:{frames[-1].lineno})" if frames else text


def _log() -> "FilteringBoundLogger":
    import structlog  # slow to import, and most runs never get here

    logger: FilteringBoundLogger = structlog.get_logger("rlbus")
    return logger


def _warn(entry: Entry, event: Event, error: Exception) -> None:
    _log().warning(
        "handler disabled" if entry.options.on_error == "disable" else "handler failed",
        handler=entry.name,
        on=type(event).__name__,
        error=_describe(error),
    )
