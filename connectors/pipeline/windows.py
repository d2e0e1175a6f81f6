"""Putting windows out of a replay buffer through a pipeline, as the steps of many slots."""

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline import twins
from rlbus.connectors.pipeline.node import Branch, connectors_in, node_of, walk
from rlbus.connectors.pipeline.serving import ServedEpisodes, refuse_needs
from rlbus.connectors.registry import is_stock
from rlbus.connectors.spaces.layout import as_array
from rlbus.connectors.state.verdicts import read_together
from rlbus.events import EnvAction, EnvStep
from rlbus.utils import arrays
from rlbus.utils.checks import check_count
from rlbus.utils.trees import leaves, map_leaves
from rlbus.utils.types import Array, Flags, Tree


class Replayed(NamedTuple):
    """What `Pipeline.replay_batch` returns."""

    obs: Tree
    rewards: Array


class Windows(NamedTuple):
    """Columns whose first two axes are the window and the time."""

    observations: Tree
    actions: Tree
    rewards: Array
    extras: Tree
    first: Array


class Replayer:
    """A frozen view, kept between batches, since making one costs more than a batch does."""

    def __init__(self, pipeline: Branch) -> None:
        self.view = twins.frozen_view(pipeline)
        self.settings = _settings(pipeline)
        self.is_all_stock = all(map(is_stock, walk(pipeline)))
        self.is_memoryless = self.is_all_stock and not pipeline.lookback
        self.needs = {name for one in connectors_in(pipeline) for name in one.replay_needs}

    def suits(self, pipeline: Branch) -> bool:
        """A user's connector may have changed in ways that cannot be seen from here."""
        now = _settings(pipeline)
        is_same = len(now) == len(self.settings) and all(map(operator.is_, now, self.settings))
        return self.is_all_stock and is_same


def replay_windows(pipeline: Branch, given: Windows, lookback: int, agent: Hashable) -> Replayed:
    windows = _checked(given, pipeline.keep_tensors, lookback)
    # Taken out while in use, so that another thread makes its own.
    node = node_of(pipeline)
    replayer = vars(node).pop("replayer", None)
    if replayer is None or not replayer.suits(pipeline):
        replayer = Replayer(pipeline)
    for name in replayer.needs:
        if getattr(windows, name) is None and windows.first.shape[1] > 1:
            refuse_needs(pipeline, name, "replay_batch")
    with read_together():
        run = _all_at_once if replayer.is_memoryless else _step_by_step
        obs, rewards = run(replayer, windows, lookback, agent)
    node.replayer = replayer
    if given.rewards is None:
        return Replayed(obs, None)
    return Replayed(obs, arrays.like(rewards, given.rewards if pipeline.keep_tensors else None))


def _checked(given: Windows, keep: bool, lookback: int) -> Windows:
    """Return the columns as arrays, with rewards and `first` on the host and never `None`."""
    obs = map_leaves(lambda leaf: as_array(leaf, keep), given.observations)
    shape = tuple(next(leaves(obs)).shape[:2])
    if len(shape) != 2:
        raise ConnectorError(f"replay_batch: expected observations of (B, T, ...), found {shape}")
    size, steps = shape
    if check_count("replay_batch: lookback", lookback, 0, error=ConnectorError) >= steps:
        raise ConnectorError(
            f"replay_batch: expected more observations than lookback={lookback}, found {steps}"
        )
    rewards, first = arrays.to_host_together(given.rewards, given.first)
    actions, extras = (
        None if column is None else map_leaves(lambda leaf: as_array(leaf, keep), column)
        for column in (given.actions, given.extras)
    )
    rewards = None if rewards is None else np.asarray(rewards)
    first = np.zeros(shape, bool) if first is None else np.array(first, bool)
    windows = Windows(obs, actions, rewards, extras, first)
    for name, column in zip(Windows._fields, windows, strict=True):
        expected = shape if name in ("observations", "first") else (size, steps - 1)
        for leaf in () if column is None else leaves(column):
            if (leaf.shape if name in ("rewards", "first") else leaf.shape[:2]) != expected:
                raise ConnectorError(
                    f"replay_batch: expected {name} for {size} windows of {steps} observations "
                    f"to have shape {expected} on the first two axes, found {tuple(leaf.shape)}"
                )
    first[:, 0] = True
    return windows


def _rewards_before(windows: Windows) -> Array:
    """Return the reward that led to each observation."""
    given = windows.rewards
    rewards = np.zeros(windows.first.shape, float if given is None else given.dtype)
    if given is not None:
        rewards[:, 1:] = given
    return rewards


def _all_at_once(replayer: Replayer, windows: Windows, skip: int, agent: Hashable) -> Replayed:
    first, view = windows.first[:, skip:], replayer.view
    obs = map_leaves(
        lambda leaf: arrays.reshape(leaf[:, skip:, ...], (first.size, *leaf.shape[2:])),
        windows.observations,
    )
    rewards = _rewards_before(windows)[:, skip:].ravel()
    event = EnvStep(obs=obs, reward=rewards, first=first.ravel(), **_address(agent, first.size))
    event.slots = np.arange(first.size)  # so that their number may change between batches
    view.on_env_step(event)
    obs = map_leaves(arrays.copy, event.obs) if _shares(event.obs, obs) else event.obs
    obs = map_leaves(lambda leaf: arrays.reshape(leaf, (*first.shape, *leaf.shape[1:])), obs)
    return Replayed(obs, event.reward.reshape(first.shape)[:, 1:].copy())


def _step_by_step(replayer: Replayer, windows: Windows, skip: int, agent: Hashable) -> Replayed:
    (size, steps), view = windows.first.shape, replayer.view
    first: Flags = windows.first.T.copy()
    rewards, address = _rewards_before(windows).T.copy(), _address(agent, size)
    is_acting = windows.actions is not None or windows.extras is not None
    shows_actions = is_acting and ("extras" in replayer.needs or not replayer.is_all_stock)
    seen, paid = [], []
    for t in range(steps):
        action = None
        if t and windows.actions is not None and (shows_actions or "actions" in replayer.needs):
            action = _at(windows.actions, t - 1)
        if t and shows_actions:
            extras = None if windows.extras is None else _at(windows.extras, t - 1)
            sent = _no_actions(view, agent, size) if action is None else action
            view.on_env_action(EnvAction(action=sent, extras=extras, **address))
        obs = _at(windows.observations, t)
        event = EnvStep(obs=obs, reward=rewards[t], first=first[t], policy_action=action, **address)
        view.on_env_step(event)
        if t >= skip:
            seen.append(event.obs)
            paid.append(event.reward)
    joined = map_leaves(lambda *rows: arrays.concat([row[:, None, ...] for row in rows], 1), *seen)
    return Replayed(joined, np.stack(paid, axis=1)[:, 1:])


def _at(column: Tree, t: int) -> Tree:
    return map_leaves(lambda leaf: arrays.copy(leaf[:, t, ...]), column)  # kernels want it dense


def _no_actions(view: Branch, agent: Hashable, size: int) -> Tree:
    zeros = ServedEpisodes(view).layouts(agent)[1].zeros()
    return map_leaves(lambda leaf: np.repeat(leaf[None], size, axis=0), zeros)


def _shares(result: Tree, given: Tree) -> bool:
    """Say whether a leaf came through as it was, and so may be a view of the user's buffer."""
    return any(one is other for one in leaves(result) for other in leaves(given))


def _address(agent: Hashable, rows: int) -> dict[str, Any]:
    return {} if agent is None else {"agent_ids": [agent] * rows}


def _settings(pipeline: Branch) -> list[Any]:
    return [value for one in walk(pipeline) for value in (one, *vars(one).values())]
