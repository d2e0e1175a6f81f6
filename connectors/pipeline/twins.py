"""Views and copies of a pipeline. Neither gets its histories, and a view shares its statistics."""

import copy
from typing import Any, TypeVar

from gymnasium import Space

from rlbus.connectors.base import Connector
from rlbus.connectors.pipeline import wiring
from rlbus.connectors.pipeline.node import Branch, Node, connectors_in, hold, node_of
from rlbus.connectors.pipeline.states import load_state, state_of
from rlbus.connectors.registry import is_stock
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.history import History
from rlbus.connectors.state.parts import find_parts
from rlbus.connectors.state.statistics import RunningStats

B = TypeVar("B", bound=Branch)


def twin_of(pipeline: B, *, is_view: bool) -> B:
    shared = (Space, Layout, RunningStats) if is_view else (Space, Layout)
    copies: dict[int, Any] = {}
    for connector in connectors_in(pipeline):
        parts: dict[str, Any] = find_parts(connector, (History, *shared))
        for part in parts.values():
            copies[id(part)] = part.emptied() if isinstance(part, History) else part
    return _twin(pipeline, is_view, copies)


def frozen_view(pipeline: B) -> B:
    view = twin_of(pipeline, is_view=True)
    view.training = False
    for connector in connectors_in(view):
        for held in find_parts(connector, Connector).values():  # its statistics are shared too
            held.training = False
    return view


def follow(view: Branch) -> None:
    """Catch up with the origin's edits, and with what is learnt outside any `RunningStats`."""
    node = node_of(view)
    assert node.origin is not None
    origin = node_of(node.origin)
    if node.edits != origin.edits:
        wiring.edit(view, node_of(frozen_view(node.origin)).members)
        node.edits = origin.edits
    for mine, theirs in zip(node.members, origin.members, strict=True):
        if not isinstance(mine, Branch):  # those follow for themselves
            pass_on(theirs, mine)


def pass_on(giver: Connector, taker: Connector) -> None:
    """Copy to its twin whatever a user's connector has learnt outside its `RunningStats`."""
    if type(giver).state_dict is not Connector.state_dict:
        load_state(taker, copy.deepcopy(state_of(giver, slots=False)), slots=False)


def _twin(pipeline: B, is_view: bool, copies: dict[int, Any]) -> B:
    node, new = node_of(pipeline), Node()
    twin = copies[id(pipeline)] = type(pipeline).__new__(type(pipeline))
    own = {**vars(pipeline), "_node": None, "bound_bus": None}
    vars(twin).update(own if is_view else copy.deepcopy(own, copies), _node=new)
    new.router = node.router if is_view else copy.deepcopy(node.router)
    new.origin = (node.origin or pipeline) if is_view else None
    new.edits, new.outer_action_space = node.edits, node.outer_action_space
    members = [
        _twin(one, is_view, copies) if isinstance(one, Branch) else _copied(one, copies)
        for one in node.members
    ]
    hold(twin, members)
    return twin


def _copied(connector: Connector, copies: dict[int, Any]) -> Connector:
    if not is_stock(connector):
        return copy.deepcopy(connector, copies)
    twin = type(connector).__new__(type(connector))  # its own way would run `setup` again
    vars(twin).update(copy.deepcopy(vars(connector), copies))
    return twin
