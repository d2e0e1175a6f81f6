"""Callback groups, metrics, tracing and the stock training handlers."""

from rlbus.checkpoints import CheckpointError
from rlbus.handlers.background import Background
from rlbus.handlers.callback import Callback, MultiCallback, Recorder, make_callback
from rlbus.handlers.checkpoint import Checkpoint
from rlbus.handlers.evaluate import Evaluate
from rlbus.handlers.from_info import FromInfo
from rlbus.handlers.groups import Groups
from rlbus.handlers.heartbeat import Heartbeat
from rlbus.handlers.loggers.flight_recorder import FlightRecorder
from rlbus.handlers.loggers.mlflow import MLflow
from rlbus.handlers.loggers.progress import Progress
from rlbus.handlers.loggers.tensorboard import TensorBoard
from rlbus.handlers.loggers.trace import Trace
from rlbus.handlers.loggers.transcripts import Transcripts
from rlbus.handlers.loggers.wandb import WandB
from rlbus.handlers.metrics import Metrics
from rlbus.handlers.provenance import Provenance
from rlbus.handlers.pruning import OptunaPrune
from rlbus.handlers.schedule import ApplySchedule
from rlbus.handlers.signals import StopOnSignal
from rlbus.handlers.stopping import EarlyStop, StopAfter, StopOnNaN

__all__ = [
    "ApplySchedule",
    "Background",
    "Callback",
    "Checkpoint",
    "CheckpointError",
    "EarlyStop",
    "Evaluate",
    "FlightRecorder",
    "FromInfo",
    "Groups",
    "Heartbeat",
    "MLflow",
    "Metrics",
    "MultiCallback",
    "OptunaPrune",
    "Progress",
    "Provenance",
    "Recorder",
    "StopAfter",
    "StopOnNaN",
    "StopOnSignal",
    "TensorBoard",
    "Trace",
    "Transcripts",
    "WandB",
    "make_callback",
]
