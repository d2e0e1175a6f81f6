"""Putting a gymnasium environment, single or vector, on a bus."""

from typing import Any, overload

from gymnasium import Env
from gymnasium.vector import AutoresetMode, VectorEnv

from rlbus.adapters.gymnasium.batched import BatchedEnv, is_batched
from rlbus.adapters.gymnasium.pools import BusAtariEnv, BusEnvPool, is_ale, is_envpool
from rlbus.adapters.gymnasium.single import BusEnv
from rlbus.adapters.gymnasium.vector import BusVectorEnv
from rlbus.adapters.stream import autoreset_named
from rlbus.connectors import Pipeline
from rlbus.events import Bus

__all__ = ["BusEnv", "BusVectorEnv", "wrap"]


@overload
def wrap(
    env: Env[Any, Any],
    bus: Bus,
    pipeline: Pipeline | None = None,
    *,
    source: str = "train",
    history: int | None = 1,
    autoreset_mode: AutoresetMode | str | None = None,
) -> BusEnv: ...
@overload
def wrap(
    env: VectorEnv[Any, Any, Any],
    bus: Bus,
    pipeline: Pipeline | None = None,
    *,
    source: str = "train",
    history: int | None = 1,
    autoreset_mode: AutoresetMode | str | None = None,
) -> BusVectorEnv: ...
def wrap(
    env: Env[Any, Any] | VectorEnv[Any, Any, Any],
    bus: Bus,
    pipeline: Pipeline | None = None,
    *,
    source: str = "train",
    history: int | None = 1,
    autoreset_mode: AutoresetMode | str | None = None,
) -> BusEnv | BusVectorEnv:
    """Return a wrapper of the same kind that emits step and episode events and runs the pipeline.

    Put it outside every wrapper that ends episodes.

    >>> import gymnasium
    >>> with Bus() as bus, wrap(gymnasium.make_vec("CartPole-v1", 3), bus) as envs:
    ...     _ = envs.reset(seed=0)
    ...     _ = envs.step(envs.action_space.sample())
    >>> bus.clock.steps
    3

    Args:
        env: A single or a vector environment. Isaac Lab's batched `Env` becomes a vector. A vector
            of tensors gives tensors.
        bus: The bus that hears its events.
        pipeline: Transforms its observations, rewards and actions.
        source: The source of its events.
        history: How many steps back episodes keep observations, actions and infos. `None` is all.
        autoreset_mode: Only for an environment that does not say which it follows, or is wrong.

    Raises:
        TypeError: `env` is not gymnasium's.
        ValueError: The source has a live environment, the autoreset mode is not known, or an
            emulator's returns would not be the game's score.
        ConnectorError: The pipeline does not fit the spaces, or is attached elsewhere.
    """
    mode = None if autoreset_mode is None else autoreset_named(autoreset_mode, "autoreset_mode")
    if not isinstance(env, VectorEnv | Env):
        raise TypeError(
            f"expected a gymnasium Env or VectorEnv, found {type(env).__name__}; "
            "rlbus.wrap takes those of Stable-Baselines3, PettingZoo and rsl_rl too"
        )
    if not isinstance(env, VectorEnv):
        if not is_batched(env):
            return BusEnv(env, bus, pipeline, source, history, mode)
        env = BatchedEnv(env)
    wrapper = BusEnvPool if is_envpool(env) else BusAtariEnv if is_ale(env) else BusVectorEnv
    return wrapper(env, bus, pipeline, source, history, mode)
