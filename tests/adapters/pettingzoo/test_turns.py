"""Games in which not every agent takes part in every step."""

import pytest
from gymnasium.spaces import Discrete

pytest.importorskip("pettingzoo")

from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import turn_based_aec_to_parallel

from rlbus.adapters.pettingzoo import wrap
from support.counting import collect


class Digits:
    possible_agents, render_mode, space = ("a", "b"), None, Discrete(9)

    def __init__(self):
        self.metadata = {"name": "digits"}

    def observation_space(self, agent):
        return self.space

    action_space = observation_space


class Turns(Digits, AECEnv):
    def observe(self, agent):
        return 0

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.t = ["a", "b"], "a", 0
        self.rewards, self._cumulative_rewards = dict.fromkeys("ab", 0), dict.fromkeys("ab", 0)
        self.terminations, self.truncations = dict.fromkeys("ab", False), dict.fromkeys("ab", False)
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.t += 1
        self.agent_selection, self.terminations = "ab"[self.t % 2], dict.fromkeys("ab", self.t == 4)


def test_a_move_out_of_turn_is_recorded_as_none(bus):
    ends, game = collect(bus), Turns()
    env = wrap(turn_based_aec_to_parallel(game), bus, history=None)
    env.reset()
    while env.agents:
        env.step({agent: game.t if agent == game.agent_selection else 8 for agent in env.agents})
    moves = {end.episode.agent_id: list(end.episode.get_actions()) for end in ends}
    assert moves == {"a": [0, None, 2, None], "b": [None, 1, None, 3]}


class Respawn(Digits, ParallelEnv):
    """`b` leaves on the first step with 1, and on the third it rejoins and leaves with 10."""

    def reset(self, seed=None, options=None):
        self.agents, self.t = ["a", "b"], 0
        return {"a": 0, "b": 0}, {}

    def step(self, actions):
        self.t += 1
        rewards = {"a": 0} | {1: {"b": 1}, 3: {"b": 10}}.get(self.t, {})
        self.agents = ["a"] * (self.t < 4)
        left = {agent: agent not in self.agents for agent in rewards}
        return dict.fromkeys(rewards, 0), rewards, left, dict.fromkeys(rewards, False), {}


def test_an_agent_that_rejoins_and_leaves_in_one_step_keeps_its_reward(bus):
    ends, env = collect(bus), wrap(Respawn(), bus)
    env.reset()
    while env.agents:
        env.step(dict.fromkeys(env.agents, 0))
    found = [(end.episode.agent_id, end.episode.get_return(), end.game_return) for end in ends]
    assert found == [("b", 1, None), ("b", 10, None), ("a", 0, 11)]
