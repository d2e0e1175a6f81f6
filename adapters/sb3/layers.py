"""Looking through the wrappers of a `VecEnv`."""

from typing import Any

from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper


def layers(env: VecEnv) -> list[VecEnv]:
    """Return an environment and those inside it, outermost first."""
    inner = env.venv if isinstance(env, VecEnvWrapper) else None
    return [env, *layers(inner)] if isinstance(inner, VecEnv) else [env]  # SuperSuit's is none


def reset_infos(env: VecEnv) -> list[Any]:
    """Return each slot's info from its last reset. A wrapper's own list is never filled."""
    infos = getattr(layers(env)[-1], "reset_infos", None)
    return infos if isinstance(infos, list) and len(infos) == env.num_envs else [{}] * env.num_envs
