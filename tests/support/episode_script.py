"""One environment that plays the same four episodes in turn, whatever its actions are."""

import gymnasium as gym
import numpy as np

# The rewards of each episode, and whether it is truncated. All are exact in float32.
SCRIPT = [
    ([1.0, -2.0, 0.5], False),
    ([4.0], False),
    ([0.25, 0.0, 3.0, -1.0, 8.0], True),
    ([-0.5, 16.0], True),
]


class ScriptedEpisodes(gym.Env):
    """Its observation is `[episode + 1, step]`, and it begins with episode `first`."""

    def __init__(self, first=0, continuous=False):
        self.observation_space = gym.spaces.Box(0, 9, (2,))
        self.action_space = gym.spaces.Box(-2, 2, (1,)) if continuous else gym.spaces.Discrete(2)
        self.episode = first - 1
        self.received = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = (self.episode + 1) % len(SCRIPT), 0
        return self._observe(), {"coins": 0}

    def step(self, action):
        self.received.append(np.array(action))
        rewards, truncates = SCRIPT[self.episode]
        self.t += 1
        over = self.t == len(rewards)
        flags = over and not truncates, over and truncates
        return self._observe(), rewards[self.t - 1], *flags, {"coins": 10 * self.t}

    def _observe(self):
        return np.array([self.episode + 1, self.t], np.float32)
