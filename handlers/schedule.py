"""The handler that keeps a setting on its schedule."""

from collections.abc import Callable
from typing import Any

from rlbus.events import Bus, Event, Priority, SampleStart, TrainResult
from rlbus.handlers.callback import Callback
from rlbus.handlers.results import refuse_twin, warn_if_no_steps


class ApplySchedule(Callback):
    """Calls `setter(schedule(bus.clock.steps))`, and adds the value to each result as `name`.

    It does so at a run's start, after a restore and on `SampleStart`. In a loop that emits no
    `SampleStart`, it does so after each result. A result gets the value that was in force.
    """

    priority = Priority.METRICS

    def __init__(
        self,
        schedule: Callable[[int], Any],
        setter: Callable[[Any], object],
        name: str | None = None,
    ) -> None:
        if not callable(schedule) or not callable(setter):
            raise TypeError(f"expected a schedule and a setter, found {schedule!r} and {setter!r}")
        self.schedule, self.setter, self.name = schedule, setter, name or "schedule"
        self.value: Any = None
        self._hears_sampling = self._has_result = False

    def attach(self, bus: Bus) -> None:
        refuse_twin(self, bus, "name")
        super().attach(bus)

    def on_sample_start(self, event: SampleStart) -> None:
        if event.source == "train" and event.runner is None:
            self._hears_sampling = True
            self._apply(event)

    def on_train_result(self, event: TrainResult) -> None:
        if event.source != "train" or event.runner is not None:
            return
        if not self._has_result:
            self._has_result = True
            warn_if_no_steps("ApplySchedule", self.bus.clock)
        if self.value is not None:
            event.result[self.name] = self.value
        if not self._hears_sampling:
            self._apply(event)

    def _apply(self, event: Event) -> None:
        if event.runner is None:
            value = self.schedule(self.bus.clock.steps)
            self.setter(value)
            self.value = value

    on_algorithm_init = on_checkpoint_loaded = _apply
