"""On a runner: noting the events that the driver hears, each with its episode as it then was."""

import math
from typing import Any

from attrs import Factory, define, fields

from rlbus.adapters.ray.edits import edits_since
from rlbus.adapters.ray.messages import Note, Update, key_of, pack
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
    EpisodeStart,
    EpisodeStep,
    Event,
    Priority,
    StepEvent,
    Subscription,
)

STEP_EVENTS = (EnvReset, EnvAction, EnvStep, EpisodeStep)
_BARE = (EpisodeCreated, EpisodeStart, EpisodeEnd, EpisodeAborted)  # an update says it all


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
    def __init__(self, bus: Bus, history: int | None) -> None:
        self._bus, self._history = bus, history
        self._heard: frozenset[str] = frozenset()
        self._notes: list[bytes] = []
        self._times: list[int] = []
        self._open: dict[Episode, _Open] = {}
        self._steps: list[Subscription] = []
        bus.subscribe(EpisodeCreated, self._created, math.inf, "train")
        bus.subscribe(EpisodeStart, self._started, math.inf, "train")
        # Last, so that the runner's handlers have had their say.
        bus.subscribe(Event, self._note, -math.inf, "train", exclude=(StepEvent, EpisodeStep))

    def listen_for(self, heard: frozenset[str]) -> None:
        """Take the names of the classes that the driver hears. Unheard steps are never built."""
        if heard == self._heard:
            return
        self._heard = heard
        for subscription in self._steps:
            subscription.cancel()
        # Just before the tracker, so that a step comes before the episode events that it causes.
        order = {StepEvent: Priority.TRACK + 0.5, EpisodeStep: -math.inf}
        self._steps = [
            self._bus.subscribe(cls, self._note, order, "train")
            for cls in STEP_EVENTS
            if key_of(cls) in heard
        ]

    def take(self) -> tuple[list[bytes], list[int]]:
        """Return the notes so far, each with the clock's steps at the time.

        The last ones bring up to date the open episodes that the driver holds, or may abort.
        """
        hears_aborts = key_of(EpisodeAborted) in self._heard
        for entry in self._open.values():
            if entry.is_known or hears_aborts:
                self._post(Note(None, None, self._update(entry, is_last=False)), "an episode")
        taken, self._notes, self._times = (self._notes, self._times), [], []
        return taken

    def _post(self, note: Note, name: str) -> None:
        self._notes.append(pack(note, f"a value in {name}, such as an info or a field,"))
        self._times.append(self._bus.clock.steps)

    def _created(self, event: EpisodeCreated) -> None:
        self._open[event.episode] = _Open(event.episode, event.env_index)

    def _started(self, event: EpisodeStart) -> None:
        self._open[event.episode].started = True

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
            is_bare = update is not None and cls in _BARE
            found = None if is_bare else _fields(event, with_episode=update is None)
            self._post(Note(key, found, update), cls.__name__)
        elif update is not None:
            self._post(Note(None, None, update), "an episode")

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


def _fields(event: Event, *, with_episode: bool) -> dict[str, Any]:
    found = {field.name: getattr(event, field.name) for field in fields(type(event))}
    found.update(getattr(event, "__dict__", {}))
    if isinstance(event, EpisodeEvent):
        found.update(env=None, episode=event.episode if with_episode else None)
    return found
