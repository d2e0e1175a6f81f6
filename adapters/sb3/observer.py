"""Deriving the episodes of an environment that is not wrapped from what a callback is shown."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from rlbus.adapters.sb3.private import last_observations
from rlbus.adapters.sb3.steps import VecSteps
from rlbus.adapters.sb3.vec_env import real_normalizer
from rlbus.events import AlgorithmEnd, Bus, EnvReset, Priority
from rlbus.events.bus.hooks import local_only


class Observer:
    """Stays on the bus until the run ends, so that episodes span the run's calls of `learn`."""

    priority = Priority.CONNECT  # its aborted episodes come before anyone sums up the run

    def __init__(self, env: VecEnv, bus: Bus, history: int | None) -> None:
        self.env = env
        self._bus = bus
        self._normalizer = real_normalizer(env)
        self._steps = VecSteps(env, bus, None, "train", history)
        self._subscription = bus.add(self)
        self._paused_at: tuple[Any, Any] = None, None

    @staticmethod
    def of(bus: Bus) -> "Observer | None":
        return next((handler for handler in bus.handlers if isinstance(handler, Observer)), None)

    def begin(self, model: BaseAlgorithm, was_reset: bool) -> None:
        """Go on with the open episodes if nothing has moved the environment since `pause`."""
        (obs, rewards), self._paused_at = self._paused_at, (None, None)
        so_far = self._monitored_rewards()
        if not was_reset and last_observations(model) is obs and so_far == rewards:
            return
        # An episode that is already under way is left out, as its return would be too small.
        fresh = np.full(self.env.num_envs, was_reset)
        if not was_reset and so_far is not None:
            fresh = np.array([not rewards for rewards in so_far])
        self._steps.followed[:] = False
        self._bus.emit(EnvReset(slots=np.arange(self.env.num_envs)))
        if fresh.any():
            self._steps.start(last_observations(model), fresh)

    def step(self, seen: Mapping[str, Any]) -> None:
        """Emit the step that these locals of `collect_rollouts` describe."""
        normalizer = self._normalizer
        self._steps.step(
            seen["new_obs"],
            seen["rewards"] if normalizer is None else normalizer.get_original_reward(),
            seen["dones"],
            seen["infos"],
            seen.get("clipped_actions", seen["actions"]),
            seen["actions"],
        )

    def pause(self, model: BaseAlgorithm) -> None:
        self._paused_at = last_observations(model), self._monitored_rewards()

    @local_only
    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        self.leave()

    def leave(self) -> None:
        with self._subscription:
            self._steps.feed.close()

    def _monitored_rewards(self) -> list[list[float]] | None:
        """Return the rewards of each running episode so far, if every slot has a `Monitor`."""
        if not all(self.env.env_is_wrapped(Monitor)):
            return None
        return [list(rewards) for rewards in self.env.get_attr("rewards")]
