"""Gathering the state of everything on a bus, and giving it back."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from rlbus.checkpoints.format import Contents, States
from rlbus.checkpoints.holders import Holders, Pairs, all_or_none, labels, states_of
from rlbus.events import (
    Bus,
    EnvironmentCreated,
    EpisodeTracker,
    Event,
    LearningEvent,
    Priority,
    StepEvent,
    TrainResult,
)
from rlbus.events.bus.hooks import local_only


class RunState:
    """The clock, handlers, pipelines and open episodes of one bus."""

    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.origin, self._with_slots = Path(), False
        self.waiting_pipelines: States = {}
        """Restored from `origin`, for a source whose environment does not exist yet."""
        self._waiting_slots: States = {}
        self.lookout = ExitStack()
        self._last_slots: tuple[int, States] = (-1, {})
        self._had_environment = "train" in Holders(bus).streams

    def gather(self) -> Contents:
        holders = Holders(self.bus)
        # What is still waiting goes on into this checkpoint, or pruning would lose it.
        pipelines: States = {source: [] for source in holders.streams}
        pipelines |= states_of(holders.pipelines) | self.waiting_pipelines
        streams, no_slots = self._slot_states(holders)
        manifest = {
            "run": self.bus.run_name,
            "time": time.time(),
            "clock": self.bus.clock.state_dict(),
            "handlers": labels(holders.handlers),
            "pipelines": labels(pipelines),
            "no_slots": no_slots,
        }
        state = {"handlers": states_of(holders.handlers), "pipelines": pipelines}
        return Contents(manifest, state, streams)

    def restore(
        self, path: Path, contents: Contents, slots: bool, load_user: Callable[[], None]
    ) -> None:
        """Load what has a holder on the bus, and keep the rest for its environment."""
        manifest, state, streams = contents
        pipelines, later = dict(state["pipelines"]), dict(streams)
        with all_or_none(path) as load:
            holders, pairs = Holders(self.bus), Pairs()
            handlers = holders.match_handlers(state["handlers"])
            for source in sorted(holders.pipelines.keys() | holders.streams.keys()):
                mine = later.pop(source, None) if source in holders.streams else None
                pairs += holders.match(source, pipelines.pop(source, []), mine)
            for holder, saved in [(self.bus.clock, manifest["clock"]), *handlers]:
                load(holder, saved)
            trackers = [pair for pair in pairs if isinstance(pair[0], EpisodeTracker)]
            for holder, saved in pairs:
                if not isinstance(holder, EpisodeTracker):
                    load(holder, saved, slots=slots)
            load_user()  # late, as it alone cannot be undone
            for holder, saved in trackers:
                load(holder, saved, slots=slots)
        self.origin, self._with_slots = path, slots
        self.waiting_pipelines, self._waiting_slots = pipelines, later
        self._last_slots = (self.bus.clock.steps, streams)
        self.lookout.close()
        if pipelines or later:
            early = Priority.CONNECT + 1
            looking = self.bus.subscribe(Event, self._look_out, early, exclude=EnvironmentCreated)
            self.lookout.enter_context(looking)

    def meet_environment(self, source: str) -> None:
        """Hand a source's pipeline and environment the state that waits for them."""
        holders = Holders(self.bus)
        self._had_environment |= "train" in holders.streams
        with all_or_none(self.origin) as load:
            waiting = self.waiting_pipelines.get(source), self._waiting_slots.get(source)
            for holder, saved in holders.match(source, *waiting):
                load(holder, saved, slots=self._with_slots)
        self.waiting_pipelines.pop(source, None)
        self._waiting_slots.pop(source, None)
        if not self.waiting_pipelines and not self._waiting_slots:
            self.lookout.close()

    @local_only
    def _look_out(self, event: Event) -> None:
        """Serve a loop that adds its pipeline by hand, and announces no environment."""
        source, is_use = event.source, isinstance(event, LearningEvent | TrainResult)
        if source in self.waiting_pipelines | self._waiting_slots and (
            isinstance(event, StepEvent) or (is_use and source in Holders(self.bus).pipelines)
        ):
            self.meet_environment(event.source)

    def _slot_states(self, holders: Holders) -> tuple[States, str | None]:
        """Return the open episodes by source, or why they cannot be had."""
        try:
            streams = states_of(holders.streams)
        except Exception as error:  # such as custom_data that cannot be copied
            return {}, f"the open episodes could not be read ({type(error).__name__}: {error})"
        steps, last = self._last_slots
        # A wrapper usually closes just before its run ends, with no step since the last result.
        streams = (last if steps == self.bus.clock.steps else {}) | streams | self._waiting_slots
        self._last_slots = (self.bus.clock.steps, streams)
        if self._had_environment and "train" not in streams:
            return {}, "its environment had been closed"
        return streams, None
