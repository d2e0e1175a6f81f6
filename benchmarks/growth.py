"""Whether time and memory are linear: ten times the usual size against ten usual runs.

A ratio near 1 or above is linear; quadratic growth would give 0.1.
"""

import tracemalloc

import numpy as np
from gymnasium.spaces import Box, Discrete
from harness import alternate, rows
from transforming import trajectory

from rlbus import connectors as c
from rlbus.events import EnvAction, EnvStep, PostprocessTrajectory

SPACES = Box(-np.inf, np.inf, (17,)), Discrete(4)


def looking_back():
    members = [c.MeanStdFilter(), c.FrameStack(4), c.Views({"obs": c.ViewRequirement(shift=-1)})]
    return c.Pipeline([*members, c.PrevActionsPrevRewards(2, 2), c.Flatten(), c.NormalizeReward()])


def stepping(slots):
    pipeline = c.PerAgent({0: looking_back(), 1: looking_back()}, lambda agent: agent % 2)
    pipeline.setup(*SPACES)
    obs = np.random.default_rng(0).normal(size=(slots, 17)).astype(np.float32)
    actions, agents = np.ones(slots, int), range(slots)
    pipeline(EnvStep.start(obs, agent_ids=agents))

    def step():
        pipeline(EnvAction(action=actions, agent_ids=agents))
        pipeline(EnvStep(obs=obs, reward=obs[:, 0], agent_ids=agents))

    return step


def learning(steps):
    members = c.GeneralAdvantageEstimation(0.99, 0.95), c.ReturnsToGo(0.99), c.SplitSequences(16)
    pipeline, batch = c.Pipeline(members), trajectory(steps, 256)
    return lambda: pipeline(PostprocessTrajectory(postprocessed_batch=dict(batch)))


def replaying(steps):
    pipeline = looking_back().setup(*SPACES)
    obs, ones = np.random.default_rng(0).normal(size=(steps, 17)), np.ones(steps, int)
    pipeline(EnvStep(obs=obs, reward=obs[:, 0], action=ones))
    return lambda: pipeline.replay(obs, ones, ones)


def peak_megabytes(make, size):
    tracemalloc.start()
    make(size)()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def measure():
    for name, make, size in (
        ("slots", stepping, 256),
        ("trajectory steps", learning, 128),
        ("replayed steps", replaying, 128),
    ):
        usual = f"10 x {size}"
        times = alternate({"rlbus": make(10 * size), usual: make(size)}, calls=2, rounds=7)
        times[usual] = [10 * time for time in times[usual]]
        yield from rows(f"Time for {10 * size} {name}", times, {})
        peaks = {
            "rlbus": [peak_megabytes(make, 10 * size) for _ in range(2)],
            usual: [10 * peak_megabytes(make, size) for _ in range(2)],
        }
        yield from rows(f"Memory for {10 * size} {name}", peaks, {}, "MB")
