"""Gathering the state of everything on a bus, and giving it back."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from attrs import define

from rlbus.checkpoints.format import PIPELINES, CheckpointError, Contents, States
from rlbus.checkpoints.holders import (
    Holders,
    Load,
    Pairs,
    all_or_none,
    labels,
    pipelines_among,
    refuse_unstorable,
    states_of,
)
from rlbus.checkpoints.pipeline_files import files_of, write_pipeline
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
from rlbus.events.bus.hooks import local_only, passive


@define
class _Waiting:
    """One source's restored state, until the pipeline and the environment that it is for come."""

    pipelines: list[Any] | None
    slots: list[Any] | None
    files: dict[str, bytes]
    """The pipeline's own file, which goes on into new checkpoints."""
    earlier: int
    """How many pipelines may come first, in a script that uses several in turn."""
    offered_at: int | None = None
    """The clock's steps when one of those came."""
    was_taken: bool = False


class RunState:
    """The clock, handlers, pipelines and open episodes of one bus."""

    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.lookout = ExitStack()
        self._origin, self._with_slots, self._is_old = Path(), False, False
        self._waiting: dict[str, _Waiting] = {}
        self._last_slots: tuple[int, States] = (-1, {})
        self._had_environment = "train" in Holders(bus).streams
        self._met = Holders(bus).pipelines
        self._turns = Counter[str]()  # by source, how often its pipeline was replaced
        self._saved_turns = Counter[str]()

    def check(self) -> None:
        """Refuse now what could not be written later."""
        holders = Holders(self.bus)
        for name, group in holders.handlers.items():
            for index, handler in enumerate(group):
                refuse_unstorable(handler, f"{name}[{index}]")
        for source, group in holders.pipelines.items():
            for pipeline in group:
                refuse_unstorable(pipeline, f"the pipeline of {source!r}: state")

    def unrestored(self) -> str | None:
        """Say why the training pipeline's state still waits, if it does."""
        waiting = self._still_waiting().get("train")
        if waiting is None or not waiting.pipelines or waiting.was_taken:
            return None
        reason = "the bus has none" if waiting.offered_at is None else "the bus's is another"
        return f"the pipeline in {self._origin} is not restored, as {reason}"

    def gather(self) -> Contents:
        holders, waiting = Holders(self.bus), self._carried()
        pipelines: States = {source: [] for source in holders.streams}
        pipelines |= states_of(holders.pipelines)
        pipelines |= {s: one.pipelines for s, one in waiting.items() if one.pipelines is not None}
        streams, no_slots = self._slot_states(holders, waiting)
        manifest = {
            "run": self.bus.run_name,
            "run_id": self.bus.run_id,
            "time": time.time(),
            "clock": self.bus.clock.state_dict(),
            "handlers": labels(holders.handlers),
            "pipelines": labels(pipelines),
            "turns": dict(self._turns | self._saved_turns),
            "no_slots": no_slots,
        }
        state = {"handlers": states_of(holders.handlers), "pipelines": pipelines}
        return Contents(manifest, state, streams)

    def write_pipelines(self, draft: Path) -> None:
        """Write each source's pipeline as a file that `Pipeline.load` reads with no bus."""
        (draft / PIPELINES).mkdir()
        carried = {s: one for s, one in self._carried().items() if one.pipelines is not None}
        for one in carried.values():
            for name, data in one.files.items():
                (draft / PIPELINES / name).write_bytes(data)
        for source, group in Holders(self.bus).pipelines.items():
            if source not in carried and (pipelines := pipelines_among(group)):
                write_pipeline(draft, source, pipelines)

    def restore(
        self, path: Path, contents: Contents, slots: bool, load_more: Callable[[Load], None]
    ) -> None:
        """Load what has a holder on the bus, and keep the rest for its environment."""
        manifest, state, streams = contents
        is_old = manifest["turns"] is None  # version 0.1 kept every closed pipeline instead
        turns = Counter(manifest["turns"] or {})
        if is_old:
            turns.update({source: len(group) - 1 for source, group in state["pipelines"].items()})
        waiting = {}
        for source in state["pipelines"] | streams:
            saved = state["pipelines"].get(source)
            files = {one.name: one.read_bytes() for one in files_of(path, source) if one.is_file()}
            earlier = max(turns[source] - self._turns[source], 0)
            waiting[source] = _Waiting(saved, streams.get(source), files, earlier)
        with all_or_none(path) as load:
            holders, pairs = Holders(self.bus), Pairs()
            handlers = holders.match_handlers(state["handlers"])
            present = sorted(holders.pipelines | holders.streams)
            for source in present:
                one = waiting.setdefault(source, _Waiting([], None, {}, 0))
                if not one.earlier:
                    pairs += _match(holders, source, one, is_old)
                    _tick_off(waiting, source, holders)
            for holder, saved in [(self.bus.clock, manifest["clock"]), *handlers]:
                load(holder, saved)
            trackers = [pair for pair in pairs if isinstance(pair[0], EpisodeTracker)]
            for holder, saved in pairs:
                if not isinstance(holder, EpisodeTracker):
                    load(holder, saved, slots=slots)
            load_more(load)
            for holder, saved in trackers:
                load(holder, saved, slots=slots)
        self.bus.run_id = manifest["run_id"]
        self._origin, self._with_slots, self._is_old = path, slots, is_old
        self._waiting, self._saved_turns = waiting, turns
        self._last_slots = (self.bus.clock.steps, streams)
        for source in present:
            if source in waiting and waiting[source].earlier:
                self._deliver(source, holders)
        self.lookout.close()
        if waiting:
            early = Priority.CONNECT + 1
            looking = self.bus.subscribe(Event, self._look_out, early, exclude=EnvironmentCreated)
            self.lookout.enter_context(looking)

    def meet_environment(self, source: str) -> None:
        """Hand a source's new environment and pipeline the state that waits for them."""
        holders = Holders(self.bus)
        self._had_environment |= "train" in holders.streams
        group = holders.pipelines.get(source, [])
        before = self._met.get(source, group)
        is_next = any(one not in group for one in before) or bool(group and not before)
        waiting = self._still_waiting().get(source)
        if waiting is not None and (waiting.offered_at is None or is_next):
            self._deliver(source, holders)
        self._turns[source] += is_next
        self._met[source] = group

    @passive
    @local_only
    def _look_out(self, event: Event) -> None:
        """Serve a loop that adds its pipeline by hand, and announces no environment."""
        waiting = self._still_waiting().get(event.source)
        if waiting is None or waiting.offered_at is not None:
            return
        holders, is_use = Holders(self.bus), isinstance(event, LearningEvent | TrainResult)
        if isinstance(event, StepEvent) or (is_use and event.source in holders.pipelines):
            self._deliver(event.source, holders)

    def _deliver(self, source: str, holders: Holders) -> None:
        """The last pipeline in turn must fit. An earlier one takes the state if it can.

        A resumed script may go through its finished stages, or jump to the one that was under
        way. So the state goes on waiting until a pipeline that took it has stepped.
        """
        waiting = self._waiting[source]
        is_last, fits = not waiting.earlier, False
        refusals = () if is_last else (CheckpointError,)
        with suppress(*refusals), all_or_none(self._origin) as load:
            if is_last and waiting.slots is not None:  # even where there is no environment
                holders.match(source, None, waiting.slots)
            for holder, saved in _match(holders, source, waiting, self._is_old):
                load(holder, saved, slots=self._with_slots)
            fits = True
        if is_last:
            del self._waiting[source]
        else:
            waiting.earlier -= 1
            waiting.offered_at, waiting.was_taken = self.bus.clock.steps, fits

    def _still_waiting(self) -> dict[str, _Waiting]:
        steps, known = self.bus.clock.steps, self._waiting.items()
        self._waiting = {s: one for s, one in known if not one.was_taken or one.offered_at == steps}
        if not self._waiting:
            self.lookout.close()
        return self._waiting

    def _carried(self) -> dict[str, _Waiting]:
        """Return the state that must go on into a new checkpoint, or pruning would lose it."""
        unused = (None, self.bus.clock.steps)
        return {s: one for s, one in self._still_waiting().items() if one.offered_at in unused}

    def _slot_states(
        self, holders: Holders, waiting: dict[str, _Waiting]
    ) -> tuple[States, str | None]:
        """Return the open episodes by source, or why they cannot be had."""
        try:
            streams = states_of(holders.streams)
        except Exception as error:  # such as custom_data that cannot be copied
            return {}, f"the open episodes could not be read ({type(error).__name__}: {error})"
        steps, last = self._last_slots
        # A wrapper usually closes just before its run ends, with no step since the last result.
        streams = (last if steps == self.bus.clock.steps else {}) | streams
        streams |= {source: one.slots for source, one in waiting.items() if one.slots is not None}
        self._last_slots = (self.bus.clock.steps, streams)
        if self._had_environment and "train" not in streams:
            return {}, "its environment had been closed"
        return streams, None


def _match(holders: Holders, source: str, waiting: _Waiting, is_old: bool) -> Pairs:
    pipelines = waiting.pipelines
    if is_old and pipelines:  # those before the last had been closed
        pipelines = pipelines[-len(holders.pipelines.get(source, pipelines)) :]
    return holders.match(source, pipelines, waiting.slots if source in holders.streams else None)


def _tick_off(waiting: dict[str, _Waiting], source: str, holders: Holders) -> None:
    """A pipeline may be on the bus before its environment, whose open episodes then wait on."""
    one = waiting.pop(source)
    if one.slots is not None and source not in holders.streams:
        waiting[source] = _Waiting(None, one.slots, {}, 0)
