"""Events about a whole run. Where RLlib has the hook, fields follow its arguments."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, Literal

from attrs import Factory, define, frozen

from rlbus.events.types.base import Event

Status = Literal["completed", "stopped", "failed", "interrupted"]
StopKind = Literal["limit", "signal", "nan", "pruned", "user"]


@frozen
class Stop:
    """One request to stop a run.

    Attributes:
        kind: `"limit"` (a budget or a goal), `"signal"`, `"nan"`, `"pruned"` or `"user"`.
        reason: Words for people. Nothing is read out of them.
        undone: Whether a restore has since replaced the weights that had the NaN.
    """

    kind: StopKind
    reason: str
    undone: bool = False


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
    """A run is over. Every handler hears this, even if another raises.

    Attributes:
        status: `"completed"`, `"stopped"`, `"failed"` or `"interrupted"`.
        reason: That of the first request to stop, or the error as text.
        stops: Every request to stop, in order.
    """

    status: Status = "completed"
    reason: str | None = None
    error: BaseException | None = None
    stops: Sequence[Stop] = ()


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
    video: str | Path | None = None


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
