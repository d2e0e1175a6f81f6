"""Each agent's spaces and policy, and which agents can share a batch."""

import copy
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from attrs import frozen
from gymnasium import Space

from rlbus.connectors import Pipeline
from rlbus.connectors.spaces.layout import ARRAY_SPACES, Layout
from rlbus.utils.trees import map_leaves


@frozen
class AgentSpaces:
    """`observations` is laid out as the environment's are, and `actions` as the policy's."""

    raw_spaces: tuple[Space[Any], Space[Any]]
    observation_space: Space[Any]
    action_space: Space[Any]
    observations: Layout
    actions: Layout
    policies: list[Hashable]


class Agents:
    """Sets the pipelines up for each agent on first sight, and again if its spaces change."""

    def __init__(self, env: Any, pipelines: Sequence[Pipeline]) -> None:
        self._env = env
        self.pipelines = pipelines
        self._profiles: dict[Hashable, AgentSpaces] = {}
        self._groups: dict[Hashable, int] = {}
        self._kinds: list[Any] = []

    def __getitem__(self, agent: Hashable) -> AgentSpaces:
        if agent in self._groups:  # spaces stay the same within a game
            return self._profiles[agent]
        raw = self._env.observation_space(agent), self._env.action_space(agent)
        known = self._profiles.get(agent)
        if known is None or any(a is not b for a, b in zip(known.raw_spaces, raw, strict=True)):
            known = self._profiles[agent] = self._profile(agent, raw)
        return known

    def group(self, agent: Hashable) -> int:
        """Return a number that the agents with equal spaces and an equal policy share."""
        if agent not in self._groups:
            profile = self[agent]
            kind = profile.policies, profile.raw_spaces
            if kind not in self._kinds:
                self._kinds.append(kind)
            self._groups[agent] = self._kinds.index(kind)
        return self._groups[agent]

    def blank_action(self, agent: Hashable) -> Any:
        """Return the zeros with which connectors pad past actions, for one who never acted."""
        layout = self[agent].actions
        if not self.pipelines or not all(isinstance(s, ARRAY_SPACES) for s in layout.leaves):
            return None
        return layout.batch_of_one(layout.zeros())

    def forget_game(self) -> None:
        """Drop what is known of generated agents, whose names may never come again."""
        lasting = set(getattr(self._env, "possible_agents", ()))
        self._profiles = {a: profile for a, profile in self._profiles.items() if a in lasting}
        self._groups, self._kinds = {}, []

    def _profile(self, agent: Hashable, raw: tuple[Space[Any], Space[Any]]) -> AgentSpaces:
        spaces = raw
        for pipeline in self.pipelines:
            spaces = pipeline.setup_agent(agent, *spaces)
        # An object for each agent, since a space holds the generator that samples from it.
        observation_space, action_space = (
            own if new is own or new == own else copy.deepcopy(new)
            for own, new in zip(raw, spaces, strict=True)
        )
        return AgentSpaces(
            raw,
            observation_space,
            action_space,
            Layout(raw[0], f"the observation of agent {agent!r}"),
            Layout(action_space, f"the action of agent {agent!r}"),
            [pipeline.policy_for(agent) for pipeline in self.pipelines],
        )


def join_rows(rows: Iterable[Any], agents: Sequence[Hashable], what: str) -> Any:
    """Join the agents' batches of one."""
    try:
        return map_leaves(_concatenate, *rows)
    except (KeyError, ValueError) as error:
        raise ValueError(
            f"agents {list(agents)} have equal spaces, but their {what} differ in form: {error}"
        ) from error


def _concatenate(*parts: Any) -> Any:
    if parts[0] is None:
        return None
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return [value for part in parts for value in part]
