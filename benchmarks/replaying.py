"""`replay_batch`, against the same rows as steps through a frozen view."""

import numpy as np
from gymnasium.spaces import Box
from harness import alternate, rows

from rlbus import connectors as c
from rlbus.events import EnvStep

VECTOR, PICTURE = Box(-np.inf, np.inf, (17,)), Box(0, 255, (84, 84, 1), np.uint8)
CASES = {
    "filter and reward scale": (VECTOR, 256, lambda: [c.MeanStdFilter(), c.NormalizeReward()]),
    "filter and 4 frames": (VECTOR, 256, lambda: [c.MeanStdFilter(), c.FrameStack(4)]),
    "4 frames of 84x84": (PICTURE, 32, lambda: [c.FrameStack(4), c.ClipReward(sign=True)]),
}


def compare(space, size, members):
    pipeline, rng = c.Pipeline(members()).setup(space, Box(-1, 1, (1,))), np.random.default_rng(0)
    lookback = pipeline.lookback
    steps = rng.uniform(0, 200, (lookback + 2, size, *space.shape)).astype(space.dtype)
    paid = rng.normal(size=(lookback + 1, size))
    windows, rewards = steps.swapaxes(0, 1).copy(), paid.T.copy()
    pipeline(EnvStep.start(steps[0])), pipeline(EnvStep(obs=steps[1], reward=paid[0]))
    view, first = pipeline.frozen(), rng.random((lookback + 2, size)) < 0.02
    first[0] = True
    starts, paid = first.T.copy(), paid * ~first[1:]

    def batch():
        return pipeline.replay_batch(windows, None, rewards, first=starts, lookback=lookback).obs[
            :, -1
        ]

    def stepwise():
        view(EnvStep.start(steps[0]))
        for obs, reward, begins in zip(steps[1:], paid, first[1:], strict=True):
            event = view(EnvStep(obs=obs, reward=reward, first=begins))
        return event.obs

    np.testing.assert_allclose(batch(), stepwise())
    return alternate({"rlbus": batch, "steps": stepwise})


def measure():
    for work, case in CASES.items():
        target = 1.0 if work == "filter and 4 frames" else 0.5
        yield from rows(f"Replay {case[1]} windows, {work}", compare(*case), {"steps": target})
