"""A user's connector that has a pure form, with all that one can declare."""

import numpy as np
from gymnasium.spaces import Box

from rlbus.connectors import Connector, History, PureForm, RunningStats


class Momentum(Connector):
    """Gives each normalised vector, plus a share of the raw one before it."""

    def __init__(self, share):
        self.share, self.stats = share, RunningStats()

    def setup(self, observation_space, action_space):
        self.observation_space = Box(-np.inf, np.inf, observation_space.shape)
        self.frames = History(np.zeros(observation_space.shape, np.float32), 2)
        return self

    def on_env_step(self, event):
        if self.training:
            self.stats.update(event.obs, event.repeated)
        before = self.frames.push(event.obs, event)[:, 0]
        event.obs = self.stats.normalize(event.obs, clip=3) + np.float32(self.share) * before

    def pure_form(self):
        return PureMomentum(self)


class PureMomentum(PureForm):
    def __init__(self, owner):
        self.constants = {"share": np.float32(owner.share)}
        self.memory = {"before": owner.observation_space}
        self.statistics = {"stats": owner.stats}

    def step(self, call):
        call.update("stats", call.obs, call.repeated)
        before, call.memory["before"] = call.memory["before"], call.obs
        call.obs = call.normalize("stats", call.obs, clip=3) + call.constants["share"] * before
