"""What the bus accepts as a handler, and how it finds a handler's hooks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rlbus.events.bus.protocols import has_lifecycle, has_state
from rlbus.events.types.base import Event, event_classes
from rlbus.utils.callables import check_callable, name_of
from rlbus.utils.text import nearest

FILTERS = ("source", "when", "every", "once", "exclude")
"""The options of `bus.add` that keep events from a handler: for its `refuses_filters`."""


class HandlerGroup:
    """Several handlers that `bus.add` takes as one. Each keeps its own priority.

    Attributes:
        members: The handlers and nested groups, in order.
    """

    def __init__(self, members: Iterable[object]) -> None:
        self.members = tuple(members)

    def handlers(self) -> Iterator[Any]:
        """Yield the members in order, with nested groups opened."""
        for member in self.members:
            yield from member.handlers() if isinstance(member, HandlerGroup) else (member,)


class StreamHandler:
    """Base of the handlers that must hear every step of one source: pipelines and trackers.

    The bus gives them no filters, and calls them even when an earlier handler has raised.
    """

    refuses_filters = ("when", "every", "once", "exclude", "on_error")
    """Any of these would make it miss a step."""

    source: str = "train"
    """The source that it is, or was last, attached to."""

    bound_bus: Any = None
    """The `Bus` that it is on now, or `None`."""

    @property
    def outlives_subscription(self) -> bool:
        """Whether it stays in `bus.handlers`, for checkpoints, until another takes its source."""
        return False

    def bind(self, bus: Any, source: str) -> None:
        """Called by `bus.add`, before `attach`. An override may raise to refuse that source."""
        self.bound_bus, self.source = bus, source

    def unbind(self) -> None:
        """Called once its subscription is cancelled, before `detach`."""
        self.bound_bus = None


def hooks_of(handler: object) -> dict[type[Event], Callable[..., Any]]:
    """Return an object's `on_<event>` methods by event class.

    Raises:
        TypeError: A method's name begins with `on_` and matches no event class.
    """
    known = event_classes()
    hooks: dict[type[Event], Callable[..., Any]] = {}
    for attribute in dir(handler):
        if not attribute.startswith("on_") or not callable(method := getattr(handler, attribute)):
            continue
        classes = known.get(attribute[3:])
        if classes is None:
            raise TypeError(
                f"{type(handler).__name__}.{attribute} matches no event class; "
                f"did you mean on_{_meant(attribute[3:], known)}?"
            )
        for cls in classes:
            if not any(base in classes for base in cls.__mro__[1:]):  # or it would hear twice
                hooks[cls] = method
    return hooks


def _meant(name: str, known: Iterable[str]) -> str | None:
    """A wrong ending is the likeliest slip: `episode_ended` means `episode_end`."""
    stems = [one for one in known if name.startswith(one)]
    return max(stems, key=len) if stems else nearest(name, known)


def check_handler(handler: object) -> None:
    """Raise `TypeError` unless `bus.add` has something to call on this object."""
    if isinstance(handler, type):
        raise TypeError(f"bus.add takes an object, found a class: pass {handler.__name__}()")
    hooks = hooks_of(handler)
    for method in hooks.values():
        check_callable(method, None)
    if not (hooks or has_lifecycle(handler) or has_state(handler)):
        raise TypeError(f"{name_of(handler)} has no on_<event> method; functions go to subscribe")
