"""`wrap` for an environment, `Stream` for any other simulator, and a package for each framework."""

from rlbus.adapters.simulator import Simulator
from rlbus.adapters.stream import Stream, StreamStep
from rlbus.adapters.wrapping import wrap

__all__ = ["Simulator", "Stream", "StreamStep", "wrap"]
