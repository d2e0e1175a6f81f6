"""Giving every ending and abort both singly and as a batch, whichever of the two was emitted."""

import functools
import math
from collections.abc import Callable
from typing import Any

from rlbus.events.bus.errors import HeldErrors
from rlbus.events.bus.subscription import Entry, Options, Priority
from rlbus.events.episodes.episode import Episode
from rlbus.events.types.base import Event
from rlbus.events.types.endings import EpisodesAborted, EpisodesEnded, custom_columns
from rlbus.events.types.episode import EpisodeAborted, EpisodeEnd


class Forms:
    """The bus's own entries for this.

    Args:
        hears: Tells whether a class is heard, from a source, and if relayed.
        tell: Calls an event's handlers, and none of these entries.
    """

    def __init__(
        self, hears: Callable[[type[Event], str, bool], object], tell: Callable[[Event], object]
    ) -> None:
        self._hears, self._tell = hears, tell
        early, last = Options(Priority.CONNECT - 0.5), Options(-math.inf)
        self.entries: dict[type[Event], Entry] = {}
        for single, batch in ((EpisodeEnd, EpisodesEnded), (EpisodeAborted, EpisodesAborted)):
            spread = functools.partial(self._spread, single)
            gather = functools.partial(self._gather, batch)
            self.entries[batch] = Entry(spread, single.__name__, early, always=True)
            self.entries[single] = Entry(gather, batch.__name__, last, always=True)

    def _spread(self, single: type[Event], batch: EpisodesEnded | EpisodesAborted) -> None:
        is_relayed = batch.runner is not None
        if batch.events is None and not self._hears(single, batch.source, is_relayed):
            return
        if isinstance(batch, EpisodesEnded) and batch.custom:
            batch.fill_custom_data()
        held, events = HeldErrors(), batch.singly()
        for event in events:
            held.call(self._tell, event)  # one slot's error must not lose the other slots' endings
        if isinstance(batch, EpisodesEnded) and self._hears(type(batch), batch.source, is_relayed):
            batch.custom = custom_columns([event.episode for event in events])
        held.raise_first()

    def _gather(self, batch: Any, event: EpisodeEnd | EpisodeAborted) -> None:
        is_heard = self._hears(batch, event.source, event.runner is not None)
        if is_heard and isinstance(event.episode, Episode):  # a framework's own kind has no totals
            self._tell(batch.of([event]))
