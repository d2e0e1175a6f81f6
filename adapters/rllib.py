"""RLlib, in both directions: a bus and a pipeline inside it, and its callbacks outside it.

`RLlibCallbacks` works without Ray. Importing any of the other names imports Ray.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rlbus.adapters.extras import needs_extra

if TYPE_CHECKING:
    from rlbus.adapters.rllib_hooks import bus_callback, bus_of

__all__ = ["bus_callback", "bus_of"]

_NEED_RAY = {
    "bus_callback": "rllib_hooks",
    "bus_of": "rllib_hooks",
}


def __getattr__(name: str) -> Any:
    if name not in _NEED_RAY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("rllib"):
        return getattr(importlib.import_module(f"rlbus.adapters.{_NEED_RAY[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
