"""Every rank's ended episodes, in one order."""

import itertools
from collections import deque
from collections.abc import Sequence

from attrs import evolve

from rlbus.events import Clock, EpisodesEnded
from rlbus.utils.windows import Time, times_of

Share = list[tuple[Time, EpisodesEnded]]
"""One rank's batches, each after its place in time."""


class Endings:
    """Keeps this rank's endings from one pooling to the next."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._heard: deque[tuple[object, int, EpisodesEnded]] = deque()  # by any thread
        self._own: Share = []
        self._ticks = itertools.count()

    def hear(self, event: EpisodesEnded) -> None:
        self._heard.append((self._clock.restored, self._clock.steps, event))

    def take_share(self, since: int) -> Share:
        """Hand over what has ended since the clock stood at so many steps."""
        clock, heard = self._clock, [self._heard.popleft() for _ in range(len(self._heard))]
        # Those from before a restore have been undone.
        kept = [(at, batch) for restored, at, batch in heard if restored is clock.restored]
        times = times_of([(at, batch.tick) for at, batch in kept], since, clock.steps)
        self._own = [(time, batch) for time, (_, batch) in zip(times, kept, strict=True)]
        return [(time, evolve(batch, events=None)) for time, batch in self._own]

    def merge_shares(self, shares: Sequence[Share], rank: int) -> list[tuple[int, EpisodesEnded]]:
        """Return each batch after its rank. Those of one moment have the same `tick`."""
        shares = [*shares[:rank], self._own, *shares[rank + 1 :]]  # its own have whole episodes
        timed = [(time, at, batch) for at, share in enumerate(shares) for time, batch in share]
        ticks = {time: next(self._ticks) for time in sorted({time for time, *_ in timed})}
        timed.sort(key=lambda one: one[0])
        return [(at, evolve(batch, tick=ticks[time])) for time, at, batch in timed]
