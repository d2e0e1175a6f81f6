"""One `wrap` for every kind of environment."""

import importlib
import sys
from typing import Any

from rlbus.connectors import Pipeline
from rlbus.events import Bus

_ADAPTERS = (
    ("stable_baselines3.common.vec_env", "VecEnv", "sb3"),
    ("pettingzoo", "ParallelEnv", "pettingzoo"),
    ("pettingzoo", "AECEnv", "pettingzoo"),  # which says how to convert it
    ("rsl_rl.env", "VecEnv", "rsl_rl"),
    ("gymnasium", "Env", "gymnasium"),
    ("gymnasium.vector", "VectorEnv", "gymnasium"),
)


def wrap(env: Any, bus: Bus, pipeline: Pipeline | None = None, **options: Any) -> Any:
    """Return a wrapper of the same kind that emits step and episode events and runs the pipeline.

    Args:
        env: An environment of gymnasium (single or vector), Isaac Lab, ManiSkill, envpool,
            Stable-Baselines3, PettingZoo or rsl_rl.
        bus: The bus that hears its events.
        pipeline: Transforms its observations, rewards and actions.
        **options: `source`, `history`, and whatever else that adapter's own `wrap` takes.

    Raises:
        TypeError: No adapter takes `env`.
    """
    adapter = _adapter_for(env)
    if adapter is None:
        raise TypeError(
            "expected an environment of gymnasium, Stable-Baselines3, PettingZoo or rsl_rl, "
            f"found {type(env).__name__}; rlbus.adapters.Stream takes any other simulator"
        )
    return importlib.import_module(f"rlbus.adapters.{adapter}").wrap(env, bus, pipeline, **options)


def _adapter_for(env: Any) -> str | None:
    """Name the adapter. Whoever made a framework's environment has imported that framework."""
    for module, name, adapter in _ADAPTERS:
        if module in sys.modules and isinstance(env, getattr(sys.modules[module], name)):
            return adapter
    return None
