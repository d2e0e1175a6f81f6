"""A pipeline for each policy of a multi-agent environment."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from rlbus.connectors import registry
from rlbus.connectors.base import Connector, one_space
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.composite import Composite
from rlbus.connectors.pipeline.pipeline import Pipeline
from rlbus.connectors.pipeline.plan import updating_stats
from rlbus.events import EnvAction, EnvStep, PostprocessTrajectory
from rlbus.utils.trees import map_leaves, take_rows

AgentMapping = Mapping[Any, Hashable] | Callable[[Any], Hashable]


@registry.stock
class PerAgent(Pipeline):
    """Sends each agent's rows through its policy's pipeline.

    Agents of one policy share its statistics, and each keeps its own history. `mapping` is a dict
    or a function from agent to policy; a function is asked once for each agent. `per_agent[policy]`
    is that policy's pipeline. Where the policies' spaces differ, `observation_space` and
    `action_space` are plain dicts by policy.
    """

    _routes_agents: ClassVar[bool] = True

    def __init__(self, pipelines: Mapping[Any, Pipeline], mapping: AgentMapping) -> None:
        if not isinstance(pipelines, Mapping) or not pipelines:
            raise TypeError(f"PerAgent: expected a dict of pipelines, found {pipelines!r}")
        for policy, pipeline in pipelines.items():
            if not isinstance(pipeline, Pipeline):
                raise TypeError(f"PerAgent: expected a Pipeline for {policy!r}, found {pipeline!r}")
        super().__init__(pipelines.values())
        self._places = {policy: index for index, policy in enumerate(pipelines)}
        # Both are containers, so that its views share them.
        self._resolved: dict[Hashable, Hashable] = {}
        self._mapping: list[AgentMapping] = []
        self.mapping = mapping

    @property
    def mapping(self) -> AgentMapping:
        """What decides the policy of an agent that has none yet."""
        return self._mapping[0]

    @mapping.setter
    def mapping(self, mapping: AgentMapping) -> None:
        if not isinstance(mapping, Mapping) and not callable(mapping):
            raise TypeError(f"PerAgent: mapping must be a dict or a function, found {mapping!r}")
        self._mapping[:] = [mapping]
        for agent in mapping if isinstance(mapping, Mapping) else ():
            self.policy_for(agent)

    def __getitem__(self, key: Any) -> Any:
        if key not in self._places:
            raise ConnectorError(f"PerAgent: no policy {key!r} among {list(self._places)}")
        return self.members[self._places[key]]

    def policy_for(self, agent_id: Hashable) -> Hashable:
        if agent_id in self._resolved:
            return self._resolved[agent_id]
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
        if policy not in self._places:
            raise ConnectorError(
                f"PerAgent: expected agent {agent_id!r} to map to one of {list(self._places)}, "
                f"found {policy!r}"
            )
        return self._resolved.setdefault(agent_id, policy)

    def on_env_step(self, event: EnvStep) -> None:
        if event.runner is not None:
            return
        parts = list(self._split_step(event))
        agents = () if event.agent_ids is None else event.agent_ids
        event.policy_ids = [self._resolved[agent] for agent in agents]
        before = [(stats, stats.moments) for p, _, _ in parts for stats in updating_stats(p)]
        done = 0
        try:
            for pipeline, _, part in parts:
                pipeline.on_env_step(part)
                done += 1
            if parts:
                rows = [rows for _, rows, _ in parts]
                event.obs = _gather(rows, [part.obs for _, _, part in parts], "obs")
                event.reward = np.asarray(_scatter(rows, [part.reward for _, _, part in parts]))
        except Exception:
            for stats, moments in before:
                stats.moments = moments
            for index, (pipeline, _, part) in enumerate(parts):
                pipeline._undo_members(part, pushed=index < done)
            raise

    def on_env_action(self, event: EnvAction) -> None:
        if event.runner is not None:
            return
        groups, actions = [], []
        for pipeline, rows, address in self._groups(event):
            part = EnvAction(
                action=take_rows(event.action, rows),
                policy_action=take_rows(event.policy_action, rows),
                extras=take_rows(event.extras, rows),
                **address,
            )
            pipeline.on_env_action(part)
            groups.append(rows)
            actions.append(part.action)
        if groups:
            event.action = _gather(groups, actions, "action")

    def on_postprocess_trajectory(self, event: PostprocessTrajectory) -> None:
        if event.policy_id is not None or event.policy_id in self._places:
            self[event.policy_id].on_postprocess_trajectory(event)
        elif event.agent_id is not None:
            self[self.policy_for(event.agent_id)].on_postprocess_trajectory(event)
        elif any(
            not isinstance(node, Composite) and node._hears("on_postprocess_trajectory")
            for node in self._walk()
        ):
            raise ConnectorError("PerAgent: a trajectory needs its policy_id or agent_id")

    @property
    def transforms_actions(self) -> bool:
        return any(self[policy].transforms_actions for policy in self._places)

    @property
    def lookback(self) -> int:
        return max(member.lookback for member in self.members)

    def config(self) -> dict[str, Any]:
        """Return the pipelines and the mapping so far, in pairs since ids need not be text."""
        return {
            "pipelines": [[policy, self[policy].config()] for policy in self._places],
            "mapping": [[_plain(agent), policy] for agent, policy in self._resolved.items()],
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "PerAgent":
        if isinstance(config["pipelines"], Mapping):
            return cls(**config)
        return cls(
            {_id(policy): Pipeline.from_config(data) for policy, data in config["pipelines"]},
            {_id(agent): _id(policy) for agent, policy in config["mapping"]},
        )

    def __repr__(self) -> str:
        return f"PerAgent({dict(zip(self._places, self.members, strict=True))})"

    def _edit(self, members: list[Connector]) -> None:
        raise ConnectorError("PerAgent: edit one policy's pipeline, as in per_agent[policy].append")

    def _labels(self) -> list[str]:
        return [f"{policy!r}:Pipeline" for policy in self._places]

    def _groups(self, event: EnvStep | EnvAction) -> Iterator[tuple[Pipeline, Any, dict[str, Any]]]:
        if event.agent_ids is None:
            raise ConnectorError("PerAgent: expected an event with agent_ids, found None")
        by_policy: dict[Hashable, list[int]] = {}
        for row, agent in enumerate(event.agent_ids):
            by_policy.setdefault(self.policy_for(agent), []).append(row)
        for policy, listed in by_policy.items():
            rows = np.array(listed)
            address = {
                "slots": rows if event.slots is None else event.slots[rows],
                "agent_ids": [event.agent_ids[row] for row in listed],
                "source": event.source,
            }
            yield self[policy], rows, address

    def _split_step(self, event: EnvStep) -> Iterator[tuple[Pipeline, Any, EnvStep]]:
        for pipeline, rows, address in self._groups(event):
            columns = {name: take_rows(getattr(event, name), rows) for name in _STEP_COLUMNS}
            info = None if event.info is None else [event.info_for(row) for row in rows]
            yield pipeline, rows, EnvStep(**columns, **address, info=info)

    def _undo_members(self, event: EnvStep, pushed: bool) -> None:
        if event.agent_ids is not None and all(a in self._resolved for a in event.agent_ids):
            for pipeline, _, part in self._split_step(event):
                pipeline._undo_members(part, pushed)

    def _policy_inputs(
        self, obs: Any, act: Any, policy_act: Any
    ) -> dict[Hashable, tuple[Any, ...]]:
        """Return the spaces of each policy that has some: all of them, if agents share theirs."""
        found = {}
        obs_by, act_by = self._by_policy(obs), self._by_policy(act)
        for policy in self._places:
            if policy in obs_by and policy in act_by:
                outer = policy_act.get(policy) if isinstance(policy_act, dict) else policy_act
                found[policy] = obs_by[policy], act_by[policy], outer
        return found

    def _by_policy(self, space: Any) -> dict[Hashable, Any]:
        if not isinstance(space, dict):
            return dict.fromkeys(self._places, space)
        grouped: dict[Hashable, dict[Hashable, Any]] = {}
        for agent, own in space.items():
            grouped.setdefault(self.policy_for(agent), {})[agent] = own
        return {p: one_space(group, f"PerAgent: policy {p!r}") for p, group in grouped.items()}

    def _preview(self, obs: Any, act: Any, policy_act: Any) -> tuple[Any, Any]:
        inputs = self._policy_inputs(obs, act, policy_act)
        given = {policy: self[policy]._preview(*spaces) for policy, spaces in inputs.items()}
        return _collapsed(given, 0), _collapsed(given, 1)

    def _configure(self, obs: Any, act: Any, policy_act: Any) -> None:
        self.observation_space, self.action_space = self._preview(obs, act, policy_act)
        for policy, spaces in self._policy_inputs(obs, act, policy_act).items():
            self[policy]._configure(*spaces)
        self._inputs, self._outer_action_space = (obs, act), policy_act

    def _learn_spaces(self, other: Composite) -> None:
        assert isinstance(other, PerAgent)
        for agent, policy in other._resolved.items():
            self._resolved.setdefault(agent, policy)
        super()._learn_spaces(other)

    def _state(self, slots: bool) -> dict[str, Any]:
        return {**super()._state(slots), "mapping": dict(self._resolved)}

    def _load(self, state: Mapping[str, Any], slots: bool) -> None:
        for agent, policy in state.get("mapping", {}).items():
            if policy not in self._places or self._resolved.setdefault(agent, policy) != policy:
                raise ConnectorError(
                    f"PerAgent: expected agent {agent!r} to have policy "
                    f"{self._resolved.get(agent)!r}, found {policy!r} in the state"
                )
        super()._load(state, slots)


_STEP_COLUMNS = (
    "obs",
    "reward",
    "raw_obs",
    "raw_reward",
    "terminated",
    "truncated",
    "first",
    "action",
    "policy_action",
)


def _collapsed(pairs: Mapping[Hashable, tuple[Any, Any]], side: int) -> Any:
    spaces = {policy: pair[side] for policy, pair in pairs.items()}
    first, *others = spaces.values()
    return first if all(other == first for other in others) else spaces


def _scatter(groups: list[Any], arrays: Any) -> Any:
    joined = np.concatenate(arrays)
    result = np.empty_like(joined)
    result[np.concatenate(groups)] = joined
    return result


def _gather(groups: list[Any], batches: list[Any], what: str) -> Any:
    """Put the policies' rows back in the event's order."""
    if len(batches) == 1:
        return batches[0]
    forms = [map_leaves(lambda x: f"{np.asarray(x).dtype}{np.shape(x)[1:]}", b) for b in batches]
    if any(form != forms[0] for form in forms):
        raise ConnectorError(
            f"PerAgent: expected one form of {what} within an event, found {forms}; "
            "emit a separate event for each policy"
        )
    return map_leaves(lambda *arrays: _scatter(groups, arrays), *batches)


def _plain(agent: Any) -> Any:
    return agent.item() if isinstance(agent, np.generic) else agent


def _id(value: Any) -> Any:
    return tuple(map(_id, value)) if isinstance(value, list) else value  # JSON has no tuples
