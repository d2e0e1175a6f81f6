"""Ratios from short rounds that alternate between the sides, so that drift hits all alike."""

import statistics
import time
from dataclasses import dataclass

ROUNDS = 41
ROUND_SECONDS = 0.01


@dataclass
class Row:
    """`ratio` is the median over rounds of theirs to ours: above 1, rlbus is the better."""

    work: str
    against: str
    ours: float
    theirs: float
    ratio: float
    low: float  # the quartiles of the rounds' ratios
    high: float
    target: float | None = None
    unit: str = "us"

    @property
    def holds(self):
        return self.target is None or bool(self.ratio >= self.target)


def timed(fn, calls):
    """Return processor time per call, which other programs on the machine disturb less."""
    start = time.process_time()
    for _ in range(calls):
        fn()
    return 1e6 * (time.process_time() - start) / calls


def alternate(sides, calls=None, rounds=ROUNDS):
    """Return each side's microseconds per call in each round."""
    counts = {
        name: calls or max(int(1e6 * ROUND_SECONDS / min(timed(fn, 5), timed(fn, 5))), 3)
        for name, fn in sides.items()
    }
    times = {name: [] for name in sides}
    for number in range(rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            times[name].append(timed(sides[name], counts[name]))
    return times


def rows(work, samples, targets, unit="us"):
    """Compare the samples of "rlbus" with every other side's, round by round."""
    ours = samples["rlbus"]
    for name, theirs in samples.items():
        if name != "rlbus":
            ratios = [their / our for their, our in zip(theirs, ours, strict=True)]
            low, ratio, high = statistics.quantiles(ratios, n=4)
            medians = statistics.median(ours), statistics.median(theirs)
            yield Row(work, name, *medians, ratio, low, high, targets.get(name), unit)
