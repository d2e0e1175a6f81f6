"""On the driver: counting the runners' replies, and emitting their events on live episodes."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlbus.adapters.ray.edits import apply_edits
from rlbus.adapters.ray.messages import Note, Reply, Update, classes_by_key, unpack
from rlbus.connectors import Pipeline
from rlbus.events import Bus, Episode, EpisodeAborted, EpisodeEvent, Event, StepEvent
from rlbus.events.bus.dispatch import first_of
from rlbus.events.episodes.stores import Journal
from rlbus.utils.trees import copy_arrays


class _Live:
    __slots__ = ("episode", "mirror", "slot")

    def __init__(self, episode: Episode, slot: int) -> None:
        self.episode, self.slot = episode, slot
        self.mirror: Journal | None = None


class Inbox:
    """Makes the runners look like one vector environment, whose slots are theirs in order.

    A handler's error is held back until everything is delivered, so that no other event is lost.
    """

    def __init__(
        self, bus: Bus, pipeline: Pipeline | None, slots: Sequence[int], history: int | None
    ) -> None:
        self._bus, self._pipeline, self._history = bus, pipeline, history
        self._offsets: list[int] = np.cumsum([0, *slots]).tolist()
        self._open: list[dict[str, _Live]] = [{} for _ in slots]
        self._error: BaseException | None = None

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
        lost, self._open[runner] = self._open[runner], {}
        for live in sorted(lost.values(), key=operator.attrgetter("slot")):
            self.emit(EpisodeAborted(episode=live.episode, env_index=live.slot, runner=runner))

    def emit(self, event: Event) -> None:
        try:
            if not self._bus.closed:
                self._bus.emit(event)
        except BaseException as error:
            self._error = first_of(self._error, error)

    def raise_held(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _advance(self, before: list[int], after: list[int]) -> None:
        self._bus.clock.advance(after[0] - before[0], after[1] - before[1])

    def _apply(self, runner: int, note: Note, classes: Mapping[str, Any]) -> None:
        key, fields, update = note
        live = None if update is None else self._updated(runner, update)
        if key is None:
            return
        cls = classes[key]
        if fields is None:
            assert live is not None
            self.emit(cls(episode=live.episode, env_index=live.slot, runner=runner))
            return
        event = cls.__new__(cls)  # as unpickling would: its checks have run on the runner
        for name, value in fields.items():
            setattr(event, name, value)
        event.runner = runner
        start, stop = self._offsets[runner : runner + 2]
        if isinstance(event, StepEvent):
            event.slots = np.arange(start, stop) if event.slots is None else event.slots + start
        elif isinstance(event, EpisodeEvent):
            event.env_index += start
            event.episode = event.episode if live is None else live.episode
        self.emit(event)

    def _updated(self, runner: int, update: Update) -> _Live:
        known = self._open[runner]
        live = known.get(update.id_)
        if live is None:
            slot = self._offsets[runner] + update.slot
            live = known[update.id_] = _Live(Episode(update.id_), slot)
        if update.is_last:
            del known[update.id_]
        episode = live.episode
        episode.is_terminated, episode.is_truncated = update.terminated, update.truncated
        if update.totals is not None:
            if live.mirror is None:
                live.mirror = Journal(self._history, "RunnerGroup")
                episode._store = live.mirror
            live.mirror.extend(update.totals, update.items)
        if update.edits:
            apply_edits(episode.custom_data, update.edits)
        return live
