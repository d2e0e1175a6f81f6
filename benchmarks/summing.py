"""What `FromInfo` adds to a step, against the same sums of reward terms in plain NumPy."""

import itertools

import numpy as np
from harness import alternate, rows

from rlbus.adapters import Stream
from rlbus.events import Bus, EpisodesEnded
from rlbus.handlers import FromInfo

SLOTS, TERMS = 4096, [f"term_{number}" for number in range(8)]


def make_steps(autoreset, count=16):
    """Episodes last 200 steps on average, so about 20 end on each step."""
    rng = np.random.default_rng(0)
    ends = rng.random((count, SLOTS)) < 0.005
    ends &= ~np.roll(ends, 1, axis=0)
    ends[-1] = False  # so that the steps can be played again and again
    firsts = np.roll(ends, 1, axis=0) & (autoreset == "next_step")
    infos = [{term: rng.random(SLOTS, np.float32) for term in TERMS} for _ in range(count)]
    return list(zip(infos, ends, firsts, strict=True))


def streamed(steps, autoreset, bus, found):
    bus.subscribe(EpisodesEnded, lambda event: found.update(event.custom))
    obs, reward, never = np.zeros((SLOTS, 1), np.float32), np.zeros(SLOTS), np.zeros(SLOTS, bool)
    stream, supply = Stream(bus, num_envs=SLOTS, autoreset=autoreset), itertools.cycle(steps)
    stream.reset(obs)

    def step():
        info, done, _ = next(supply)
        stream.step(obs, reward, done, never, info=info)

    return step


def by_hand(steps, autoreset, bus, found):
    """The sums stand in the same loop, so that they find the caches as `FromInfo` does."""
    simulate = streamed(steps, autoreset, bus, {})
    sums, supply = {term: np.zeros(SLOTS) for term in TERMS}, itertools.cycle(steps)

    def step():
        simulate()
        info, done, first = next(supply)
        ended = done.nonzero()[0]
        cleared = first.nonzero()[0] if autoreset == "next_step" else ended
        for term, column in sums.items():
            column += info[term]
            found[term] = column[ended]
            column[cleared] = 0

    return step


def compare(autoreset):
    steps, ours, theirs = make_steps(autoreset), {}, {}
    with Bus() as bus, Bus() as plain, Bus() as bare:
        bus.add(FromInfo(TERMS))
        sides = {
            "rlbus": streamed(steps, autoreset, bus, ours),
            "NumPy": by_hand(steps, autoreset, plain, theirs),
            "bare": streamed(steps, autoreset, bare, {}),
        }
        for _, step in itertools.product(range(40), sides.values()):
            step()
        np.testing.assert_allclose([ours[term] for term in TERMS], list(theirs.values()))
        times = alternate(sides, calls=16, rounds=401)
    base = times.pop("bare")
    return {name: np.subtract(total, base).tolist() for name, total in times.items()}


def measure():
    for autoreset in ("same_step", "next_step"):
        work = f"FromInfo, 8 terms of 4096 slots, {autoreset}"
        yield from rows(work, compare(autoreset), {"NumPy": 0.5})
