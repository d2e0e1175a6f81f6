"""Deriving the episodes of an environment that is not wrapped from what a callback is shown."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from rlbus.adapters.sb3.layers import marks_of_last_call, reset_infos
from rlbus.adapters.sb3.private import last_observations
from rlbus.adapters.sb3.steps import VecSteps
from rlbus.adapters.sb3.vec_env import real_normalizer
from rlbus.events import AlgorithmEnd, Bus, Priority
from rlbus.utils.trees import take_rows
from rlbus.utils.types import Flags, Tree


class Observer:
    """Stays on the bus until the run ends, so that episodes span the run's calls of `learn`."""

    priority = Priority.CONNECT  # its aborted episodes come before anyone sums up the run
    hears_relayed = False

    def __init__(self, env: VecEnv, bus: Bus, history: int | None) -> None:
        self.env = env
        self._bus = bus
        self._normalizer = real_normalizer(env)
        self._steps = VecSteps(env, bus, None, "train", history)
        self._stream = self._steps.stream
        self._followed = np.zeros(env.num_envs, bool)  # from the start of their episodes
        self._subscription = bus.add(self)
        self._paused_at: list[Any] = []

    @staticmethod
    def of(bus: Bus) -> "Observer | None":
        return next((handler for handler in bus.handlers if isinstance(handler, Observer)), None)

    def begin(self, model: BaseAlgorithm, was_reset: bool) -> None:
        """Go on with the open episodes if nothing has moved the environment since `pause`."""
        before, self._paused_at = self._paused_at, []
        now = [last_observations(model), *marks_of_last_call(self.env)]
        if not was_reset and list(map(id, before)) == list(map(id, now)):
            return
        so_far = self._monitored_rewards()
        # An episode that is already under way is left out, as its return would be too small.
        fresh = np.full(self.env.num_envs, was_reset)
        if not was_reset and so_far is not None:
            fresh = np.array([not rewards for rewards in so_far])
        self._followed[:] = False
        self._stream.expect_reset()
        self._follow(last_observations(model), fresh)

    def step(self, seen: Mapping[str, Any]) -> None:
        """Emit the step that these locals of `collect_rollouts` describe."""
        normalizer, done = self._normalizer, np.asarray(seen["dones"], bool)
        rewards = seen["rewards"] if normalizer is None else normalizer.get_original_reward()
        step = {
            "obs": seen["new_obs"],
            "rewards": rewards,
            "dones": done,
            "infos": list(seen["infos"]),
            "action": seen.get("clipped_actions", seen["actions"]),
            "policy_action": seen["actions"],
        }
        if self._followed.all():
            self._steps.step(**step)
            return
        rows, joining = self._followed.nonzero()[0], done & ~self._followed
        self._bus.clock.advance(len(done) - len(rows), int(joining.sum()))
        try:
            if rows.size:
                self._steps.step(**take_rows(step, rows), slots=rows)
        finally:
            self._follow(seen["new_obs"], joining)

    def pause(self, model: BaseAlgorithm) -> None:
        self._paused_at = [last_observations(model), *marks_of_last_call(self.env)]

    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        self.leave()

    def leave(self) -> None:
        with self._subscription:
            self._stream.close()

    def _follow(self, obs: Tree, fresh: Flags) -> None:
        if fresh.any():
            self._followed |= fresh
            rows, infos = fresh.nonzero()[0], reset_infos(self.env)
            slots = None if fresh.all() else rows
            self._stream.reset(take_rows(obs, rows), take_rows(infos, rows), slots=slots)

    def _monitored_rewards(self) -> list[list[float]] | None:
        """Return the rewards of each running episode so far, if every slot has a `Monitor`."""
        if not all(self.env.env_is_wrapped(Monitor)):
            return None
        return [list(rewards) for rewards in self.env.get_attr("rewards")]
