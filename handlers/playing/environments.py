"""Every kind of environment that can be evaluated on, behind one small interface."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rlbus.adapters import Simulator, Stream, wrap
from rlbus.connectors import Pipeline, PolicyOutput
from rlbus.events import Bus, EpisodeTracker
from rlbus.utils import arrays


class Single:
    """A single gymnasium environment on the bus, and the base of the other kinds."""

    resets_itself = False
    """Whether the step that ends an episode already shows the next."""

    def __init__(self, env: Any) -> None:
        self.env = env

    @property
    def slots(self) -> int:
        return 1

    @property
    def fps(self) -> float:
        return float(getattr(self.env, "metadata", {}).get("render_fps") or 30)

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

    def monitored_returns(self) -> Sequence[float] | None:
        """Return each slot's return so far, as a wrapper inside has it, if one does."""
        return _monitored(lambda method, name: [getattr(self.env, method)(name)])

    def close(self) -> None:
        self.env.close()


class Batch(Single):
    """The base of the kinds that have many slots, and reset each as it ends."""

    resets_itself = True

    @property
    def slots(self) -> int:
        return int(self.env.num_envs)

    def restart(self, obs: Any, ended: Any) -> Any:
        return obs

    def frame(self) -> Any:
        frames: Any = getattr(self.env, "render", lambda: None)()
        is_one_picture = arrays.is_array(frames) and frames.ndim == 3
        return frames if frames is None or is_one_picture else frames[0]

    def monitored_returns(self) -> Sequence[float] | None:
        return None


class Vector(Batch):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.resets_itself = env.autoreset_mode is AutoresetMode.SAME_STEP

    def restart(self, obs: Any, ended: Any) -> Any:
        if self.env.autoreset_mode is AutoresetMode.DISABLED:
            return self.env.reset(options={"reset_mask": ended})[0]
        return obs

    def monitored_returns(self) -> Sequence[float] | None:
        layer, core = self.env, self.env.unwrapped
        has_members = isinstance(core, SyncVectorEnv | AsyncVectorEnv)
        while not hasattr(layer, "episode_returns") and hasattr(layer, "env"):
            layer = layer.env
        if self.env.autoreset_mode is AutoresetMode.NEXT_STEP and hasattr(layer, "return_queue"):
            return list(layer.episode_returns)
        return _monitored(core.call) if has_members else None


class StableBaselines(Batch):
    def reset(self, seed: int | None) -> Any:
        if seed is not None:
            self.env.seed(seed)
        return self.env.reset()

    def step(self, output: Any) -> tuple[Any, Any]:
        obs, _, ended, _ = self.env.step(*_arguments(output))
        return obs, ended

    def frame(self) -> Any:
        return self.env.get_images()[0]

    def monitored_returns(self) -> Sequence[float] | None:
        has_members = hasattr(self.env.unwrapped, "envs") or hasattr(self.env.unwrapped, "remotes")
        return _monitored(self.env.env_method) if has_members else None


class RslRl(Batch):
    """A `VecEnv` promises neither `seed` nor `reset`, so each is used if it is there."""

    _is_fresh = True

    def reset(self, seed: int | None) -> Any:
        inner, was_fresh, self._is_fresh = self.env.env, self._is_fresh, False
        if seed is not None and callable(getattr(inner, "seed", None)):
            inner.seed(seed)
        if hasattr(inner, "reset"):
            return self.env.reset()[0]
        if not was_fresh:
            raise RuntimeError(
                "an episode was cut at max_steps, and this environment has no reset method to "
                "begin the next; raise max_steps above its max_episode_length"
            )
        return self.env.get_observations()

    def step(self, output: Any) -> tuple[Any, Any]:
        torch, (actions, *extras) = sys.modules["torch"], _arguments(output)
        with torch.no_grad():
            actions = torch.as_tensor(actions, device=self.env.device)
            obs, _, dones, _ = self.env.step(actions, *extras)
        return obs, arrays.to_host(dones).reshape(-1).astype(bool)

    def frame(self) -> Any:
        """rsl_rl asks for no pictures, but Isaac Lab's environments give one."""
        simulator = getattr(self.env.env, "unwrapped", self.env.env)
        return getattr(simulator, "render", lambda: None)()


class Simulated(Batch):
    """Whatever follows `Simulator`."""

    def __init__(self, env: Simulator, bus: Bus, pipeline: Pipeline | None, source: str) -> None:
        super().__init__(env)
        self._stream = Stream(
            bus,
            pipeline,
            observation_space=getattr(env, "single_observation_space", None),
            action_space=getattr(env, "single_action_space", None),
            num_envs=env.num_envs,
            autoreset=getattr(env, "autoreset", "same_step"),
            source=source,
            env=env,
        )
        self.resets_itself = self._stream.autoreset is AutoresetMode.SAME_STEP

    def reset(self, seed: int | None) -> Any:
        return self._stream.reset(*self.env.reset(seed=seed))

    def step(self, output: Any) -> tuple[Any, Any]:
        *outcome, info = self.env.step(self._stream.act(*_arguments(output)))
        obs, reward, terminated, truncated = outcome
        step = self._stream.step(obs, reward, terminated, truncated, info=info)
        return step.obs, np.logical_or(*arrays.to_host_together(terminated, truncated))

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            _close(self.env)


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

    def monitored_returns(self) -> None:
        return None

    def _of_players(self, obs: Mapping[Any, Any]) -> dict[Any, Any]:
        return {agent: obs[agent] for agent in self.env.agents if agent in obs}


_KINDS = (
    ("stable_baselines3.common.vec_env", "VecEnv", StableBaselines),
    ("pettingzoo", "ParallelEnv", Game),
    ("pettingzoo", "AECEnv", Game),
    ("rsl_rl.env", "VecEnv", RslRl),
)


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
        _close(raw)
        raise


def _wrapped(raw: Any, bus: Bus, pipeline: Pipeline | None, source: str) -> Single:
    for module, name, kind in _KINDS:  # whoever made a framework's environment has imported it
        if module in sys.modules and isinstance(raw, getattr(sys.modules[module], name)):
            return kind(wrap(raw, bus, pipeline, source=source))
    if isinstance(raw, Env | VectorEnv):
        env = wrap(raw, bus, pipeline, source=source)
        return Vector(env) if isinstance(env, VectorEnv) else Single(env)
    if isinstance(raw, Simulator):
        return Simulated(raw, bus, pipeline, source)
    raise TypeError(
        "make_env must give an environment that rlbus.wrap takes, or one with num_envs, reset and "
        f"step, as rlbus.adapters.Simulator has them; found {type(raw).__name__}"
    )


def _monitored(call: Callable[[str, str], Sequence[Any]]) -> Sequence[float] | None:
    """Ask each environment's `Monitor`, or else its `RecordEpisodeStatistics`."""
    if all(call("has_wrapper_attr", "get_episode_rewards")):
        return [sum(rewards) for rewards in call("get_wrapper_attr", "rewards")]
    if all(call("has_wrapper_attr", "return_queue")):
        return call("get_wrapper_attr", "episode_returns")
    return None


def _close(env: Any) -> None:
    getattr(env, "close", lambda: None)()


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
