"""What happens when a handler raises."""

import threading
from collections.abc import Callable
from typing import Any

from rlbus.events.bus.errors import HeldErrors, log_error
from rlbus.events.bus.routing import Route
from rlbus.events.bus.subscription import Entry
from rlbus.events.types.base import Event
from rlbus.events.types.endings import EpisodesAborted, EpisodesEnded
from rlbus.events.types.run import AlgorithmEnd, HandlerFailed

_HEARD_BY_ALL = (AlgorithmEnd, EpisodesEnded, EpisodesAborted)


class _Note(str):
    """The note on a reported error. It remembers who reported it, and which report that was."""

    reporter: object
    number: int

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class Failures:
    """Applies each subscription's `on_error`, and reports each failure once.

    An emit reads `count` as it begins. An error that was reported after that has come up from a
    nested emit, and one that was reported before is being raised anew.
    """

    def __init__(self, report: Callable[[HandlerFailed], object]) -> None:
        self.count = 0
        self._report = report
        self._reporting: set[int] = set()  # by thread

    def handle(
        self, error: BaseException, entry: Entry, event: Event, route: Route, count: int
    ) -> None:
        """Return if the emit goes on; otherwise call who must still hear the event, and raise."""
        if not self._propagates(error, entry, event, count):
            return
        held = HeldErrors(error)
        for later in route[route.index(entry) + 1 :]:
            if later.always or isinstance(event, _HEARD_BY_ALL):
                count = self.count
                try:
                    later.call(event)
                except BaseException as another:
                    if self._propagates(another, later, event, count):
                        held.keep(another)
        held.raise_first()

    def _propagates(self, error: BaseException, entry: Entry, event: Event, count: int) -> bool:
        if not isinstance(error, Exception):
            return True
        policy, thread = entry.options.on_error, threading.get_ident()
        if policy == "disable" and entry.subscription is not None:
            entry.subscription.cancel()
        # Within a report, raising would hide the first error, and reporting might never end.
        is_in_report = thread in self._reporting
        if not is_in_report and not self._was_reported(error, count):
            if policy == "raise":
                self._annotate(error, f"{entry.name}, on {type(event).__name__}")
            failed = HandlerFailed(
                handler=entry.name, failed_event=event, error=error, source=event.source
            )
            self._reporting.add(thread)
            try:
                self._report(failed)
            finally:
                self._reporting.discard(thread)
        if policy == "raise" and not is_in_report:
            return True
        message = "handler disabled" if policy == "disable" else "handler failed"
        log_error(message, error, handler=entry.name, on=type(event).__name__)
        return False

    def _was_reported(self, error: Exception, count: int) -> bool:
        return any(
            isinstance(note, _Note) and note.reporter is self and note.number > count
            for note in getattr(error, "__notes__", ())
        )

    def _annotate(self, error: Exception, where: str) -> None:
        self.count += 1
        note = _Note(f"rlbus: raised in handler {where}")
        note.reporter, note.number = self, self.count
        error.add_note(note)
        error.__notes__[:-1] = [old for old in error.__notes__[:-1] if old != note]
