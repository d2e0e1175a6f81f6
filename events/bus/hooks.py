"""What the bus accepts as a handler, and how it finds a handler's hooks."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, cast

from rlbus.events.bus.protocols import has_lifecycle, has_state
from rlbus.events.types.base import Event, event_classes
from rlbus.utils.text import nearest

if TYPE_CHECKING:
    from rlbus.events.bus.bus import Bus

F = TypeVar("F", bound=Callable[..., Any])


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

    source: str = "train"
    """The source that it is, or was last, attached to."""

    bound_bus: "Bus | None" = None
    """The bus that it is on now."""

    @property
    def outlives_subscription(self) -> bool:
        """Whether it stays in `bus.handlers`, for checkpoints, until another takes its source."""
        return False

    def bind(self, bus: "Bus", source: str) -> None:
        """Called by `bus.add`, before `attach`. An override may raise to refuse that source."""
        self.bound_bus, self.source = bus, source

    def unbind(self) -> None:
        """Called once its subscription is cancelled, before `detach`."""
        self.bound_bus = None


def local_only(hook: F) -> F:
    """Make a hook method pass over the events that were relayed from another process."""

    @functools.wraps(hook)
    def unless_relayed(self: object, event: Event) -> None:
        if event.runner is None:
            hook(self, event)

    return cast(F, unless_relayed)


def passive(hook: F) -> F:
    """Mark a hook that hears its events when they are emitted, but does not need them built."""
    vars(hook)["is_passive"] = True
    return hook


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
                f"did you mean on_{nearest(attribute[3:], known)}?"
            )
        for cls in classes:
            if not any(base in classes for base in cls.__mro__[1:]):  # or it would hear twice
                hooks[cls] = method
    return hooks


def is_passive(hook: object) -> bool:
    return getattr(hook, "is_passive", False) is True


def check_handler(handler: object) -> None:
    """Raise `TypeError` unless `bus.add` has something to call on this object."""
    if isinstance(handler, type):
        raise TypeError(f"bus.add takes an object, found a class: pass {handler.__name__}()")
    hooks = hooks_of(handler)
    for method in hooks.values():
        check_callable(method, None)
    if not (hooks or has_lifecycle(handler) or has_state(handler)):
        raise TypeError(f"{name_of(handler)} has no on_<event> method; functions go to subscribe")


def name_of(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    if inspect.ismethod(fn) and not isinstance(fn.__self__, type):
        return f"{type(fn.__self__).__name__}.{fn.__name__}"
    return str(getattr(fn, "__qualname__", type(fn).__name__)).rpartition("<locals>.")[2]


def check_callable(fn: Any, *args: Any, **kwargs: Any) -> None:
    """Raise `TypeError` unless calling `fn` with such arguments would run its body."""
    if not callable(fn):
        raise TypeError(f"expected a function of one event, found {fn!r}; objects go to bus.add")
    if any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__))):
        raise TypeError(
            f"{name_of(fn)} is async, and the bus does not await; "
            "wrap it in rlbus.handlers.Background"
        )
    check_arguments(fn, *args, **kwargs)


def check_arguments(fn: Any, *args: Any, **kwargs: Any) -> None:
    """As `check_callable`, for a caller that awaits what it returns."""
    for body in (fn, type(fn).__call__):
        if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
            raise TypeError(f"{name_of(fn)} is a generator, so a call would run none of it")
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except ValueError:  # some built-ins have no signature to check
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        wanted = "(source, event=event)" if kwargs else "one event"
        raise TypeError(f"{name_of(fn)}{signature} cannot take {wanted}: {error}") from None
