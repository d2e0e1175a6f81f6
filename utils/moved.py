"""Keeps the module paths of version 0.1 importable, for the pickles in RLlib's checkpoints.

Such a checkpoint holds the user's functions by value, and each class that they use by the path of
the module that defined it.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

_OLD_MODULES = {
    "adapters.gymnasium": "adapters.gymnasium_single adapters.gymnasium_vector",
    "adapters.pettingzoo": "adapters.pettingzoo_env",
    "adapters.rllib": "adapters.rllib_handler",
    "adapters.rllib.connector": "adapters.rllib_connector",
    "adapters.rllib.hooks": "adapters.rllib_hooks",
    "adapters.rllib.pooling": "adapters.rllib_pooling",
    "adapters.rllib.rows": "adapters.rllib_rows",
    "connectors.pipeline.pooling": "connectors.state.pooling",
    "connectors.migration": "connectors.actions connectors.filters connectors.flatten "
    "connectors.frame_stack connectors.history connectors.lambdas connectors.layout "
    "connectors.per_agent connectors.prev_actions connectors.rewards connectors.rllib_config "
    "connectors.serving connectors.state_buffer connectors.statistics connectors.sync "
    "connectors.trajectories connectors.views",
    "events": "events.base events.clock events.episode events.hooks events.lifecycle "
    "events.profile events.steps events.subscription events.tracker",
    "handlers": "handlers.flight_recorder handlers.progress handlers.tensorboard handlers.trace "
    "traces.checkpoints",
    "traces": "traces.reading",
}
_HOMES = {
    f"rlbus.{old}": f"rlbus.{new}" for new, olds in _OLD_MODULES.items() for old in olds.split()
}


def moved_to(home: str, name: str) -> Callable[[str], object]:
    """Return the `__getattr__` of a module that still exists, but no longer defines this name."""

    def find(wanted: str) -> object:
        if wanted != name:
            raise AttributeError(wanted)
        return getattr(importlib.import_module(home), name)

    return find


class _Finder:
    """Makes an old module on demand, whose names are those of its new home."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(_HOMES[module.__name__])
        vars(module)["__getattr__"] = functools.partial(getattr, home)


sys.meta_path.append(_Finder())
