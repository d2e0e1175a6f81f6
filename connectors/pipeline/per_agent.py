"""A pipeline for each policy of a multi-agent environment."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from rlbus.connectors import registry
from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.composite import taken_by, wire
from rlbus.connectors.pipeline.pipeline import Pipeline
from rlbus.connectors.pipeline.plan import Call, Steps
from rlbus.connectors.pipeline.wiring import Wiring, any_one
from rlbus.connectors.spaces.derived import one_space
from rlbus.events import EnvAction, EnvStep, PostprocessTrajectory
from rlbus.utils import arrays
from rlbus.utils.trees import as_tuples, map_leaves, take_rows
from rlbus.utils.types import State

AgentMapping = Mapping[Any, Hashable] | Callable[[Any], Hashable]

_ACTION_COLUMNS = ("action", "policy_action", "extras")
_STEP_COLUMNS = (
    *("obs", "reward", "raw_obs", "raw_reward", "terminated", "truncated", "first"),
    *("action", "policy_action", "repeated"),
)


@dataclass
class _Assignments:
    mapping: AgentMapping
    resolved: dict[Hashable, Hashable]


@registry.stock
class PerAgent(Pipeline):
    """Sends each agent's rows through its policy's pipeline.

    Agents of one policy share its statistics, and each keeps its own history. `per_agent[policy]`
    is that policy's pipeline. Where the policies' spaces differ, `observation_space` and
    `action_space` are plain dicts by policy. A trajectory goes by its `policy_id` or `agent_id`.
    A file holds the agents met so far, so set `mapping` after loading to serve others.

    Args:
        pipelines: A pipeline for each policy.
        mapping: A dict or a function from agent to policy. A function is asked once for each agent.
        keep_tensors: As for `Pipeline`, and for all of these.

    Raises:
        ConnectorError: An agent maps to none of the policies.
    """

    def __init__(
        self,
        pipelines: Mapping[Any, Pipeline],
        mapping: AgentMapping,
        keep_tensors: bool | None = None,
    ) -> None:
        if not isinstance(pipelines, Mapping) or not pipelines:
            raise TypeError(f"PerAgent: expected a dict of pipelines, found {pipelines!r}")
        for policy, pipeline in pipelines.items():
            if not isinstance(pipeline, Pipeline):
                raise TypeError(f"PerAgent: expected a Pipeline for {policy!r}, found {pipeline!r}")
        self._places = {policy: index for index, policy in enumerate(pipelines)}
        self._own = _Assignments({}, {})
        super().__init__(pipelines.values(), keep_tensors)
        self.mapping = mapping

    @property
    def mapping(self) -> AgentMapping:
        """What decides the policy of an agent that has none yet."""
        return self._agents.mapping

    @mapping.setter
    def mapping(self, mapping: AgentMapping) -> None:
        if not isinstance(mapping, Mapping) and not callable(mapping):
            raise TypeError(f"PerAgent: mapping must be a dict or a function, found {mapping!r}")
        self._agents.mapping = mapping
        for agent in mapping if isinstance(mapping, Mapping) else ():
            self.policy_for(agent)

    @property
    def per_agent(self) -> Self:
        return self

    @property
    def lookback(self) -> int:
        return max(member.lookback for member in self.members)

    def policy_for(self, agent_id: Hashable) -> Hashable:
        resolved = self._agents.resolved
        if agent_id in resolved:
            return resolved[agent_id]
        if agent_id is None:
            raise ConnectorError("PerAgent: expected an agent's id, found None")
        if not isinstance(mapping := self.mapping, Mapping):
            policy = mapping(agent_id)
        elif agent_id in mapping:
            policy = mapping[agent_id]
        else:
            raise ConnectorError(
                f"PerAgent: no policy for agent {agent_id!r}; a file holds only the agents seen "
                "before it was saved, so set `.mapping` to a dict or function that covers it"
            )
        if policy not in self._places:
            raise ConnectorError(
                f"PerAgent: expected agent {agent_id!r} to map to one of {list(self._places)}, "
                f"found {policy!r}"
            )
        return resolved.setdefault(agent_id, policy)

    def labels(self) -> list[str]:
        return [f"{policy!r}:Pipeline" for policy in self._places]

    def learn_from(self, other: Self) -> None:
        for agent, policy in list(other._agents.resolved.items()):
            self._agents.resolved.setdefault(agent, policy)
        super().learn_from(other)

    def on_postprocess_trajectory(self, event: PostprocessTrajectory) -> None:
        if event.policy_id is not None or event.policy_id in self._places:
            self[event.policy_id].on_postprocess_trajectory(event)
        elif event.agent_id is not None:
            self[self.policy_for(event.agent_id)].on_postprocess_trajectory(event)
        elif any(one.hears("on_postprocess_trajectory") for one in self.connectors()):
            raise ConnectorError("PerAgent: a trajectory needs its policy_id or agent_id")

    def config(self) -> dict[str, Any]:
        """Return the pipelines and the mapping so far, in pairs since ids need not be text."""
        return {
            "pipelines": [[policy, self[policy].config()] for policy in self._places],
            "mapping": [[_plain(one), policy] for one, policy in self._agents.resolved.items()],
            **({"keep_tensors": True} if self.keep_tensors else {}),
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "PerAgent":
        if isinstance(config["pipelines"], Mapping):
            return cls(**config)
        return cls(
            {as_tuples(policy): Pipeline.from_config(data) for policy, data in config["pipelines"]},
            {as_tuples(agent): as_tuples(policy) for agent, policy in config["mapping"]},
            config.get("keep_tensors"),
        )

    def __getitem__(self, key: Any) -> Any:
        return self._pipeline(key)

    def __repr__(self) -> str:
        return f"PerAgent({dict(zip(self._places, self.members, strict=True))})"

    def __getstate__(self) -> dict[str, Any]:
        data = super().__getstate__()
        del data["attributes"]["_places"], data["attributes"]["_own"]
        return {**data, "router": {"policies": list(self._places), **vars(self._agents)}}

    def _fill(self, data: Mapping[str, Any]) -> None:
        router = data["router"]
        self._places = {policy: index for index, policy in enumerate(router["policies"])}
        self._own = _Assignments(router["mapping"], dict(router["resolved"]))
        super()._fill(data)

    @property
    def _agents(self) -> _Assignments:
        """A view gives each agent the policy that its origin does."""
        decider: PerAgent = cast(PerAgent, self.origin or self)
        return decider._own

    def _pipeline(self, policy: Hashable) -> Pipeline:
        if policy not in self._places:
            raise ConnectorError(f"PerAgent: no policy {policy!r} among {list(self._places)}")
        return cast(Pipeline, self.members[self._places[policy]])

    def _members_for(self, agent_id: Hashable) -> tuple[Connector, ...]:
        return self.members if agent_id is None else (self[self.policy_for(agent_id)],)

    def _edit(self, members: list[Connector]) -> None:
        raise ConnectorError("PerAgent: edit one policy's pipeline, as in per_agent[policy].append")

    def _state(self, slots: bool) -> State:
        return {**super()._state(slots), "mapping": dict(self._agents.resolved)}

    def _load(self, state: Mapping[str, Any], slots: bool) -> None:
        resolved = self._agents.resolved
        for agent, policy in state["mapping"].items():
            if policy not in self._places or resolved.setdefault(agent, policy) != policy:
                raise ConnectorError(
                    f"PerAgent: expected agent {agent!r} to have policy "
                    f"{resolved.get(agent)!r}, found {policy!r} in the state"
                )
        super()._load(state, slots)

    def _wire_members(self, wiring: Wiring, obs: Any, act: Any, policy_act: Any) -> tuple[Any, Any]:
        given, taken = {}, {}
        for policy, spaces in self._spaces_by_policy(obs, act, policy_act).items():
            pipeline = self._pipeline(policy)
            wire(pipeline, wiring, *spaces)
            given[policy], taken[policy] = pipeline.observation_space, pipeline.action_space
        return _collapsed(given), _collapsed(taken)

    def _taken(self, wiring: Wiring, obs: Any, act: Any, policy_act: Any) -> Any:
        inputs = self._spaces_by_policy(obs, act, policy_act)
        return _collapsed({p: taken_by(self[p], wiring, *inputs[p]) for p in inputs})

    def _spaces_by_policy(self, obs: Any, act: Any, outer: Any) -> dict[Hashable, tuple[Any, ...]]:
        """Return the spaces of each policy that has some: all of them, if agents share theirs."""
        obs, act = self._by_policy(obs), self._by_policy(act)
        outer = outer if isinstance(outer, dict) else dict.fromkeys(self._places, outer)
        return {p: (obs[p], act[p], outer.get(p)) for p in self._places if p in obs and p in act}

    def _by_policy(self, space: Any) -> dict[Hashable, Any]:
        if not isinstance(space, dict):
            return dict.fromkeys(self._places, space)
        grouped: dict[Hashable, dict[Hashable, Any]] = {}
        for agent, own in space.items():
            grouped.setdefault(self.policy_for(agent), {})[agent] = own
        return {p: one_space(group, f"PerAgent: policy {p!r}") for p, group in grouped.items()}

    def _calls(self) -> tuple[Steps, list[Call]]:
        acts = any(member.hears("on_env_action") for member in self.members)
        return [(None, self._run_step)], [self._run_action] if acts else []

    def _run_step(self, event: EnvStep) -> None:
        groups, parts = [], []
        for pipeline, rows, fields in self._split(event, _STEP_COLUMNS):
            info = None if event.info is None else [event.info_for(row) for row in rows]
            part = EnvStep(**fields, info=info)
            pipeline.on_env_step(part)
            groups.append(rows)
            parts.append(part)
        agents = () if event.agent_ids is None else event.agent_ids
        resolved = self._agents.resolved
        event.policy_ids = [resolved[agent] for agent in agents]
        if parts:
            event.obs = _gather(groups, [part.obs for part in parts], "obs")
            event.reward = _scatter(groups, [part.reward for part in parts])

    def _run_action(self, event: EnvAction) -> None:
        groups, actions = [], []
        for pipeline, rows, fields in self._split(event, _ACTION_COLUMNS):
            part = EnvAction(**fields)
            pipeline.on_env_action(part)
            groups.append(rows)
            actions.append(part.action)
        if groups:
            event.action = _gather(groups, actions, "action")

    def _split(
        self, event: EnvStep | EnvAction, columns: Sequence[str]
    ) -> Iterator[tuple[Pipeline, Any, dict[str, Any]]]:
        """Yield each policy's pipeline, its rows, and the fields of an event for those alone."""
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
            yield self._pipeline(policy), rows, {**fields, "source": event.source}


def _plain(agent: Any) -> Any:
    return agent.item() if isinstance(agent, np.generic) else agent


def _collapsed(spaces: dict[Hashable, Any]) -> Any:
    first = any_one(spaces)
    return first if all(other == first for other in spaces.values()) else spaces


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
