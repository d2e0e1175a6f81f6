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
    env: ParallelEnv[Any, Any, Any],
    bus: Bus,
    pipeline: Pipeline | None = None,
    *,
    source: str = "train",
    history: int | None = 1,
) -> BusParallelEnv:
    """Return a `ParallelEnv` that emits step events and an episode for each agent.

    A step is one `EnvStep` for each group of agents with equal spaces and an equal policy. Those
    who join, and those who were given no action, come in events of their own. The slot of an agent
    that left goes to the next that joins. `state()`, and keys that are not agents, pass unchanged.

    A first observation has no reward, so the reward that an agent gets on joining goes into its
    first transition. Under a pipeline, `step` returns it then too, since that is when it is scaled.
    If the agent leaves at once, or the game is reset or closed before it acts, its episode gets one
    transition that holds the reward.

    An agent that plays on with no observation repeats its last, which enters no statistic. One that
    leaves `agents` with neither flag set is truncated. A reward for one that has left raises
    `RuntimeError`. In a converted turn-based game, the agents who wait have `None` as their action.

    Args:
        env: The game.
        bus: The bus that hears its events.
        pipeline: Transforms each agent's values. Agents whose spaces differ need a `PerAgent`.
        source: The source of its events.
        history: How many steps back episodes keep observations, actions and infos. `None` is all.

    Raises:
        TypeError: It is no `ParallelEnv`.
        ConnectorError: The pipeline does not fit the spaces.
    """
    if isinstance(env, AECEnv):
        raise TypeError(
            f"expected a ParallelEnv, found the turn-based {env}; use its module's "
            "parallel_env(), or convert it with pettingzoo.utils.aec_to_parallel (if the game "
            "moves once every agent has acted) or pettingzoo.utils.turn_based_aec_to_parallel"
        )
    if not isinstance(env, ParallelEnv):
        raise TypeError(f"expected a PettingZoo ParallelEnv, found {type(env).__name__}")
    return BusParallelEnv(env, bus, pipeline, source, history)
