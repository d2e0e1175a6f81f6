"""All that the adapter takes from RLlib outside its public interface, and why."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm

RESTORING_METHODS = ("load_checkpoint", "restore_from_path", "set_state", "__setstate__")
"""Every way to restore an algorithm ends in these, and only the first calls a hook."""


def builders() -> tuple[Any, Any]:
    """Return the config that is building a connector now, and the algorithm that is being set up.

    RLlib tells a connector neither, and either is `None` if it is not on the call stack. Without
    them, evaluation would normalise by statistics that the policy was never trained on.
    """
    config, frame = None, inspect.currentframe()
    while frame is not None:
        method = frame.f_code.co_name
        if config is None and method == "build_env_to_module_connector":
            config = frame.f_locals.get("self")
        elif method == "setup" and isinstance(frame.f_locals.get("self"), Algorithm):
            return config, frame.f_locals["self"]
        frame = frame.f_back
    return config, None


def watch(owner: Any, name: str, around: Callable[[], AbstractContextManager[Any]]) -> None:
    """Run one object's public method within `around()`, for the moments that have no hook."""
    method = getattr(owner, name)

    def watched(*args: Any, **kwargs: Any) -> Any:
        with around():
            return method(*args, **kwargs)

    setattr(owner, name, watched)
