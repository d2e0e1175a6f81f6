"""Keeping running episodes and emitting their events, for the tracker and for other frameworks."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

from rlbus.events.bus.errors import HeldErrors
from rlbus.events.episodes.episode import Episode, keep_in
from rlbus.events.episodes.stores import Journal, Totals
from rlbus.events.types.base import Event
from rlbus.events.types.episode import EpisodeAborted, EpisodeEvent

if TYPE_CHECKING:
    from rlbus.events.bus.bus import Bus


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
        self, bus: "Bus | None", *, history: int | None = 1, keeper: str = "it", **fields: Any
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

    def drop(self, key: Hashable) -> Episode | None:
        """Hold an episode no longer, and return it, if there is one."""
        self._own_fields.pop(key, None)
        self._journals.pop(key, None)
        return self.episodes.pop(key, None)

    def emit(self, cls: type[EpisodeEvent], key: Hashable, **fields: Any) -> None:
        """Emit an event about an episode, if it is heard and the episode is still held."""
        if (event := self._event(cls, key, fields)) is not None:
            self.send(event)

    def finish(self, cls: type[EpisodeEvent], key: Hashable, **fields: Any) -> None:
        """Drop an episode, and emit its last event."""
        event = self._event(cls, key, fields)
        self.drop(key)
        if event is not None:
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

    def _event(self, cls: type[EpisodeEvent], key: Hashable, fields: Any) -> EpisodeEvent | None:
        bus = self.bus
        if bus is None or key not in self.episodes or not bus.hears(cls, self.fields["source"]):
            return None
        return cls(episode=self.episodes[key], **self.fields | self._own_fields[key] | fields)
