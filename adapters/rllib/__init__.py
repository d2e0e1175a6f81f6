"""RLlib, in both directions: a bus and a pipeline inside it, and its callbacks outside it.

`RLlibCallbacks` works without Ray. Importing any of the other names imports Ray.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rlbus.adapters.rllib.handler import RLlibCallbacks
from rlbus.utils.extras import needs_extra

if TYPE_CHECKING:
    from rlbus.adapters.rllib.connector import as_connector, pipeline_of
    from rlbus.adapters.rllib.hooks import bus_callback, bus_of

__all__ = ["RLlibCallbacks", "as_connector", "bus_callback", "bus_of", "pipeline_of"]

_NEED_RAY = {
    "as_connector": "connector",
    "bus_callback": "hooks",
    "bus_of": "hooks",
    "pipeline_of": "connector",
}


def __getattr__(name: str) -> Any:
    if name not in _NEED_RAY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("rllib"):
        return getattr(importlib.import_module(f"rlbus.adapters.rllib.{_NEED_RAY[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
