"""Putting a PettingZoo parallel environment on a bus."""

from typing import Any

from rlbus.connectors import Pipeline
from rlbus.events import Bus
from rlbus.utils.extras import needs_extra

with needs_extra("pettingzoo"):
    from pettingzoo import AECEnv, ParallelEnv

    from rlbus.adapters.pettingzoo.env import BusParallelEnv

__all__ = ["BusParallelEnv", "wrap"]


def wrap(
    parallel_env: ParallelEnv[Any, Any, Any],
    bus: Bus,
    pipeline: Pipeline | None = None,
    *,
    source: str = "train",
    history: int | None = 1,
) -> BusParallelEnv:
    """Return a `ParallelEnv` that emits step events and an episode for each agent.

    Args:
        parallel_env: The game.
        bus: The bus that hears its events.
        pipeline: Transforms each agent's values. Agents whose spaces differ need a `PerAgent`.
        source: The source of its events.
        history: How many steps back episodes keep observations, actions and infos. `None` is all.

    Raises:
        TypeError: It is no `ParallelEnv`.
        ConnectorError: The pipeline does not fit the spaces.
    """
    if isinstance(parallel_env, AECEnv):
        raise TypeError(
            f"expected a ParallelEnv, found the turn-based {parallel_env}; use its module's "
            "parallel_env(), or convert it with pettingzoo.utils.aec_to_parallel (if the game "
            "moves once every agent has acted) or pettingzoo.utils.turn_based_aec_to_parallel"
        )
    if not isinstance(parallel_env, ParallelEnv):
        raise TypeError(f"expected a PettingZoo ParallelEnv, found {type(parallel_env).__name__}")
    return BusParallelEnv(parallel_env, bus, pipeline, source, history)
