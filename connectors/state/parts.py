"""Finding the `RunningStats` and `History` objects of a connector, wherever it keeps them."""

import types
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from gymnasium import Space

from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.history import History
from rlbus.connectors.state.statistics import RunningStats
from rlbus.events import Bus, StreamHandler
from rlbus.utils.trees import is_container, leaves_with_paths

T = TypeVar("T")

_DEPTH = 3  # of objects within objects: enough for helpers, and a model or a logger stays cheap
_DATA = (int, float, str, type(None), np.ndarray, Space, Layout, History, RunningStats)
_NOT_ITS_OWN = (Bus, StreamHandler, type, types.ModuleType, types.FunctionType)


def attributes(holder: object) -> dict[str, Any]:
    """Return an object's own attributes, those in `__slots__` too."""
    state: Any = object.__getstate__(holder)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})


def find_parts(holder: object, kind: type[T] | tuple[type[T], ...]) -> dict[str, T]:
    """Return what it holds of this kind, by names such as `stats['a']` and `helper.frames`."""
    return {name: part for name, part in _held(holder, {id(holder)}) if isinstance(part, kind)}


def _held(holder: object, above: set[int]) -> Iterator[tuple[str, Any]]:
    for (attribute, *keys), part in leaves_with_paths(attributes(holder), is_container):
        if id(part) in above or isinstance(part, _NOT_ITS_OWN):
            continue
        name = attribute + "".join(f"[{key!r}]" for key in keys)
        yield name, part
        if len(above) < _DEPTH and not isinstance(part, _DATA):
            yield from ((f"{name}.{sub}", inner) for sub, inner in _held(part, {*above, id(part)}))
