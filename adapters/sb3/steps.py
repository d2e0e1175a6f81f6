"""A `VecEnv`'s results as a stream's steps. The wrapper and the callback both go through this."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from rlbus.adapters.feed import closed_on_error
from rlbus.adapters.overwriting import keep_last_observations
from rlbus.adapters.sb3.layers import layers, reset_infos
from rlbus.adapters.scores import follow_scores
from rlbus.adapters.stream import Stream, StreamStep
from rlbus.connectors import Pipeline
from rlbus.events import Bus
from rlbus.utils.trees import stack_rows, take_rows, with_rows
from rlbus.utils.types import Array, Slots, Tree

Infos = Sequence[dict[str, Any]]


class VecSteps:
    """Puts a `VecEnv` on a stream."""

    def __init__(
        self, env: VecEnv, bus: Bus, pipeline: Pipeline | None, source: str, history: int | None
    ) -> None:
        self._env, core = env, layers(env)[-1]
        self.stream = Stream(
            bus,
            pipeline,
            observation_space=env.observation_space,
            action_space=env.action_space,
            num_envs=env.num_envs,
            source=source,
            history=history,
            env=env,
        )
        with closed_on_error(self.stream):
            has_members = isinstance(core, DummyVecEnv | SubprocVecEnv)
            follow_scores(self.stream, bus, core.env_method if has_members else None)
            if isinstance(core, DummyVecEnv):
                keep_last_observations(core.envs, self.stream.leaving)

    def step(
        self,
        obs: Tree,
        rewards: Array,
        dones: Array,
        infos: Infos,
        slots: Slots | None = None,
        **actions: Tree,
    ) -> StreamStep:
        """Emit one step of these slots, by default all."""
        done = np.asarray(dones, bool)
        ended, truncated = done.nonzero()[0], np.zeros_like(done)
        last = first_infos = None
        if ended.size:
            cut = [infos[row].get("TimeLimit.truncated", False) for row in ended.tolist()]
            truncated[ended] = cut
            last = with_rows(obs, ended, _last_observations(infos, ended))
            first_infos = reset_infos(self._env)
            first_infos = first_infos if slots is None else take_rows(first_infos, slots)
        own = [dict(info) for info in infos]  # outer wrappers write into them
        flags = done & ~truncated, truncated
        return self.stream.step(
            obs, rewards, *flags, last, own, slots=slots, first_info=first_infos, **actions
        )


def _last_observations(infos: Infos, ended: Slots) -> Tree:
    for row in ended:
        if infos[row].get("terminal_observation") is None:
            raise RuntimeError(
                f"environment {row} ended without info['terminal_observation'], so its last "
                "observation is unknown; a VecEnv must put it there"
            )
    return stack_rows([infos[row]["terminal_observation"] for row in ended])
