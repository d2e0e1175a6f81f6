"""Finding the `RunningStats` and `History` objects of a connector, wherever it keeps them."""

import types
from collections import deque
from typing import Any, TypeVar

import numpy as np
from gymnasium import Space

from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.history import History
from rlbus.connectors.state.statistics import RunningStats
from rlbus.events import Bus, StreamHandler
from rlbus.utils.trees import is_container, leaves_with_paths

T = TypeVar("T")

_CLOSED = (
    *(int, float, str, type(None), np.ndarray, Space, Layout, History, RunningStats),
    *(Bus, type, types.ModuleType, types.FunctionType),
)


def attributes(holder: object) -> dict[str, Any]:
    """Return an object's own attributes, those in `__slots__` too."""
    state: Any = object.__getstate__(holder)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})


def find_parts(connector: object, kind: type[T] | tuple[type[T], ...]) -> dict[str, T]:
    """Return what it holds of this kind at any depth, each once, under its shortest name.

    The names are such as `stats['a']` and `helper.frames`.
    """
    found: dict[str, T] = {}
    seen, holders = {id(connector): connector}, deque([("", connector)])
    while holders:
        above, holder = holders.popleft()
        for (attribute, *keys), part in leaves_with_paths(_held(holder, connector), is_container):
            is_wanted, is_open = isinstance(part, kind), not isinstance(part, _CLOSED)
            if (is_wanted or is_open) and id(part) not in seen:
                seen[id(part)] = part
                name = above + attribute + "".join(f"[{key!r}]" for key in keys)
                if is_wanted:
                    found[name] = part
                if is_open:
                    holders.append((f"{name}.", part))
    return found


def _held(holder: Any, connector: object) -> dict[str, Any]:
    if isinstance(holder, deque):
        return {"items": list(holder)}
    if not isinstance(holder, StreamHandler):
        return attributes(holder)
    # A pipeline may be a connector's helper. The one that it is in, or a view, is not.
    inside = list(holder.walk()) if hasattr(holder, "walk") else []
    is_helper = inside and not inside[0].is_view and all(one is not connector for one in inside)
    return {"members": inside[0].members} if is_helper else {}
