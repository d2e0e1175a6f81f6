"""Keeping running episodes and emitting their events, for the tracker and for other frameworks."""

from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import numpy as np

from rlbus.events.bus.bus import Bus
from rlbus.events.bus.errors import HeldErrors
from rlbus.events.episodes.episode import Episode, keep_in
from rlbus.events.episodes.reports import reports_in
from rlbus.events.episodes.stores import Journal, Totals
from rlbus.events.types.base import Event
from rlbus.events.types.episode import EpisodeAborted, EpisodeEvent

E = TypeVar("E", bound=EpisodeEvent)


class EpisodeWriter:
    """Holds running episodes under any keys, and emits their events.

    What a handler raises waits in `held`, so that no other event of the step is lost. Values are
    kept as they are given, so give copies.

    Args:
        bus: Where the events go. With `None`, or once it is closed, they go nowhere.
        history: How many steps back observations, actions and infos are kept. `None` keeps all.
        keeper: What a user gives a larger `history` to, for the error message.
        **fields: What goes into every event, such as `source`.
    """

    def __init__(
        self, bus: Bus | None, *, history: int | None = 1, keeper: str = "it", **fields: Any
    ) -> None:
        self.bus = bus
        self.fields = {"source": "train", **fields}
        self.episodes: dict[Any, Episode] = {}
        self.held = HeldErrors()
        self._history, self._keeper = history, keeper
        self._own_fields: dict[Hashable, dict[str, Any]] = {}
        self._journals: dict[Hashable, Journal] = {}

    def open(self, key: Hashable, episode: Episode, **fields: Any) -> None:
        """Hold an episode. These `fields` go into each of its events."""
        self.episodes[key], self._own_fields[key] = episode, fields
        self._journals.pop(key, None)

    def start(self, key: Hashable, obs: Any, info: Any) -> None:
        """Give an episode its first observation."""
        self.extend(key, (0.0, 0, 0.0), ([obs], [], [], [info]))

    def add_step(self, key: Hashable, obs: Any, action: Any, reward: float, info: Any) -> None:
        """Add one transition."""
        self._journals[key].add_step(obs, action, reward, info)

    def extend(self, key: Hashable, totals: Totals, items: Iterable[Iterable[Any]]) -> None:
        """Set the totals, and add the new observations, actions, rewards and infos."""
        if key not in self._journals:
            self._journals[key] = Journal(self._history, self._keeper)
            keep_in(self.episodes[key], self._journals[key])
        self._journals[key].extend(totals, items)

    def take_report(self, key: Hashable, info: Any) -> None:
        """Make an ended episode's return the one that its last info reports, if it has one."""
        journal, reports = self._journals[key], reports_in([info], np.arange(1), 1)
        if reports is not None and reports[2][0] >= journal.steps:
            journal.episode_return = float(reports[1][0])

    def drop(self, key: Hashable) -> Episode | None:
        """Hold an episode no longer, and return it, if there is one."""
        self._own_fields.pop(key, None)
        self._journals.pop(key, None)
        return self.episodes.pop(key, None)

    def emit(self, cls: type[EpisodeEvent], key: Hashable, **fields: Any) -> None:
        """Emit an event about an episode, if it is heard and the episode is still held."""
        bus = self.bus
        if bus is not None and key in self.episodes and bus.hears(cls, self.fields["source"]):
            self.send(self.event(cls, key, **fields))

    def finish(self, cls: type[EpisodeEvent], key: Hashable, **fields: Any) -> None:
        """Drop an episode, if it is still held, and emit its last event."""
        if key in self.episodes:
            event = self.event(cls, key, **fields)
            self.drop(key)
            self.send(event)

    def abort_all(self, **fields: Any) -> None:
        """Finish every episode with `EpisodeAborted`."""
        for key in list(self.episodes):
            self.finish(EpisodeAborted, key, **fields)

    def send(self, event: Event) -> None:
        """Emit any event."""
        try:
            if self.bus is not None and not self.bus.closed:
                self.bus.emit(event)
        except BaseException as error:
            self.held.keep(error)

    def event(self, cls: type[E], key: Hashable, **fields: Any) -> E:
        """Build an event about an episode that is held."""
        return cls(episode=self.episodes[key], **self.fields | self._own_fields[key] | fields)
