"""The handler that keeps a setting on its schedule."""

from collections.abc import Callable
from typing import Any

from rlbus.events import FILTERS, Bus, Event, Priority, SampleStart, TrainResult
from rlbus.handlers.callback import Callback
from rlbus.handlers.results import OnLiveRun, refuse_twin
from rlbus.utils.checks import check_function


class ApplySchedule(Callback, OnLiveRun):
    """Calls `setter(schedule(bus.clock.steps))`, and adds the value to each result as `name`.

    It does so at a run's start, after a restore and on `SampleStart`. In a loop that emits no
    `SampleStart`, it does so after each result. A result gets the value that was in force.

    Args:
        schedule: Gives the value for a count of steps.
        setter: Puts the value to use, as by setting an optimiser's learning rate.
        name: The key in results, by default `"schedule"`. A second one needs its own.

    Attributes:
        value: The value in force, or `None` before the first.
    """

    priority = Priority.METRICS
    hears_source = {SampleStart: "train", TrainResult: "train"}
    hears_relayed = False
    refuses_filters = FILTERS

    def __init__(
        self,
        schedule: Callable[[int], Any],
        setter: Callable[[Any], object],
        name: str | None = None,
    ) -> None:
        self.schedule = check_function("schedule", schedule)
        self.setter, self.name = check_function("setter", setter), name or "schedule"
        self.value: Any = None
        self._hears_sampling = False

    def attach(self, bus: Bus) -> None:
        """Join a bus. Raises `ValueError` if another has the same `name`."""
        refuse_twin(self, bus, "name")
        super().attach(bus)

    def on_sample_start(self, event: SampleStart) -> None:
        """Set the value for this round."""
        self._hears_sampling = True
        self._apply(event)

    def on_train_result(self, event: TrainResult) -> None:
        """Add the value that was in force to the result."""
        self.bus.clock.require_steps("ApplySchedule")
        if self.value is not None:
            event.result[self.name] = self.value
        if not self._hears_sampling:
            self._apply(event)

    def _apply(self, event: Event) -> None:
        """Set the value for the clock's steps."""
        value = self.schedule(self.bus.clock.steps)
        self.setter(value)
        self.value = value

    on_algorithm_init = on_checkpoint_loaded = _apply
