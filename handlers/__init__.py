"""Callback groups, metrics, tracing and the stock training handlers."""

from rlbus.handlers.callback import Callback, MultiCallback, Recorder, make_callback
from rlbus.handlers.flight_recorder import FlightRecorder
from rlbus.handlers.trace import Trace

__all__ = ["Callback", "FlightRecorder", "MultiCallback", "Recorder", "Trace", "make_callback"]
