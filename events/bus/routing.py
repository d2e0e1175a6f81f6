"""Who hears an event, and in what order."""

import threading
from typing import NamedTuple

from rlbus.events.bus.clock import Clock
from rlbus.events.bus.profile import Timer
from rlbus.events.bus.signal import EventSignal
from rlbus.events.bus.subscription import Entry, Options
from rlbus.events.types.base import Event, check_event_class, event_classes
from rlbus.events.types.run import TrainResult
from rlbus.events.types.step import EnvStep

Route = tuple[Entry, ...]


class Audience(NamedTuple):
    """How many handlers hear a kind of event, and whether any of them needs it built."""

    size: int
    needs: bool


class Router:
    """Holds the subscriptions. `routes` and `audiences` are caches, by class and then by source."""

    def __init__(self, clock: Clock, lock: threading.RLock) -> None:
        self.routes: dict[type[Event], dict[str, Route]] = {}
        self.audiences: dict[type[Event], dict[str, Audience]] = {}
        self.ticks: dict[type[Event], Entry] = {
            EnvStep: Entry(clock.count_step, "clock", Options()),
            TrainResult: Entry(clock.count_result, "clock", Options()),
        }
        self.timer: Timer | None = None
        self._lock = lock
        self._signals: dict[type[Event], EventSignal] = {}

    def forget(self) -> None:
        self.routes.clear()
        self.audiences.clear()

    def signal(self, cls: type[Event]) -> EventSignal:
        with self._lock:
            if cls not in self._signals:
                self._signals[cls] = EventSignal(self._lock, self.forget)
            return self._signals[cls]

    def route(self, cls: type[Event], source: str) -> Route:
        """Return what an emit calls: the clock, if it counts this event, and then the handlers."""
        with self._lock:
            # Held from the start: a weak receiver that dies meanwhile discards this very dict.
            routes = self.routes.setdefault(cls, {})
            if source not in routes:
                entries = self._hearing(cls, source)
                if self.timer is not None:
                    entries = [self.timer.timed(entry) for entry in entries]
                if source == "train":
                    entries[:0] = [one for base, one in self.ticks.items() if issubclass(cls, base)]
                routes[source] = tuple(entries)
            return routes[source]

    def audience(self, cls: type[Event], source: str) -> Audience:
        with self._lock:
            audiences = self.audiences.setdefault(cls, {})
            entries = self._hearing(cls, source)
            needs = any(not issubclass(cls, entry.passive_to) for entry in entries)
            audiences[source] = Audience(len(entries), needs)
            return audiences[source]

    def retire_all(self) -> None:
        with self._lock:
            for signal in self._signals.values():
                for entry in signal.all_entries():
                    entry.retire()
            self.forget()

    def describe(self) -> str:
        lines = []
        with self._lock:
            for cls in (cls for classes in event_classes().values() for cls in classes):
                if entries := self._ordered(cls, None):
                    lines.append(cls.__name__ + (" (muted)" if self._is_muted(cls) else ""))
                for entry in entries:
                    options = entry.options
                    notes = [] if options.source is None else [f"source={options.source!r}"]
                    detail = ", ".join(notes + options.skipping())
                    line = f"  {options.priority_for(cls):>6g}  {entry.name}"
                    lines.append(f"{line}  ({detail})" if detail else line)
        return "\n".join(lines) or "no subscriptions"

    def _is_muted(self, cls: type[Event]) -> bool:
        return cls in self._signals and self._signals[cls].is_muted

    def _hearing(self, cls: type[Event], source: str) -> list[Entry]:
        check_event_class(cls)
        if not isinstance(source, str):
            raise TypeError(f"an event's source must be a string, found {source!r}")
        return [] if self._is_muted(cls) else self._ordered(cls, source)

    def _ordered(self, cls: type[Event], source: str | None) -> list[Entry]:
        """Return who hears `cls` from `source`, or from any source if that is `None`."""
        entries: list[Entry] = []
        for base in cls.__mro__:
            if (signal := self._signals.get(base)) is not None:
                entries += signal.all_entries() if source is None else signal.entries_for(source)
        entries = [entry for entry in entries if not issubclass(cls, entry.options.exclude)]
        return sorted(entries, key=lambda entry: (-entry.options.priority_for(cls), entry.order))
