"""Environments whose observations tell where they stand, for the tests of the wrappers."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv

from rlbus.events import EpisodeEnd

LENGTHS = (1, 3, 4)


class Counter(gym.Env):
    """Observes 100 * episode + t and pays t. Odd episodes terminate; even ones are truncated."""

    observation_space = Box(1, np.inf, (1,))
    action_space = Box(0, 10, (1,))

    def __init__(self, length=3):
        self.length, self.episode, self.t = length, 0, 0

    def observe(self):
        return np.float32([100 * self.episode + self.t])

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {"began": self.episode}

    def step(self, action):
        self.t += 1
        over, odd = self.t == self.length, self.episode % 2 == 1
        info = {"t": self.t, "got": float(action[0])}
        return self.observe(), float(self.t), over and odd, over and not odd, info


def counters(mode, kind=SyncVectorEnv, env=Counter, **options):
    return kind([lambda n=n: env(n) for n in LENGTHS], autoreset_mode=mode, **options)


class Counters:
    """The same three as one simulator, which resets a slot as it ends and reuses its buffer."""

    def __init__(self, library):
        self.library, self.buffer = library, library(np.zeros((3, 1), np.float32))

    def reset(self):
        self.episode, self.t = np.ones(3, int), np.zeros(3, int)
        return self.observe()

    def observe(self):
        values = self.library(np.float32(100 * self.episode + self.t)[:, None])
        if self.library.name == "jax":
            return values
        self.buffer[...] = values
        return self.buffer

    def step(self, action):
        """Return the observations, rewards, both flags and the last observations."""
        self.got, self.t = action, self.t + 1
        over, odd, reward = np.equal(self.t, LENGTHS), self.episode % 2 == 1, np.float32(self.t)
        final_obs = np.float32(np.where(over, 100 * self.episode + self.t, np.nan))[:, None]
        self.episode, self.t = self.episode + over, np.where(over, 0, self.t)
        return self.observe(), *self.library((reward, over & odd, over & ~odd, final_obs))


def collect(bus, cls=EpisodeEnd, **options):
    heard = []
    bus.subscribe(cls, heard.append, **options)
    return heard
