"""Events about one episode. Where RLlib has the hook, fields follow its arguments."""

from typing import Any

from attrs import Factory, define, field

from rlbus.events.episodes.episode import Episode
from rlbus.events.types.base import Event


@define(kw_only=True, eq=False)
class EpisodeEvent(Event):
    """Base of the events about one episode. `env_index` is its slot."""

    episode: Episode
    env_index: int = 0
    env: Any = None
    env_runner: Any = None
    metrics_logger: Any = None
    rl_module: Any = None


@define(kw_only=True, eq=False)
class EpisodeCreated(EpisodeEvent):
    """An empty episode exists."""


@define(kw_only=True, eq=False)
class EpisodeStart(EpisodeEvent):
    """The episode has its first observation."""


@define(kw_only=True, eq=False)
class EpisodeStep(EpisodeEvent):
    """One transition: one row of an `EnvStep`."""

    obs: Any = None
    action: Any = None
    reward: float = 0.0
    raw_obs: Any = Factory(lambda self: self.obs, takes_self=True)
    raw_reward: float = Factory(lambda self: self.reward, takes_self=True)
    policy_action: Any = None


@define(kw_only=True, eq=False)
class EpisodeEnd(EpisodeEvent):
    """The episode terminated or was truncated.

    The last agent to end in a multi-agent game also carries the game's return, summed over its
    agents, and its length in environment steps.
    """

    game_return: float | None = None
    game_length: int | None = None
    in_batch: bool = field(default=False, init=False, repr=False)


@define(kw_only=True, eq=False)
class EpisodeAborted(EpisodeEvent):
    """The environment was reset, closed or lost in the middle of the episode."""
