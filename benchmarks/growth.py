"""Whether time and memory are linear: ten times the usual size against ten usual runs.

A ratio near 1 or above is linear; quadratic growth would give 0.1.
"""

import functools
import tempfile
import tracemalloc

import numpy as np
from gymnasium.spaces import Box, Discrete
from harness import alternate, rows
from transforming import trajectory

from rlbus import connectors as c
from rlbus.events import (
    Bus,
    EnvAction,
    EnvStep,
    EpisodeEnd,
    EpisodeStep,
    EpisodeTracker,
    PostprocessTrajectory,
    TrainResult,
)
from rlbus.handlers import Background, Callback, Checkpoint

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


def long_episode(bus, steps):
    bus.add(EpisodeTracker(history=None))
    bus.emit(EnvStep.start(obs := np.zeros((1, 1))))
    for step in range(1, steps + 1):
        bus.emit(EnvStep(obs=obs, reward=[1.0], terminated=[step == steps]))


def keeping(bus, steps):
    bus.subscribe(EpisodeEnd, [].append)
    long_episode(bus, steps)


def in_the_background(bus, steps):
    bus.subscribe(EpisodeStep, Background(lambda event: None))
    long_episode(bus, steps)


def saving(bus, count):
    with tempfile.TemporaryDirectory() as folder, bus.add(Checkpoint(folder, keep=None, best="x")):
        for number in range(count):
            bus.emit(TrainResult(result={"x": number}))


def adding(bus, count):
    for _ in range(count):
        bus.add(Callback.from_functions(on_train_result=lambda event: None))


def on_a_bus(work):
    def run(size):
        with Bus() as bus:
            work(bus, size)

    return lambda size: functools.partial(run, size)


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
        ("steps of a kept episode", on_a_bus(keeping), 2000),
        ("steps heard in the background", on_a_bus(in_the_background), 300),
        ("kept checkpoints", on_a_bus(saving), 30),
        ("added handlers", on_a_bus(adding), 300),
    ):
        usual = f"10 x {size}"
        times = alternate({"rlbus": make(10 * size), usual: make(size)}, calls=1, rounds=7)
        times[usual] = [10 * time for time in times[usual]]
        yield from rows(f"Time for {10 * size} {name}", times, {})
        peaks = {
            "rlbus": [peak_megabytes(make, 10 * size) for _ in range(2)],
            usual: [10 * peak_megabytes(make, size) for _ in range(2)],
        }
        yield from rows(f"Memory for {10 * size} {name}", peaks, {}, "MB")
