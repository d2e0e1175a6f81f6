"""The event layer of a reinforcement-learning run. `rlbus.run` starts a whole job.

These are the names that most programs need. The rest are in the subpackages that they come from.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0"

__all__ = [
    "Bus",
    "Checkpoint",
    "ClipActions",
    "Connector",
    "EarlyStop",
    "EpisodeEnd",
    "EpisodeStep",
    "EpisodesEnded",
    "Evaluate",
    "Every",
    "Flatten",
    "FrameStack",
    "FromInfo",
    "Groups",
    "MeanStdFilter",
    "Metrics",
    "NormalizeActions",
    "NormalizeReward",
    "Pipeline",
    "Progress",
    "StopAfter",
    "StopOnNaN",
    "StopOnSignal",
    "Stream",
    "Trace",
    "TrainResult",
    "Transcripts",
    "__version__",
    "read_rollouts",
    "read_table",
    "read_trace",
    "rollout",
    "run",
    "wrap",
]

if TYPE_CHECKING:
    from rlbus import adapters as adapters
    from rlbus import connectors as connectors
    from rlbus import events as events
    from rlbus import handlers as handlers
    from rlbus import traces as traces
    from rlbus import utils as utils
    from rlbus.adapters import Stream, wrap
    from rlbus.connectors import (
        ClipActions,
        Connector,
        Flatten,
        FrameStack,
        MeanStdFilter,
        NormalizeActions,
        NormalizeReward,
        Pipeline,
    )
    from rlbus.events import (
        Bus,
        EpisodeEnd,
        EpisodesEnded,
        EpisodeStep,
        Every,
        TrainResult,
        rollout,
    )
    from rlbus.handlers import (
        Checkpoint,
        EarlyStop,
        Evaluate,
        FromInfo,
        Groups,
        Metrics,
        Progress,
        StopAfter,
        StopOnNaN,
        StopOnSignal,
        Trace,
        Transcripts,
    )
    from rlbus.starting import run
    from rlbus.traces import read_rollouts, read_table, read_trace
else:
    _NAMES = {
        "adapters": "Stream wrap",
        "connectors": "ClipActions Connector Flatten FrameStack MeanStdFilter NormalizeActions "
        "NormalizeReward Pipeline",
        "events": "Bus EpisodeEnd EpisodeStep EpisodesEnded Every TrainResult rollout",
        "handlers": "Checkpoint EarlyStop Evaluate FromInfo Groups Metrics Progress "
        "StopAfter StopOnNaN StopOnSignal Trace Transcripts",
        "starting": "run",
        "traces": "read_rollouts read_table read_trace",
        "utils": "",
    }
    _HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}

    def __getattr__(name: str) -> object:
        """Import each name on first use, as NumPy and gymnasium take their time."""
        if name in _NAMES:
            return importlib.import_module(f"rlbus.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'rlbus' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"rlbus.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
