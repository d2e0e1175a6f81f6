"""The handler that keeps a setting on its schedule."""

from collections.abc import Callable
from typing import Any

from rlbus.events import Bus, Event, Priority, SampleStart, TrainResult
from rlbus.events.bus.hooks import local_only
from rlbus.handlers.callback import Callback
from rlbus.handlers.results import NeedsSteps, OnLiveRun, refuse_twin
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

    def __init__(
        self,
        schedule: Callable[[int], Any],
        setter: Callable[[Any], object],
        name: str | None = None,
    ) -> None:
        self.schedule = check_function("schedule", schedule)
        self.setter, self.name = check_function("setter", setter), name or "schedule"
        self.value: Any = None
        self._hears_sampling, self._steps = False, NeedsSteps("ApplySchedule")

    def attach(self, bus: Bus) -> None:
        """Join a bus. Raises `ValueError` if another has the same `name`."""
        refuse_twin(self, bus, "name")
        super().attach(bus)

    @local_only
    def on_sample_start(self, event: SampleStart) -> None:
        """Set the value for this round."""
        if event.source == "train":
            self._hears_sampling = True
            self._apply(event)

    @local_only
    def on_train_result(self, event: TrainResult) -> None:
        """Add the value that was in force to the result."""
        if event.source != "train":
            return
        self._steps.check(self.bus.clock)
        if self.value is not None:
            event.result[self.name] = self.value
        if not self._hears_sampling:
            self._apply(event)

    @local_only
    def _apply(self, event: Event) -> None:
        """Set the value for the clock's steps."""
        value = self.schedule(self.bus.clock.steps)
        self.setter(value)
        self.value = value

    on_algorithm_init = on_checkpoint_loaded = _apply
