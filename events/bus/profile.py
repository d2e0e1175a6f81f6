"""Calls and time per handler."""

import threading
import time

from attrs import define

from rlbus.events.bus.subscription import Entry
from rlbus.events.types.base import Event


@define
class Timing:
    """`seconds` includes the handlers of the events that this one emitted; `own_seconds` not."""

    calls: int = 0
    seconds: float = 0.0
    own_seconds: float = 0.0


class Profile:
    """What `bus.profile()` gives. `print` makes a table of it.

    Attributes:
        timings: By handler name, its `calls`, its `seconds`, and its `own_seconds`, which leave
            out the handlers of the events that it emitted.
    """

    def __init__(self) -> None:
        self.timings: dict[str, Timing] = {}

    def __str__(self) -> str:
        width = max(map(len, ["handler", *self.timings]))
        lines = [f"{'handler':<{width}}  {'calls':>9}  {'own s':>9}  {'total s':>9}  own us/call"]
        for name, timing in sorted(self.timings.items(), key=lambda item: -item[1].own_seconds):
            lines.append(
                f"{name:<{width}}  {timing.calls:>9}  {timing.own_seconds:>9.4f}  "
                f"{timing.seconds:>9.4f}  {1e6 * timing.own_seconds / timing.calls:>11.1f}"
            )
        return "\n".join(lines)


class Timer:
    """Fills a profile."""

    def __init__(self, profile: Profile) -> None:
        self._timings = profile.timings
        self._lock = threading.RLock()
        self._thread = threading.local()

    def timed(self, entry: Entry) -> Entry:
        def call(event: Event) -> None:
            if not entry.active:
                return
            outer, self._thread.nested = getattr(self._thread, "nested", 0.0), 0.0
            start = time.perf_counter()
            try:
                entry.call(event)
            finally:
                seconds = time.perf_counter() - start
                with self._lock:
                    timing = self._timings.setdefault(entry.name, Timing())
                    timing.calls += 1
                    timing.seconds += seconds
                    timing.own_seconds += seconds - self._thread.nested
                self._thread.nested = outer + seconds

        timed = Entry(call, entry.name, entry.options, always=entry.always)
        timed.subscription = entry.subscription
        return timed
