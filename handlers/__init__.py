"""Callback groups, metrics, tracing and the stock training handlers."""

from rlbus.handlers.background import Background
from rlbus.handlers.callback import Callback, MultiCallback, Recorder, make_callback
from rlbus.handlers.checkpoint import Checkpoint
from rlbus.handlers.evaluate import Evaluate
from rlbus.handlers.flight_recorder import FlightRecorder
from rlbus.handlers.metrics import Metrics
from rlbus.handlers.progress import Progress
from rlbus.handlers.schedule import ApplySchedule
from rlbus.handlers.stopping import EarlyStop, StopAfter, StopOnNaN, StopOnSignal
from rlbus.handlers.tensorboard import TensorBoard
from rlbus.handlers.trace import Trace
from rlbus.traces.checkpoints import CheckpointError

__all__ = [
    "ApplySchedule",
    "Background",
    "Callback",
    "Checkpoint",
    "CheckpointError",
    "EarlyStop",
    "Evaluate",
    "FlightRecorder",
    "Metrics",
    "MultiCallback",
    "Progress",
    "Recorder",
    "StopAfter",
    "StopOnNaN",
    "StopOnSignal",
    "TensorBoard",
    "Trace",
    "make_callback",
]
