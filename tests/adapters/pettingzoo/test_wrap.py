import warnings
from collections import defaultdict

import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.spaces import Box, Dict, Discrete

pytest.importorskip("pettingzoo")

from pettingzoo import ParallelEnv
from pettingzoo.utils import aec_to_parallel, parallel_to_aec, turn_based_aec_to_parallel

with warnings.catch_warnings():  # PettingZoo's tests import games by names that it has deprecated
    warnings.filterwarnings("ignore", "The old environment creation API", DeprecationWarning)
    from pettingzoo.test import parallel_api_test
    from pettingzoo.test.example_envs import generated_agents_parallel_v0 as generated

from rlbus.adapters.pettingzoo import wrap
from rlbus.connectors import (
    ClipReward,
    ConnectorError,
    Flatten,
    FrameStack,
    MeanStdFilter,
    NormalizeActions,
    PerAgent,
    Pipeline,
    PrevActionsPrevRewards,
)
from rlbus.events import (
    Bus,
    EnvAction,
    EnvStep,
    EpisodeAborted,
    EpisodeCreated,
    EpisodeEnd,
    EpisodeEvent,
    EpisodeStart,
    TrainResult,
)
from rlbus.handlers import Checkpoint, Metrics

# Each agent's first and last step. At step t it gets the reward t times its number, and the
# observation t plus ten times its number, which is its place here counted from one.
STAYS = {"ant_a": (0, 2), "ant_b": (0, 5), "bee_a": (0, 4), "ant_c": (3, 5)}


class Hive(ParallelEnv):
    """Ants see one number and bees two. It changes `agents` in place, as some games do."""

    def __init__(self, stays=STAYS):
        self.metadata, self.render_mode = {"name": "hive"}, None
        self.stays, self.possible_agents = stays, list(stays)
        self.spaces = {a: (Box(0, 99, (1 + ("bee" in a),)), Box(0, 4, (1,))) for a in stays}
        self.agents, self.received = [], None

    def observation_space(self, agent):
        return self.spaces[agent][0]

    def action_space(self, agent):
        return self.spaces[agent][1]

    def reset(self, seed=None, options=None):
        self.t = 0
        self.agents[:] = self._shown()
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.t, self.received = self.t + 1, actions
        shown = self._shown()
        self.agents[:] = [agent for agent in shown if self.t < self.stays[agent][1]]
        left = {agent: agent not in self.agents for agent in shown}
        return (
            self._observe(),
            {agent: self.t * self._number(agent) for agent in shown},
            {agent: left[agent] and "ant" in agent for agent in shown},
            {agent: left[agent] and "bee" in agent for agent in shown},
            {agent: {"name": agent} for agent in shown},
        )

    def _number(self, agent):
        return self.possible_agents.index(agent) + 1

    def _shown(self):
        return [agent for agent, (first, last) in self.stays.items() if first <= self.t <= last]

    def _observe(self):
        return {
            agent: np.full(self.spaces[agent][0].shape, 10 * self._number(agent) + self.t, "f")
            for agent in self._shown()
        }


RETURNS = {"ant_a": 1 + 2, "ant_b": 2 * 15, "bee_a": 3 * 10, "ant_c": 4 * (3 + 4 + 5)}


def by_species(ants=(), bees=()):
    return PerAgent({"ant": Pipeline(ants), "bee": Pipeline(bees)}, lambda agent: agent[:3])


def heard(bus, cls):
    events = []
    bus.subscribe(cls, events.append)
    return events


def step(env):
    return env.step({agent: np.full(1, 0.5, "f") for agent in env.agents})


def play(env):
    env.reset()
    results = []
    while env.agents:
        results.append(step(env))
    return results


def returns(events):
    return {event.episode.agent_id: event.episode.get_return() for event in events}


@pytest.mark.parametrize(
    "make_pipeline",
    [
        lambda: None,
        lambda: by_species([MeanStdFilter(), FrameStack(3), NormalizeActions()], [FrameStack(2)]),
        lambda: by_species([PrevActionsPrevRewards(1, 1)], [ClipReward(sign=True)]),
    ],
)
def test_the_api_test_passes_without_a_warning(bus, make_pipeline):
    with warnings.catch_warnings(action="error"):
        parallel_api_test(wrap(Hive(), bus, make_pipeline()), num_cycles=20)
    assert (bus.clock.steps, bus.clock.episodes) == (10, 2)


@pytest.mark.filterwarnings("ignore:.*possible_agents")
@pytest.mark.parametrize("pipeline", [None, Pipeline([ClipReward(limit=0.5)])])
def test_the_api_test_passes_on_generated_agents(bus, pipeline):
    parallel_api_test(wrap(generated.parallel_env(), bus, pipeline), num_cycles=60)
    assert bus.clock.steps == 120


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(4))
def test_generated_agents_returns_equal_a_twins(bus, seed):
    """The twin is not wrapped. Agents come and go at random, with spaces of new shapes."""
    over = heard(bus, EpisodeEnd)
    bus.subscribe(EpisodeAborted, over.append)
    twin, expected, most = generated.parallel_env(), defaultdict(float), 0
    with wrap(generated.parallel_env(), bus) as env:
        env.reset(seed=seed), twin.reset(seed=seed)
        for _ in range(300):
            actions = dict.fromkeys(twin.agents, 0)
            rewards = twin.step(actions)[1]
            assert env.step(actions)[1] == rewards
            most = max(most, len(rewards))
            for agent, reward in rewards.items():
                expected[agent] += reward
    assert returns(over) == expected
    assert len(over) == len(expected) > 3 * most
    assert max(event.env_index for event in over) == most - 1


def test_each_agent_has_an_episode_of_one_game(bus):
    ends, env = heard(bus, EpisodeEnd), wrap(Hive(), bus, history=None)
    play(env), play(env)
    for game in (ends[:4], ends[4:]):
        assert returns(game) == RETURNS
        assert len({end.episode.env_episode_id for end in game}) == 1
        assert [end.game_return for end in game] == [None] * 3 + [sum(RETURNS.values())]
        assert game[-1].game_length == 5
    assert ends[0].episode.env_episode_id != ends[4].episode.env_episode_id
    assert len({end.episode.id_ for end in ends}) == 8
    found = {end.episode.agent_id: end.episode for end in ends}
    assert [agent for agent in found if found[agent].is_truncated] == ["bee_a"]
    assert np.ravel(found["ant_c"].get_observations()).tolist() == [43, 44, 45]
    assert found["ant_c"].get_rewards() == [12 + 16, 20]
    assert found["ant_c"].get_infos(0) == {"name": "ant_c"}
    assert (bus.clock.steps, bus.clock.agent_steps, bus.clock.episodes) == (10, 26, 2)


def test_every_created_episode_is_an_agents_in_every_game(bus):
    created, env = [], wrap(Hive(), bus)
    bus.subscribe(EpisodeCreated, lambda event: created.append(event.episode.agent_id))
    play(env), play(env)
    assert created == list(STAYS) * 2


def test_one_event_for_each_group_of_equal_spaces_and_policy(bus):
    pipelines = {"queen": Pipeline([FrameStack(2)]), "rest": Pipeline(), "bee": Pipeline()}
    mapping = {"ant_a": "queen", "ant_b": "rest", "ant_c": "rest", "bee_a": "bee"}
    env = wrap(Hive({**STAYS, "ant_c": (0, 5)}), bus, PerAgent(pipelines, mapping))
    env.reset()
    events = heard(bus, EnvStep)
    step(env)
    assert [(e.agent_ids, e.slots.tolist(), e.obs.shape, e.env_steps) for e in events] == [
        (["ant_a"], [0], (1, 2), 1),
        (["ant_b", "ant_c"], [1, 3], (2, 1), 0),
        (["bee_a"], [2], (1, 2), 0),
    ]


def test_a_joiner_takes_a_free_slot_but_not_its_frames(bus):
    starts = heard(bus, EpisodeStart)
    env = wrap(Hive(), bus, by_species([FrameStack(3)], [FrameStack(2)]))
    results = play(env)
    assert [start.env_index for start in starts] == [0, 1, 2, 0]
    assert [obs["ant_c"].tolist() for obs, *_ in results[2:]] == [
        [0, 0, 43],
        [0, 43, 44],
        [43, 44, 45],
    ]
    assert results[1][0]["ant_a"].tolist() == [10, 11, 12]
    assert results[2][0]["bee_a"].tolist() == [32, 32, 33, 33]
    for obs, *_ in results:
        assert all(env.observation_space(agent).contains(obs[agent]) for agent in obs)
    assert env.observation_spaces["bee_a"].shape == (4,)


def test_agents_of_one_policy_share_statistics(bus):
    pipeline = by_species([MeanStdFilter()], [MeanStdFilter()])
    play(wrap(Hive(), bus, pipeline))
    ants = [*range(10, 13), *range(20, 26), *range(43, 46)]
    np.testing.assert_allclose(pipeline["ant"][0].mean, [np.mean(ants)])
    np.testing.assert_allclose(pipeline["bee"][0].mean, [32, 32])


def test_a_joiners_reward_is_returned_once(bus):
    with wrap(Hive(), bus) as env:
        assert [rewards["ant_c"] for _, rewards, *_ in play(env)[2:]] == [12, 16, 20]
    with wrap(Hive(), bus, Pipeline([ClipReward(limit=25)])) as env:
        assert [rewards["ant_c"] for _, rewards, *_ in play(env)[2:]] == [0, 25, 20]


@pytest.mark.parametrize("members", [[], [FrameStack(2), PrevActionsPrevRewards(1, 1)]])
@pytest.mark.parametrize("how", ["reset", "close", "close the bus"])
def test_a_joiner_that_never_acts_keeps_its_reward(bus, how, members):
    aborted, env = heard(bus, EpisodeAborted), wrap(Hive(), bus, by_species(members))
    env.reset()
    for _ in range(3):
        step(env)
    {"reset": env.reset, "close": env.close, "close the bus": bus.close}[how]()
    assert returns(aborted) == {"ant_c": 12, "ant_b": 12, "bee_a": 18}
    assert bus.clock.steps == 3


@pytest.mark.parametrize("members", [[], [FrameStack(2), PrevActionsPrevRewards(1, 1)]])
def test_an_agent_may_join_and_leave_in_the_last_step(bus, members):
    ends = heard(bus, EpisodeEnd)
    play(wrap(Hive({"ant_a": (0, 2), "ant_b": (2, 2)}), bus, by_species(members)))
    assert returns(ends) == {"ant_a": 3, "ant_b": 4}
    assert (ends[-1].game_return, bus.clock.episodes) == (7, 1)


def test_the_game_goes_on_when_all_are_replaced_at_once(bus):
    ends = heard(bus, EpisodeEnd)
    play(wrap(Hive({"ant_a": (0, 2), "ant_b": (2, 3)}), bus))
    assert [(end.game_return, end.game_length) for end in ends] == [(None, None), (3 + 10, 3)]


def test_metrics_reports_the_game_and_each_policy(bus):
    bus.add(Metrics())
    play(wrap(Hive(), bus, by_species()))
    result = bus.emit(TrainResult()).result
    assert result["episode_return_mean"] == sum(RETURNS.values())
    assert result["episode_len_mean"] == 5
    assert result["policy/ant/episode_return_mean"] == (3 + 30 + 48) / 3
    assert result["policy/bee/episode_return_mean"] == 30


def test_actions_and_extras_go_through_each_policys_pipeline(bus):
    inner, actions = Hive(), heard(bus, EnvAction)
    env = wrap(inner, bus, by_species([NormalizeActions()]))
    env.reset()
    chosen = {"ant_a": [-1.0], "ant_b": [0.5], "bee_a": [0.5]}
    env.step(chosen, extras={"ant_a": {"state": [1, 2]}, "ant_b": {"state": [3, 4]}})
    np.testing.assert_equal(inner.received, {"ant_a": [0], "ant_b": [3], "bee_a": [0.5]})
    np.testing.assert_equal([e.extras for e in actions], [{"state": [[1, 2], [3, 4]]}, None])
    assert (env.action_space("ant_a"), env.action_space("bee_a").high) == (Box(-1, 1, (1,)), 4)
    assert env.action_space("ant_a") is not env.action_space("ant_b")
    with pytest.raises(ValueError, match=r"extras .* not \['ant_b'\]"):
        env.step(chosen, extras={"ant_a": {"state": [1, 2]}})
    with pytest.raises(ValueError, match="actions differ in form"):
        env.step({**chosen, "ant_a": 0.0})
    with pytest.raises(TypeError, match="dict of actions"):
        env.step([0.0, 0.0, 0.0])
    assert inner.t == 1


def test_nested_observations_and_keys_that_are_no_agents(bus):
    class Nested(Hive):
        def observation_space(self, agent):
            return space

        def _observe(self):
            own = {a: {"x": obs[:1], "kind": 1} for a, obs in super()._observe().items()}
            return {**own, "weather": "fine"}

    space, ends = Dict(x=Box(0, 99, (1,)), kind=Discrete(2)), heard(bus, EpisodeEnd)
    obs = play(wrap(Nested(), bus, Pipeline([Flatten()])))[0][0]
    assert (obs["bee_a"].tolist(), obs["weather"]) == ([0, 1, 31], "fine")
    assert returns(ends) == RETURNS


def test_a_sloppy_game_loses_nothing_silently(bus):
    class Sloppy(Hive):
        def step(self, actions):
            obs, rewards, terminations, truncations, infos = super().step(actions)
            if self.t == 1:
                del obs["ant_b"]
            if self.t == 3:  # it left a step ago
                obs["ant_a"], rewards["ant_a"], terminations["ant_a"] = np.zeros(1, "f"), late, True
            return obs, rewards, terminations, dict.fromkeys(truncations, False), infos

    ends, env = heard(bus, EpisodeEnd), wrap(Sloppy(), bus, by_species([FrameStack(2)]))
    steps, late = heard(bus, EnvStep), 0
    results = play(env)
    repeats = (e for e in steps if e.repeated is not None)
    assert [e.agent_ids[row] for e in repeats for row in e.repeated.nonzero()[0]] == ["ant_b"]
    assert returns(ends) == RETURNS
    assert [end.episode.agent_id for end in ends if end.episode.is_truncated] == ["bee_a"]
    assert "ant_b" not in results[0][0]
    assert "ant_a" not in results[2][0]
    late = 7
    with pytest.raises(RuntimeError, match=r"\['ant_a'\] got a reward while not in the game"):
        play(env)


def test_a_failing_handler_makes_no_group_miss_the_step(bus):
    ends, env = heard(bus, EpisodeEnd), wrap(Hive(), bus)
    env.reset()
    bus.subscribe(EnvStep, lambda event: 1 / 0, once=True)
    with pytest.raises(ZeroDivisionError):
        step(env)
    while env.agents:
        step(env)
    assert returns(ends) == RETURNS


def test_a_game_resumes_from_a_checkpoint(bus, tmp_path):
    inner, saver, loader = Hive(), Checkpoint(tmp_path), Checkpoint(tmp_path)
    with Bus() as earlier, wrap(inner, earlier, by_species([FrameStack(2)])) as env:
        earlier.add(saver)
        env.reset()
        for _ in range(3):
            step(env)
        saver.save()
    ends, env = heard(bus, EpisodeEnd), wrap(inner, bus, by_species([FrameStack(2)]))
    bus.add(loader)
    loader.restore(slots=True)
    assert step(env)[0]["ant_c"].tolist() == [43, 44]
    step(env)
    assert (returns(ends)["ant_c"], ends[-1].game_return) == (48, sum(RETURNS.values()))


def test_a_frozen_view_evaluates_under_another_source(bus):
    pipeline = by_species([MeanStdFilter(), FrameStack(2)], [MeanStdFilter()])
    play(wrap(Hive(), bus, pipeline))
    events = heard(bus, EpisodeEvent)
    obs = play(wrap(Hive(), bus, pipeline.frozen(), source="eval"))[0][0]
    np.testing.assert_allclose(obs["bee_a"], -1 / np.std(range(5), ddof=1), rtol=1e-5)
    assert {event.source for event in events} == {"eval"}
    assert (pipeline["bee"][0].count, bus.clock.steps) == (5, 5)


def test_different_spaces_need_per_agent(bus):
    with pytest.raises(ConnectorError, match="PerAgent"):
        wrap(Hive(), bus, Pipeline([FrameStack(2)]))
    env = wrap(generated.parallel_env(), bus, Pipeline([FrameStack(2)]))
    with pytest.raises(ConnectorError, match="PerAgent"):
        env.reset(seed=0)


@pytest.mark.parametrize("convert", [aec_to_parallel, turn_based_aec_to_parallel])
def test_a_turn_based_game_is_refused_and_works_once_converted(bus, convert):
    turn_based = parallel_to_aec(Hive({"ant_a": (0, 3), "ant_b": (0, 3)}))
    with pytest.raises(TypeError, match=f"turn-based.*pettingzoo.utils.{convert.__name__}"):
        wrap(turn_based, bus)
    ends = heard(bus, EpisodeEnd)
    play(wrap(convert(turn_based), bus))
    assert returns(ends) == {"ant_a": 6, "ant_b": 12}


def test_stepping_needs_a_running_game(bus):
    with pytest.raises(TypeError, match="ParallelEnv, found str"):
        wrap("pistonball", bus)
    env = wrap(Hive(), bus)
    with pytest.raises(ResetNeeded):
        env.step({})
    play(env)
    with pytest.raises(ResetNeeded):
        env.step({})
