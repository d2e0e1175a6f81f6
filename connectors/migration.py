"""Reads the pipelines that version 0.1 pickled, as RLlib's checkpoints of that time hold them.

`rlbus.utils.moved` sends that version's module paths here.
"""

from types import SimpleNamespace
from typing import Any

import rlbus.connectors
from rlbus.connectors.base import Connector
from rlbus.connectors.pipeline.node import Branch
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.stock import lambdas
from rlbus.connectors.stock.base import Stock

# What `setup` works out, in a form that has changed since.
_DERIVED = {
    *("_actions", "_boxes", "_columns", "_encode", "_encoder", "_encoders", "_high", "_is_vector"),
    *("_kept", "_layout", "_low", "_maps", "_passes", "_picks", "_replays", "_width"),
}


class _Attributes(SimpleNamespace):
    """An object of a class that is gone."""


_PRIVATE = {
    "Layout": Layout,
    "_Lambda": lambdas.Lambda,
    **dict.fromkeys(("Encoder", "Server", "_Track"), _Attributes),
}


def __getattr__(name: str) -> Any:
    return _PRIVATE[name] if name in _PRIVATE else getattr(rlbus.connectors, name)


def pipeline_data(old: dict[str, Any]) -> dict[str, Any]:
    """Turn a pipeline's attributes into the data of format 2, and bring its members up to date."""
    old = dict(old)
    members, origin, server = old.pop("members"), old.pop("_origin"), old.pop("_server", None)
    for member in members:
        if not isinstance(member, Branch):
            _update(member)
    router = None
    if "_places" in old:
        (mapping,), resolved = old.pop("_mapping"), old.pop("_resolved")
        router = {"policies": old.pop("_places"), "resolved": resolved, "mapping": mapping}
    followed = old.pop("_followed")
    is_behind = origin is not None and "_node" in vars(origin) and origin.members != followed
    data = {
        "members": members,
        "training": old.pop("_training", True),
        "keep_tensors": False,
        "outer_action_space": old.pop("_outer_action_space"),
        "router": router,
        "origin": origin,
        "edits": -1 if is_behind else 0,
        "served": server and (server.view, server.slots),
    }
    old["input_spaces"] = old.pop("_inputs", None)
    return {**data, "attributes": {k: v for k, v in old.items() if k not in ("_bus", "_plan")}}


def _update(connector: Connector) -> None:
    cls, own = type(connector), vars(connector)
    if "_needs_spaces" in vars(cls):  # `lambda_connector` made it, and it was pickled by value
        cls.needs_spaces = vars(cls)["_needs_spaces"]
    if (spaces := own.pop("_inputs", None)) is None:
        return
    connector.input_spaces = spaces
    if isinstance(connector, Stock):
        kept = {name: value for name, value in own.items() if name not in _DERIVED}
        connector.setup(*spaces)
        own.update(kept)
