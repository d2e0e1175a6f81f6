"""The root event class, and the names by which event classes are found."""

import functools
import re
from typing import Any
from weakref import WeakKeyDictionary

from attrs import define

_DEFINED: "WeakKeyDictionary[type[Event], None]" = WeakKeyDictionary()  # in order of definition
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


@define(kw_only=True, eq=False)
class Event:
    """Something that happened. Subclass it with `@attrs.define(kw_only=True)` for your own.

    Attributes:
        source: Which stream it belongs to, such as `"train"` or `"eval"`.
        runner: The index of the process that it was relayed from, or `None` for this one.
    """

    source: str = "train"
    runner: int | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _DEFINED[cls] = None


def event_name(cls: type[Event]) -> str:
    """Return the class's name in traces. Its hook is this name after `on_`.

    >>> from rlbus.events import EpisodeEnd
    >>> event_name(EpisodeEnd)
    'episode_end'
    """
    return _snake_case(cls.__name__)


@functools.cache
def _snake_case(name: str) -> str:
    return _WORD_START.sub("_", name).lower()


def event_classes() -> dict[str, list[type[Event]]]:
    """Map each name to the event classes that have it now, oldest first."""
    classes = [cls for reference in _DEFINED.keyrefs() if (cls := reference()) is not None]
    # A class defined again replaces its earlier self, as when a notebook cell runs twice. attrs
    # and cloudpickle also leave unfinished twins about, until the garbage collector comes.
    newest: dict[tuple[str, str], type[Event]] = {}
    for cls in sorted(classes, key=lambda cls: "__attrs_attrs__" in vars(cls)):
        newest[cls.__module__, cls.__qualname__] = cls
    kept = set(newest.values())
    found: dict[str, list[type[Event]]] = {"event": [Event]}
    for cls in classes:
        if cls in kept:
            found.setdefault(event_name(cls), []).append(cls)
    return found


def check_event(event: object) -> None:
    if not isinstance(event, Event):
        raise TypeError(f"expected an event (an instance of an event class), found {event!r}")
    if not hasattr(event, "source"):
        raise TypeError(
            f"{type(event).__name__} does not set the fields of Event; define it with "
            "@attrs.define(kw_only=True), in place of @dataclass or an __init__ of its own"
        )


def check_event_class(cls: Any) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Event)):
        raise TypeError(f"expected an event class (a subclass of Event), found {cls!r}")
