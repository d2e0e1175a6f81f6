"""The wrapper of a Stable-Baselines3 `VecEnv`."""

from typing import Any, Self

import numpy as np
from gymnasium.error import ResetNeeded
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from rlbus.adapters.sb3.stale import off_policy_caller, refuse_stale
from rlbus.adapters.sb3.steps import VecSteps
from rlbus.connectors import Pipeline
from rlbus.events import Bus, EnvReset, SubEnvironmentCreated
from rlbus.utils.trees import copy_arrays


class BusVecEnv(VecEnvWrapper):
    """What `wrap` returns."""

    def __init__(
        self,
        venv: VecEnv,
        bus: Bus,
        pipeline: Pipeline | None,
        source: str,
        history: int | None,
        allow_stale: bool,
    ) -> None:
        if unwrap_vec_normalize(venv) is not None:
            raise ValueError(
                "found a VecNormalize inside, so episodes would hold normalised values; replace it "
                "with Pipeline([MeanStdFilter(), NormalizeReward()]), or put it outside wrap"
            )
        self._steps = VecSteps(venv, bus, pipeline, source, history)
        feed = self._steps.feed
        super().__init__(venv, feed.observation_space, feed.action_space)
        self.bus, self.source, self.allow_stale = bus, source, allow_stale
        self._actions: tuple[Any, Any] = None, None
        for index, member in enumerate(getattr(venv.unwrapped, "envs", ())):
            bus.emit(SubEnvironmentCreated(env_index=index, sub_environment=member, source=source))

    def reset(self) -> VecEnvObs:
        self._steps.feed.check_open()
        self.bus.emit(EnvReset(slots=np.arange(self.num_envs), source=self.source))
        obs = self.venv.reset()
        self.reset_infos = self.unwrapped.reset_infos
        event = self._steps.start(obs, np.ones(self.num_envs, bool))
        first: VecEnvObs = copy_arrays(event.obs)
        return first

    def step(self, actions: Any, extras: dict[str, Any] | None = None) -> VecEnvStepReturn:
        """Step with the policy's actions. `extras` holds its other outputs, such as its state."""
        self.step_async(actions, extras)
        return self.step_wait()

    def step_async(self, actions: Any, extras: dict[str, Any] | None = None) -> None:
        if not self._steps.followed.all():
            raise ResetNeeded("no episode is running: call reset before step")
        if not self.allow_stale:
            refuse_stale(off_policy_caller(self), self.bus, self.source)
        sent = self._steps.feed.act(actions, extras)
        self._actions = sent, actions
        self.venv.step_async(sent)

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        self.reset_infos = self.unwrapped.reset_infos
        obs, rewards, given = self._steps.step(obs, rewards, dones, infos, *self._actions)
        return obs, rewards, dones, list(given)

    def close(self) -> None:
        try:
            self._steps.feed.close()
        finally:
            self.venv.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
