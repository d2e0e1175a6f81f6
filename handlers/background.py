"""Running a slow or `async` handler beside the loop."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

from rlbus.checkpoints import label_of
from rlbus.events import AlgorithmEnd, Bus, Event, HandlerGroup, StreamHandler, event_name, hooks_of
from rlbus.handlers.metrics import Metrics
from rlbus.handlers.results import OnLiveRun
from rlbus.handlers.snapshots import PastBus, snapshot
from rlbus.handlers.worker import Worker
from rlbus.utils.callables import check_arguments, name_of
from rlbus.utils.checks import check_choice, check_count

_DECLARED = (
    "exclude",
    "hears_source",
    "hears_relayed",
    "rank_zero_only",
    "reads_steps",
    "refuses_filters",
)


class Background:
    """Runs a handler on its own thread, in order, on a snapshot of each event.

    Give `bus.add` one made from an object, and `bus.subscribe` one made from a function. An error
    is raised by a later emit, at the latest when the run or the bus ends. After a fork, the child
    handles its own events on a thread of its own.

    Args:
        handler: An object with `on_<event>` methods, or a function of an event. Either may be
            `async`.
        max_queue: How many events may wait.
        overflow: With a full queue, `"block"` makes the emit wait, and `"drop"` drops the event.

    Attributes:
        dropped: How many events have been dropped.

    Raises:
        TypeError: The handler cannot run late, as a pipeline, `Metrics` or `Checkpoint` cannot.
    """

    def __init__(
        self, handler: Any, max_queue: int = 1000, overflow: Literal["block", "drop"] = "block"
    ) -> None:
        self.handler = handler
        self.overflow = check_choice("overflow", overflow, ("block", "drop"))
        self.max_queue = check_count("max_queue", max_queue)
        self.dropped = 0
        vars(self).update(
            {one: getattr(handler, one) for one in _DECLARED if hasattr(handler, one)}
        )
        self._hooks = _checked_hooks(handler)
        self._worker = Worker(name_of(handler))
        self._past: PastBus | None = None
        for cls, method in self._hooks.items():
            setattr(self, f"on_{event_name(cls)}", functools.partial(self._submit, method))
        if hasattr(handler, "state_dict") and self._hooks:
            self.state_key = label_of(handler)
            self.state_dict = functools.partial(self._caught_up, "state_dict")
            self.load_state_dict = functools.partial(self._caught_up, "load_state_dict")

    @property
    def priority(self) -> Any:
        """The handler's priority."""
        if not self._hooks:  # only `bus.add` asks, and it would subscribe nothing
            raise TypeError("a Background made from a function goes to bus.subscribe")
        return getattr(self.handler, "priority", 0)

    def __call__(self, event: Event) -> None:
        """Queue an event for the function."""
        if not callable(self.handler):
            raise TypeError("a Background made from an object goes to bus.add")
        self._submit(self.handler, event)

    def attach(self, bus: Bus) -> None:
        """Attach the handler to a view of the bus whose clock is that of the event in hand."""
        self._past = PastBus(bus)
        self._pass_on("attach", self._past)
        self._at_end = bus.subscribe(
            AlgorithmEnd, lambda event: self.drain(), -math.inf, name="Background.drain"
        )

    def drain(self) -> None:
        """Wait until every event so far is handled, and raise the handler's error if it had one."""
        self._worker.drain()

    def detach(self, bus: Bus) -> None:
        """Finish the queue, and detach the handler."""
        past, self._past = self._past, None
        self._at_end.cancel()
        self._worker.finish(lambda: self._pass_on("detach", past))

    def close(self) -> None:
        """Finish the queue, close the handler on its own thread, and end that."""
        self._worker.finish(lambda: self._pass_on("close"))

    def _pass_on(self, name: str, *args: Any) -> Any:
        """Call a method that the handler may lack, and return what there may be to await."""
        method = getattr(self.handler, name, None)
        return method(*args) if callable(method) else None

    def _caught_up(self, method: str, *args: Any) -> Any:
        self.drain()
        return getattr(self.handler, method)(*args)

    def _submit(self, function: Callable[[Any], Any], event: Event) -> None:
        job = functools.partial(function, snapshot(event, {}))
        if self._past is not None:
            job = functools.partial(self._past.call_at, self._past.now(), job)
        may_drop = self.overflow == "drop" and not isinstance(event, AlgorithmEnd)
        self.dropped += not self._worker.offer(job, self.max_queue, wait=not may_drop)
        self._worker.raise_error()


def _checked_hooks(handler: Any) -> dict[type[Event], Callable[..., Any]]:
    if isinstance(handler, type | HandlerGroup):
        raise TypeError(f"Background takes one handler object or function, found {handler!r}")
    if isinstance(handler, StreamHandler | OnLiveRun | Metrics):
        raise TypeError(f"{type(handler).__name__} works on the live run, so it cannot run late")
    hooks = hooks_of(handler)
    for function in hooks.values() or (handler,):
        check_arguments(function, None)
    return hooks
