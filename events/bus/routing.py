"""Who hears an event, and in what order."""

import threading
from collections.abc import Callable, Mapping

from rlbus.events.bus.profile import Timer
from rlbus.events.bus.signal import EventSignal
from rlbus.events.bus.subscription import Entry
from rlbus.events.types.base import Event, check_event_class, event_classes

Route = tuple[Entry, ...]
Routes = dict[type[Event], dict[str, Route]]
"""By class, and then by source."""

Key = tuple[type[Event], str, bool]
"""An event's class and source, and whether it is relayed."""


class Known(dict[Key, Route]):
    """Routes that are worked out when they are first looked up."""

    def __init__(self, lock: threading.RLock, work_out: Callable[..., Route]) -> None:
        self._lock, self._work_out = lock, work_out

    def __missing__(self, key: Key) -> Route:
        with self._lock:
            found = self[key] = self._work_out(*key)
        return found


class Router:
    """Holds the subscriptions, and works out each route when it is first asked for.

    Args:
        ticks: The bus's entries that count the `"train"` source's events on its clock.
        forms: Its entries that give an ending in its other form.
    """

    def __init__(
        self,
        lock: threading.RLock,
        ticks: Mapping[type[Event], Entry],
        forms: Mapping[type[Event], Entry],
    ) -> None:
        self.routes: Routes = {}
        """What `emit` calls for an event of this process: the handlers and the bus's entries."""
        self.timer: Timer | None = None
        self.rank = 0
        self._lock, self._ticks, self._forms = lock, ticks, forms
        self._signals: dict[type[Event], EventSignal] = {}
        self.forget()

    def forget(self) -> None:
        self.routes.clear()
        # New dicts: a weak receiver may die while a route is worked out, and that one is stale.
        self.audiences = Known(self._lock, self._audience)
        """The handlers alone."""
        self.uncounted = Known(self._lock, self._uncounted)
        """All that an event passes through but the clock."""

    def signal(self, cls: type[Event]) -> EventSignal:
        with self._lock:
            if cls not in self._signals:
                self._signals[cls] = EventSignal(self._lock, self.forget)
            return self._signals[cls]

    def route(self, cls: type[Event], source: str) -> Route:
        """Return all that an event of this process passes through."""
        with self._lock:
            known = self.routes.setdefault(cls, {})
            ticks = _own(self._ticks, cls) if source == "train" else []
            known[source] = (*ticks, *self.uncounted[cls, source, False])
            return known[source]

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
                    detail = ", ".join(entry.options.notes(cls))
                    line = f"  {entry.options.priority_for(cls):>6g}  {entry.name}"
                    lines.append(f"{line}  ({detail})" if detail else line)
        return "\n".join(lines) or "no subscriptions"

    def _audience(self, cls: type[Event], source: str, is_relayed: bool) -> Route:
        entries = self._hearing(cls, source, is_relayed)
        return tuple(entries if self.timer is None else map(self.timer.timed, entries))

    def _uncounted(self, cls: type[Event], source: str, is_relayed: bool) -> Route:
        entries = [*self.audiences[cls, source, is_relayed], *_own(self._forms, cls)]
        return tuple(sorted(entries, key=lambda entry: -entry.options.priority_for(cls)))

    def _is_muted(self, cls: type[Event]) -> bool:
        return cls in self._signals and self._signals[cls].is_muted

    def _hearing(self, cls: type[Event], source: str, is_relayed: bool) -> list[Entry]:
        check_event_class(cls)
        if not isinstance(source, str):
            raise TypeError(f"an event's source must be a string, found {source!r}")
        entries = [] if self._is_muted(cls) else self._ordered(cls, source)
        return [e for e in entries if e.options.scope.covers(cls, source, is_relayed, self.rank)]

    def _ordered(self, cls: type[Event], source: str | None) -> list[Entry]:
        """Return who is subscribed to `cls` from `source`, or from any if that is `None`."""
        entries: list[Entry] = []
        for base in cls.__mro__:
            if (signal := self._signals.get(base)) is not None:
                entries += signal.all_entries() if source is None else signal.entries_for(source)
        entries = [entry for entry in entries if not issubclass(cls, entry.options.exclude)]
        return sorted(entries, key=lambda entry: (-entry.options.priority_for(cls), entry.order))


def _own(entries: Mapping[type[Event], Entry], cls: type[Event]) -> list[Entry]:
    return [entry for base, entry in entries.items() if issubclass(cls, base)]
