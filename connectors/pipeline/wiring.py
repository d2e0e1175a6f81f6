"""Giving every member of a pipeline its spaces: all of them, or none."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.node import (
    Branch,
    check_tree,
    hold,
    lineage,
    node_of,
    router_of,
    statistics_of,
    walk,
)
from rlbus.connectors.spaces.derived import one_space, sized_together
from rlbus.connectors.state.parts import attributes

_LOCK = threading.RLock()  # pipelines on several threads may hold one connector


def configure(pipeline: Branch, obs: Any, act: Any, policy_act: Any = None) -> None:
    """Set the pipeline up for these spaces on the environment's side, or change nothing."""
    with _wiring() as wiring:
        wiring.wire_root(pipeline, obs, act, policy_act)


def edit(pipeline: Branch, members: tuple[Connector, ...]) -> None:
    """Give it other members, and every pipeline around it the spaces that follow from that."""
    around, before = lineage(pipeline), node_of(pipeline).members
    attached = [(one, _given(one)) for one in around if one.bound_bus and one.input_spaces]
    hold(pipeline, members)
    try:
        with _wiring() as wiring:
            for one in around:
                check_tree(one)
            for one in around:
                node = node_of(one)
                if one.input_spaces and not any(parent.input_spaces for parent in node.parents):
                    wiring.wire_root(one, *one.input_spaces, node.outer_action_space)
            for one, expected in attached:
                if _given(one) != expected and node_of(one).origin is None:
                    raise ConnectorError(
                        f"the policy on source {one.source!r} expects {expected}, and this edit "
                        f"would give {_given(one)}; edit the pipeline before attaching it"
                    )
    except BaseException:
        hold(pipeline, before)
        raise
    for node in map(node_of, around):
        node.plan = None


def learn_spaces(pipeline: Branch, other: Branch) -> None:
    """Take from an equal pipeline the agents and spaces that this one has not met yet."""
    for mine, theirs in zip(walk(pipeline), walk(other), strict=False):
        if isinstance(mine, Branch) and isinstance(theirs, Branch):
            router, known = router_of(mine), router_of(theirs)
            if router is not None and known is not None:
                router.resolved = known.resolved | router.resolved
            if mine.input_spaces is None and theirs.input_spaces is not None:
                configure(mine, *theirs.input_spaces, node_of(theirs).outer_action_space)


def raw_spaces(pipeline: Branch, agent_id: Hashable) -> tuple[Any, Any] | None:
    """Return the environment's spaces for this agent's policy, if they are known."""
    if pipeline.input_spaces is None:
        return None
    router = router_of(pipeline)
    policy = router and router.policy_for(agent_id)
    found = []
    for space in pipeline.input_spaces:
        if isinstance(space, dict):
            peers = (peer for peer in space if router is None or router.policy_for(peer) == policy)
            space = space.get(agent_id if agent_id in space else next(peers, None))
        found.append(space)
    return None if found[0] is None else (found[0], found[1])


def policy_spaces(pipeline: Branch, agent_id: Hashable) -> tuple[Any, Any]:
    """Pick an agent's spaces from the policy's, which may be dicts by policy or by agent."""
    router = router_of(pipeline)
    key = agent_id if router is None else router.policy_for(agent_id)
    obs, act = (s.get(key, _any_one(s)) if isinstance(s, dict) else s for s in _given(pipeline))
    return obs, act


@contextmanager
def _wiring() -> Iterator["_Wiring"]:
    wiring = _Wiring()
    with _LOCK:
        try:
            yield wiring
        except BaseException:
            for holder, _ in wiring.before.values():
                wiring.put_back(holder)
            raise


class _Wiring:
    """One attempt at setting a pipeline up, with the attributes that it found, to put back.

    Observation spaces chain forwards and action spaces backwards, but `setup` takes both at once.
    So the connectors that hear actions are asked first, with a guess at their observations, and
    again if it was wrong. Every other `setup` runs once, unless that guess changed an action space.
    """

    def __init__(self) -> None:
        self.before: dict[int, tuple[object, dict[str, Any]]] = {}

    def remember(self, holder: object) -> None:
        self.before.setdefault(id(holder), (holder, attributes(holder)))

    def put_back(self, holder: object) -> None:
        found = self.before[id(holder)][1]
        for name in attributes(holder).keys() - found.keys():
            delattr(holder, name)
        for name, value in found.items():
            setattr(holder, name, value)

    def wire_root(self, pipeline: Branch, obs: Any, act: Any, policy_act: Any) -> None:
        with sized_together(obs):
            self._wire(pipeline, obs, act, policy_act)
        for owner, stats in statistics_of(pipeline).values():
            if (width := owner.statistics_width(stats)) is not None:
                stats.check_width(width, owner.name)
        for one in lineage(pipeline):
            node_of(one).plan = None

    def _wire(self, connector: Connector, obs: Any, act: Any, policy_act: Any) -> None:
        if not isinstance(connector, Branch):
            return self._set_up(connector, obs, act, policy_act)
        node = node_of(connector)
        self.remember(connector)
        self.remember(node)
        if node.router is None:
            if router_of(connector) is None and any(one.needs_spaces for one in walk(connector)):
                obs, act = one_space(obs, connector.name), one_space(act, connector.name)
            given, taken = self._wire_row(node.members, obs, act, policy_act)
            connector.policy_action_space = _either(policy_act, taken)
        else:
            members = {}
            for policy, spaces in node.router.spaces_by_policy(obs, act, policy_act).items():
                members[policy] = node.members[node.router.places[policy]]
                self._wire(members[policy], *spaces)
            given = _collapsed({policy: one.observation_space for policy, one in members.items()})
            taken = _collapsed({policy: one.action_space for policy, one in members.items()})
        connector.observation_space, connector.action_space = given, taken
        connector.input_spaces, node.outer_action_space, node.plan = (obs, act), policy_act, None
        return None

    def _wire_row(
        self, members: tuple[Connector, ...], obs: Any, act: Any, policy_act: Any
    ) -> tuple[Any, Any]:
        for _ in range(len(members) + 1):
            actions = self._actions_along(members, obs, act, policy_act)
            given, unsettled = obs, []
            for member, taken, sent in zip(members, actions, actions[1:], strict=False):
                self._wire(member, given, sent, _either(policy_act, actions[0]))
                given = member.observation_space
                if member.action_space not in (taken, _any_one(taken)):
                    unsettled.append(member)
            if not unsettled:
                return given, actions[0]
        raise ConnectorError(
            f"{unsettled[-1].name}: it declares another action space, but has no on_env_action, "
            "or declares a different one each time"
        )

    def _actions_along(
        self, members: tuple[Connector, ...], obs: Any, act: Any, policy_act: Any
    ) -> list[Any]:
        """Return the action space that each member takes, and last the environment's."""
        actions = [act]
        for member in reversed(members):
            actions.append(self._taken(member, obs, actions[-1], policy_act))
        return actions[::-1]

    def _taken(self, connector: Connector, obs: Any, act: Any, policy_act: Any) -> Any:
        known = connector.input_spaces
        if isinstance(connector, Branch):
            node = node_of(connector)
            if known and id(connector) in self.before and known[1] == act:
                return connector.action_space
            if node.router is None:
                return self._actions_along(node.members, obs, act, policy_act)[0]
            inputs, places = node.router.spaces_by_policy(obs, act, policy_act), node.router.places
            return _collapsed({p: self._taken(node.members[places[p]], *inputs[p]) for p in inputs})
        if not connector.hears("on_env_action"):
            return act
        if known is None or known[1] != act:
            try:
                self._set_up(connector, known[0] if known else obs, act, _either(policy_act, act))
            except Exception:  # the guess may be to blame; if not, the true spaces raise it again
                self.remember(connector)
                self.put_back(connector)
                return act
        return connector.action_space

    def _set_up(self, connector: Connector, obs: Any, act: Any, policy_act: Any) -> None:
        if connector.needs_spaces:
            obs, act, policy_act = (one_space(s, connector.name) for s in (obs, act, policy_act))
        wanted = (obs, act), policy_act
        if (connector.input_spaces, connector.policy_action_space) == wanted:
            return
        # Each try starts from how it was found, so one that ends with its old spaces loses nothing.
        self.remember(connector)
        self.put_back(connector)
        if (connector.input_spaces, connector.policy_action_space) != wanted:
            connector.observation_space, connector.action_space = obs, act
            connector.policy_action_space = policy_act
            connector.setup(obs, act)
            connector.input_spaces = obs, act


def _given(connector: Connector) -> tuple[Any, Any]:
    return connector.observation_space, connector.action_space


def _collapsed(spaces: dict[Hashable, Any]) -> Any:
    first = _any_one(spaces)
    return first if all(other == first for other in spaces.values()) else spaces


def _any_one(space: Any) -> Any:
    return next(iter(space.values())) if isinstance(space, dict) else space


def _either(space: Any, default: Any) -> Any:
    return default if space is None else space
