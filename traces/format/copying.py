"""A copy of what a trace line says about an event, to be encoded later or never."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from rlbus.events import Event
from rlbus.events.types.infos import SingleInfo
from rlbus.traces.format.lines import data_of
from rlbus.utils import arrays

_MAX_BYTES = 4096  # of one array or string
_MAX_ITEMS = 256  # of one event, at all its depths together
_FIXED = frozenset({bool, int, float, np.bool_, np.int64, np.float32, np.float64})


class NotSmall(Exception):
    """A value is too large to hold, or of a kind that only encoding can pin down."""


def copy_of_data(event: Event) -> dict[str, Any]:
    """Return the event's `data`, sharing nothing that can change, or raise `NotSmall`."""
    data = data_of(event)
    _copy_items(data, data.items(), _MAX_ITEMS)
    return data


def _copy_items(owner: Any, items: Iterable[tuple[Any, Any]], room: int) -> int:
    """Replace a list's or a dict's items with copies, and return how many more may follow."""
    for key, item in items:
        if item is None:
            continue
        kind = type(item)
        if kind is np.ndarray and item.nbytes <= _MAX_BYTES and not item.dtype.hasobject:
            owner[key] = item.copy("K")
        elif kind in (dict, SingleInfo) and len(item) < room:
            owner[key] = dict(item)
            room = _copy_items(owner[key], item.items(), room - len(item))
        elif kind in (list, tuple) and len(item) < room:
            owner[key] = list(item)
            room = _copy_items(owner[key], enumerate(item), room - len(item))
        elif kind in _FIXED or (kind is str and len(item) <= _MAX_BYTES):
            continue
        elif arrays.is_tensor(item) and math.prod(item.shape) <= _MAX_BYTES // 4:
            owner[key] = arrays.copy(item)  # on its device, so that the step need not wait for it
        else:
            raise NotSmall
    return room
