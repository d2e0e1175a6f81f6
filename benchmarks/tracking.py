"""What episode tracking and normalising add to a step of gymnasium's native CartPoles."""

import itertools

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.vector import NormalizeObservation, RecordEpisodeStatistics
from harness import alternate, rows

from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import MeanStdFilter, Pipeline
from rlbus.events import Bus, EpisodeEnd


def stepper(envs, actions):
    envs.reset(seed=0)
    supply = itertools.cycle(actions)
    return lambda: envs.step(next(supply))


def added_cost(slots, calls, listening):
    """A random policy's episodes last about 22 steps, so some end on most steps."""
    actions = list(np.random.default_rng(0).integers(0, 2, (257, slots)))
    bare, ours, theirs = (gym.make_vec("CartPole-v1", slots) for _ in range(3))
    bus, returns = Bus(), []
    if listening:
        bus.subscribe(EpisodeEnd, lambda event: returns.append(event.episode.get_return()))
    recorder = RecordEpisodeStatistics(theirs, buffer_length=10**7)
    sides = {
        "rlbus": stepper(wrap(ours, bus, Pipeline([MeanStdFilter()])), actions),
        "gymnasium": stepper(NormalizeObservation(recorder), actions),
        "bare": stepper(bare, actions),
    }
    for _ in range(100):
        mine, other, _ = (step()[0] for step in sides.values())
    np.testing.assert_allclose(mine, other.clip(-10, 10), atol=0.01)  # gymnasium does not clip
    times = alternate(sides, calls, rounds=201)  # a difference of two times is noisy
    assert bus.clock.episodes == len(recorder.return_queue)
    assert returns == (list(recorder.return_queue) if listening else [])
    base = times.pop("bare")
    return {name: np.subtract(total, base).tolist() for name, total in times.items()}


def measure():
    for slots, calls, share in ((16, 200, 0.8), (4096, 30, 1)):
        work = f"Added to {slots} CartPoles"
        heard, unheard = added_cost(slots, calls, True), added_cost(slots, calls, False)
        yield from rows(f"{work}, EpisodeEnd heard", heard, {"gymnasium": 1 / share})
        yield from rows(f"{work}, no handler", unheard, {})
