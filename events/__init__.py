"""The bus and its clock, the event classes, and episodes."""

from rlbus.events.bus.bus import Bus
from rlbus.events.bus.clock import Clock, Every
from rlbus.events.bus.hooks import FILTERS, HandlerGroup, StreamHandler, hooks_of
from rlbus.events.bus.profile import Profile
from rlbus.events.bus.protocols import Handler, Pooled, Ranks, Stateful
from rlbus.events.bus.run import Run
from rlbus.events.bus.subscription import Priority, Subscription
from rlbus.events.episodes.episode import Episode
from rlbus.events.episodes.tracker import EpisodeTracker
from rlbus.events.rollouts import Rollout, rollout
from rlbus.events.types.base import Event, event_classes, event_name
from rlbus.events.types.endings import EpisodesAborted, EpisodesEnded
from rlbus.events.types.episode import (
    EpisodeAborted,
    EpisodeCreated,
    EpisodeEnd,
    EpisodeEvent,
    EpisodeStart,
    EpisodeStep,
)
from rlbus.events.types.learning import (
    LearnEnd,
    LearningEvent,
    LearnOnBatch,
    PostprocessTrajectory,
    SampleEnd,
    SampleStart,
)
from rlbus.events.types.process import Launched, Stalled
from rlbus.events.types.rollouts import RolloutEnd, RolloutEvent, RolloutStart, TranscriptsOpened
from rlbus.events.types.run import (
    AlgorithmEnd,
    AlgorithmEvent,
    AlgorithmInit,
    CheckpointLoaded,
    CheckpointSaved,
    CreatePolicy,
    EnvironmentCreated,
    EnvRunnersRecreated,
    EvaluateEnd,
    EvaluateOfflineEnd,
    EvaluateOfflineStart,
    EvaluateStart,
    HandlerFailed,
    OfflineEvalRunnersRecreated,
    Stop,
    SubEnvironmentCreated,
    TrainResult,
    WorkersRecreated,
)
from rlbus.events.types.step import EnvAction, EnvReset, EnvStep, StepEvent, StepRecorded

__all__ = [
    "FILTERS",
    "AlgorithmEnd",
    "AlgorithmEvent",
    "AlgorithmInit",
    "Bus",
    "CheckpointLoaded",
    "CheckpointSaved",
    "Clock",
    "CreatePolicy",
    "EnvAction",
    "EnvReset",
    "EnvRunnersRecreated",
    "EnvStep",
    "EnvironmentCreated",
    "Episode",
    "EpisodeAborted",
    "EpisodeCreated",
    "EpisodeEnd",
    "EpisodeEvent",
    "EpisodeStart",
    "EpisodeStep",
    "EpisodeTracker",
    "EpisodesAborted",
    "EpisodesEnded",
    "EvaluateEnd",
    "EvaluateOfflineEnd",
    "EvaluateOfflineStart",
    "EvaluateStart",
    "Event",
    "Every",
    "Handler",
    "HandlerFailed",
    "HandlerGroup",
    "Launched",
    "LearnEnd",
    "LearnOnBatch",
    "LearningEvent",
    "OfflineEvalRunnersRecreated",
    "Pooled",
    "PostprocessTrajectory",
    "Priority",
    "Profile",
    "Ranks",
    "Rollout",
    "RolloutEnd",
    "RolloutEvent",
    "RolloutStart",
    "Run",
    "SampleEnd",
    "SampleStart",
    "Stalled",
    "Stateful",
    "StepEvent",
    "StepRecorded",
    "Stop",
    "StreamHandler",
    "SubEnvironmentCreated",
    "Subscription",
    "TrainResult",
    "TranscriptsOpened",
    "WorkersRecreated",
    "event_classes",
    "event_name",
    "hooks_of",
    "rollout",
]
