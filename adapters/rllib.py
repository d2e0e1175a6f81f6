"""RLlib, in both directions: a bus and a pipeline inside it, and its callbacks outside it.

`RLlibCallbacks` works without Ray. Importing any of the other names imports Ray.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rlbus.adapters.extras import needs_extra
from rlbus.adapters.rllib_handler import RLlibCallbacks

if TYPE_CHECKING:
    from rlbus.adapters.rllib_connector import as_connector, pipeline_of
    from rlbus.adapters.rllib_hooks import bus_callback, bus_of

__all__ = ["RLlibCallbacks", "as_connector", "bus_callback", "bus_of", "pipeline_of"]

_NEED_RAY = {
    "as_connector": "rllib_connector",
    "bus_callback": "rllib_hooks",
    "bus_of": "rllib_hooks",
    "pipeline_of": "rllib_connector",
}


def __getattr__(name: str) -> Any:
    if name not in _NEED_RAY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("rllib"):
        return getattr(importlib.import_module(f"rlbus.adapters.{_NEED_RAY[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
