"""A `VecEnv`'s results as step events. The wrapper and the callback both emit through this."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from rlbus.adapters.feed import Feed
from rlbus.adapters.sb3.layers import reset_infos
from rlbus.connectors import Pipeline
from rlbus.events import Bus, EnvStep
from rlbus.utils.trees import copy_arrays, stack_rows, take_rows, with_rows
from rlbus.utils.types import Flags

Infos = Sequence[dict[str, Any]]


class VecSteps:
    """Emits the steps of the slots whose episodes it has followed from their start."""

    def __init__(
        self, env: VecEnv, bus: Bus, pipeline: Pipeline | None, source: str, history: int | None
    ) -> None:
        count = env.num_envs
        self.env = env
        self.feed = Feed(
            bus,
            pipeline,
            env=env,
            observation_space=env.observation_space,
            action_space=env.action_space,
            num_envs=count,
            source=source,
            history=history,
            # The sums, of the rewards and of their sizes, are for the comparison with Monitor.
            memory={
                "followed": np.zeros(count, bool),
                "sums": np.zeros(count),
                "sizes": np.zeros(count),
            },
        )
        self._warned = False

    @property
    def followed(self) -> Flags:
        flags: Flags = self.feed.memory["followed"]
        return flags

    def start(self, obs: Any, fresh: Flags) -> EnvStep:
        """Emit the `fresh` rows of a batch as first observations."""
        memory, rows = self.feed.memory, fresh.nonzero()[0]
        memory["followed"] = memory["followed"] | fresh
        memory["sums"][rows] = memory["sizes"][rows] = 0.0
        infos = reset_infos(self.env)
        event = EnvStep.start(
            take_rows(obs, rows),
            None if fresh.all() else rows,
            [infos[row] for row in rows],
            self.feed.source,
        )
        return self.feed.bus.emit(event)

    def step(
        self, obs: Any, rewards: Any, dones: Any, infos: Infos, action: Any, policy_action: Any
    ) -> tuple[Any, Any, Infos]:
        """Emit one step, then the starts. Return the policy's observations, rewards and infos."""
        feed, done = self.feed, np.array(dones, bool)
        ended: Any = done.nonzero()[0]
        truncated = np.zeros_like(done)
        # Copies throughout: models and outer wrappers write into what a step returns.
        last, rewards = copy_arrays(obs), np.array(rewards)
        if ended.size:
            truncated[ended] = [infos[row].get("TimeLimit.truncated", False) for row in ended]
            last = with_rows(last, ended, _last_observations(infos, ended))
        feed.memory["sums"] += rewards
        feed.memory["sizes"] += np.abs(rewards)
        fields = {
            "obs": last,
            "reward": rewards,
            "terminated": done & ~truncated,
            "truncated": truncated,
            "action": copy_arrays(action),
            "policy_action": copy_arrays(policy_action),
            "info": [dict(info) for info in infos],
        }
        followed = self.followed
        if not followed.all():
            rows = followed.nonzero()[0]
            fields = {**take_rows(fields, rows), "slots": rows}
            feed.bus.clock.advance(len(done) - len(rows), int((done & ~followed).sum()))
        event = EnvStep(**fields, source=feed.source)
        sums, sizes = feed.memory["sums"][ended], feed.memory["sizes"][ended]
        try:
            if len(event.first):
                feed.emit(event)
        finally:  # the environment has begun new episodes, whatever a handler raised
            if ended.size:
                start = self.start(obs, done)
        for row, total, size in zip(ended, sums, sizes, strict=True):
            if followed[row] and "episode" in infos[row]:
                self._compare_with_monitor(infos[row]["episode"], total, size)
        if event.slots is not None:
            return obs, rewards, infos
        if not ended.size:
            return copy_arrays(event.obs), event.reward.copy(), infos
        infos = list(infos)
        for row in ended:
            final = copy_arrays(take_rows(event.obs, row))
            infos[row] = {**infos[row], "terminal_observation": final}
        return with_rows(event.obs, ended, start.obs), event.reward.copy(), infos

    def _compare_with_monitor(self, summary: Any, total: float, size: float) -> None:
        if self._warned or not isinstance(summary, dict) or "r" not in summary:
            return
        # Monitor rounds to six places, and VecMonitor sums in float32.
        if math.isfinite(total) and abs(summary["r"] - total) > 1e-5 + 1e-3 * size:
            self._warned = True
            warnings.warn(
                f"Monitor reports a return of {summary['r']:g} where the bus saw {total:g}: a "
                "wrapper between them changes rewards or cuts episodes, and the bus reports the "
                "changed ones. Move that work into the pipeline, as with ClipReward",
                RuntimeWarning,
                stacklevel=2,
            )


def _last_observations(infos: Infos, ended: Any) -> Any:
    for row in ended:
        if infos[row].get("terminal_observation") is None:
            raise RuntimeError(
                f"environment {row} ended without info['terminal_observation'], so its last "
                "observation is unknown; a VecEnv must put it there"
            )
    return stack_rows([infos[row]["terminal_observation"] for row in ended])
