"""An event, and the bus's clock, as they were at the moment of an emit."""

import copy
import threading
from collections import deque
from typing import Any

import attrs

from rlbus.events import Bus, Episode, Event
from rlbus.utils import arrays

Moment = tuple[dict[str, Any], dict[str, Any], object]
"""The run's identity, the clock's counts, and those that it was last restored to."""


def snapshot(value: Any, seen: dict[int, Any]) -> Any:
    """Copy events, episodes, containers and arrays. Other objects, such as models, are shared."""
    if id(value) in seen:
        return seen[id(value)]
    twin: Any = value
    if isinstance(value, Event):
        twin = seen[id(value)] = copy.copy(value)
        for field in attrs.fields(type(value)):
            object.__setattr__(twin, field.name, snapshot(getattr(value, field.name), seen))
    elif isinstance(value, dict | list):
        twin = seen[id(value)] = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            twin[key] = snapshot(item, seen)
    elif isinstance(value, tuple):
        items = [snapshot(item, seen) for item in value]
        twin = getattr(value, "_make", tuple)(items)
    elif isinstance(value, Episode):
        twin = value.snapshot()
    elif isinstance(value, set | deque):
        twin = value.copy()
    elif arrays.is_array(value):
        twin = arrays.copy(value)
    return twin


class _View(threading.local):
    """Stands for an object, but for the attributes that the calling thread has set."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


class PastBus(_View):
    """The bus for a handler that runs late: on its thread, the clock is that of its event."""

    def __init__(self, bus: Bus) -> None:
        super().__init__(bus)
        self.clock = _View(bus.clock)

    def now(self) -> Moment:
        bus = self._target
        run = {"run_name": bus.run_name, "run_id": bus.run_id, "resumed": bus.resumed}
        return run, bus.clock.state_dict(), bus.clock.restored

    def call_at(self, moment: Moment, job: Any) -> Any:
        run, clock, restored = moment
        vars(self).update(run)
        vars(self.clock).update(clock, state_dict=clock.copy, restored=restored)
        return job()
