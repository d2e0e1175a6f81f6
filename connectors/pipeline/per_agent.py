"""A pipeline for each policy of a multi-agent environment."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlbus.connectors import registry
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.node import check_tree
from rlbus.connectors.pipeline.pipeline import Pipeline
from rlbus.connectors.pipeline.policies import AgentMapping, PolicyRouter
from rlbus.events import PostprocessTrajectory
from rlbus.utils.trees import as_tuples


@registry.stock
class PerAgent(Pipeline):
    """Sends each agent's rows through its policy's pipeline.

    Agents of one policy share its statistics, and each keeps its own history. `per_agent[policy]`
    is that policy's pipeline. Where the policies' spaces differ, `observation_space` and
    `action_space` are plain dicts by policy.

    Args:
        pipelines: A pipeline for each policy.
        mapping: A dict or a function from agent to policy. A function is asked once for each agent.
        keep_tensors: As for `Pipeline`, and for all of these.

    Raises:
        ConnectorError: An agent maps to none of the policies.
    """

    def __init__(
        self, pipelines: Mapping[Any, Pipeline], mapping: AgentMapping, keep_tensors: bool = False
    ) -> None:
        if not isinstance(pipelines, Mapping) or not pipelines:
            raise TypeError(f"PerAgent: expected a dict of pipelines, found {pipelines!r}")
        for policy, pipeline in pipelines.items():
            if not isinstance(pipeline, Pipeline):
                raise TypeError(f"PerAgent: expected a Pipeline for {policy!r}, found {pipeline!r}")
        super().__init__(pipelines.values(), keep_tensors)
        self._node.router = PolicyRouter(pipelines)
        check_tree(self)
        self.mapping = mapping

    @property
    def mapping(self) -> AgentMapping:
        """What decides the policy of an agent that has none yet."""
        return self._router.mapping

    @mapping.setter
    def mapping(self, mapping: AgentMapping) -> None:
        if not isinstance(mapping, Mapping) and not callable(mapping):
            raise TypeError(f"PerAgent: mapping must be a dict or a function, found {mapping!r}")
        self._router.mapping = mapping
        for agent in mapping if isinstance(mapping, Mapping) else ():
            self.policy_for(agent)

    def __getitem__(self, key: Any) -> Any:
        return self.members[self._router.place_of(key)]

    def on_postprocess_trajectory(self, event: PostprocessTrajectory) -> None:
        if event.policy_id is not None or event.policy_id in self._router.places:
            self[event.policy_id].on_postprocess_trajectory(event)
        elif event.agent_id is not None:
            self[self.policy_for(event.agent_id)].on_postprocess_trajectory(event)
        elif any(one.hears("on_postprocess_trajectory") for one in self.connectors()):
            raise ConnectorError("PerAgent: a trajectory needs its policy_id or agent_id")

    @property
    def lookback(self) -> int:
        return max(member.lookback for member in self.members)

    def config(self) -> dict[str, Any]:
        """Return the pipelines and the mapping so far, in pairs since ids need not be text."""
        return {
            "pipelines": [[policy, self[policy].config()] for policy in self._router.places],
            "mapping": [[_plain(agent), policy] for agent, policy in self._router.resolved.items()],
            **({"keep_tensors": True} if self.keep_tensors else {}),
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "PerAgent":
        if isinstance(config["pipelines"], Mapping):
            return cls(**config)
        return cls(
            {as_tuples(policy): Pipeline.from_config(data) for policy, data in config["pipelines"]},
            {as_tuples(agent): as_tuples(policy) for agent, policy in config["mapping"]},
            config.get("keep_tensors", False),
        )

    def __repr__(self) -> str:
        return f"PerAgent({dict(zip(self._router.places, self.members, strict=True))})"

    @property
    def _router(self) -> PolicyRouter:
        assert self._node.router is not None
        return self._node.router


def _plain(agent: Any) -> Any:
    return agent.item() if isinstance(agent, np.generic) else agent
