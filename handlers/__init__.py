"""Callback groups, metrics, tracing and the stock training handlers."""

from rlbus.checkpoints.format import CheckpointError
from rlbus.handlers.background import Background
from rlbus.handlers.callback import Callback, MultiCallback, Recorder, make_callback
from rlbus.handlers.checkpoint import Checkpoint
from rlbus.handlers.evaluate import Evaluate
from rlbus.handlers.loggers.flight_recorder import FlightRecorder
from rlbus.handlers.loggers.mlflow import MLflow
from rlbus.handlers.loggers.progress import Progress
from rlbus.handlers.loggers.tensorboard import TensorBoard
from rlbus.handlers.loggers.trace import Trace
from rlbus.handlers.loggers.wandb import WandB
from rlbus.handlers.metrics import Metrics
from rlbus.handlers.pruning import OptunaPrune
from rlbus.handlers.schedule import ApplySchedule
from rlbus.handlers.stopping import EarlyStop, StopAfter, StopOnNaN, StopOnSignal

__all__ = [
    "ApplySchedule",
    "Background",
    "Callback",
    "Checkpoint",
    "CheckpointError",
    "EarlyStop",
    "Evaluate",
    "FlightRecorder",
    "MLflow",
    "Metrics",
    "MultiCallback",
    "OptunaPrune",
    "Progress",
    "Recorder",
    "StopAfter",
    "StopOnNaN",
    "StopOnSignal",
    "TensorBoard",
    "Trace",
    "WandB",
    "make_callback",
]
