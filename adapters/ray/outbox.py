"""On a runner: noting the events that the driver hears, each with its episode as it then was."""

import math
from typing import Any

from attrs import Factory, define, fields

from rlbus.adapters.ray.edits import edits_since
from rlbus.adapters.ray.messages import Heard, Note, Update, key_of, pack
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
    EpisodesEnded,
    EpisodeStart,
    EpisodeStep,
    Event,
    Priority,
    StepEvent,
    Subscription,
)
from rlbus.events.bus.hooks import passive

STEP_EVENTS = (EnvReset, EnvAction, EnvStep, EpisodeStep)
_LIFE = (EpisodeCreated, EpisodeStart, EpisodeEnd, EpisodeAborted)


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
    """Makes the runner build only what the driver needs, and relays whatever else it hears too."""

    def __init__(self, bus: Bus, history: int | None) -> None:
        self._bus, self._history = bus, history
        self._heard: Heard = {}
        self._notes: list[bytes] = []
        self._times: list[int] = []
        self._open: dict[Episode, _Open] = {}
        self._subscriptions: list[Subscription] = []
        for cls in (*_LIFE, EpisodeStep):
            bus.subscribe(cls, self._meet, math.inf, "train")
        # Last, so that the runner's handlers have had their say.
        bus.subscribe(Event, self._note, -math.inf, "train", exclude=(StepEvent, EpisodeEvent))
        # Apart, since a hook that excludes `EpisodesEnded` is taken to need single episodes.
        bus.subscribe(EpisodeEvent, self._note, -math.inf, "train", exclude=EpisodeStep)

    def listen_for(self, heard: Heard) -> None:
        """Take what the driver hears."""
        if heard == self._heard:
            return
        self._heard = heard
        for subscription in self._subscriptions:
            subscription.cancel()
        needed = [cls for cls in (*_LIFE, EpisodeStep) if heard.get(key_of(cls))]
        if EpisodeAborted in needed:  # to abort a lost runner's episodes, it must know them all
            needed.append(EpisodeCreated)
        self._subscriptions = [self._bus.subscribe(cls, _need, source="train") for cls in needed]
        for cls in (*STEP_EVENTS, EpisodesEnded):
            if key_of(cls) in heard:
                # Just before the tracker, a step comes before the episode events that it causes.
                order = -math.inf if cls in (EpisodeStep, EpisodesEnded) else Priority.TRACK + 0.5
                self._subscriptions.append(self._bus.subscribe(cls, self._note, order, "train"))

    def take(self) -> tuple[list[bytes], list[int]]:
        """Return the notes so far, each with the clock's steps at the time.

        The last ones bring up to date the open episodes that the driver holds, or may abort.
        """
        needs_aborts = self._heard.get(key_of(EpisodeAborted))
        for entry in self._open.values():
            if entry.is_known or needs_aborts:
                self._post(Note(None, {}, self._update(entry, is_last=False)), "an episode")
        taken, self._notes, self._times = (self._notes, self._times), [], []
        return taken

    def _post(self, note: Note, name: str) -> None:
        self._notes.append(pack(note, f"a value in {name}, such as an info or a field,"))
        self._times.append(self._bus.clock.steps)

    @passive
    def _meet(self, event: EpisodeEvent) -> None:
        """Any event may be an episode's first. One with no `env` is not the tracker's."""
        if event.env is not None:
            if event.episode not in self._open:
                self._open[event.episode] = _Open(event.episode, event.env_index)
            if type(event) is not EpisodeCreated and type(event) is not EpisodeAborted:
                self._open[event.episode].started = True

    @passive
    def _note(self, event: Event) -> None:
        cls = type(event)
        key, update = key_of(cls), None
        heard = key in self._heard
        if isinstance(event, EpisodeEvent) and (entry := self._open.get(event.episode)):
            is_last = cls is EpisodeEnd or cls is EpisodeAborted
            if is_last:
                del self._open[event.episode]
            if heard or (is_last and entry.is_known):
                update = self._update(entry, is_last)
        if heard:
            self._post(Note(key, self._fields(event, update), update), cls.__name__)
        elif update is not None:
            self._post(Note(None, {}, update), "an episode")

    def _fields(self, event: Event, update: Update | None) -> dict[str, Any]:
        found = {field.name: getattr(event, field.name) for field in fields(type(event))}
        found.update(getattr(event, "__dict__", {}))
        if isinstance(event, EpisodeEvent):
            found.update(env=None, episode=event.episode if update is None else None)
        # Each tells of the other's coming, which must hold on the driver.
        if isinstance(event, EpisodeEnd):
            found["in_batch"] &= key_of(EpisodesEnded) in self._heard
        elif isinstance(event, EpisodesEnded):
            found["announced"] &= key_of(EpisodeEnd) in self._heard
        return found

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


def _need(event: Event) -> None:
    """A subscriber that is there to have the event built."""
