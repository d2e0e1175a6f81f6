"""Each kind of wrapper, stopped in the middle of its episodes.

Run against a release, this file as a script writes that release's checkpoints into a folder.
"""

import functools
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

from rlbus.adapters import Stream
from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import FrameStack, MeanStdFilter, Pipeline
from rlbus.events import Bus
from rlbus.handlers import Checkpoint
from support.counting import LENGTHS, Counter, Counters, counters
from support.libraries import NUMPY

GYMNASIUM = ["NextStep", "SameStep", "Disabled", "single"]
SAVED_AFTER = 3  # steps: two slots have just ended, and one is under way


class Simulated:
    """A `Stream`, if it is on a bus, with the interface of a vector environment."""

    action_space = gym.spaces.Box(0, 10, (3, 1))

    def __init__(self):
        self.simulator, self.stream = Counters(NUMPY), None

    def reset(self):
        obs = self.simulator.reset()
        return self.stream and self.stream.reset(obs)

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.simulator.step(action)
        if self.stream is not None:
            obs = self.stream.step(obs, reward, terminated, truncated).obs
        return obs, reward, terminated, truncated, {}

    def close(self):
        self.stream.close()


def make(kind):
    if kind == "single":
        return gym.wrappers.Autoreset(Counter())
    if kind == "stream":
        return Simulated()
    if kind == "sb3":
        from stable_baselines3.common.vec_env import DummyVecEnv

        return DummyVecEnv([functools.partial(Counter, length) for length in LENGTHS])
    return counters(gym.vector.AutoresetMode(kind))


def wrapped(kind, env, bus):
    pipeline = Pipeline([MeanStdFilter(), FrameStack(2)])
    if kind == "stream":
        env.stream = Stream(bus, pipeline, num_envs=3, history=None)
        return env
    if kind == "sb3":
        from rlbus.adapters import sb3

        return sb3.wrap(env, bus, pipeline, history=None)
    return wrap(env, bus, pipeline, history=None)


def play(env, kind, steps, done=(False,)):
    seen = []
    for _ in range(steps):
        if kind == "Disabled" and any(done):
            seen.append(env.reset(options={"reset_mask": done})[0])
        obs, _, *flags, _ = env.step(np.ones(1 if kind == "single" else (3, 1), "f"))
        done = np.any(flags, axis=0)
        seen.append(obs)
    return seen, done


if __name__ == "__main__":
    for kind in [*GYMNASIUM, "stream", "sb3"]:
        with Bus() as bus:
            env = wrapped(kind, make(kind), bus)
            bus.add(checkpoint := Checkpoint(Path(sys.argv[1], kind)))
            env.reset()
            play(env, kind, SAVED_AFTER)
            checkpoint.save()
