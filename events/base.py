"""The root event class, and the names by which event classes are found."""

import re
from typing import Any
from weakref import WeakValueDictionary

from attrs import define

# Keyed by where a class is defined, so a class defined again (attrs does so to add slots, and
# a notebook does so on each run of a cell) replaces its earlier self.
_CLASSES: "WeakValueDictionary[tuple[str, str], type[Event]]" = WeakValueDictionary()
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


@define(kw_only=True, eq=False)
class Event:
    """Something that happened. Subclass it with `@attrs.define(kw_only=True)` for your own.

    `source` tells the streams on one bus apart. `runner` is set on an event that was relayed
    from another process.
    """

    source: str = "train"
    runner: int | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _CLASSES[cls.__module__, cls.__qualname__] = cls


def event_name(cls: type[Event]) -> str:
    """Return the class's name in traces. Its hook is this name after `on_`.

    >>> from rlbus.events import EpisodeEnd
    >>> event_name(EpisodeEnd)
    'episode_end'
    """
    return _WORD_START.sub("_", cls.__name__).lower()


def event_classes() -> dict[str, list[type[Event]]]:
    """Map each name to the event classes that have it now, oldest first."""
    found: dict[str, list[type[Event]]] = {}
    classes: list[type[Event]] = [Event, *_CLASSES.values()]
    for cls in classes:
        found.setdefault(event_name(cls), []).append(cls)
    return found


def check_event_class(cls: Any) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Event)):
        raise TypeError(f"expected an event class (a subclass of Event), found {cls!r}")
