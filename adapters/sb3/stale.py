"""Keeping values that a moving normaliser has scaled out of a replay buffer."""

import inspect

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from rlbus.adapters.feed import attached_pipelines
from rlbus.events import Bus


def layers(env: VecEnv) -> list[VecEnv]:
    """Return an environment and those inside it, outermost first."""
    return [env, *layers(env.venv)] if isinstance(env, VecEnvWrapper) else [env]


def off_policy_caller(env: VecEnv) -> OffPolicyAlgorithm | None:
    """Return the off-policy model that is stepping this environment now, if one is.

    A model tells its environment nothing, and may have no callback, so the call stack is asked.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "collect_rollouts":
            model = frame.f_locals.get("self")
            if isinstance(model, OffPolicyAlgorithm) and model.env is not None:
                return model if env in layers(model.env) else None
        frame = frame.f_back
    return None


def refuse_stale(model: object, bus: Bus, source: str) -> None:
    if isinstance(model, OffPolicyAlgorithm) and any(
        pipeline.is_updating for pipeline in attached_pipelines(bus, source)
    ):
        raise ValueError(
            f"{type(model).__name__} would fill its replay buffer with stale values, since the "
            "pipeline's statistics are still updating. Warm up and freeze them (step the "
            "environment for a while, then set pipeline.training = False), or pass "
            "allow_stale=True to wrap or BusCallback"
        )
