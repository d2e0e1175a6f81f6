"""Capturing the state of a run, and applying one. Nothing here touches the disk."""

import time
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from rlbus.checkpoints.format import CheckpointError, Contents, States
from rlbus.checkpoints.holders import Holders, is_pipeline, labels, states_of
from rlbus.checkpoints.learner import Learner
from rlbus.checkpoints.loading import all_or_none
from rlbus.checkpoints.waiting import Waiting
from rlbus.events import (
    Bus,
    CheckpointLoaded,
    EnvAction,
    EnvStep,
    EpisodeTracker,
    Priority,
    StepEvent,
    StreamHandler,
    hooks_of,
)


class RunState:
    """All that a checkpoint keeps of one bus. A restored state waits for its owner."""

    def __init__(self, bus: Bus, learner: Learner) -> None:
        self._bus, self._learner = bus, learner
        self._waiting = Waiting(Path(), Contents({}), False, ())
        self._lookout = ExitStack()
        holders = Holders(bus)
        self._pipeline = {source: group[0] for source, group in holders.pipelines.items()}
        self._turns = Counter[str]()  # by source, how often that was replaced
        self._in_use: set[str] = set()  # the sources that had theirs at the last result
        self._had_environment = "train" in holders.streams
        self._last_slots: tuple[int, States] = (-1, {})
        self._is_checked = False
        for handler in bus.handlers:
            learner.meet(handler)

    @property
    def lacks_weights(self) -> bool:
        """Whether the restored checkpoint has objects or files that were not loaded."""
        return bool(self._waiting.weights)

    def check(self) -> None:
        """Raise `CheckpointError` now for what could not be written, or restored, later."""
        if not self._is_checked:
            holders = Holders(self._bus)
            holders.refuse_twins()
            holders.refuse_unstorable()
            self._learner.check()
            self._is_checked = True

    def go_on(self) -> None:
        """Note that training goes on. Raises `CheckpointError` if a state is still unclaimed."""
        waiting = self._waiting
        for source in waiting.needed():
            holders, saved = Holders(self._bus), waiting.contents
            is_here = source in holders.pipelines or source in holders.streams
            if is_here or not (saved.pipelines.get(source) or saved.slots.get(source)):
                self._settle(source)
        waiting.refuse(
            dict.fromkeys(waiting.handlers, "add that handler")
            | dict.fromkeys(waiting.needed(), "wrap that source's environment, or add its pipeline")
            | waiting.weights
        )
        waiting.handlers.clear()  # what is left is optional
        waiting.sources -= waiting.needed()
        self._lookout.close()
        self.check()
        self._in_use = self._attached()

    def capture(self) -> Contents:
        """Return the run's state. What still waits is part of it, or pruning would lose that."""
        bus, holders, waiting = self._bus, Holders(self._bus), self._waiting
        waiting.refuse(waiting.weights)
        holders.refuse_twins()
        contents, no_slots = Contents({}, waiting.handlers | states_of(holders.handlers)), None
        if not bus.rank:  # the pipelines are pooled, and only one process resumes its episodes
            self._capture_pipelines(contents, holders)
            contents.slots, no_slots = self._slot_states(holders)
        in_use = {"train", *self._in_use, *self._attached(), *waiting.needed()}
        carried = waiting.unloaded()
        contents.manifest = {
            "run": bus.run_name,
            "run_id": bus.run_id,
            "time": time.time(),
            "clock": bus.clock.state_dict(),
            "broken": bus.current_run.diverged,
            "handlers": labels(contents.handlers),
            "pipelines": labels(contents.pipelines),
            "turns": dict(self._turns) | {source: waiting.turn(source) for source in carried},
            "has_replaced_pipelines": bool(carried)
            and waiting.contents.manifest["has_replaced_pipelines"],
            "retired": [source for source in contents.pipelines if source not in in_use],
            "other_ranks": [],
            "no_slots": no_slots,
        }
        self._learner.capture(contents, bus)
        return contents

    def apply(self, path: Path, contents: Contents, slots: bool, optional: Collection[str]) -> None:
        """Load all that has its owner, or raise `CheckpointError` and change nothing."""
        bus, holders, manifest = self._bus, Holders(self._bus), contents.manifest
        waiting, trackers = Waiting(path, contents, slots, optional), []
        with all_or_none(path) as load:
            load(bus.clock, manifest["clock"])
            for handler in bus.handlers:
                waiting.give_handler(handler, load)
            for source in sorted(waiting.sources):
                if self._turns[source] < waiting.turn(source):
                    continue
                waiting.give_pipelines(source, holders, load, must=source in holders.streams)
                if source in holders.streams:
                    waiting.sources.remove(source)
                    for holder, state in waiting.streams(source, holders):
                        if isinstance(holder, EpisodeTracker):  # it emits as it loads, so goes last
                            trackers.append((holder, state))
                        else:
                            load(holder, state, slots=True)
            self._learner.apply(path, contents, load, optional, is_last=not trackers)
            for tracker, state in trackers:
                load(tracker, state, slots=True)
        bus.current_run.resume(manifest["run_id"])
        unclaimed = self._learner.unclaimed(contents, bus).items()
        waiting.weights = {name: remedy for name, remedy in unclaimed if name not in optional}
        contents.objects.clear()  # they may be large
        self._waiting, self._last_slots = waiting, (bus.clock.steps, contents.slots)
        self._lookout.close()
        for cls in (EnvAction, EnvStep) if waiting.needed() else ():
            early = Priority.CONNECT + 1
            lookout = bus.subscribe(cls, self._on_step, early, name="Checkpoint.wait")
            self._lookout.enter_context(lookout)

    def meet(self, handler: Any) -> None:
        """Give an object that has just been added the state that waits for it."""
        waiting = self._waiting
        if not isinstance(handler, StreamHandler):
            self._is_checked = False
            with all_or_none(waiting.path) as load:
                had_state = waiting.give_handler(handler, load)
            self._learner.meet(handler)
            if had_state and (hook := hooks_of(handler).get(CheckpointLoaded)):
                hook(CheckpointLoaded(path=waiting.path))
        elif handler.outlives_subscription:
            source, holders = handler.source, Holders(self._bus)
            group, before = holders.pipelines[source], self._pipeline.get(source, handler)
            if not any(before is one for one in group):
                self._turns[source] += 1
            self._pipeline[source], self._is_checked = group[0], False
            if self._is_due(source):
                with all_or_none(waiting.path) as load:
                    waiting.give_pipelines(source, holders, load, must=False)

    def meet_environment(self, source: str) -> None:
        """Give a source's new environment, and its pipeline, the state that waits for them."""
        if self._is_due(source):
            self._settle(source)
        if source == "train":
            self._had_environment = True
            self._pipeline.setdefault(source, None)  # to have none is worth recording too

    def close(self) -> None:
        """Leave the bus."""
        self._lookout.close()

    def _is_due(self, source: str) -> bool:
        """A script that uses pipelines in turn may first go through those that it is done with."""
        return source in self._waiting.sources and self._turns[source] >= self._waiting.turn(source)

    def _on_step(self, event: StepEvent) -> None:
        """Serve a loop that announces no environment, or that has jumped to a later pipeline."""
        source, waiting = event.source, self._waiting
        if source not in waiting.sources:
            return
        if self._is_due(source) or not (isinstance(event, EnvStep) and event.first.all()):
            self._settle(source)
        else:  # only an action shows the jump, and its first observation needs the state already
            with suppress(CheckpointError), all_or_none(waiting.path) as load:
                waiting.give_pipelines(source, Holders(self._bus), load, must=False)

    def _settle(self, source: str) -> None:
        waiting, holders = self._waiting, Holders(self._bus)
        with all_or_none(waiting.path) as load:
            streams = waiting.streams(source, holders)
            waiting.give_pipelines(source, holders, load, must=True)
            for holder, state in streams:
                load(holder, state, slots=True)
        waiting.sources.remove(source)
        self._turns[source] = max(self._turns[source], waiting.turn(source))
        if not waiting.needed():
            self._lookout.close()

    def _attached(self) -> set[str]:
        pipelines = self._pipeline.items()
        return {source for source, one in pipelines if getattr(one, "bound_bus", None)}

    def _capture_pipelines(self, contents: Contents, holders: Holders) -> None:
        files, restored = contents.pipeline_files, self._waiting.contents
        contents.pipelines = {source: [] for source in holders.streams | self._pipeline}
        contents.pipelines |= states_of(holders.pipelines)
        for source, group in holders.pipelines.items():
            files[source] = list(filter(is_pipeline, group))
        for source in self._waiting.unloaded():
            contents.pipelines[source] = restored.pipelines[source]
            files[source] = restored.pipeline_files[source]
        for name, pipeline in holders.held.items():  # with no other, it is the one to serve with
            source = name if files.get("train") else "train"
            files[source] = files.get(source) or [pipeline]

    def _slot_states(self, holders: Holders) -> tuple[States, str | None]:
        """Return the open episodes by source, or why they cannot be had."""
        try:
            streams = states_of(holders.streams)
        except Exception as error:  # such as custom_data that cannot be copied
            return {}, f"the open episodes could not be read ({type(error).__name__}: {error})"
        steps, last = self._last_slots
        # A wrapper usually closes just before its run ends, with no step since the last result.
        streams = (last if steps == self._bus.clock.steps else {}) | streams
        saved = self._waiting.contents.slots
        streams |= {source: saved[source] for source in self._waiting.sources & saved.keys()}
        self._last_slots = (self._bus.clock.steps, streams)
        if self._had_environment and "train" not in streams:
            return {}, "its environment had been closed"
        return streams, None
