"""An rsl_rl environment in the form that `Evaluate` plays."""

from typing import Any

import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from rsl_rl.env import VecEnv

from rlbus.adapters.feed import ClosedOnExit
from rlbus.adapters.rsl_rl.env import BusVecEnv, endings
from rlbus.connectors import Pipeline
from rlbus.events import Bus
from rlbus.utils import arrays


class EvaluationEnv(ClosedOnExit, VectorEnv[Any, Any, Any]):
    """A vector environment that is on the bus already. The policy gets a `TensorDict`."""

    autoreset_mode = AutoresetMode.SAME_STEP

    def __init__(self, env: VecEnv, bus: Bus, pipeline: Pipeline | None, *, source: str) -> None:
        self._env = BusVecEnv(env, bus, pipeline, source=source)
        self.num_envs = env.num_envs
        self._is_fresh = True

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """`VecEnv` promises neither `seed` nor `reset`, so each is used if it is there."""
        inner, was_fresh, self._is_fresh = self._env.env, self._is_fresh, False
        if seed is not None and callable(getattr(inner, "seed", None)):
            inner.seed(seed)
        if hasattr(inner, "reset"):
            return self._env.reset()
        if not was_fresh:
            raise RuntimeError(
                "an episode was cut at max_steps, and this environment has no reset method to "
                "begin the next; raise max_steps above its max_episode_length"
            )
        return self._env.get_observations(), {}

    def step(self, actions: Any, extras: Any = None) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        with torch.no_grad():
            actions = torch.as_tensor(actions, device=self._env.device)
            obs, rewards, dones, given = self._env.step(actions, extras)
        terminated, truncated = arrays.to_host_together(*endings(dones, given))
        return obs, rewards, terminated, truncated, {}

    def __del__(self) -> None:
        """Emit nothing from the garbage collector."""

    def close_extras(self, **options: Any) -> None:
        self._env.close()
