"""Algorithm, episode and learning events. Where RLlib has the hook, fields follow its arguments."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, Literal

from attrs import Factory, define

from rlbus.events.episodes.episode import Episode
from rlbus.events.types.base import Event

Status = Literal["completed", "stopped", "failed", "interrupted"]


@define(kw_only=True, eq=False)
class HandlerFailed(Event):
    """A handler raised. `handler` is its subscription's name."""

    handler: str
    failed_event: Event
    error: BaseException


@define(kw_only=True, eq=False)
class AlgorithmEvent(Event):
    """Base of the events about a run as a whole."""

    algorithm: Any = None
    metrics_logger: Any = None


@define(kw_only=True, eq=False)
class AlgorithmInit(AlgorithmEvent):
    """A run begins."""

    name: str = ""
    config: Any = None


@define(kw_only=True, eq=False)
class AlgorithmEnd(AlgorithmEvent):
    """A run is over. Every handler hears this, even if another raises."""

    status: Status = "completed"
    reason: str | None = None
    error: BaseException | None = None


@define(kw_only=True, eq=False)
class TrainResult(AlgorithmEvent):
    """An iteration is over. Handlers may add to `result`."""

    result: dict[str, Any] = Factory(dict)


@define(kw_only=True, eq=False)
class EvaluateStart(AlgorithmEvent):
    """An evaluation begins."""


@define(kw_only=True, eq=False)
class EvaluateEnd(AlgorithmEvent):
    """An evaluation is over."""

    evaluation_metrics: dict[str, Any] = Factory(dict)


@define(kw_only=True, eq=False)
class EvaluateOfflineStart(AlgorithmEvent):
    """An evaluation on recorded data begins."""


@define(kw_only=True, eq=False)
class EvaluateOfflineEnd(AlgorithmEvent):
    """An evaluation on recorded data is over."""

    evaluation_metrics: dict[str, Any] = Factory(dict)


@define(kw_only=True, eq=False)
class CheckpointSaved(AlgorithmEvent):
    """A whole checkpoint is on the disk."""

    path: str | Path | None = None


@define(kw_only=True, eq=False)
class CheckpointLoaded(AlgorithmEvent):
    """A checkpoint has been restored."""

    path: str | Path | None = None


@define(kw_only=True, eq=False)
class CreatePolicy(AlgorithmEvent):
    """A policy has been built."""

    policy_id: Hashable = None
    policy: Any = None


@define(kw_only=True, eq=False)
class EnvironmentCreated(AlgorithmEvent):
    """An environment exists. The spaces are one slot's, or plain dicts of them by agent.

    The `policy_` spaces start as the environment's, and pipelines replace them.
    """

    observation_space: Any = None
    action_space: Any = None
    num_envs: int = 1
    env: Any = None
    env_context: Any = None
    env_runner: Any = None
    policy_observation_space: Any = Factory(lambda self: self.observation_space, takes_self=True)
    policy_action_space: Any = Factory(lambda self: self.action_space, takes_self=True)


@define(kw_only=True, eq=False)
class SubEnvironmentCreated(AlgorithmEvent):
    """One member of a vector environment exists."""

    env_index: int | None = None
    sub_environment: Any = None
    env_context: Any = None
    worker: Any = None


@define(kw_only=True, eq=False)
class EnvRunnersRecreated(AlgorithmEvent):
    """Failed runners have been replaced."""

    env_runner_indices: Sequence[int] = ()
    is_evaluation: bool = False
    env_runner_group: Any = None


@define(kw_only=True, eq=False)
class WorkersRecreated(AlgorithmEvent):
    """RLlib's older name for `EnvRunnersRecreated`."""

    worker_ids: Sequence[int] = ()
    is_evaluation: bool = False
    worker_set: Any = None


@define(kw_only=True, eq=False)
class OfflineEvalRunnersRecreated(AlgorithmEvent):
    """Failed runners for evaluation on recorded data have been replaced."""

    offline_eval_runner_indices: Sequence[int] = ()
    offline_eval_runner_group: Any = None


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


@define(kw_only=True, eq=False)
class EpisodeAborted(EpisodeEvent):
    """The environment was reset, closed or lost in the middle of the episode."""


@define(kw_only=True, eq=False)
class LearningEvent(Event):
    """Base of the events about sampling and learning."""

    metrics_logger: Any = None


@define(kw_only=True, eq=False)
class SampleStart(LearningEvent):
    """A sampling round begins."""


@define(kw_only=True, eq=False)
class SampleEnd(LearningEvent):
    """A sampling round is over."""

    samples: Any = None
    env_runner: Any = None


@define(kw_only=True, eq=False)
class PostprocessTrajectory(LearningEvent):
    """A dict of time-major `(T, slots, ...)` arrays, to which connectors add columns."""

    postprocessed_batch: dict[str, Any]
    agent_id: Hashable = None
    policy_id: Hashable = None
    episode: Any = None
    policies: Any = None
    original_batches: Any = None
    worker: Any = None


@define(kw_only=True, eq=False)
class LearnOnBatch(LearningEvent):
    """An update begins. Handlers may add to `result`."""

    train_batch: Any = None
    result: dict[str, Any] = Factory(dict)
    policy: Any = None


@define(kw_only=True, eq=False)
class LearnEnd(LearningEvent):
    """An update is over."""

    metrics: dict[str, Any] = Factory(dict)
