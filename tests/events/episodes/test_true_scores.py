"""Returns are the environment's own, and what is not a whole episode is not scored."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformReward

from rlbus.adapters import Stream
from rlbus.adapters.gymnasium import wrap
from rlbus.events import Bus, EnvReset, EpisodeEnd, EpisodesEnded, EpisodeTracker
from rlbus.handlers import Checkpoint, Metrics, StopAfter
from support.counting import collect
from support.runs import Corridor, result
from support.steps import start, step


class Lives(gym.Wrapper):
    """Ends an episode every `life` steps, and resets the game only once that is over."""

    def __init__(self, env, life, restarts=False):
        super().__init__(env)
        self.life, self.restarts, self.is_over = life, restarts, True

    def reset(self, **options):
        if self.is_over or self.restarts:
            self.obs, _ = self.env.reset(**options)
        return self.obs, {}

    def step(self, action):
        self.obs, reward, self.is_over, truncated, info = self.env.step(action)
        return self.obs, reward, self.is_over or self.obs[0] == self.life, truncated, info


def scaled(env):
    return TransformReward(RecordEpisodeStatistics(env), lambda reward: reward / 100)


def play(bus, makers, mode, steps, expects=None):
    batches = collect(bus, EpisodesEnded)
    with wrap(SyncVectorEnv(makers, autoreset_mode=mode), bus) as envs:
        (tracker,) = (one for one in bus.handlers if isinstance(one, EpisodeTracker))
        tracker.expects_reports = expects
        envs.reset()
        for _ in range(steps):
            _, _, terminated, truncated, _ = envs.step(np.zeros(len(makers), int))
            if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
                envs.reset(options={"reset_mask": terminated | truncated})
    return {row for one in batches for row in zip(one.returns, one.lengths, strict=True)}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("singly", [False, True])
def test_a_scaled_reward_and_lost_lives_give_the_game_s_score(bus, mode, singly):
    ends = collect(bus, EpisodeEnd) if singly else []
    makers = [lambda n=n: Lives(scaled(Corridor(n, reward=7.0)), 2) for n in (4, 5)]
    assert play(bus, makers, mode, 30, expects=True) == {(28, 4), (35, 5)}
    for end in ends:
        assert end.episode.get_rewards() == [0.07] * len(end.episode)
        assert end.episode.get_return() == 7 * len(end.episode)


def test_the_clock_counts_games_and_not_lives(bus):
    bus.add(StopAfter(episodes=2))
    makers = [lambda: Lives(scaled(Corridor(5)), 2)]
    play(bus, makers, AutoresetMode.SAME_STEP, 9, expects=True)
    assert (bus.clock.episodes, bus.stop_requested) == (1, False)
    play(bus, makers, AutoresetMode.SAME_STEP, 5, expects=True)
    assert (bus.clock.episodes, bus.stop_requested) == (2, True)


def test_the_first_report_shows_that_the_others_are_lives(bus):
    makers = [lambda: Lives(scaled(Corridor(5)), 2)]
    found = play(bus, makers, AutoresetMode.SAME_STEP, 15)
    assert found == {(0.02, 2), (5, 3), (5, 5)}


def test_a_time_limit_outside_the_reporter_still_ends_episodes(bus):
    makers = [lambda: TimeLimit(RecordEpisodeStatistics(Corridor(9)), 4)]
    assert play(bus, makers, AutoresetMode.NEXT_STEP, 20, expects=True) == {(4, 4)}


def test_endings_that_are_neither_reported_nor_lives_are_refused(bus):
    env = Lives(scaled(Corridor(3)), 2, restarts=True)
    bus.subscribe(EnvReset, lambda _: setattr(env, "life", 2 if bus.clock.steps < 2 else 9))
    with pytest.raises(ValueError, match="outside every wrapper that ends episodes"):
        play(bus, [lambda: env], AutoresetMode.DISABLED, 9, expects=True)


def test_a_piece_has_no_return(bus):
    bus.add(tracker := EpisodeTracker())
    bus.add(Metrics())
    bus.emit(start(0, 0))
    tracker.mark_pieces([0])
    for rewards in ([1, 10], [20, 30]):
        bus.emit(step(1, 1, reward=rewards, terminated=[1, 1]))
        bus.emit(start(0, 0))
    assert result(bus)["episode_return_mean"] == 20


@pytest.mark.parametrize("slots", [False, True])
def test_the_rest_of_a_recorded_episode_is_not_a_whole_one(tmp_path, slots):
    returns = []
    for began in (0, 8, 24):
        with Bus() as bus, Stream(bus, num_envs=1) as stream:
            bus.subscribe(EpisodesEnded, lambda event: returns.extend(event.returns))
            bus.add(checkpoint := Checkpoint(tmp_path))
            checkpoint.restore(slots=slots)
            for first in range(began, began + 8 + 8 * bool(began), 8):
                ends = (first + np.arange(1, 9))[:, None] % 10 == 0
                stream.record(-np.ones((8, 1)), ends, ends & False)
            result(bus)
    assert returns == [-10] * (4 if slots else 2)


@pytest.mark.parametrize("partial", [False, True])
def test_an_episode_that_nobody_needs_is_a_row_of_totals(bus, partial):
    bus.add(tracker := EpisodeTracker())
    bus.emit(start(0, 0))
    for t in range(1000):
        bus.emit(step(t, t, reward=[t, 1], slots=[0, 1] if partial else None))
    state = tracker.state_dict()
    assert state["slots"]["episodes"] == {}
    with Bus() as resumed:
        resumed.add(other := EpisodeTracker())
        other.load_state_dict(state)
        for one in (bus, resumed):
            ends = collect(one, EpisodeEnd)
            one.emit(step(0, 0, reward=[1000, 1], terminated=[1, 0]))
            episode = ends[0].episode
            assert (episode.get_return(), len(episode)) == (500_500, 1001)
            assert episode.get_rewards(-1) == 1000
            with pytest.raises(IndexError, match="only while a handler hears single episodes"):
                episode.get_rewards(0)


def test_the_mean_comes_back_once_resets_stop_cutting_episodes(bus):
    bus.add(EpisodeTracker())
    bus.add(metrics := Metrics(window=10))
    means = []
    for ends in [True] + [False] * 3 + [True] * 10:
        bus.emit(start(0))
        bus.emit(step(1, reward=[2], terminated=[ends]))
        bus.emit(EnvReset())
        metrics.load_state_dict(metrics.state_dict())
        means.append(metrics.peek().get("episode_return_mean"))
    assert means == [2] * 3 + [None] * 10 + [2]
