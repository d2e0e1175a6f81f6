"""Putting a gymnasium environment, single or vector, on a bus."""

from typing import Any, overload

from gymnasium import Env
from gymnasium.vector import AutoresetMode, VectorEnv

from rlbus.adapters.gymnasium.single import BusEnv
from rlbus.adapters.gymnasium.vector import BusVectorEnv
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

    Put it outside every wrapper that ends episodes or changes rewards.

    >>> import gymnasium
    >>> with Bus() as bus, wrap(gymnasium.make_vec("CartPole-v1", 3), bus) as envs:
    ...     _ = envs.reset(seed=0)
    ...     _ = envs.step(envs.action_space.sample())
    >>> bus.clock.steps
    3

    Args:
        env: A single or a vector environment. A vector of tensors gives tensors.
        bus: The bus that hears its events.
        pipeline: Transforms its observations, rewards and actions.
        source: The source of its events.
        history: How many steps back episodes keep observations, actions and infos. `None` is all.
        autoreset_mode: Only for an environment that does not say which it follows, or is wrong.

    Raises:
        TypeError: `env` is not gymnasium's.
        ValueError: The source has a live environment, or the autoreset mode is not known.
        ConnectorError: The pipeline does not fit the spaces, or is attached elsewhere.
    """
    mode = None if autoreset_mode is None else _named_mode(autoreset_mode)
    if isinstance(env, VectorEnv):
        return BusVectorEnv(env, bus, pipeline, source, history, mode or _declared_mode(env))
    if isinstance(env, Env):
        return BusEnv(env, bus, pipeline, source, history, mode)
    raise TypeError(
        f"expected a gymnasium Env or VectorEnv, found {type(env).__name__}; Stable-Baselines3 "
        "and PettingZoo have rlbus.adapters.sb3.wrap and rlbus.adapters.pettingzoo.wrap"
    )


def _named_mode(name: Any) -> AutoresetMode:
    for mode in AutoresetMode:
        if name in (mode, mode.value, mode.name, mode.name.lower()):
            return mode
    valid = [mode.value for mode in AutoresetMode]
    raise ValueError(f"autoreset_mode must be one of {valid}, found {name!r}")


def _declared_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    # The attribute comes first: some environments share one metadata dict, and overwrite it.
    name = getattr(env.unwrapped, "autoreset_mode", None)
    if name is None and env.metadata is not VectorEnv.metadata:
        name = env.metadata.get("autoreset_mode")
    if name is None:
        raise ValueError(
            f"{type(env.unwrapped).__name__} does not say when it resets, and a guess could "
            "count wrongly; pass autoreset_mode='NextStep', 'SameStep' or 'Disabled'"
        )
    return _named_mode(name)
