"""Pipelines over action masks, as 0.1 and 0.2.0 stored them in `formats/*/masks`.

Those releases changed masks by default. Each ran `store`, so a change here parts it from them.
"""

import pickle

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from rlbus import connectors as c
from rlbus.events import EnvStep

MASKED = Dict(observation=Box(-9, 9, (2,)), action_mask=Box(0, 1, (3,), np.int8))


class Stack(c.FrameStack):
    """A user's subclass, which pickles as its attributes."""


CASES = {
    "plain": (MASKED, lambda: [c.MeanStdFilter(), c.FrameStack(2)]),
    "nested": (Dict(agent=MASKED, gear=Box(0, 1)), lambda: [c.MeanStdFilter(keys=["agent"])]),
    "tuple": (Tuple([MASKED, Box(0, 1)]), lambda: [Stack(2), c.MeanStdFilter()]),
}


def rows(space, seed):
    """Three observations, the same under every release of gymnasium."""
    if isinstance(space, Dict):
        return {key: rows(space[key], seed) for key in space}
    if isinstance(space, Tuple):
        return tuple(rows(part, seed) for part in space)
    return np.random.RandomState(seed).randint(0, 2, (3, *space.shape)).astype(space.dtype)


def go_on(pipeline, space):
    pipeline(EnvStep.start(rows(space, 2)))
    return pipeline(EnvStep(obs=rows(space, 3), reward=np.zeros(3))).obs


def store(folder):
    c.register_connector("Stack", Stack)
    for name, (space, members) in CASES.items():
        pipeline = c.Pipeline(members()).setup(space, Discrete(3))
        pipeline(EnvStep.start(rows(space, 1)))
        pipeline.save(folder / f"{name}.npz")
        stored = {"pickle": pickle.dumps(pipeline), "state": pipeline.state_dict()}
        stored["expected"] = go_on(pipeline, space)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(stored))
