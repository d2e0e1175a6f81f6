"""On a runner: noting the events that the driver hears, each with its episode as it then was."""

import math
from collections.abc import Callable
from typing import Any

from attrs import Factory, define, fields

from rlbus.adapters.ray.edits import edits_since
from rlbus.adapters.ray.messages import Heard, Note, Update, classes_by_key, key_of, pack
from rlbus.events import (
    Bus,
    EnvAction,
    EnvReset,
    EnvStep,
    Episode,
    EpisodeAborted,
    EpisodeCreated,
    EpisodeEnd,
    EpisodeEvent,
    EpisodesAborted,
    EpisodesEnded,
    EpisodeStart,
    EpisodeStep,
    Event,
    Priority,
    StepEvent,
    Subscription,
)

STEP_EVENTS = (EnvReset, EnvAction, EnvStep, EpisodeStep)
_LAST = (EpisodeEnd, EpisodeAborted)


@define
class _Open:
    """A running episode, and how much of it the driver has."""

    episode: Episode
    slot: int
    started: bool = False
    is_known: bool = False
    observations: int = 0
    custom_data: dict[Any, Any] = Factory(dict)


class Outbox:
    """Makes the runner build only what the driver hears, and notes that."""

    def __init__(self, bus: Bus, history: int | None) -> None:
        self._bus, self._history = bus, history
        self._heard: Heard = frozenset()
        self._notes: list[bytes] = []
        self._times: list[int] = []
        self._open: dict[Episode, _Open] = {}
        self._subscriptions: list[Subscription] = []
        # This has the tracker keep every reward, for a driver that begins to hear episodes later.
        bus.subscribe(EpisodeAborted, self._meet, math.inf, "train")
        # Last, so that the runner's handlers have had their say.
        bus.subscribe(Event, self._note, -math.inf, "train", exclude=(StepEvent, EpisodeEvent))
        bus.subscribe(EpisodesEnded, self._note_batch, -math.inf, "train")
        bus.subscribe(EpisodesAborted, self._note_batch, -math.inf, "train")

    def listen_for(self, heard: Heard) -> None:
        """Take what the driver hears."""
        if heard == self._heard:
            return
        self._heard = heard
        for subscription in self._subscriptions:
            subscription.cancel()
        hooks: list[tuple[type[Event], Callable[[Any], None], float]] = []
        wanted = [cls for key, cls in classes_by_key().items() if key in heard]
        # To abort a lost runner's episodes, the driver must know them all.
        if {EpisodeCreated, EpisodeStart, EpisodeAborted}.intersection(wanted):
            hooks += [(cls, self._meet, math.inf) for cls in (EpisodeCreated, EpisodeStart)]
        for cls in wanted:
            if cls in _LAST:  # to have the episodes built; they travel with their batch
                hooks.append((cls, self._meet, math.inf))
            elif cls in (EnvReset, EnvAction, EnvStep):
                # Just before the tracker, a step comes before the episode events that it causes.
                hooks.append((cls, self._note, Priority.TRACK + 0.5))
        self._subscriptions = [self._bus.subscribe(*hook, "train") for hook in hooks]
        unheard = [cls for cls in (EpisodeCreated, EpisodeStart, EpisodeStep) if cls not in wanted]
        self._subscriptions.append(
            self._bus.subscribe(
                EpisodeEvent, self._note, -math.inf, "train", exclude=(*_LAST, *unheard)
            )
        )

    def take(self) -> tuple[list[bytes], list[int]]:
        """Return the notes so far, each with the clock's steps at the time.

        The last ones bring up to date the open episodes that the driver holds, or may abort.
        """
        needs_aborts = key_of(EpisodeAborted) in self._heard
        for entry in self._open.values():
            if entry.is_known or needs_aborts:
                self._post(Note(None, {}, self._update(entry, is_last=False)), "an episode")
        taken, self._notes, self._times = (self._notes, self._times), [], []
        return taken

    def _post(self, note: Note, name: str) -> None:
        self._notes.append(pack(note, f"a value in {name}, such as an info or a field,"))
        self._times.append(self._bus.clock.steps)

    def _meet(self, event: EpisodeEvent) -> None:
        """Any event may be an episode's first. One with no `env` is not the tracker's."""
        if event.env is not None:
            if event.episode not in self._open:
                self._open[event.episode] = _Open(event.episode, event.env_index)
            if type(event) is not EpisodeCreated and type(event) is not EpisodeAborted:
                self._open[event.episode].started = True

    def _note(self, event: Event) -> None:
        if key_of(type(event)) in self._heard:
            self._post(self._noted(event, type(event)), type(event).__name__)

    def _note_batch(self, batch: EpisodesEnded | EpisodesAborted) -> None:
        """Send the episodes along if the driver hears them singly, or holds any of them."""
        single = EpisodeEnd if isinstance(batch, EpisodesEnded) else EpisodeAborted
        events, rows = batch.events or (), None
        known = (self._open.get(event.episode) for event in events)
        classes = [type(one) if key_of(type(one)) in self._heard else single for one in events]
        if any(one and one.is_known for one in known) or self._heard & set(map(key_of, classes)):
            rows = list(map(self._noted, events, classes))
        for event in events:
            self._open.pop(event.episode, None)
        if rows is not None or key_of(type(batch)) in self._heard:
            note = self._noted(batch, type(batch))
            note.fields["events"] = None
            self._post(note._replace(rows=rows), single.__name__)

    def _noted(self, event: Event, cls: type[Event]) -> Note:
        found = {field.name: getattr(event, field.name) for field in fields(cls)}
        found.update(getattr(event, "__dict__", {}) if cls is type(event) else {})
        update = None
        if isinstance(event, EpisodeEvent):
            self._meet(event)
            if entry := self._open.get(event.episode):
                update = self._update(entry, is_last=type(event) in _LAST)
            found.update(env=None, episode=event.episode if update is None else None)
        return Note(key_of(cls), found, update)

    def _update(self, entry: _Open, is_last: bool) -> Update:
        episode, totals = entry.episode, None
        items: tuple[list[Any], ...] = ()
        if entry.started:
            length = len(episode)
            totals = episode.get_return(), length, episode.get_duration_s()
            oldest = 0 if self._history is None else max(length - self._history, 0)
            sent_steps = max(entry.observations - 1, 0)
            since = slice(max(entry.observations, oldest), None)
            items = (
                episode.get_observations(since),
                episode.get_actions(slice(max(sent_steps, oldest), None)),
                episode.get_rewards(slice(sent_steps, None)),
                episode.get_infos(since),
            )
            entry.observations = length + 1
        entry.is_known = True
        edits = edits_since(entry.custom_data, episode.custom_data, thorough=is_last)
        ends = episode.is_terminated, episode.is_truncated
        return Update(episode.id_, entry.slot, is_last, *ends, totals, items, edits)
