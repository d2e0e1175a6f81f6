"""Rules for a window of the latest episodes, on which a live run and its trace must agree."""

from collections import Counter
from collections.abc import Sequence

_ROUTINE_RESETS, _ROUTINE_SHARE = 3, 0.05

Time = tuple[float, int]
"""How far a rank had come between two poolings, and a batch's place among those of that step."""


def are_aborts_routine(resets: int, cut: float, ended: int) -> bool:
    """Tell whether so many resets cut so many episodes short that only the short ones ended."""
    return resets >= _ROUTINE_RESETS and cut >= _ROUTINE_SHARE * (cut + ended)


def times_of(heard: Sequence[tuple[int, int | None]], since: int, now: int) -> list[Time]:
    """Place one rank's batches of endings in a time that all ranks share.

    >>> times_of([(15, None), (15, None), (18, 7), (20, 7)], since=10, now=20)
    [(0.5, 1), (0.5, 2), (1.0, 1), (1.0, 1)]

    Args:
        heard: For each batch, the clock's steps when it came, and its `tick`.
        since: The clock's steps at the last pooling.
        now: Its steps at this one.
    """
    taken = max(now - since, 1)  # ranks may have different numbers of slots
    # The clock moves between the rollouts of one tick, and they must stay together.
    ends = {tick: steps for steps, tick in heard if tick is not None}
    earlier = Counter[int]()  # a loop may not move the clock between its steps
    times, last = [], None
    for at, tick in heard:
        steps = at if tick is None else ends[tick]
        earlier[steps] += tick is None or tick != last
        times.append(((steps - since) / taken, earlier[steps]))
        last = tick
    return times
