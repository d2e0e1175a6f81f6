"""Every rank's ended episodes, in one order."""

import itertools
from collections import Counter, deque
from collections.abc import Sequence

from attrs import evolve

from rlbus.events import Clock, EpisodesEnded

Share = list[tuple[tuple[float, int], EpisodesEnded]]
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
        heard, self._own = [self._heard.popleft() for _ in range(len(self._heard))], []
        # Ranks may have different numbers of slots, so their steps do not compare.
        taken = max(self._clock.steps - since, 1)
        earlier = Counter[int]()  # a loop may not move the clock between its steps
        last = None
        # The clock moves between the rollouts of one tick, and they must stay together.
        ends = {batch.tick: steps for _, steps, batch in heard if batch.tick is not None}
        for restored, at, batch in heard:
            steps = at if batch.tick is None else ends[batch.tick]
            if restored is self._clock.restored:  # or a restore has undone it
                earlier[steps] += batch.tick is None or batch.tick != last
                self._own.append((((steps - since) / taken, earlier[steps]), batch))
                last = batch.tick
        return [(time, evolve(batch, events=None)) for time, batch in self._own]

    def merge_shares(self, shares: Sequence[Share], rank: int) -> list[tuple[int, EpisodesEnded]]:
        """Return each batch after its rank. Those of one moment have the same `tick`."""
        shares = [*shares[:rank], self._own, *shares[rank + 1 :]]  # its own have whole episodes
        timed = [(time, at, batch) for at, share in enumerate(shares) for time, batch in share]
        ticks = {time: next(self._ticks) for time in sorted({time for time, *_ in timed})}
        timed.sort(key=lambda one: one[0])
        return [(at, evolve(batch, tick=ticks[time])) for time, at, batch in timed]
