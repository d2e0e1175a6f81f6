"""Sending each agent's rows, and spaces, to its policy's pipeline."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.spaces.derived import one_space
from rlbus.events import EnvAction, EnvStep
from rlbus.utils import arrays
from rlbus.utils.trees import map_leaves, take_rows

AgentMapping = Mapping[Any, Hashable] | Callable[[Any], Hashable]

_ACTION_COLUMNS = ("action", "policy_action", "extras")
_STEP_COLUMNS = (
    *("obs", "reward", "raw_obs", "raw_reward", "terminated", "truncated", "first"),
    *("action", "policy_action", "repeated"),
)


class PolicyRouter:
    """Which policy each agent has. A `PerAgent` shares one with its views."""

    def __init__(self, policies: Iterable[Hashable]) -> None:
        self.places = {policy: index for index, policy in enumerate(policies)}
        self.resolved: dict[Hashable, Hashable] = {}
        self.mapping: AgentMapping = {}

    def to_data(self) -> dict[str, Any]:
        return {"policies": list(self.places), "resolved": self.resolved, "mapping": self.mapping}

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "PolicyRouter":
        router = PolicyRouter(data["policies"])
        router.resolved, router.mapping = dict(data["resolved"]), data["mapping"]
        return router

    def place_of(self, policy: Hashable) -> int:
        if policy not in self.places:
            raise ConnectorError(f"PerAgent: no policy {policy!r} among {list(self.places)}")
        return self.places[policy]

    def policy_for(self, agent_id: Hashable) -> Hashable:
        if agent_id in self.resolved:
            return self.resolved[agent_id]
        if agent_id is None:
            raise ConnectorError("PerAgent: expected an agent's id, found None")
        if not isinstance(self.mapping, Mapping):
            policy = self.mapping(agent_id)
        elif agent_id in self.mapping:
            policy = self.mapping[agent_id]
        else:
            raise ConnectorError(
                f"PerAgent: no policy for agent {agent_id!r}; a file holds only the agents seen "
                "before it was saved, so set `.mapping` to a dict or function that covers it"
            )
        if policy not in self.places:
            raise ConnectorError(
                f"PerAgent: expected agent {agent_id!r} to map to one of {list(self.places)}, "
                f"found {policy!r}"
            )
        return self.resolved.setdefault(agent_id, policy)

    def spaces_by_policy(self, obs: Any, act: Any, outer: Any) -> dict[Hashable, tuple[Any, ...]]:
        """Return the spaces of each policy that has some: all of them, if agents share theirs."""
        obs, act = self._by_policy(obs), self._by_policy(act)
        outer = outer if isinstance(outer, dict) else dict.fromkeys(self.places, outer)
        return {p: (obs[p], act[p], outer.get(p)) for p in self.places if p in obs and p in act}

    def run_step(self, members: Sequence[Connector], event: EnvStep) -> None:
        groups, parts = [], []
        for place, rows, fields in self._split(event, _STEP_COLUMNS):
            info = None if event.info is None else [event.info_for(row) for row in rows]
            part = EnvStep(**fields, info=info)
            members[place].on_env_step(part)
            groups.append(rows)
            parts.append(part)
        agents = () if event.agent_ids is None else event.agent_ids
        event.policy_ids = [self.resolved[agent] for agent in agents]
        if parts:
            event.obs = _gather(groups, [part.obs for part in parts], "obs")
            event.reward = _scatter(groups, [part.reward for part in parts])

    def run_action(self, members: Sequence[Connector], event: EnvAction) -> None:
        groups, actions = [], []
        for place, rows, fields in self._split(event, _ACTION_COLUMNS):
            part = EnvAction(**fields)
            members[place].on_env_action(part)
            groups.append(rows)
            actions.append(part.action)
        if groups:
            event.action = _gather(groups, actions, "action")

    def _by_policy(self, space: Any) -> dict[Hashable, Any]:
        if not isinstance(space, dict):
            return dict.fromkeys(self.places, space)
        grouped: dict[Hashable, dict[Hashable, Any]] = {}
        for agent, own in space.items():
            grouped.setdefault(self.policy_for(agent), {})[agent] = own
        return {p: one_space(group, f"PerAgent: policy {p!r}") for p, group in grouped.items()}

    def _split(
        self, event: EnvStep | EnvAction, columns: Sequence[str]
    ) -> Iterator[tuple[int, Any, dict[str, Any]]]:
        """Yield each policy's place, its rows, and the fields of an event for those alone."""
        if event.agent_ids is None:
            raise ConnectorError("PerAgent: expected an event with agent_ids, found None")
        by_policy: dict[Hashable, list[int]] = {}
        for row, agent in enumerate(event.agent_ids):
            by_policy.setdefault(self.policy_for(agent), []).append(row)
        for policy, listed in by_policy.items():
            rows = np.array(listed)
            fields = {name: take_rows(getattr(event, name), rows) for name in columns}
            fields["slots"] = rows if event.slots is None else event.slots[rows]
            fields["agent_ids"] = [event.agent_ids[row] for row in listed]
            yield self.places[policy], rows, {**fields, "source": event.source}


def _scatter(groups: list[Any], parts: Sequence[Any]) -> Any:
    return arrays.take(arrays.concat(parts), np.argsort(np.concatenate(groups)))


def _gather(groups: list[Any], batches: list[Any], what: str) -> Any:
    """Put the policies' rows back in the event's order."""
    if len(batches) == 1:
        return batches[0]
    forms = [map_leaves(_form, batch) for batch in batches]
    if any(form != forms[0] for form in forms):
        raise ConnectorError(
            f"PerAgent: expected one form of {what} within an event, found {forms}; "
            "emit a separate event for each policy"
        )
    return map_leaves(lambda *parts: _scatter(groups, parts), *batches)


def _form(leaf: Any) -> str:
    array = leaf if arrays.is_array(leaf) else np.asarray(leaf)
    return f"{array.dtype}{tuple(array.shape[1:])}"
