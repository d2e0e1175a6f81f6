"""Pipelines that hold every stock step and action connector, and seeded steps for them."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from rlbus import connectors as c
from rlbus.connectors import Pipeline
from rlbus.events import EnvAction, EnvStep

OBS = Dict(
    pos=Box(-50, 50, (3,)),
    image=Box(0, 255, (2, 2, 1), np.uint8),
    gear=Discrete(3, start=1),
    keys=MultiDiscrete([2, 3]),
)
ACT = Box(np.float32([0, -4]), np.float32([2, 4]))
VIEWS = {
    "obs": c.ViewRequirement(shift="-2:0"),
    "before": c.ViewRequirement("obs", -1),
    "actions": c.ViewRequirement(shift=[-3, -1]),
    "rewards": c.ViewRequirement(shift=[-2, -1]),
}
MEMBERS = {
    "filter": lambda: [c.MeanStdFilter(keys=["pos"], clip=1.5), c.NormalizeReward(0.9)],
    "flat": lambda: [c.Flatten(), c.ConcurrentMeanStdFilter(destd=False), c.ClipActions()],
    "frames": lambda: [c.MeanStdFilter(), c.FrameStack(3), c.ClipReward(limit=1)],
    "first frames": lambda: [c.FrameStack(2, pad="first", keys=["image", "gear"])],
    "nested": lambda: [
        Pipeline([c.Flatten(per_key=True, drop=["image"]), c.FrameStack(2, new_axis=True)]),
        c.FrameStack(2, axis=0),
        c.NormalizeActions(),
        c.ImmutableActions(),
    ],
    "previous": lambda: [c.NormalizeReward(), c.PrevActionsPrevRewards(2, 2), c.NormalizeActions()],
    "views": lambda: [c.ClipReward(sign=True), c.Views(VIEWS), c.ClipActions()],
    "state": lambda: [c.Flatten(), c.StateBuffer((np.ones(2, np.float32),))],
}


def build(name, **options):
    return Pipeline(MEMBERS[name](), **options).setup(OBS, ACT)


def draw(rng, *shape):
    """Observations, and the actions, rewards and extras that led to them."""
    obs = {
        "pos": rng.normal(5, 9, (*shape, 3)).astype(np.float32),
        "image": rng.integers(0, 256, (*shape, 2, 2, 1)).astype(np.uint8),
        "gear": rng.integers(1, 4, shape),
        "keys": rng.integers(0, [2, 3], (*shape, 2)),
    }
    action = rng.normal(0, 2, (*shape, 2)).astype(np.float32)
    extras = {"state": (rng.normal(size=(*shape, 2)).astype(np.float32),)}
    return obs, action, rng.normal(0, 2, shape).astype(np.float32), extras


def play(pipeline, library=lambda tree: tree, seed=0, steps=9, slots=4):
    """Return each step's observations, rewards and sent actions. Episodes end at random."""
    rng, outputs, first = np.random.default_rng(seed), [], np.ones(slots, bool)
    for _ in range(steps):
        obs, action, reward, extras = draw(rng, slots)
        ends = (rng.random(slots) < 0.2) & ~first
        sent = pipeline(EnvAction(action=library(action), extras=library(extras))).action
        step = EnvStep(
            obs=library(obs), reward=library(reward * ~first), terminated=library(ends), first=first
        )
        outputs.append((pipeline(step).obs, step.reward, sent))
        first = ends
    return outputs


def trained(name, **options):
    pipeline = build(name, **options)
    play(pipeline)
    return pipeline
