"""Events about sampling and learning. Where RLlib has the hook, fields follow its arguments."""

from collections.abc import Hashable
from typing import Any

from attrs import Factory, define

from rlbus.events.types.base import Event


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
