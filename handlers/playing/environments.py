"""Every kind of environment that can be evaluated on, behind one small interface."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from rlbus.adapters import gymnasium
from rlbus.connectors import Pipeline, PolicyOutput
from rlbus.events import Bus, EpisodeTracker
from rlbus.events.bus.protocols import lifecycle_of
from rlbus.utils import arrays


class Single:
    """A single gymnasium environment on the bus, and the base of the other kinds."""

    resets_itself = False
    """Whether the step that ends an episode already shows the next."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.slots = 1

    @property
    def fps(self) -> float:
        return float(self.env.metadata.get("render_fps") or 30)

    def reset(self, seed: int | None) -> Any:
        return self.env.reset(seed=seed)[0]

    def step(self, output: Any) -> tuple[Any, Any]:
        """Take the policy's output, and return the observation and which slots have ended."""
        obs, _, terminated, truncated, _ = self.env.step(*_arguments(output))
        return obs, np.logical_or(*arrays.to_host_together(terminated, truncated))

    def restart(self, obs: Any, ended: Any) -> Any:
        """Return the observation to act on after some slots have ended."""
        return self.reset(None)

    def frame(self) -> Any:
        """Return a picture of the first slot."""
        return self.env.render()


class Vector(Single):
    def __init__(self, env: Any) -> None:
        self.env, self.slots = env, env.num_envs
        self.resets_itself = env.autoreset_mode is AutoresetMode.SAME_STEP

    def restart(self, obs: Any, ended: Any) -> Any:
        if self.env.autoreset_mode is AutoresetMode.DISABLED:
            return self.env.reset(options={"reset_mask": ended})[0]
        return obs

    def frame(self) -> Any:
        frames = self.env.render()
        is_one_picture = arrays.is_array(frames) and frames.ndim == 3
        return frames if frames is None or is_one_picture else frames[0]


class RslRl(Vector):
    def __init__(self, env: Any, raw: Any) -> None:
        super().__init__(env)
        self._simulator = getattr(raw, "unwrapped", raw)

    def frame(self) -> Any:
        """rsl_rl asks for no pictures, but Isaac Lab's environments give one."""
        return getattr(self._simulator, "render", lambda: None)()


class StableBaselines(Single):
    resets_itself = True

    def __init__(self, env: Any) -> None:
        self.env, self.slots = env, env.num_envs

    def reset(self, seed: int | None) -> Any:
        if seed is not None:
            self.env.seed(seed)
        return self.env.reset()

    def step(self, output: Any) -> tuple[Any, Any]:
        obs, _, ended, _ = self.env.step(*_arguments(output))
        return obs, ended

    def restart(self, obs: Any, ended: Any) -> Any:
        return obs

    def frame(self) -> Any:
        return self.env.get_images()[0]


class Game(Single):
    """A PettingZoo game, which is one slot however many agents play."""

    def reset(self, seed: int | None) -> Any:
        return self._of_players(self.env.reset(seed=seed)[0])

    def step(self, output: Any) -> tuple[Any, Any]:
        if isinstance(output, Mapping) and any(
            isinstance(x, PolicyOutput) for x in output.values()
        ):
            parts = {agent: _arguments(one) for agent, one in output.items()}
            extras = {agent: part[1] for agent, part in parts.items() if len(part) > 1}
            output = PolicyOutput({agent: part[0] for agent, part in parts.items()}, extras)
        obs = self.env.step(*_arguments(output))[0]
        return self._of_players(obs), np.bool_(not self.env.agents)

    def _of_players(self, obs: Mapping[Any, Any]) -> dict[Any, Any]:
        return {agent: obs[agent] for agent in self.env.agents if agent in obs}


def put_on_bus(raw: Any, bus: Bus, pipeline: Pipeline | None, source: str) -> Single:
    """Wrap a new environment of any kind. If that fails it is closed, unless training uses it."""
    mine = _cores(raw)
    trackers = (one for one in bus.handlers if isinstance(one, EpisodeTracker))
    for tracker in trackers:
        if tracker.env is not None and mine.keys() & _cores(tracker.env).keys():
            raise ValueError(
                f"make_env gave the environment that source {tracker.source!r} is using, and an "
                "evaluation would reset and close it; make_env must build a new one"
            )
    try:
        return _wrapped(raw, bus, pipeline, source)
    except BaseException:
        lifecycle_of(raw).close()
        raise


def _wrapped(raw: Any, bus: Bus, pipeline: Pipeline | None, source: str) -> Single:
    if _is_a(raw, "stable_baselines3.common.vec_env", "VecEnv"):
        from rlbus.adapters import sb3

        return StableBaselines(sb3.wrap(raw, bus, pipeline, source=source))
    if _is_a(raw, "pettingzoo", "ParallelEnv") or _is_a(raw, "pettingzoo", "AECEnv"):
        from rlbus.adapters import pettingzoo

        return Game(pettingzoo.wrap(raw, bus, pipeline, source=source))
    if _is_a(raw, "rsl_rl.env", "VecEnv"):
        from rlbus.adapters.rsl_rl.evaluation import EvaluationEnv

        return RslRl(EvaluationEnv(raw, bus, pipeline, source=source), raw)
    if _is_a(raw, "gymnasium", "Env") or isinstance(raw, VectorEnv):
        env = gymnasium.wrap(raw, bus, pipeline, source=source)
        return Vector(env) if isinstance(env, VectorEnv) else Single(env)
    raise TypeError(
        "make_env must give an environment of gymnasium, PettingZoo, Stable-Baselines3 or rsl_rl, "
        f"found {type(raw).__name__}"
    )


def _is_a(env: Any, module: str, name: str) -> bool:
    """Whoever made a framework's environment has imported that framework."""
    return module in sys.modules and isinstance(env, getattr(sys.modules[module], name))


def _cores(env: Any) -> dict[int, Any]:
    """Return, by id, what is left of an environment and its members without their wrappers."""
    core = getattr(env, "unwrapped", env)
    members = getattr(core, "envs", None)
    cores = {id(core): core}
    for member in members if isinstance(members, list) else ():
        cores |= _cores(member)
    return cores


def _arguments(output: Any) -> tuple[Any, ...]:
    return (output.action, dict(output.extras)) if isinstance(output, PolicyOutput) else (output,)
