"""Events about one episode. Where RLlib has the hook, fields follow its arguments."""

from typing import Any

from attrs import Factory, define

from rlbus.events.episodes.episode import Episode
from rlbus.events.types.base import Event
from rlbus.utils.types import Tree


@define(kw_only=True, eq=False)
class EpisodeEvent(Event):
    """Base of the events about one episode.

    Attributes:
        episode: The same object, from its creation to its end.
        env_index: Its slot.
        env: The environment, if the tracker was given one.
        env_runner: Under RLlib, the runner that plays it.
        metrics_logger: Under RLlib, that runner's logger.
        rl_module: Under RLlib, that runner's module.
    """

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
    """One transition: one row of an `EnvStep`.

    Attributes:
        obs: The observation after the step, as the policy gets it.
        action: What the environment was given.
        reward: The reward, as the learner gets it.
        raw_obs: The environment's own observation. It defaults to `obs`.
        raw_reward: The environment's own reward. It defaults to `reward`.
        policy_action: What the policy gave, before any connector.
    """

    obs: Tree = None
    action: Tree = None
    reward: float = 0.0
    raw_obs: Tree = Factory(lambda self: self.obs, takes_self=True)
    raw_reward: float = Factory(lambda self: self.reward, takes_self=True)
    policy_action: Tree = None


@define(kw_only=True, eq=False)
class EpisodeEnd(EpisodeEvent):
    """The episode terminated or was truncated.

    Attributes:
        game_return: For the last agent to end a multi-agent game, the sum of all agents' returns.
        game_length: For that agent, the game's length in environment steps.
    """

    game_return: float | None = None
    game_length: int | None = None


@define(kw_only=True, eq=False)
class EpisodeAborted(EpisodeEvent):
    """The environment was reset, closed or lost in the middle of the episode.

    Attributes:
        closing: `True` if that says nothing about the policy: the environment was closed, a
            checkpoint replaced its episodes, or only a piece of this one was seen.
        reason: Why it was lost, where that is known, such as the name of an exception's class.
    """

    closing: bool | None = None
    reason: str | None = None
