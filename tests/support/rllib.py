"""Scripted environments and small configs for the RLlib tests. Remote runners import this too."""

import os
from contextlib import contextmanager
from unittest import mock

import gymnasium as gym
import numpy as np
import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rlbus.events import Bus, Event, SampleEnd
from rlbus.handlers.loggers.trace import Trace
from support.paths import with_support

LENGTH = 7


class Counter(gym.Env):
    """Step t gives the observation `offset + t` and the reward t, for 7 steps: a return of 28.

    The offset is 100 times the runner's index, and `env_config["offset"]` more.
    """

    observation_space = gym.spaces.Box(-1e4, 1e4, (1,), np.float32)
    action_space = gym.spaces.Box(10, 20, (1,), np.float32)

    def __init__(self, config):
        self.offset = 100 * (config.worker_index or 0) + config.get("offset", 0)
        self.given = []
        self.fail_next = False

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._observe(), {"t": 0}

    def step(self, action):
        if self.fail_next:
            self.fail_next = False
            raise OSError("the simulator is gone")
        self.t += 1
        info = {"t": self.t, "got": float(action[0])}
        return self._observe(), float(self.t), self.t == LENGTH, False, info

    def _observe(self):
        self.given.append(self.offset + self.t)
        return np.array([self.given[-1]], np.float32)


class Uneven(Counter):
    """In the second environment of a runner, an episode is cut after 5 steps."""

    def __init__(self, config):
        super().__init__(config)
        self.limit = 5 if config.vector_index else LENGTH + 1

    def step(self, action):
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated, self.t == self.limit, info


class Relay(MultiAgentEnv):
    """Six steps. "a" plays all of them, "b" leaves at step 2, and "c" joins at step 3.

    A step pays "a" 1, "b" 10 and "c" 100, on the step that it joins too: 6, 20 and 400.
    """

    def __init__(self, config=None):
        super().__init__()
        self.possible_agents = ["a", "b", "c"]
        self.agents = ["a", "b"]
        box = gym.spaces.Box(-1e4, 1e4, (1,), np.float32)
        self.observation_spaces = dict.fromkeys(self.possible_agents, box)
        self.action_spaces = dict.fromkeys(self.possible_agents, gym.spaces.Discrete(2))
        self.given = {agent: [] for agent in self.possible_agents}

    def reset(self, *, seed=None, options=None):
        self.t, self.agents = 0, ["a", "b"]
        return self._observe(), {}

    def step(self, actions):
        self.t += 1
        self.agents = ["a", "b"] if self.t <= 2 else ["a", "c"]
        rewards = {agent: {"a": 1.0, "b": 10.0, "c": 100.0}[agent] for agent in self.agents}
        terminated = {"__all__": False, **({"b": True} if self.t == 2 else {})}
        return self._observe(), rewards, terminated, {"__all__": self.t == 6}, {}

    def _observe(self):
        for agent in self.agents:
            self.given[agent].append(self.t + {"a": 10, "b": 20, "c": 30}[agent])
        return {agent: np.array(self.given[agent][-1:], np.float32) for agent in self.agents}


class Turns(Relay):
    """Four steps, "a" and "b" in turn. Every step pays "a" 1 and "b" 10, whoever moves."""

    def reset(self, *, seed=None, options=None):
        self.t, self.agents = 0, ["a"]
        return self._observe(), {}

    def step(self, actions):
        self.t += 1
        self.agents = ["ab"[self.t % 2]]
        obs = self._observe() if self.t < 4 else {}
        return obs, {"a": 1.0, "b": 10.0}, {"__all__": self.t == 4}, {"__all__": False}, {}


def ppo(env=Counter, runners=0, envs=1, batch=20):
    config = (
        PPOConfig()
        .environment(env, disable_env_checking=True)
        .env_runners(num_env_runners=runners, num_envs_per_env_runner=envs)
        .training(train_batch_size_per_learner=batch, minibatch_size=batch, num_epochs=1)
        .rl_module(model_config={"fcnet_hiddens": [4]})
    )
    if issubclass(env, MultiAgentEnv):
        config.multi_agent(policies={"first", "rest"}, policy_mapping_fn=policy_of)
    return config


def policy_of(agent, *args, **kwargs):
    return "first" if agent == "a" else "rest"


def recording_bus():
    bus = Bus()
    bus.heard = []
    bus.subscribe(Event, bus.heard.append)
    return bus


def traced_bus(folder):
    bus = recording_bus()
    bus.add(Trace(folder / f"{os.getpid()}.jsonl"))

    @bus.on(SampleEnd, when=lambda event: bus.clock.steps >= 30)
    def stop(event):
        bus.request_stop("a runner has seen 30 steps")

    return bus


def kill_runners(algo):
    """Make the algorithm's own remote runners exit, so that Ray restarts them."""
    algo.env_runner_group.foreach_env_runner(lambda runner: os._exit(1), local_env_runner=False)


@contextmanager
def local_ray():
    """Start a Ray of our own whose workers can import this module."""
    with mock.patch.dict(os.environ, PYTHONPATH=with_support()):
        ray.init(address="local", include_dashboard=False, num_cpus=4, log_to_driver=False)
    try:
        yield
    finally:
        ray.shutdown()


BUILDERS = []


def note_builders(*arguments):
    """A connector factory that RLlib pickles by name, and so without what it has noted."""
    from rlbus.adapters.rllib import private

    BUILDERS.append(private.builders())
    return []
