"""Putting Stable-Baselines3 on a bus: `wrap` for its environments, `BusCallback` for its models."""

from rlbus.connectors import Pipeline
from rlbus.events import Bus
from rlbus.utils.extras import needs_extra

with needs_extra("sb3"):
    from stable_baselines3.common.vec_env import VecEnv

    from rlbus.adapters.sb3.callback import BusCallback
    from rlbus.adapters.sb3.vec_env import BusVecEnv

__all__ = ["BusCallback", "BusVecEnv", "wrap"]


def wrap(
    vec_env: VecEnv,
    bus: Bus,
    pipeline: Pipeline | None = None,
    *,
    source: str = "train",
    history: int | None = 1,
    allow_stale: bool = False,
) -> BusVecEnv:
    """Return a `VecEnv` that emits step and episode events and runs the pipeline.

    `history` is how many steps back episodes keep observations, actions and infos. An off-policy
    model may not learn from it while the pipeline's statistics update, unless `allow_stale`.

    >>> from stable_baselines3.common.env_util import make_vec_env
    >>> with Bus() as bus, wrap(make_vec_env("CartPole-v1", 3), bus) as envs:
    ...     _ = envs.reset()
    ...     _ = envs.step([0, 1, 0])
    >>> bus.clock.steps
    3
    """
    if not isinstance(vec_env, VecEnv):
        raise TypeError(
            f"expected a Stable-Baselines3 VecEnv, found {type(vec_env).__name__}; build one with "
            "make_vec_env, or use rlbus.adapters.gymnasium.wrap"
        )
    return BusVecEnv(vec_env, bus, pipeline, source, history, allow_stale)
