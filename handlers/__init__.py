"""Callback groups, metrics, tracing and the stock training handlers."""

from rlbus.handlers.callback import Callback, MultiCallback, Recorder, make_callback

__all__ = ["Callback", "MultiCallback", "Recorder", "make_callback"]
