"""The run that a callback opens when the user has opened none."""

import inspect
import sys
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from rlbus.events import Bus


class OwnRun:
    """`bus.run`, held open from one hook to another.

    No hook tells of a crash, so the bus holds this, and a run that `learn` never ended is recorded
    as failed when the bus closes or the next one starts.
    """

    priority = sys.maxsize  # closed before the handlers that must hear the run's end

    def __init__(self, bus: Bus, model: BaseAlgorithm) -> None:
        self._run = bus.run(type(model).__name__, _settings(model))
        self._run.__enter__()
        self._subscription = bus.add(self)

    @staticmethod
    def of(bus: Bus) -> "OwnRun | None":
        return next((handler for handler in bus.handlers if isinstance(handler, OwnRun)), None)

    def end(self, error: BaseException | None = None) -> None:
        self._subscription.cancel()
        if error is None:
            self._run.__exit__(None, None, None)
        else:
            self._run.__exit__(type(error), error, error.__traceback__)

    def close(self) -> None:
        self.end(
            sys.exception()  # what is leaving `with Bus()`, if anything is
            or RuntimeError("learn() raised; call it inside `with bus.run(...)` to record why")
        )


def _settings(model: BaseAlgorithm) -> dict[str, Any]:
    """Return the constructor's arguments that the model holds as plain values."""
    held = {name: getattr(model, name, None) for name in inspect.signature(type(model)).parameters}
    return {name: value for name, value in held.items() if isinstance(value, int | float | str)}
