"""Handler objects, and groups of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from rlbus.events import Bus, Event, HandlerGroup, event_classes, hooks_of
from rlbus.utils.aliases import also_takes
from rlbus.utils.callables import check_callable
from rlbus.utils.containers import force_list

Function = Callable[[Any], Any]


class Callback:
    """An optional base for handlers. Define `on_<event>` methods; `self.bus` is the bus."""

    @cached_property
    def bus(self) -> Bus:
        """The bus that it was added to."""
        raise AttributeError(f"this {type(self).__name__} is on no bus yet; pass it to bus.add")

    def attach(self, bus: Bus) -> None:
        """Called by `bus.add`, before the hooks are subscribed."""
        self.bus = bus

    @staticmethod
    def from_functions(**hooks: Function | Sequence[Function]) -> "Callback":
        """Build a handler from a function, or a list of them, for each hook.

        >>> from rlbus.events import TrainResult
        >>> bus = Bus()
        >>> _ = bus.add(Callback.from_functions(on_train_result=lambda event: print(event.result)))
        >>> _ = bus.emit(TrainResult(result={"loss": 0.5}))
        {'loss': 0.5}
        """
        callback = Callback()
        for hook, given in hooks.items():
            if not hook.startswith("on_"):
                raise TypeError(f"expected a hook such as on_episode_end, found {hook!r}")
            functions = force_list(given)
            for function in functions:
                check_callable(function, None)
            setattr(callback, hook, functions[0] if len(functions) == 1 else _in_turn(functions))
        hooks_of(callback)  # refuses a misspelt hook
        return callback


def _in_turn(functions: list[Function]) -> Function:
    def call_each(event: Event) -> None:
        for function in functions:
            function(event)

    return call_each


class MultiCallback(HandlerGroup):
    """Handlers that `bus.add` takes as one: objects, classes to instantiate, and other groups.

    Members keep their own priorities, and ties go by list order.
    """

    def __init__(self, members: Iterable[Any]) -> None:
        super().__init__(member() if isinstance(member, type) else member for member in members)


class Recorder(Callback):
    """Keeps every event that it hears in `.events`, for tests."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def on_event(self, event: Event) -> None:
        """Keep the event."""
        self.events.append(event)


@also_takes(callback_name="name", callbacks_objects="objects", callbacks_functions="functions")
def make_callback(
    name: str,
    objects: Any = None,
    functions: Any = None,
    *,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """With no bus, call the method `name` of each object in order, then each function.

    Each of the two is `None`, one item or a list. The first exception propagates.

    >>> make_callback("on_episode_end", functions=[print, print], args=["over"])
    over
    over
    """
    is_hook = name.startswith("on_") and name[3:] in event_classes()
    # A handler defines only the hooks that it needs; any other missing name is a mistake.
    methods = [
        getattr(member, name)
        for member in HandlerGroup(force_list(objects)).handlers()
        if not is_hook or hasattr(member, name)
    ]
    for call in methods + force_list(functions):
        call(*(args or ()), **(kwargs or {}))
