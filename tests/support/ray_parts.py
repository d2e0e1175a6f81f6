"""Environments, policies and checks for the tests of the runner group."""

import os
import signal
import sys
import time

import attrs
import gymnasium as gym
import numpy as np
import ray.cloudpickle
from gymnasium.spaces import Box, Dict, Discrete

from rlbus.connectors import MeanStdFilter, Pipeline
from rlbus.events import Event

# Runners cannot import the tests, so these travel whole, as a script's own classes do.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Walk(gym.Env):
    """Every observation is unique, tells its step, and is repeated under a key left unfiltered."""

    observation_space = Dict(
        {key: Box(-np.inf, np.inf, (3,), np.float64) for key in ("filtered", "raw")}
    )
    action_space = Discrete(3)

    def __init__(self, lengths=(2, 9)):
        self.lengths = lengths
        self.before_step = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, int(self.np_random.integers(*self.lengths))
        return self._observe(), {"t": 0}

    def step(self, action):
        if self.before_step is not None:
            self.before_step()
        self.t += 1
        ends, odd = self.t == self.length, self.length % 2 == 1
        reward = self.t + action / 4
        return self._observe(), reward, ends and odd, ends and not odd, {"t": self.t}

    def _observe(self):
        raw = np.array([self.t, self.length, self.np_random.normal(10, 2)])
        return {"filtered": raw.copy(), "raw": raw}


def walks(count=3, mode="NextStep", **options):
    return gym.vector.SyncVectorEnv([lambda: Walk(**options)] * count, autoreset_mode=mode)


def make_pipeline():
    return Pipeline([MeanStdFilter(keys=["filtered"])])


class Policy:
    """Acts by the step number and its weights, into one buffer that it uses again."""

    def __init__(self):
        self.weights, self.buffer = 0, None

    def set_weights(self, weights):
        self.weights = weights

    def __call__(self, obs):
        steps = obs["raw"][..., 0].astype(int)
        if self.buffer is None:
            self.buffer = np.zeros_like(steps)
        self.buffer[...] = (steps + self.weights) % 3
        return self.buffer


@attrs.define(kw_only=True)
class Milestone(Event):
    steps: list


class Annotate:
    """A handler that must sit beside the steps."""

    def attach(self, bus):
        self.bus = bus

    def on_episode_start(self, event):
        event.episode.custom_data.update(seen=[], fresh=True, nested={"total": 0.0})

    def on_episode_step(self, event):
        data = event.episode.custom_data
        data["seen"].append(event.episode.get_infos(-1)["t"])
        data["nested"]["total"] += event.reward
        data.pop("fresh", None)

    def on_episode_end(self, event):
        self.bus.emit(Milestone(steps=event.episode.custom_data["seen"]))


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(*_):
    time.sleep(3600)


def at_step(runner, count, fn):
    """Call `fn` in the runner's first environment, before its `count`th step from now."""
    calls = iter(range(count - 1, -(10**9), -1))
    runner.env.unwrapped.envs[0].before_step = lambda: next(calls) or fn()


def pid_of(runner):
    return os.getpid()


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def check_pooled(pipeline, batches):
    """The statistics must be NumPy's, over each distinct observation in the batches."""
    columns = [batch[name]["raw"] for batch in batches for name in ("obs", "next_obs")]
    pooled = np.unique(np.concatenate([column.reshape(-1, 3) for column in columns]), axis=0)
    found = pipeline[MeanStdFilter]
    assert found.count == len(pooled)
    np.testing.assert_allclose(found.mean["filtered"], pooled.mean(0), rtol=1e-11)
    np.testing.assert_allclose(found.var["filtered"], pooled.var(0, ddof=1), rtol=1e-10)


def count_steps(batches):
    return sum(int((~batch["first"]).sum()) for batch in batches)


def count_ends(batches):
    return sum(int((batch["terminated"] | batch["truncated"]).sum()) for batch in batches)
