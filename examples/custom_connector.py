"""A connector of your own: written, checked, used, saved and loaded."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import (
    Connector,
    History,
    Pipeline,
    check_connector,
    lambda_connector,
    register_connector,
)
from rlbus.events import Bus


class AddChange(Connector):
    """Appends to each observation how it has changed over the last `steps` steps."""

    def __init__(self, steps=1):
        self.steps = steps  # an attribute named after its argument is saved with the pipeline

    def setup(self, observation_space, action_space):
        (size,) = observation_space.shape
        self.observation_space = Box(-np.inf, np.inf, (2 * size,), np.float32)
        self.frames = History(np.zeros(size, np.float32), self.steps + 1, repeat_first=True)
        return self

    def on_env_step(self, event):
        frames = self.frames.push(event.obs, event)  # (rows, steps + 1, size), oldest first
        event.obs = np.concatenate([event.obs, frames[:, -1] - frames[:, 0]], axis=1)


register_connector("AddChange", AddChange)
Squash = lambda_connector("Squash", np.tanh, space=lambda space: Box(-1, 1, space.shape))

envs = gym.make_vec("CartPole-v1", 4)
check_connector(AddChange(2), envs.single_observation_space, envs.single_action_space)

pipeline = Pipeline([AddChange(2), Squash()])
with Bus() as bus, wrap(envs, bus, pipeline) as envs:
    envs.reset(seed=0)
    obs, *_ = envs.step(np.ones(4, int))
print("the policy sees", obs.shape)

pipeline.save("runs/custom_pipeline.npz")
print(Pipeline.load("runs/custom_pipeline.npz"))
