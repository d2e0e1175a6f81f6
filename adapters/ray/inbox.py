"""On the driver: counting the runners' replies, and emitting their events on live episodes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlbus.adapters.ray.edits import apply_edits
from rlbus.adapters.ray.messages import Note, Reply, Update, classes_by_key, unpack
from rlbus.connectors import Pipeline
from rlbus.events import (
    Bus,
    Episode,
    EpisodeAborted,
    EpisodeEvent,
    EpisodesAborted,
    EpisodesEnded,
    Event,
    StepEvent,
)
from rlbus.events.episodes.writer import EpisodeWriter
from rlbus.utils.trees import copy_arrays


class Inbox:
    """Makes the runners look like one vector environment, whose slots are theirs in order.

    A handler's error waits in `held` until everything is delivered, so that no event is lost.
    """

    def __init__(
        self, bus: Bus, pipeline: Pipeline | None, slots: Sequence[int], history: int | None
    ) -> None:
        self._bus, self._pipeline = bus, pipeline
        self._offsets: list[int] = np.cumsum([0, *slots]).tolist()
        self._writer = EpisodeWriter(bus, history=history, keeper="RunnerGroup")  # by slot
        self.held, self.emit = self._writer.held, self._writer.send

    def deliver(self, replies: Mapping[int, Reply]) -> list[dict[str, Any]]:
        """Merge the statistics, emit the events in step with the clock, and return the batches."""
        if not replies:
            return []
        runners = sorted(replies)
        ordered = [replies[runner] for runner in runners]
        # Ray's arrays are read-only views, which would pin its store and must not outlive it.
        batches = [copy_arrays(reply.batch) for reply in ordered]
        by_tick = defaultdict(list)
        for runner, reply in zip(runners, ordered, strict=True):
            for tick, note in zip(reply.ticks, reply.notes, strict=True):
                by_tick[tick].append((runner, note))
        totals = np.add.reduce([reply.progress for reply in ordered]).tolist()
        if self._pipeline is not None and not self._pipeline.is_view:
            self._pipeline.merge_statistics([reply.statistics for reply in ordered])
        now, classes = 0, classes_by_key()
        try:
            for tick in sorted(by_tick):
                self._advance(totals[now], totals[tick])
                now = tick
                # All before any is emitted: a bad one must not leave a step half told.
                notes = [(runner, unpack(one, "a runner's event")) for runner, one in by_tick[tick]]
                for runner, note in notes:
                    if (event := self._event(note, runner, classes)) is not None:
                        self.emit(event)
        finally:
            self._advance(totals[now], totals[-1])
        for reply in ordered:
            for stop in reply.stops:
                self._bus.request_stop(stop.reason, stop.kind)
        return batches

    def abort(self, runner: int, *, closing: bool | None = None) -> None:
        """End the episodes that a runner will never finish."""
        reason = None if closing else "its runner was lost"
        for slot in range(*self._offsets[runner : runner + 2]):
            self._writer.finish(EpisodeAborted, slot, closing=closing, reason=reason)

    def _advance(self, before: list[int], after: list[int]) -> None:
        self._bus.clock.advance(after[0] - before[0], after[1] - before[1])

    def _event(self, note: Note, runner: int, classes: Mapping[str, type[Event]]) -> Any:
        """Apply a note's update, and return its event, if it has one."""
        episode = None if note.update is None else self._updated(runner, note.update)
        if note.key is None:
            return None
        cls = classes[note.key]
        event = cls.__new__(cls)  # this is unpickling: the event's checks have run on the runner
        for name, value in note.fields.items():
            setattr(event, name, value)
        event.runner = runner
        start, stop = self._offsets[runner : runner + 2]
        if isinstance(event, StepEvent):
            event.slots = np.arange(start, stop) if event.slots is None else event.slots + start
        elif isinstance(event, EpisodeEvent):
            event.env_index += start
            event.episode = event.episode if episode is None else episode
        if isinstance(event, EpisodesEnded | EpisodesAborted) and note.rows is not None:
            event.events = [self._event(row, runner, classes) for row in note.rows]
        if isinstance(event, EpisodesEnded):
            event.tick = self._bus.clock.steps
        return event

    def _updated(self, runner: int, update: Update) -> Episode:
        writer, slot = self._writer, self._offsets[runner] + update.slot
        if slot not in writer.episodes:
            writer.open(slot, Episode(update.id_), env_index=slot, runner=runner)
        episode = writer.episodes[slot]
        episode.is_terminated, episode.is_truncated = update.terminated, update.truncated
        if update.totals is not None:
            writer.extend(slot, update.totals, update.items)
        apply_edits(episode.custom_data, update.edits)
        if update.is_last:
            writer.drop(slot)
        return episode
