"""On the driver: counting the runners' replies, and emitting their events on live episodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlbus.adapters.ray.edits import apply_edits
from rlbus.adapters.ray.messages import Note, Reply, Update, classes_by_key, unpack
from rlbus.connectors import Pipeline
from rlbus.events import Bus, Episode, EpisodeAborted, EpisodeEvent, Event, StepEvent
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
        self.held = self._writer.held

    def deliver(self, replies: Mapping[int, Reply]) -> list[dict[str, Any]]:
        """Merge the statistics, emit the events in step with the clock, and return the batches."""
        if not replies:
            return []
        runners = sorted(replies)
        ordered = [replies[runner] for runner in runners]
        # Ray's arrays are read-only views, which would pin its store and must not outlive it.
        batches = [copy_arrays(reply.batch) for reply in ordered]
        notes = [note for reply in ordered for note in reply.notes]
        senders = np.repeat(runners, [len(reply.notes) for reply in ordered]).tolist()
        ticks = np.concatenate([reply.ticks for reply in ordered])
        order = ticks.argsort(kind="stable")  # so each runner's own order is kept
        totals = np.add.reduce([reply.progress for reply in ordered]).tolist()
        if self._pipeline is not None and not self._pipeline.is_view:
            self._pipeline.merge_statistics([reply.statistics for reply in ordered])
        now, classes = 0, classes_by_key()
        try:
            for tick, at in zip(ticks[order].tolist(), order.tolist(), strict=True):
                if tick != now:
                    self._advance(totals[now], totals[tick])
                    now = tick
                self._apply(senders[at], unpack(notes[at], "a runner's event"), classes)
        finally:
            self._advance(totals[now], totals[-1])
        for reply in ordered:
            if reply.stop_reason is not None:
                self._bus.request_stop(reply.stop_reason)
        return batches

    def abort(self, runner: int) -> None:
        """End the episodes that a runner will never finish."""
        for slot in range(*self._offsets[runner : runner + 2]):
            if slot in self._writer.episodes:
                self._writer.finish(EpisodeAborted, slot)

    def emit(self, event: Event) -> None:
        if not self._bus.closed:
            self.held.call(self._bus.emit, event)

    def _advance(self, before: list[int], after: list[int]) -> None:
        self._bus.clock.advance(after[0] - before[0], after[1] - before[1])

    def _apply(self, runner: int, note: Note, classes: Mapping[str, Any]) -> None:
        key, fields, update = note
        episode = None if update is None else self._updated(runner, update)
        if key is None:
            return
        cls, (start, stop) = classes[key], self._offsets[runner : runner + 2]
        if fields is None:
            assert update is not None
            self.emit(cls(episode=episode, env_index=start + update.slot, runner=runner))
            return
        event = cls.__new__(cls)  # this is unpickling: the event's checks have run on the runner
        for name, value in fields.items():
            setattr(event, name, value)
        event.runner = runner
        if isinstance(event, StepEvent):
            event.slots = np.arange(start, stop) if event.slots is None else event.slots + start
        elif isinstance(event, EpisodeEvent):
            event.env_index += start
            event.episode = event.episode if episode is None else episode
        self.emit(event)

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
            del writer.episodes[slot]
        return episode
