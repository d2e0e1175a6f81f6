"""The wrapper of a Stable-Baselines3 `VecEnv`."""

from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from rlbus.adapters.feed import ClosedOnExit, attached_pipelines
from rlbus.adapters.sb3.layers import layers, reset_infos
from rlbus.adapters.sb3.steps import VecSteps
from rlbus.connectors import Pipeline
from rlbus.events import Bus, SubEnvironmentCreated
from rlbus.utils.testing import difference
from rlbus.utils.trees import copy_arrays, take_rows
from rlbus.utils.types import Tree

_GOALS = ("achieved_goal", "desired_goal")


def real_normalizer(env: VecEnv) -> VecNormalize | None:
    """Return the outermost `VecNormalize` that is Stable-Baselines3's own."""
    found = (one for one in layers(env) if isinstance(one, VecNormalize))
    return next((one for one in found if not isinstance(one, BusVecEnv)), None)


def steps_of(
    venv: VecEnv, bus: Bus, pipeline: Pipeline | None, source: str, history: int | None
) -> VecSteps:
    """Put the environment on the bus, for a wrapper to step."""
    if real_normalizer(venv) is not None:
        raise ValueError(
            "found a VecNormalize inside, so episodes would hold normalised values; replace it "
            "with Pipeline([MeanStdFilter(), NormalizeReward()]), as pipeline_from does with its "
            "statistics, or put it outside wrap"
        )
    return VecSteps(venv, bus, pipeline, source, history)


class BusVecEnv(ClosedOnExit, VecEnvWrapper):
    """What `wrap` returns.

    Attributes:
        bus: The bus that it is on.
        source: The source of its events.
        pipelines: The pipelines that transform that source.
        allow_stale: As for `wrap`.
    """

    def __init__(
        self,
        venv: VecEnv,
        bus: Bus,
        pipeline: Pipeline | None,
        source: str,
        history: int | None,
        allow_stale: bool,
        *,
        steps: VecSteps | None = None,
    ) -> None:
        self._steps = steps or steps_of(venv, bus, pipeline, source, history)
        self._stream = stream = self._steps.stream
        VecEnvWrapper.__init__(self, venv, stream.observation_space, stream.action_space)
        self.bus, self.source, self.allow_stale = bus, source, allow_stale
        self.pipelines = attached_pipelines(bus, source)
        self._first_obs: tuple[Tree, Tree] = None, None  # raw, and the policy's
        for index, member in enumerate(getattr(layers(venv)[-1], "envs", ())):
            bus.emit(SubEnvironmentCreated(env_index=index, sub_environment=member, source=source))

    def reset(self) -> VecEnvObs:
        """Reset every slot, and abort the open episodes."""
        self._stream.expect_reset()
        obs = self.venv.reset()
        self.reset_infos = reset_infos(self.venv)
        self._first_obs = copy_arrays(obs), self._stream.reset(obs, self.reset_infos)
        first: VecEnvObs = copy_arrays(self._first_obs[1])
        return first

    def step(self, actions: Any, extras: dict[str, Any] | None = None) -> VecEnvStepReturn:
        """Step with the policy's actions. `extras` holds its other outputs, such as its state."""
        self.step_async(actions, extras)
        return self.step_wait()

    def step_async(self, actions: Any, extras: dict[str, Any] | None = None) -> None:
        """The first half of `step`."""
        if self._stream.due is None or self._stream.due.any():
            raise ResetNeeded("no episode is running: call reset before step")
        self.venv.step_async(self._stream.act(actions, extras))

    def step_wait(self) -> VecEnvStepReturn:
        """The second half of `step`."""
        obs, rewards, dones, infos = self.venv.step_wait()
        self.reset_infos = reset_infos(self.venv)
        step, infos = self._steps.step(obs, rewards, dones, infos), list(infos)
        ended = np.flatnonzero(dones)
        for row in ended:
            last = copy_arrays(take_rows(step.next_obs, row))
            infos[row] = {**infos[row], "terminal_observation": last}
        # Models and outer wrappers write into what a step returns, and events may hold it.
        obs = step.obs if ended.size or self._stream.is_raw else copy_arrays(step.obs)
        return obs, step.reward.copy(), dones, infos

    def env_method(self, method_name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of the environments. `compute_reward` is refused if goals are changed."""
        raw, stored = self._first_obs
        if method_name == "compute_reward" and isinstance(raw, dict):
            for key in raw.keys() & _GOALS:
                if not isinstance(stored, dict) or difference(stored.get(key), raw[key], 0, 1e-6):
                    raise ValueError(
                        f"HER would compute rewards on a {key} that the pipeline changes before "
                        "the replay buffer; leave the goals out, as in keys=['observation']"
                    )
        return self.venv.env_method(method_name, *args, **kwargs)

    def leave(self) -> None:
        """Abort the open episodes and leave the bus. The environment inside stays open."""
        self._stream.close()

    def close(self) -> None:
        """Leave the bus, and close the environment."""
        try:
            self.leave()
        finally:
            self.venv.close()
