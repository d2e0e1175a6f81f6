"""What a pickle of the library's own objects holds: a public name, a format number and data.

RLlib's checkpoints hold pickled pipelines. They name no other function of rlbus than `blank`, and
no private attribute, so both may change. `upgrades` reads a pipeline's of older formats.
"""

import importlib
from collections.abc import Mapping
from typing import Any

from rlbus.connectors.errors import ConnectorError
from rlbus.utils.trees import leaves

FORMAT = 3


def blank(kind: str | type) -> Any:
    """Make an object that waits for its state. Pickles name this function, so it must stay here."""
    cls: Any = kind
    if isinstance(kind, str):
        cls = getattr(importlib.import_module("rlbus.connectors"), kind)
    return cls.__new__(cls)


def reduced(value: object, data: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return what `__reduce__` does, for an object whose `__setstate__` takes this data."""
    cls = type(value)
    kind = cls.__name__ if cls.__module__.startswith("rlbus.") else cls
    return blank, (kind,), data


def stamped(data: Mapping[str, Any]) -> dict[str, Any]:
    return {"rlbus format": FORMAT, **data}


def format_of(state: Any) -> int:
    """Return the format of a pickled state, unless it is one that is yet to come."""
    found = state.get("rlbus format", 1) if isinstance(state, dict) else 1
    if found > FORMAT:
        raise ConnectorError(
            f"this pickle has format {found} and this rlbus reads up to format {FORMAT}; "
            "a newer format needs a newer rlbus"
        )
    return int(found)


def upgrade_history(state: dict[str, Any]) -> dict[str, Any]:
    """Return a `History`'s pickled state in today's format. Version 0.1's is its attributes."""
    if format_of(state) > 1:
        return state
    size = state["_size"]
    buffers = [track.buffer[:size] for track in leaves(state["_tracks"])]
    return {"settings": state["_settings"], "buffers": buffers, "waiting": state["_waiting"][:size]}
