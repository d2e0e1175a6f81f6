"""Putting Stable-Baselines3 on a bus: `wrap` for its environments, `BusCallback` for its models."""

from rlbus.connectors import Pipeline
from rlbus.events import Bus
from rlbus.utils.extras import needs_extra

with needs_extra("sb3"):
    from stable_baselines3.common.vec_env import VecEnv

    from rlbus.adapters.sb3.callback import BusCallback
    from rlbus.adapters.sb3.converting import pipeline_from
    from rlbus.adapters.sb3.normalizing import NormalizingVecEnv, hides_a_change
    from rlbus.adapters.sb3.vec_env import BusVecEnv, steps_of

__all__ = ["BusCallback", "BusVecEnv", "pipeline_from", "wrap"]


def wrap(
    env: VecEnv,
    bus: Bus,
    pipeline: Pipeline | None = None,
    *,
    source: str = "train",
    history: int | None = 1,
    allow_stale: bool = False,
) -> BusVecEnv:
    """Return a `VecEnv` that emits step and episode events and runs the pipeline.

    As under `VecNormalize`, an off-policy model's buffer holds raw values, and its samples are
    normalised with the present statistics.

    >>> from stable_baselines3.common.env_util import make_vec_env
    >>> with Bus() as bus, wrap(make_vec_env("CartPole-v1", 3), bus) as envs:
    ...     _ = envs.reset()
    ...     _ = envs.step([0, 1, 0])
    >>> bus.clock.steps
    3

    Args:
        env: The environments, with no `VecNormalize` among their wrappers.
        bus: The bus that hears their events.
        pipeline: Transforms their observations, rewards and actions.
        source: The source of their events.
        history: How many steps back episodes keep observations, actions and infos. `None` is all.
        allow_stale: Whether a buffer may hold what moving statistics gave, as it must where they
            come before a frame stack. Otherwise such a model's first step raises `ValueError`.

    Raises:
        TypeError: `env` is no `VecEnv`.
        ValueError: It has a `VecNormalize` inside, or the source has a live environment.
    """
    if not isinstance(env, VecEnv):
        raise TypeError(
            f"expected a Stable-Baselines3 VecEnv, found {type(env).__name__}; build one with "
            "make_vec_env, or use rlbus.adapters.gymnasium.wrap"
        )
    steps = steps_of(env, bus, pipeline, source, history)
    wrapper = NormalizingVecEnv if hides_a_change(env, steps.stream, bus) else BusVecEnv
    return wrapper(env, bus, pipeline, source, history, allow_stale, steps=steps)
