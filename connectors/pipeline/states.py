"""Gathering the state of a connector or a whole pipeline, and giving it back."""

from collections.abc import Mapping
from typing import Any

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.node import Branch, labelled, node_of
from rlbus.connectors.pipeline.wiring import configure
from rlbus.connectors.spaces.derived import brief, space_from_data, space_to_data
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.parts import find_parts
from rlbus.connectors.state.statistics import RunningStats
from rlbus.utils.types import State


def state_of(connector: Connector, slots: bool) -> State:
    """Return what it has learnt, and with `slots` what it remembers for each slot."""
    if not isinstance(connector, Branch):
        return {
            key: part for key, part in connector.state_dict().items() if slots or key != "slots"
        }
    node, spaces = node_of(connector), None
    if connector.input_spaces is not None:
        spaces = list(map(space_to_data, (*connector.input_spaces, node.outer_action_space)))
    states = [state_of(member, slots) for member in node.members]
    state = {"spaces": spaces, "members": dict(zip(node.labels(), states, strict=True))}
    return state if node.router is None else {**state, "mapping": dict(node.router.resolved)}


def load_state(connector: Connector, state: Mapping[str, Any], slots: bool) -> None:
    """Undo `state_of`. Without `slots`, what it remembers for each slot stays."""
    if isinstance(connector, Branch):
        return _load_pipeline(connector, state, slots)
    # One that was saved before it had its spaces has no history to give.
    if not slots or "slots" not in state:
        present = connector.state_dict()
        state = {key: part for key, part in state.items() if key != "slots"}
        if "slots" in present:
            state["slots"] = present["slots"]
    return connector.load_state_dict(state)


def binding_settings(pipeline: Branch) -> dict[str, str]:
    """Return, as text, the settings that decide what its statistics are of."""
    settings: dict[str, str] = {}
    so_far: dict[str, str] = {}
    for path, connector in labelled(pipeline):
        for name in connector.binding_settings:
            so_far[f"{path}.{name}"] = _as_text(getattr(connector, name))
        if find_parts(connector, RunningStats):
            settings, so_far = settings | so_far, {}
    return settings


def check_settings(pipeline: Branch, saved: Mapping[str, str]) -> None:
    """Raise unless the statistics of a state mean what this pipeline's do."""
    for name, value in binding_settings(pipeline).items():
        if saved.get(name, value) != value:
            raise ConnectorError(
                f"{pipeline.name}: the state's statistics were made with {name}={saved[name]}, "
                f"and this pipeline has {value}"
            )


def _as_text(setting: Any) -> str:
    if isinstance(setting, Mapping):
        return repr({key: _as_text(part) for key, part in sorted(setting.items(), key=repr)})
    if isinstance(setting, list):  # of keys, whose order does not matter
        return repr(sorted(setting, key=repr))
    return repr(setting)


def _load_pipeline(pipeline: Branch, state: Mapping[str, Any], slots: bool) -> None:
    node = node_of(pipeline)
    if list(state["members"]) != node.labels():
        raise ConnectorError(
            f"{pipeline.name}: expected the state of {node.labels()}, "
            f"found that of {list(state['members'])}"
        )
    if (router := node.router) is not None:
        for agent, policy in state.get("mapping", {}).items():
            if policy not in router.places or router.resolved.setdefault(agent, policy) != policy:
                raise ConnectorError(
                    f"PerAgent: expected agent {agent!r} to have policy "
                    f"{router.resolved.get(agent)!r}, found {policy!r} in the state"
                )
    if state["spaces"] is not None:
        obs, act, policy_act = map(space_from_data, state["spaces"])
        if pipeline.input_spaces is None:
            configure(pipeline, obs, act, policy_act)
        elif not isinstance(obs, dict) and _shapes(obs) != _shapes(pipeline.input_spaces[0]):
            raise ConnectorError(
                f"{pipeline.name}: expected the state for observations of "
                f"{brief(pipeline.input_spaces[0])}, found that for {brief(obs)}"
            )
    for member, part in zip(node.members, state["members"].values(), strict=True):
        load_state(member, part, slots)
    node.plan = None


def _shapes(space: Any) -> Any:
    """Return what must agree for saved statistics to mean the same: all but the bounds."""
    if isinstance(space, dict):
        space = next(iter(space.values()))
    layout = Layout(space, "Pipeline")
    return layout.paths, [leaf.shape for leaf in layout.leaves]
