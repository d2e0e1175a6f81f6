"""Putting stored observations through a view of a pipeline, as the steps of many slots."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.at_once import AtOnce
from rlbus.connectors.pipeline.composite import Composite
from rlbus.connectors.pipeline.episodes import Windows, checked
from rlbus.connectors.pipeline.serving import layouts_of
from rlbus.connectors.registry import is_stock
from rlbus.connectors.state.verdicts import read_together
from rlbus.events import EnvAction, EnvStep
from rlbus.utils import arrays
from rlbus.utils.checks import check_count
from rlbus.utils.trees import map_leaves
from rlbus.utils.types import Array, Flags, Tree


class Replayed(NamedTuple):
    """What `Pipeline.replay_batch` returns."""

    obs: Tree
    rewards: Array


class Replayer:
    """Runs windows through a view, as the rows of one policy's agents."""

    def __init__(self, view: Composite, agent_id: Hashable) -> None:
        self.view, self.agent_id = view, agent_id
        connectors = view.connectors(agent_id)
        self.lookback = view.lookback if agent_id is None else sum(c.lookback for c in connectors)
        self.is_all_stock = all(map(is_stock, view.walk()))
        self._needs = {name: one.name for one in reversed(connectors) for name in one.replay_needs}
        self.at_once = AtOnce(view, connectors) if AtOnce.suits(view, connectors) else None

    def replay(self, given: Windows, lookback: int, owner: str) -> Replayed:
        windows = checked(given, self.view.keep_tensors, owner)
        steps = windows.first.shape[1]
        if check_count(f"{owner}: lookback", lookback, 0, error=ConnectorError) >= steps:
            raise ConnectorError(
                f"{owner}: expected more observations than lookback={lookback}, found {steps}"
            )
        self.check_needs(windows, owner)
        if lookback < self.lookback and not windows.first[:, : lookback + 1].any(axis=1).all():
            raise ConnectorError(
                f"{owner}: an output depends on {self.lookback} earlier steps, and with lookback="
                f"{lookback} some are missing. Draw longer windows and pass lookback=pipeline."
                "lookback, or set first[:, 0] for windows that begin at an episode's start"
            )
        if self.at_once is not None:
            obs, rewards = self.at_once.run(windows, lookback)
        else:
            with read_together():
                obs, rewards = self._step_by_step(windows, lookback)
        if given.rewards is None:
            return Replayed(obs, None)
        return Replayed(
            obs, arrays.like(rewards, given.rewards if self.view.keep_tensors else None)
        )

    def check_needs(self, windows: Windows, owner: str) -> None:
        for column, name in self._needs.items():
            if getattr(windows, column) is None and windows.first.shape[1] > 1:
                raise ConnectorError(f"{owner}: {name} needs the episode's {column}")

    def step(
        self,
        obs: Tree,
        action: Tree,
        reward: Array,
        extras: Tree,
        first: Flags,
        slots: Array = None,
    ) -> EnvStep:
        """Put a row for each slot through, after the action that led to it, if that is given."""
        rows = len(first)
        agent_ids = None if self.agent_id is None else [self.agent_id] * rows
        is_watched = "extras" in self._needs or not self.is_all_stock
        if is_watched and (action is not None or extras is not None):
            sent = self._no_actions(rows) if action is None else action
            self.view.on_env_action(
                EnvAction(action=sent, extras=extras, slots=slots, agent_ids=agent_ids)
            )
        event = EnvStep(
            obs=obs, reward=reward, first=first, policy_action=action, agent_ids=agent_ids
        )
        event.slots = slots
        self.view.on_env_step(event)
        return event

    def _step_by_step(self, windows: Windows, skip: int) -> tuple[Tree, Array]:
        first, rewards = windows.first.T.copy(), windows.rewards_before().T.copy()
        first[0] = True  # which only clears what the last batch left behind
        actions = windows.actions if self._needs or not self.is_all_stock else None
        events = []
        for t in range(len(first)):
            action, extras = (_at(one, t - 1) if t else None for one in (actions, windows.extras))
            event = self.step(_at(windows.observations, t), action, rewards[t], extras, first[t])
            events += [event] if t >= skip else []
        obs = map_leaves(_along_time, *(event.obs for event in events))
        return obs, np.stack([event.reward for event in events], axis=1)[:, 1:]

    def _no_actions(self, rows: int) -> Tree:
        zeros = layouts_of(self.view, self.agent_id)[1].zeros()
        return map_leaves(lambda leaf: np.repeat(leaf[None], rows, axis=0), zeros)


def _at(column: Tree, t: int) -> Tree:
    if column is None:
        return None
    return map_leaves(lambda leaf: arrays.copy(leaf[:, t, ...]), column)  # kernels want it dense


def _along_time(*rows: Array) -> Array:
    return arrays.concat([row[:, None, ...] for row in rows], 1)
