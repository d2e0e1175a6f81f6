"""Putting one bare value at a time through a pipeline."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline import wiring
from rlbus.connectors.pipeline.node import Branch, connectors_in, node_of
from rlbus.connectors.spaces.layout import Layout, add_row_axis
from rlbus.events import EnvAction, EnvStep
from rlbus.utils import arrays
from rlbus.utils.trees import count_rows, leaves, stack_rows, take_rows


class ServedEpisodes:
    """Feeds a view of a pipeline batches of one, with a slot for each agent."""

    def __init__(self, view: Branch) -> None:
        self.view = view
        self.slots: dict[Hashable, int] = {}
        self._layouts: dict[Hashable, tuple[Layout, Layout]] = {}

    def step(self, obs: Any, reward: Any, first: bool, agent_id: Hashable) -> Any:
        reward = arrays.to_host(reward)
        if np.ndim(reward) != 0:
            raise ConnectorError(f"expected one reward, found shape {np.shape(reward)}")
        event = EnvStep(
            obs=self.layouts(agent_id)[0].batch_of_one(obs, self.view.keep_tensors),
            reward=[reward],
            first=[first],
            **self._address(agent_id),
        )
        self.view.on_env_step(event)
        return take_rows(event.obs, 0)

    def act(self, action: Any, extras: Mapping[str, Any] | None, agent_id: Hashable) -> Any:
        event = EnvAction(
            action=self.layouts(agent_id)[1].batch_of_one(action, self.view.keep_tensors),
            extras=None if extras is None else add_row_axis(extras, self.view.keep_tensors),
            **self._address(agent_id),
        )
        self.view.on_env_action(event)
        return take_rows(event.action, 0)

    def replay(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        extras: Any,
        lookback: int,
        agent_id: Hashable,
    ) -> Any:
        obs_layout, action_layout = self.layouts(agent_id)
        observations = _rows(observations, obs_layout)
        count = len(observations)
        if not 0 <= lookback < count:
            raise ConnectorError(
                f"replay: expected more observations than lookback={lookback}, found {count}"
            )
        columns = {
            "actions": None if actions is None else _rows(actions, action_layout),
            "rewards": arrays.to_host(rewards),
            "extras": None if extras is None else _rows(extras, None),
        }
        for name, column in columns.items():
            if column is None and count > 1:
                refuse_needs(self.view, name, "replay")
            if column is not None and len(column) not in (count - 1, count):
                raise ConnectorError(
                    f"replay: expected {count - 1} {name} between {count} observations, "
                    f"found {len(column)}"
                )
        actions, rewards, extras = columns.values()
        seen = [self.step(observations[0], 0.0, True, agent_id)]
        for t in range(count - 1):
            if actions is not None or extras is not None:
                action = action_layout.zeros() if actions is None else actions[t]
                self.act(action, None if extras is None else extras[t], agent_id)
            reward = 0.0 if rewards is None else rewards[t]
            seen.append(self.step(observations[t + 1], reward, False, agent_id))
        return stack_rows(seen[lookback:])

    def layouts(self, agent_id: Hashable) -> tuple[Layout, Layout]:
        """Return the layouts of what the caller gives: raw observations and policy actions."""
        if agent_id not in self._layouts:
            view = self.view
            wiring.learn_spaces(view, node_of(view).origin or view)
            raw = wiring.raw_spaces(view, agent_id)
            if raw is None:
                raise ConnectorError(
                    f"{view.name} does not know its spaces yet: call "
                    "pipeline.setup(observation_space, action_space)"
                )
            obs, act = raw[0], wiring.policy_spaces(view, agent_id)[1]
            self._layouts[agent_id] = Layout(obs, "Pipeline: obs"), Layout(act, "Pipeline: action")
        return self._layouts[agent_id]

    def _address(self, agent_id: Hashable) -> dict[str, Any]:
        slot = self.slots.setdefault(agent_id, len(self.slots))
        if agent_id is None:
            return {} if len(self.slots) == 1 else {"slots": [slot]}
        return {"slots": [slot], "agent_ids": [agent_id]}


def refuse_needs(pipeline: Branch, column: str, owner: str) -> None:
    """Raise if a connector cannot replay without this column."""
    for connector in connectors_in(pipeline):
        if column in connector.replay_needs:
            raise ConnectorError(f"{owner}: {connector.name} needs the episode's {column}")


def _rows(values: Any, layout: Layout | None) -> Any:
    """Take a sequence of values, or a nested batch of them, and return the sequence."""
    is_nested = layout is not None and layout.is_nested
    is_tuple = isinstance(values, tuple) and is_nested
    if isinstance(values, dict) or is_tuple or arrays.is_tensor(values):
        lengths = {count_rows(leaf) for leaf in leaves(values)}
        if len(lengths) != 1:
            raise ConnectorError(f"replay: expected leaves of one length, found {sorted(lengths)}")
        return [take_rows(values, row) for row in range(lengths.pop())]
    return values
