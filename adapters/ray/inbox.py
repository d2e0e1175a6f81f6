"""On the driver: counting the runners' replies, and emitting their events on live episodes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlbus.adapters.ray.edits import apply_edits
from rlbus.adapters.ray.messages import Note, Reply, Update, classes_by_key, key_of, unpack
from rlbus.connectors import Pipeline
from rlbus.events import (
    Bus,
    Episode,
    EpisodeAborted,
    EpisodeEnd,
    EpisodeEvent,
    EpisodesEnded,
    Event,
    StepEvent,
)
from rlbus.events.episodes.writer import EpisodeWriter
from rlbus.utils.trees import copy_arrays

_ENDINGS = (key_of(EpisodeEnd), key_of(EpisodesEnded))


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
                # All before any is emitted: a bad one must not cut off an ending that says `more`.
                notes = [(runner, unpack(one, "a runner's event")) for runner, one in by_tick[tick]]
                self._emit_step(notes, classes)
        finally:
            self._advance(totals[now], totals[-1])
        for reply in ordered:
            if reply.stop_reason is not None:
                self._bus.request_stop(reply.stop_reason)
        return batches

    def abort(self, runner: int, *, closing: bool | None = None) -> None:
        """End the episodes that a runner will never finish."""
        for slot in range(*self._offsets[runner : runner + 2]):
            self._writer.finish(EpisodeAborted, slot, closing=closing)

    def _advance(self, before: list[int], after: list[int]) -> None:
        self._bus.clock.advance(after[0] - before[0], after[1] - before[1])

    def _emit_step(self, notes: list[tuple[int, Note]], classes: Mapping[str, type[Event]]) -> None:
        """Emit what all runners noted on one step."""
        last_to_end = max((runner for runner, note in notes if note.key in _ENDINGS), default=0)
        for runner, (key, fields, update) in notes:
            episode = None if update is None else self._updated(runner, update)
            if key is None:
                continue
            if key in _ENDINGS and runner < last_to_end:
                fields["more"] = True
            self.emit(self._event(classes[key], fields, runner, episode))

    def _event(
        self, cls: type[Event], fields: dict[str, Any], runner: int, episode: Episode | None
    ) -> Event:
        event = cls.__new__(cls)  # this is unpickling: the event's checks have run on the runner
        for name, value in fields.items():
            setattr(event, name, value)
        event.runner = runner
        start, stop = self._offsets[runner : runner + 2]
        if isinstance(event, StepEvent):
            event.slots = np.arange(start, stop) if event.slots is None else event.slots + start
        elif isinstance(event, EpisodeEvent):
            event.env_index += start
            event.episode = event.episode if episode is None else episode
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
