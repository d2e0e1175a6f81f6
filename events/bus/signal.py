"""The blinker signal that holds one event class's subscriptions."""

import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from blinker import ANY, Signal

from rlbus.events.bus.subscription import Entry, Options
from rlbus.events.types.base import Event
from rlbus.utils.callables import check_callable, name_of

F = TypeVar("F", bound=Callable[..., Any])


def _identity(receiver: Any) -> Hashable:
    # Each look-up of a method makes a new object, so go by its parts.
    if inspect.ismethod(receiver):
        return id(receiver.__self__), id(receiver.__func__)
    return id(receiver)


class EventSignal(Signal):
    """A `blinker.Signal` that tells its bus of every change. The sender is the event's source."""

    def __init__(self, lock: AbstractContextManager[Any], changed: Callable[[], None]) -> None:
        self._bus_lock = lock
        self._changed = changed
        self._silenced = False
        # blinker keeps no order, so each plain receiver gets an entry that remembers its place.
        self._plain: dict[tuple[Hashable, Any], Entry] = {}
        super().__init__()

    @property
    def is_muted(self) -> bool:
        return self._silenced

    @is_muted.setter
    def is_muted(self, muted: bool) -> None:
        with self._bus_lock:
            self._silenced = muted
            self._changed()

    def connect(self, receiver: F, sender: Any = ANY, weak: bool = True) -> F:
        check_callable(receiver, "train", event=None)
        if sender is not ANY and not isinstance(sender, str):
            raise TypeError(f"the sender must be a source's name, found {sender!r}")
        with self._bus_lock:
            super().connect(receiver, sender, weak)
            key = _identity(receiver), sender
            if not isinstance(receiver, Entry) and key not in self._plain:
                self._plain[key] = self._plain_entry(receiver, key, weak)
            self._changed()
        return receiver

    def disconnect(self, receiver: Callable[..., Any], sender: Any = ANY) -> None:
        """Disconnect a plain receiver, or a function that `bus.subscribe` put on this class."""
        with self._bus_lock:
            super().disconnect(receiver, sender)
            self._changed()
            if isinstance(receiver, Entry):
                return
            for (identity, source), entry in list(self._plain.items()):
                if identity == _identity(receiver) and sender in (ANY, source):
                    entry.retire()
            for entry in self.all_entries():
                if entry.fn == receiver and sender in (ANY, entry.options.source):
                    entry.retire()

    def hold(self, entry: Entry) -> None:
        source = entry.options.source
        with self._bus_lock:
            entry.unlink = lambda: self.disconnect(entry)
            super().connect(entry, ANY if source is None else source, weak=False)
            self._changed()

    def entries_for(self, source: str) -> Iterator[Entry]:
        for receiver in self.receivers_for(source):
            if isinstance(receiver, Entry):
                yield receiver
                continue
            identity = _identity(receiver)
            entry = self._plain.get((identity, ANY)) or self._plain.get((identity, source))
            if entry is not None:
                yield entry

    def all_entries(self) -> list[Entry]:
        held = [receiver for receiver in self.receivers.values() if isinstance(receiver, Entry)]
        return held + list(self._plain.values())

    def _plain_entry(self, receiver: Any, key: tuple[Hashable, Any], weak: bool) -> Entry:
        def call(event: Event) -> None:
            if (alive := reference()) is not None:
                alive(event.source, event=event)

        def unlink() -> None:
            with self._bus_lock:
                if self._plain.get(key) is entry:
                    del self._plain[key]
                self._changed()

        entry = Entry(call, name_of(receiver), Options(source=None if key[1] is ANY else key[1]))
        entry.unlink = unlink
        reference: Callable[[], Any]
        if weak:
            kind: Any = weakref.WeakMethod if inspect.ismethod(receiver) else weakref.ref
            reference = kind(receiver, lambda _: entry.retire())
        else:
            reference = (lambda held: lambda: held)(receiver)
        return entry
