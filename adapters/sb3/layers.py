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
    is_kept = isinstance(infos, list | tuple) and len(infos) == env.num_envs
    return list(infos or ()) if is_kept else [{}] * env.num_envs


def marks_of_last_call(env: VecEnv) -> list[Any]:
    """Return objects that the next `step` or `reset` replaces."""
    core = layers(env)[-1]
    return [*getattr(core, "reset_infos", ()), *getattr(core, "buf_infos", ())]
