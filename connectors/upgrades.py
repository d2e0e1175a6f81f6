"""From each older format of a pipeline's file, state and pickle to today's.

Files and states had format 1 up to version 0.2.0. Pickles had 1 in version 0.1, and 2 in 0.2.0.
"""

import ast
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from rlbus.connectors import pickling
from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.composite import Composite
from rlbus.connectors.registry import is_stock
from rlbus.connectors.spaces.derived import space_from_data
from rlbus.connectors.state.settings import binding_text
from rlbus.connectors.stock.base import Stock
from rlbus.connectors.stock.choosing import ChoosesLeaves
from rlbus.connectors.stock.state_buffer import StateBuffer

FILE_FORMAT = STATE_FORMAT = 2

# What `setup` works out, in a form that has changed since.
_DERIVED = {
    *("_actions", "_boxes", "_columns", "_encode", "_encoder", "_encoders", "_high", "_is_vector"),
    *("_kept", "_layout", "_low", "_maps", "_passes", "_picks", "_replays", "_width"),
    "keys",
}
_EDITS: WeakKeyDictionary[Composite, int] = WeakKeyDictionary()  # as format 2 counted them


def upgrade_file(data: Mapping[str, Any], connectors: list[Connector]) -> Mapping[str, Any]:
    """Return a file's data in today's format. Its connectors are built, and not yet set up."""
    if data.get("version", 1) == FILE_FORMAT:
        return data
    for connector in connectors:
        if isinstance(connector, Stock):
            connector.upgrade()
    return {**data, "state": _tree(data["state"], {})}


def upgrade_state(state: Mapping[str, Any], pipeline: Composite) -> Mapping[str, Any]:
    """Return a state in today's format. The pipeline is a copy of the one that is to take it."""
    version = state.get("version", 1)
    if version == STATE_FORMAT:
        return state
    if version != 1:
        raise ConnectorError(
            f"this state has format {version!r:.20} and this rlbus reads up to format "
            f"{STATE_FORMAT}; a newer format needs a newer rlbus"
        )
    connectors = dict(pipeline.labelled())
    serving = _tree(state["serving"], connectors) if "serving" in state else None
    tree = _tree(state, connectors)
    if pipeline.input_spaces is None and tree["spaces"] is not None:
        pipeline.setup(*map(space_from_data, tree["spaces"][:2]))
    settings = _naming_masks(state.get("settings", {}), connectors)
    return {"changed": {}, "frozen": [], **tree, "settings": settings, "serving": serving}


def upgrade_pickle(data: dict[str, Any], pipeline: Composite) -> dict[str, Any]:
    """Return a pipeline's pickled data in today's format. The pipeline is still blank."""
    version = pickling.format_of(data)
    if version == 1:
        return _from_attributes(dict(data))
    if version == 2:
        for member in data["members"]:
            if isinstance(member, Stock) and not is_stock(member):  # pickled as its attributes
                _set_up_again(member, vars(member).pop("input_spaces", None))
        edits = _EDITS[pipeline] = data["edits"]
        origin = data["origin"]
        return {**data, "is_behind": origin is not None and _EDITS.get(origin, edits) != edits}
    return data


def _tree(state: Any, connectors: Mapping[str, Connector], path: str = "") -> Any:
    if isinstance(connectors.get(path[:-1]), StateBuffer) and "slots" in state:
        waiting = state["slots"]["states"]["waiting"]
        spent = {"buffers": [np.zeros((len(waiting), 1, 2, 1), bool)], "waiting": waiting}
        return {**state, "slots": {**state["slots"], "_spent": spent}}
    if not (isinstance(state, Mapping) and state.keys() >= {"spaces", "members"}):
        return state
    members = {
        label: _tree(part, connectors, f"{path}{label}/")
        for label, part in state["members"].items()
    }
    return {"mapping": {}, **state, "spaces": _bounded(state["spaces"]), "members": members}


def _naming_masks(saved: Mapping[str, str], connectors: Mapping[str, Connector]) -> dict[str, str]:
    """Masks were changed by default, so a pipeline that is to go on with that must name them."""
    settings = dict(saved)
    for path, one in connectors.items():
        if isinstance(one, ChoosesLeaves) and one.input_spaces is not None:
            text = saved.get(f"{path}.keys", binding_text(one.keys))  # not all were saved
            try:
                keys = ast.literal_eval(text)
            except (SyntaxError, ValueError):  # keys that are objects are compared as text
                continue
            settings[f"{path}.keys"] = binding_text(one.keys_with_masks(keys, one.input_spaces[0]))
    return settings


def _bounded(data: Any) -> Any:
    """Version 0.1 wrote an infinite bound as an integer's last value, which no real bound is."""
    if isinstance(data, list):
        return list(map(_bounded, data))
    if not isinstance(data, Mapping):
        return data
    if data["type"] == "Box" and data["low"].dtype.kind in "iu":
        limits = np.iinfo(data["low"].dtype)
        is_exact = limits.kind == "u" or limits.bits < 32
        flags = [is_exact | (data["low"] > limits.min), is_exact | (data["high"] < limits.max)]
        return {"bounded": flags, **data}
    return {key: _bounded(part) for key, part in data.items()}


def _from_attributes(old: dict[str, Any]) -> dict[str, Any]:
    members, origin, server = old.pop("members"), old.pop("_origin"), old.pop("_server", None)
    for member in members:
        if not isinstance(member, Composite):
            _set_up_again(member, vars(member).pop("_inputs", None))
    router = None
    if "_places" in old:
        (mapping,), resolved = old.pop("_mapping"), old.pop("_resolved")
        router = {"policies": old.pop("_places"), "resolved": resolved, "mapping": mapping}
    followed = old.pop("_followed")
    data = {
        "members": members,
        "training": old.pop("_training", True),
        "keep_tensors": False,
        "outer_action_space": old.pop("_outer_action_space"),
        "router": router,
        "origin": origin,
        "is_behind": origin is not None and bool(vars(origin)) and origin.members != followed,
        "served": server and (server.view, server.slots),
    }
    old["input_spaces"] = old.pop("_inputs", None)
    return {**data, "attributes": {k: v for k, v in old.items() if k not in ("_bus", "_plan")}}


def _set_up_again(connector: Connector, spaces: Any) -> None:
    cls, own = type(connector), vars(connector)
    if "_needs_spaces" in vars(cls):  # `lambda_connector` made it, and it was pickled by value
        cls.needs_spaces = vars(cls)["_needs_spaces"]
    if spaces is None:
        return
    if isinstance(connector, Stock):
        kept = {name: value for name, value in own.items() if name not in _DERIVED}
        connector.upgrade()
        connector.setup(*spaces)
        own.update(kept)
    connector.input_spaces = spaces
