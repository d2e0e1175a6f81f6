"""What `Evaluate` plays in, and what it leaves alone."""

import random

import gymnasium as gym
import numpy as np
import pytest

from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import FrameStack, Pipeline
from rlbus.events import Bus, EvaluateEnd
from rlbus.handlers import Evaluate, FromInfo
from support.counting import collect
from support.runs import Corridor, corridors, result

SCORE = "evaluation/episode_return_mean"


def still(obs):
    return np.zeros(obs.shape[:-1], int)[()]


@pytest.mark.slow
def test_training_draws_the_same_numbers_with_and_without_it():
    import torch

    def reseed(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)

    def draw():
        return random.random(), np.random.standard_normal(), torch.rand(()).item()

    def make_env():
        reseed(0)
        return Corridor()

    def train(*handlers):
        reseed(5)
        with Bus() as bus:
            for handler in handlers:
                bus.add(handler)
            return [(draw(), result(bus))[0] for _ in range(3)]

    assert train(Evaluate(make_env, lambda obs: int(draw()[0] < 0.5))) == train()


@pytest.mark.slow
def test_a_pettingzoo_game_counts_once_with_each_agent_apart(bus):
    from pettingzoo.classic.rps import rps

    def paper_and_rock(obs):
        return {agent: int(agent == "player_0") for agent in obs}

    bus.add(Evaluate(lambda: rps.parallel_env(max_cycles=4), paper_and_rock, episodes=3))
    found = result(bus)
    assert (found[SCORE], found["evaluation/episode_len_mean"]) == (0, 4)
    assert [found[f"evaluation/policy/player_{i}/episode_return_mean"] for i in (0, 1)] == [4, -4]


@pytest.mark.slow
def test_a_vector_of_stable_baselines3_plays_a_fixed_share_in_each_slot(bus):
    from stable_baselines3.common.vec_env import DummyVecEnv

    makers = [lambda: Corridor(1), lambda: Corridor(10)]
    bus.add(Evaluate(lambda: DummyVecEnv(makers), still, episodes=4))
    assert result(bus)[SCORE] == 5.5


@pytest.mark.slow
def test_lives_are_added_up_to_games(bus):
    from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
    from stable_baselines3.common.monitor import Monitor

    class Arcade(Corridor):
        ale = property(lambda self: self)

        def lives(self):
            return 3 - self.t // 3

    bus.add(Evaluate(lambda: EpisodicLifeEnv(Monitor(Arcade(9))), still, episodes=3))
    assert result(bus)[SCORE] == 9  # the first life pays 3


@pytest.mark.parametrize("pick", [lambda env: env, lambda env: env.unwrapped.envs[1]])
def test_the_live_environment_is_refused_and_left_running(bus, pick):
    with wrap(corridors(5, 5), bus) as envs:
        envs.reset(), envs.step(np.zeros(2, int))
        bus.add(Evaluate(lambda: pick(envs), still))
        with pytest.raises(ValueError, match="must build a new one"):
            result(bus)
        assert envs.step(np.zeros(2, int))[0].tolist() == [[2], [2]]


class Filmed(Corridor):
    render_mode = "rgb_array"

    def render(self):
        return np.full((15, 21, 3), 50 * self.t, np.uint8)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # imageio's reader leaves its pipes open
@pytest.mark.parametrize("make_env", [Filmed, lambda: gym.vector.SyncVectorEnv([Filmed] * 2)])
def test_each_evaluation_has_a_video_of_its_first_episode(bus, tmp_path, make_env):
    import imageio.v2 as imageio

    bus.add(Evaluate(make_env, still, episodes=4, video=tmp_path))
    ends = collect(bus, EvaluateEnd)
    for steps in (100, 100, 0):
        bus.clock.advance(steps)
        result(bus)
    stems = [f"evaluation-step-000000{end}" for end in ("100", "200", "200-2")]
    assert [end.video for end in ends] == [tmp_path / f"{stem}.mp4" for stem in stems]
    assert len(list(tmp_path.iterdir())) == 3
    shades = [frame.mean() for frame in imageio.mimread(ends[0].video)]
    assert shades == pytest.approx([0, 50, 100, 150], abs=4)


@pytest.mark.slow
def test_an_environment_with_no_pictures_is_told_to_render(bus, tmp_path):
    class Blind(Corridor):
        def render(self):
            return None

    bus.add(Evaluate(Blind, still, video=tmp_path))
    with pytest.raises(ValueError, match="render_mode='rgb_array'"):
        result(bus)
    assert list(tmp_path.iterdir()) == []


class Walkers:
    """No framework's. Slot `i` takes `2 + i` steps, and resets a step later if told to."""

    num_envs, closed = 3, False

    def __init__(self, autoreset):
        self.autoreset = autoreset

    def reset(self, *, seed=None):
        self.t = np.zeros(3)
        return self.t[:, None], {}

    def step(self, actions):
        self.t = np.where(self.t == [2, 3, 4], 0, self.t + 1)
        t, over = self.t, self.t == [2, 3, 4]
        if self.autoreset == "same_step":
            self.t = np.where(over, 0, t)
        return self.t[:, None], t * actions, over, over & False, {"t": t}

    def close(self):
        self.closed = True


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_any_simulator_is_played_through_the_pipeline(bus, autoreset):
    walkers, pipeline = Walkers(autoreset), Pipeline([FrameStack(2)])
    bus.add(FromInfo(lasts="t"))
    bus.add(Evaluate(lambda: walkers, lambda obs: np.full(3, obs.shape[1]), pipeline, episodes=6))
    found = result(bus)
    assert (found[SCORE], found["evaluation/custom/t"]) == (pytest.approx(2 * 19 / 3), 3)
    assert walkers.closed
    with pytest.raises(TypeError, match="Simulator"):
        Evaluate(object, still).evaluate()


def test_an_episode_that_is_cut_has_its_figures_and_the_rest_of_it_has_none(bus):
    bus.add(FromInfo(lasts="t"))
    bus.add(Evaluate(lambda: Walkers("same_step"), lambda obs: 1 + 0 * obs[:, 0], max_steps=3))
    ends = collect(bus)
    with pytest.warns(UserWarning, match="after 3 steps"):
        found = result(bus)
    assert found["evaluation/custom/t"] == pytest.approx((4 * 2 + 3 * 3 + 3 * 3) / 10)
    assert found["evaluation/episodes_cut"] == 3
    assert {(e.env_index, e.episode.get_return()) for e in ends} == {(0, 3), (1, 6), (2, 6)}


@pytest.mark.slow
def test_an_endless_game_is_cut(bus):
    from pettingzoo.classic.rps import rps

    def paper_and_rock(obs):
        return {agent: int(agent == "player_0") for agent in obs}

    bus.add(Evaluate(lambda: rps.parallel_env(max_cycles=99), paper_and_rock, max_steps=5))
    with pytest.warns(UserWarning, match="after 5 steps"):
        found = result(bus)
    assert (found["evaluation/episode_len_mean"], found["evaluation/episodes_cut"]) == (5, 10)
    assert found["evaluation/policy/player_0/episode_return_mean"] == 5


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_cut_that_hides_the_true_return_is_refused_and_the_advice_works(is_vector):
    def make(scale=0.1, limit=99):
        env = gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TimeLimit(Corridor(None), limit))
        env = gym.wrappers.TransformReward(env, lambda reward: scale * reward)
        return gym.vector.SyncVectorEnv([lambda: env]) if is_vector else env

    def score(make_env):
        return Evaluate(make_env, still, episodes=2, max_steps=5).evaluate()["episode_return_mean"]

    with pytest.raises(RuntimeError, match="TimeLimit inside"):
        score(make)
    assert score(lambda: make(limit=5)) == 5
    with pytest.warns(UserWarning, match="after 5 steps"):
        assert score(lambda: make(scale=1)) == 5


def test_lives_that_nothing_adds_up_are_refused():
    class Arcade(Corridor):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"lives": 2 - result[2], "episode_frame_number": self.t}

    with pytest.raises(ValueError, match="end on a lost life"):
        Evaluate(Arcade, still).evaluate()
