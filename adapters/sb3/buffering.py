"""Parting a pipeline into what comes before a replay buffer, and what is done to each sample."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from rlbus.connectors import ClipReward, Connector, NormalizeReward, Pipeline, RunningStats
from rlbus.connectors.registry import is_stock
from rlbus.connectors.spaces.layout import ARRAY_SPACES, Layout
from rlbus.connectors.state.parts import find_parts
from rlbus.connectors.stock.lambdas import Lambda
from rlbus.utils.trees import map_leaves
from rlbus.utils.types import Array, Space, Tree


def refuse_stale(moving: Sequence[Connector], why: str) -> NoReturn:
    raise ValueError(
        f"an off-policy model would fill its replay buffer with stale values, since the statistics "
        f"of {moving[0].name} are still updating and {why}. Warm up and freeze them (step the "
        "environment for a while, then set pipeline.training = False), or pass allow_stale=True "
        "to wrap or BusCallback"
    )


def moving_among(connectors: Sequence[Connector]) -> list[Connector]:
    return [one for one in connectors if one.training and find_parts(one, RunningStats)]


class Split:
    """A buffer holds observations as they reach `obs_cut`, and rewards as they reach `reward_cut`.

    A cut of `None` is after the last connector. The buffer has the shapes of the policy's
    observations, and a sample has no history, so whatever changes or needs those comes before it.
    """

    def __init__(self, pipelines: Sequence[Pipeline], space: Space) -> None:
        members = [one for pipeline in pipelines for one in pipeline.connectors()]
        members = [one for one in members if one.hears("on_env_step")]
        cut = len(members)
        if len(pipelines) == 1 and all(map(_is_a_row, pipelines[0].walk())):
            cut = _earliest_cut(members, space)
        opaque = [index for index, one in enumerate(members) if _is_opaque(one)]
        self.must_check = any(index >= cut for index in opaque)
        self._obs_tail = [
            one for one in members[cut:] if self.must_check or not _is_for_rewards(one)
        ]
        start = cut if self.must_check else max((index + 1 for index in opaque), default=0)
        self._reward_tail = [
            one for one in members[start:] if self.must_check or _is_for_rewards(one)
        ]
        if len(pipelines) != 1 or not all(map(_is_a_row, pipelines[0].walk())):
            self._reward_tail = []
        self.obs_cut = next(iter(self._obs_tail), None)
        self.reward_cut = next(iter(self._reward_tail), None)
        readers = [index for index, one in enumerate(members) if "rewards" in one.replay_needs]
        self.before_buffer = [
            one
            for index, one in enumerate(members[:cut])
            if one not in self._reward_tail or index < max(readers, default=0)
        ]
        spaces = (one.input_spaces for one in self._obs_tail if one.input_spaces)
        self._layout = Layout(next(spaces, [space])[0], "a sample's observations")
        keep = any(pipeline.keep_tensors for pipeline in pipelines)
        self._obs, self._rewards = Pipeline(self._obs_tail, keep), Pipeline(self._reward_tail, keep)

    def finish_obs(self, obs: Tree) -> Tree:
        """Put a batch from the buffer, or one observation, through the rest of the pipeline."""
        if not self._obs_tail:
            return obs
        pairs = list(zip(self._layout.split(obs), self._layout.leaves, strict=True))
        lead = np.shape(pairs[0][0])[: np.ndim(pairs[0][0]) - len(pairs[0][1].shape)]
        windows = [np.asarray(x, leaf.dtype).reshape(-1, 1, *leaf.shape) for x, leaf in pairs]
        seen = self._obs.replay_batch(self._layout.join(windows)).obs
        return map_leaves(lambda leaf: leaf.reshape(*lead, *leaf.shape[2:]), seen)

    def finish_rewards(self, rewards: Array) -> Array:
        """As `finish_obs`, for rewards of any shape."""
        rewards = np.asarray(rewards)
        if not self._reward_tail:
            return rewards
        blank = self._layout.zeros() if self.must_check else np.zeros(())
        obs = map_leaves(lambda leaf: np.broadcast_to(leaf, (rewards.size, 2, *leaf.shape)), blank)
        given = rewards.reshape(-1, 1)
        return self._rewards.replay_batch(obs, None, given).rewards.reshape(rewards.shape)


def _earliest_cut(members: list[Connector], space: Space) -> int:
    """A user's connector may mix observations and rewards, so it goes before it if it can."""
    cut = best = len(members)
    for index in reversed(range(len(members))):
        one = members[index]
        if one.lookback or one.replay_needs:
            break
        if one.input_spaces and _fits(one.input_spaces[0], space):
            cut = index
            if find_parts(one, RunningStats) or not any(map(_is_opaque, members[cut:best])):
                best = cut
    return best


def _fits(stored: Space, space: Space) -> bool:
    """Say whether a buffer that was made for `space` can hold these values."""
    one, other = Layout(stored, "the buffer"), Layout(space, "the buffer")
    return one.paths == other.paths and all(
        isinstance(a, ARRAY_SPACES)
        and a.shape == b.shape
        and np.can_cast(np.dtype(a.dtype), np.dtype(b.dtype), "same_kind")
        for a, b in zip(one.leaves, other.leaves, strict=True)
    )


def _is_a_row(one: Any) -> bool:
    if not isinstance(one, Pipeline):
        return True
    return one.per_agent is not one and type(one).on_env_step is Pipeline.on_env_step


def _is_for_rewards(one: Connector) -> bool:
    is_lambda = isinstance(one, Lambda) and one.target == "reward"
    return is_lambda or type(one) in (ClipReward, NormalizeReward)


def _is_opaque(one: Connector) -> bool:
    return not (is_stock(one) or (isinstance(one, Lambda) and one.target != "step"))
