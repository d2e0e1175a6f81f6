"""Small pieces of a run, for the tests of the stock handlers."""

import gymnasium as gym
import numpy as np

from rlbus.events import Episode, EpisodeEnd, TrainResult


class Corridor(gym.Env):
    """Observes its step count and pays `reward` a step, for `length` steps (`None`: for ever)."""

    observation_space = gym.spaces.Box(0, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=3, reward=1.0):
        self.length, self.reward, self.t, self.closed = length, reward, 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), self.reward, self.t == self.length, False, {"t": self.t}

    def close(self):
        self.closed = True


class Holder:
    def __init__(self, value=0):
        self.state = {"value": value}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state.update(state)


def corridors(*lengths, mode=gym.vector.AutoresetMode.NEXT_STEP):
    makers = [lambda length=length: Corridor(length) for length in lengths]
    return gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)


def result(bus, **values):
    return bus.emit(TrainResult(result=values)).result


def end_episode(bus, total, length=1, custom=None, agent=None, policy=None, **fields):
    episode = Episode.from_summary(
        episode_return=total, length=length, custom_data=custom, agent_id=agent, policy_id=policy
    )
    bus.emit(EpisodeEnd(episode=episode, **fields))
