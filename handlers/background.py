"""Running a slow or `async` handler beside the loop."""

import atexit
import functools
import inspect
import math
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Literal

from rlbus.checkpoints.state import label_of
from rlbus.events import (
    AlgorithmEnd,
    Bus,
    Event,
    HandlerGroup,
    StreamHandler,
    Subscription,
    event_name,
    hooks_of,
)
from rlbus.events.bus.hooks import name_of
from rlbus.handlers.checkpoint import Checkpoint
from rlbus.handlers.evaluate import Evaluate
from rlbus.handlers.metrics import Metrics
from rlbus.handlers.schedule import ApplySchedule
from rlbus.handlers.snapshots import PastBus, snapshot
from rlbus.utils.reductions import check_count


class Background:
    """Runs a handler on its own thread, in order, on a snapshot of each event.

    Give `bus.add` one made from an object, and `bus.subscribe` one made from a function. With
    `max_queue` events waiting, `"block"` makes the emit wait, and `"drop"` counts the new event in
    `.dropped`. An error is raised by a later emit, at the latest when the run or the bus ends.
    """

    def __init__(
        self, handler: Any, max_queue: int = 1000, overflow: Literal["block", "drop"] = "block"
    ) -> None:
        if overflow not in ("block", "drop"):
            raise ValueError(f"overflow must be 'block' or 'drop', found {overflow!r}")
        self.handler, self.overflow = handler, overflow
        self.max_queue = check_count("max_queue", max_queue)
        self.dropped = 0
        self.exclude = getattr(handler, "exclude", ())
        self._hooks = _checked_hooks(handler)
        self._jobs: deque[Callable[[], Any]] = deque()  # the first one is being done
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._further_errors = 0
        self._past: PastBus | None = None
        self._at_end: Subscription | None = None
        for cls, method in self._hooks.items():
            setattr(self, f"on_{event_name(cls)}", functools.partial(self._submit, method))
        if hasattr(handler, "state_dict") and self._hooks:
            self.state_key = label_of(handler)
            self.state_dict, self.load_state_dict = self._state_dict, self._load_state_dict

    @property
    def priority(self) -> Any:
        if not self._hooks:  # only `bus.add` asks, and it would subscribe nothing
            raise TypeError("a Background made from a function goes to bus.subscribe")
        return getattr(self.handler, "priority", 0)

    def __call__(self, event: Event) -> None:
        if not callable(self.handler):
            raise TypeError("a Background made from an object goes to bus.add")
        self._submit(self.handler, event)

    def attach(self, bus: Bus) -> None:
        self._past = PastBus(bus)
        if hasattr(self.handler, "attach"):
            self.handler.attach(self._past)
        self._at_end = bus.subscribe(
            AlgorithmEnd, lambda event: self.drain(), -math.inf, name="Background.drain"
        )

    def drain(self) -> None:
        """Wait until every event so far is handled, and raise the handler's error if it had one."""
        if threading.current_thread() is not self._thread:
            with self._changed:
                self._changed.wait_for(lambda: not self._jobs)
            self._raise()

    def detach(self, bus: Bus) -> None:
        past, self._past = self._past, None
        if self._at_end is not None:
            self._at_end.cancel()
        if hasattr(self.handler, "detach"):
            self._put(functools.partial(self.handler.detach, past))
        self._stop()

    def close(self) -> None:
        if hasattr(self.handler, "close"):
            self._put(self.handler.close)  # on its own thread and event loop, as all else was
        self._stop()

    def _state_dict(self) -> Any:
        self.drain()
        return self.handler.state_dict()

    def _load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.drain()
        self.handler.load_state_dict(state)

    def _submit(self, function: Callable[[Any], Any], event: Event) -> None:
        past, twin = self._past, snapshot(event, {})
        moment = None if past is None else past.now()

        def job() -> Any:
            if past is not None and moment is not None:
                past.pin(*moment)
            return function(twin)

        if threading.current_thread() is self._thread:  # it would wait for itself
            self._put(job)
            return
        with self._changed:
            may_drop = self.overflow == "drop" and not isinstance(event, AlgorithmEnd)
            if may_drop and len(self._jobs) > self.max_queue:
                self.dropped += 1
            else:
                self._changed.wait_for(lambda: len(self._jobs) <= self.max_queue)
                self._put(job)
        self._raise()

    def _put(self, job: Callable[[], Any]) -> None:
        with self._changed:
            self._jobs.append(job)
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="rlbus", daemon=True)
                self._thread.start()
                atexit.register(self._stop)  # for a bus that is never closed
            self._changed.notify_all()

    def _stop(self) -> None:
        thread = self._thread
        if thread is not None:
            self._put(_end_thread)
            atexit.unregister(self._stop)
            if thread is threading.current_thread():
                return
            thread.join()
        self._raise()

    def _work(self) -> None:
        runner = None
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs)
                job = self._jobs[0]
            try:
                outcome = job()
                if inspect.isawaitable(outcome):
                    import asyncio  # slow to import

                    runner = runner or asyncio.Runner()
                    runner.run(_awaited(outcome))
            except BaseException as error:
                self._keep(error)
            with self._changed:
                self._jobs.popleft()
                self._changed.notify_all()
                if job is _end_thread and not self._jobs:
                    self._thread = None
                    break
        if runner is not None:
            runner.close()

    def _keep(self, error: BaseException) -> None:
        with self._changed:
            if self._error is None:
                self._error, self._further_errors = error, 0
            else:
                self._further_errors += 1

    def _raise(self) -> None:
        with self._changed:
            error, self._error, more = self._error, None, self._further_errors
        if error is not None:
            after = f", and {more} more error(s) followed" if more else ""
            error.add_note(f"{name_of(self.handler)} raised this in the background{after}")
            raise error


def _end_thread() -> None:
    """The job after which the thread ends."""


async def _awaited(awaitable: Any) -> None:
    await awaitable


def _checked_hooks(handler: Any) -> dict[type[Event], Callable[..., Any]]:
    if isinstance(handler, type | HandlerGroup):
        raise TypeError(f"Background takes one handler object or function, found {handler!r}")
    if isinstance(handler, StreamHandler | Checkpoint | Evaluate | Metrics | ApplySchedule):
        raise TypeError(f"{type(handler).__name__} works on the live run, so it cannot run late")
    hooks = hooks_of(handler)
    for function in hooks.values() or (handler,):
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{name_of(function)} is a generator, so a call would run none of it")
        try:
            inspect.signature(function).bind(None)
        except ValueError:  # some built-ins have no signature to check
            continue
        except TypeError as error:
            raise TypeError(f"{name_of(function)} cannot take one event: {error}") from None
    return hooks
