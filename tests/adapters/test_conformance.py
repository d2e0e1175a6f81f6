"""One scripted environment and one handler give the same episodes under every adapter.

To cover another adapter, write a function that plays `STEPS` steps in each slot on the given bus,
then closes its environment, and mark it with `@case`.
"""

import functools
import os
from collections import defaultdict
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest

from rlbus.adapters import Stream
from rlbus.adapters.gymnasium import wrap
from rlbus.events import EpisodeEvent
from support.episode_script import SCRIPT, ScriptedEpisodes
from support.paths import with_support

STEPS = 36
CASES = []


def plain(obs):
    return (obs["policy"] if isinstance(obs, dict) else obs).tolist()


class Chronicle:
    """Writes each episode's story into its `custom_data`, and keeps those that end."""

    def __init__(self):
        self.ended = defaultdict(list)

    def on_episode_start(self, event):
        episode = event.episode
        first = plain(episode.get_observations(0)), episode.get_infos(0).get("coins", 0)
        episode.custom_data["story"] = [first]

    def on_episode_step(self, event):
        coins = event.episode.get_infos(-1)["coins"]
        event.episode.custom_data["story"].append((plain(event.raw_obs), coins, event.raw_reward))

    def on_episode_end(self, event):
        episode = event.episode
        self.ended[event.env_index].append(
            {
                "story": episode.custom_data["story"],
                "rewards": episode.get_rewards(),
                "return": episode.get_return(),
                "length": len(episode),
                "flags": (episode.is_terminated, episode.is_truncated),
                "last": plain(episode.get_observations(-1)),
            }
        )


def scripted_episode(index):
    rewards, truncates = SCRIPT[index % len(SCRIPT)]
    number = index % len(SCRIPT) + 1
    steps = [([number, t], 10 * t, reward) for t, reward in enumerate(rewards, 1)]
    return {
        "story": [([number, 0], 0), *steps],
        "rewards": rewards,
        "return": sum(rewards),
        "length": len(rewards),
        "flags": (not truncates, truncates),
        "last": [number, len(rewards)],
    }


def case(slots, needs=None, **variants):
    """Register a function, once for each value of its one further argument if it has one."""

    def register(play):
        named = [(play.__name__, play)]
        for name, values in variants.items():
            named = [(f"{play.__name__}-{v}", functools.partial(play, **{name: v})) for v in values]
        marks = [pytest.mark.slow] if needs else []
        CASES.extend(pytest.param(one, slots, needs, id=name, marks=marks) for name, one in named)
        return play

    return register


MAKERS = [functools.partial(ScriptedEpisodes, first) for first in range(2)]


@case(slots=1)
def gymnasium_single(bus):
    with wrap(ScriptedEpisodes(), bus) as env:
        env.reset()
        for _ in range(STEPS):
            if any(env.step(0)[2:4]):
                env.reset()


@case(slots=2, mode=["NextStep", "SameStep", "Disabled"])
def gymnasium_sync(bus, mode, cls=gym.vector.SyncVectorEnv):
    with wrap(cls(MAKERS, autoreset_mode=gym.vector.AutoresetMode(mode)), bus) as envs:
        envs.reset()
        for _ in range(STEPS):
            done = np.logical_or(*envs.step(np.zeros(2, int))[2:4])
            if mode == "Disabled" and done.any():
                envs.reset(options={"reset_mask": done})


@case(slots=2, mode=["NextStep", "SameStep", "Disabled"])
def gymnasium_async(bus, mode):
    gymnasium_sync(bus, mode, gym.vector.AsyncVectorEnv)


class Simulator:
    """The two scripts as one simulator, which resets a slot in the step that ends it."""

    def __init__(self):
        self.envs = [make() for make in MAKERS]
        self.obs = np.array([env.reset()[0] for env in self.envs])

    def step(self):
        *columns, infos = zip(*(env.step(0) for env in self.envs), strict=True)
        last, reward, terminated, truncated = map(np.array, columns)
        rows = zip(self.envs, last, terminated | truncated, strict=True)
        self.obs = np.array([env.reset()[0] if done else obs for env, obs, done in rows])
        return reward, terminated, truncated, last, np.array([info["coins"] for info in infos])


@case(slots=2)
def stream(bus):
    simulator = Simulator()
    with Stream(bus, num_envs=2) as stream:
        stream.reset(simulator.obs)
        for _ in range(STEPS):
            *outcome, coins = simulator.step()
            stream.step(simulator.obs, *outcome, info={"coins": coins})


@case(slots=2, needs="rsl_rl")
def rsl_rl(bus):
    import torch
    from rsl_rl.env import VecEnv
    from tensordict import TensorDict

    from rlbus.adapters.rsl_rl import wrap

    class Env(VecEnv):
        num_envs, num_actions, simulator = 2, 1, Simulator()

        def get_observations(self):
            return TensorDict({"policy": torch.tensor(self.simulator.obs)}, [2])

        def step(self, actions):
            reward, terminated, truncated, last, coins = map(torch.tensor, self.simulator.step())
            extras = {"time_outs": truncated, "final_obs": {"policy": last}, "coins": coins}
            return self.get_observations(), reward, terminated | truncated, extras

    with wrap(Env(), bus) as env:
        for _ in range(STEPS):
            env.step(torch.zeros(2, 1))


@case(slots=2, needs="stable_baselines3", parts=["wrap", "callback", "both"])
def sb3(bus, parts):
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    from rlbus.adapters import sb3

    env = DummyVecEnv(MAKERS) if parts == "callback" else sb3.wrap(DummyVecEnv(MAKERS), bus)
    model = PPO("MlpPolicy", env, n_steps=6, batch_size=12, n_epochs=1, seed=0, device="cpu")
    model.learn(2 * STEPS, callback=None if parts == "wrap" else sb3.BusCallback(bus))
    env.close()


@case(slots=1, needs="pettingzoo")
def pettingzoo(bus):
    from pettingzoo import ParallelEnv

    from rlbus.adapters.pettingzoo import wrap

    class Solitaire(ParallelEnv):
        def __init__(self):
            self.game, self.possible_agents = ScriptedEpisodes(), ["player"]

        def observation_space(self, agent):
            return self.game.observation_space

        def action_space(self, agent):
            return self.game.action_space

        def reset(self, seed=None, options=None):
            self.agents = ["player"]
            return tuple({"player": part} for part in self.game.reset())

        def step(self, actions):
            result = self.game.step(actions["player"])
            self.agents = [] if any(result[2:4]) else ["player"]
            return tuple({"player": part} for part in result)

    with wrap(Solitaire(), bus) as env:
        env.reset()
        for _ in range(STEPS):
            env.step({"player": 0})
            if not env.agents:
                env.reset()


@case(slots=2, needs="ray.rllib")
def rllib(bus):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    from rlbus.adapters.rllib import bus_callback

    class Configured(ScriptedEpisodes):
        def __init__(self, config):
            super().__init__()

    runner = SingleAgentEnvRunner(
        config=PPOConfig()
        .environment(Configured, disable_env_checking=True)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=2)
        .rl_module(model_config={"fcnet_hiddens": [4]})
        .callbacks(bus_callback(lambda: bus))
    )
    for _ in range(STEPS // 6):
        runner.sample(num_timesteps=12)
    runner.stop()


@case(slots=2, needs="ray")
def ray_runners(bus):
    import ray

    from rlbus.adapters.ray import RunnerGroup

    def make_env(runner):
        return gym.vector.SyncVectorEnv([functools.partial(ScriptedEpisodes, runner.index)])

    def make_policy():
        return lambda obs: np.zeros(len(obs), int)

    with mock.patch.dict(os.environ, PYTHONPATH=with_support()):
        ray.init(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False)
    try:
        with RunnerGroup(bus, make_env, make_policy, num_runners=2, step_events=True) as group:
            for _ in range(STEPS // 6):
                group.sample(6)
    finally:
        ray.shutdown()


@pytest.mark.parametrize(("play", "slots", "needs"), CASES)
def test_the_same_episodes(bus, play, slots, needs):
    if needs is not None:
        pytest.importorskip(needs)
    chronicle, lives = Chronicle(), defaultdict(list)
    bus.add(chronicle)
    bus.subscribe(EpisodeEvent, lambda e: lives[e.episode.id_].append(type(e).__name__[7:]))
    play(bus)

    assert sorted(chronicle.ended) == list(range(slots))
    for found in chronicle.ended.values():
        first = int(found[0]["story"][0][0][0]) - 1
        assert len(found) >= 2 * len(SCRIPT)
        assert found == [scripted_episode(first + index) for index in range(len(found))]
    for life in lives.values():
        assert life[:-1] in (["Created"], ["Created", "Start", *["Step"] * (len(life) - 3)])
        assert life[-1] in ("End", "Aborted")
    assert bus.clock.steps == sum(life.count("Step") for life in lives.values())
    assert bus.clock.episodes == sum(map(len, chronicle.ended.values()))
