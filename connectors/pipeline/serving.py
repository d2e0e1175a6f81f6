"""Putting one bare value at a time through a pipeline."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.composite import Composite
from rlbus.connectors.pipeline.views import pass_on
from rlbus.connectors.spaces.layout import Layout, add_row_axis
from rlbus.events import EnvAction, EnvStep
from rlbus.utils import arrays
from rlbus.utils.trees import take_rows


class ServedEpisodes:
    """Feeds a view batches of one, with a slot for each agent. It learns as the pipeline does."""

    def __init__(self, pipeline: Composite, view: Composite, slots: Mapping[Any, int]) -> None:
        self.view, self.slots = view, dict(slots)
        self._pipeline, self._version = pipeline, -1
        self._pairs = list(zip(pipeline.walk(), view.walk(), strict=False))
        self._layouts: dict[Hashable, tuple[Layout, Layout]] = {}

    def can_go_on(self) -> bool:
        """Tell whether its histories still suit the pipeline: no edit, and no other spaces."""
        pipeline = self._pipeline
        if self._version != pipeline.version:
            spaces = zip(self.view.input_spaces or (), pipeline.input_spaces or (), strict=False)
            is_edited = [id(one) for one, _ in self._pairs] != list(map(id, pipeline.walk()))
            if is_edited or not all(_is_within(*pair) for pair in spaces):
                return False
            self._version = pipeline.version
            for one, twin in self._pairs:
                if twin.keep_tensors != one.keep_tensors:
                    twin.keep_tensors = one.keep_tensors
        return True

    def step(self, obs: Any, reward: Any, first: bool, agent_id: Hashable) -> Any:
        reward = arrays.to_host(reward)
        if np.ndim(reward) != 0:
            raise ConnectorError(f"expected one reward, found shape {np.shape(reward)}")
        event = EnvStep(
            obs=self._layouts_of(agent_id)[0].batch_of_one(obs, self.view.keep_tensors),
            reward=[reward],
            first=[first],
            **self._address(agent_id),
        )
        self._run(self.view.on_env_step, event)
        if first:  # where a view takes on edits, which may change the policy's actions
            del self._layouts[agent_id]
        return take_rows(event.obs, 0)

    def act(self, action: Any, extras: Mapping[str, Any] | None, agent_id: Hashable) -> Any:
        event = EnvAction(
            action=self._layouts_of(agent_id)[1].batch_of_one(action, self.view.keep_tensors),
            extras=None if extras is None else add_row_axis(extras, self.view.keep_tensors),
            **self._address(agent_id),
        )
        self._run(self.view.on_env_action, event)
        return take_rows(event.action, 0)

    def _run(self, hook: Callable[[Any], None], event: EnvStep | EnvAction) -> None:
        """Lend the view what the connectors have learnt, and take back what it adds."""
        pairs = [pair for pair in self._pairs if not isinstance(pair[0], Composite)]
        for connector, twin in () if self._pipeline.is_view else pairs:
            if twin.training != connector.training:
                twin.training = connector.training
            pass_on(connector, twin)
        hook(event)
        for connector, twin in pairs:
            if connector.training:
                pass_on(twin, connector)

    def _layouts_of(self, agent_id: Hashable) -> tuple[Layout, Layout]:
        if agent_id not in self._layouts:
            self._layouts[agent_id] = layouts_of(self.view, agent_id)
        return self._layouts[agent_id]

    def _address(self, agent_id: Hashable) -> dict[str, Any]:
        slot = self.slots.setdefault(agent_id, len(self.slots))
        if agent_id is None:
            return {} if len(self.slots) == 1 else {"slots": [slot]}
        return {"slots": [slot], "agent_ids": [agent_id]}


def layouts_of(pipeline: Composite, agent_id: Hashable) -> tuple[Layout, Layout]:
    """Return the layouts of what a caller gives: raw observations, and the policy's actions."""
    if pipeline.origin is not None:
        pipeline.learn_from(pipeline.origin)
    (obs, _), (_, act) = pipeline.spaces_of(agent_id)
    return Layout(obs, "Pipeline: obs"), Layout(act, "Pipeline: action")


def _is_within(old: Any, new: Any) -> bool:
    """Tell whether the spaces are the same, but for agents that have joined."""
    are_by_agent = isinstance(old, dict) and isinstance(new, dict)
    return bool(old.items() <= new.items() if are_by_agent else old == new)
