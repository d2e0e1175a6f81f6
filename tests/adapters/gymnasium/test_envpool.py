"""envpool through the gymnasium adapter, against an account kept from its own counters."""

from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest

from rlbus.adapters import wrap
from rlbus.connectors import FrameStack, Pipeline
from rlbus.events import EpisodeAborted
from rlbus.handlers import Evaluate
from support.counting import collect

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*precision lowered"),  # as envpool builds its spaces
]


def pool(task="CartPole-v1", num_envs=4, **settings):
    envpool = pytest.importorskip("envpool")
    return envpool.make_gymnasium(task, num_envs=num_envs, num_threads=2, seed=0, **settings)


def lean(obs):
    return (obs[:, -2] < 0).astype(int)


@pytest.mark.parametrize("style", ["step", "step with ids", "send and recv"])
@pytest.mark.parametrize("batch_size", [4, 3, 2])
def test_episodes_and_frames_follow_the_slot(bus, batch_size, style):
    ends, lengths, frames, steps = collect(bus), defaultdict(list), {}, 0
    pipeline = Pipeline([FrameStack(2)])
    with wrap(pool(batch_size=batch_size), bus, pipeline, history=None) as envs:
        if style == "send and recv":
            envs.async_reset()
            obs, *_, info = envs.recv()
        else:
            obs, info = envs.reset()
        for _ in range(120):
            assert envs.first.tolist() == (info["elapsed_step"] == 0).tolist()
            for slot, is_first, row in zip(info["env_id"], envs.first, obs, strict=True):
                assert row[:4].tolist() == ([0] * 4 if is_first else frames[slot])
                frames[slot] = row[4:].tolist()
            if style == "send and recv":
                envs.send(lean(obs), info["env_id"])
                obs, _, *flags, info = envs.recv()
            else:
                ids = [info["env_id"]] * (style == "step with ids")
                obs, _, *flags, info = envs.step(lean(obs), *ids)
            steps += np.count_nonzero(info["elapsed_step"])
            for row in np.logical_or(*flags).nonzero()[0]:
                lengths[info["env_id"][row]].append(info["elapsed_step"][row])
    for slot, expected in lengths.items():
        assert [end.episode.get_return() for end in ends if end.env_index == slot] == expected
    for episode in (end.episode for end in ends):
        assert episode.get_actions() == lean(np.array(episode.get_observations()[:-1])).tolist()
    assert (bus.clock.steps, bus.clock.episodes) == (steps, len(ends)) and len(ends) > 10


@pytest.mark.parametrize(
    "how", [{"options": {"reset_mask": np.array([0, 1, 0, 1], bool)}}, {"env_id": np.array([3, 1])}]
)
def test_a_partial_reset_gives_its_own_rows_as_envpool_does(bus, how):
    aborted, bare, actions = collect(bus, EpisodeAborted), pool(), np.zeros(4, int)
    with wrap(pool(), bus, Pipeline([FrameStack(2)])) as envs:
        for env in (bare, envs):
            env.reset(), env.step(actions)
        (expected, own), (obs, info) = bare.reset(**how), envs.reset(**how)
        assert info["env_id"].tolist() == own["env_id"].tolist()
        assert obs.tolist() == np.hstack([np.zeros((2, 4)), expected]).tolist()
        assert [event.env_index for event in aborted] == [1, 3]
        assert envs.step(actions)[0][:, 4:].tolist() == bare.step(actions)[0].tolist()
        some = envs.step(actions[:1], env_id=np.array([2]))[0]
        assert some[:, 4:].tolist() == bare.step(actions[:1], np.array([2]))[0].tolist()
    assert bus.clock.steps == 9


def test_what_would_hang_or_abort_the_pool_is_refused(bus):
    with wrap(pool(batch_size=2), bus) as envs:
        for _ in range(2):
            obs, info = envs.reset()
            assert not info["elapsed_step"].any()
            for _ in range(5):
                obs, *_, info = envs.step(lean(obs))
        with pytest.raises(ValueError, match="partial reset needs batch_size"):
            envs.reset(np.array([0]))
        with pytest.raises(RuntimeError, match="under way"):
            envs.send(np.zeros(4, int), np.arange(4))
        with pytest.raises(ValueError, match="each of 2 slots"):
            envs.step(np.zeros(4, int))
        envs.recv()
        with pytest.raises(RuntimeError, match="call send"):
            envs.recv()
    with pytest.raises(ValueError, match="wrap the pool itself"):
        wrap(gym.vector.VectorWrapper(pool(batch_size=2)), bus)


def test_evaluate_plays_it_whatever_its_batch_size():
    whole, part = (
        Evaluate(lambda n=n: pool(batch_size=n), lean, episodes=8).evaluate() for n in (4, 2)
    )
    assert whole == part and whole["episode_len_mean"] > 5


def test_atari_with_lives_and_clipping_gives_the_games_score(bus):
    ends, rng, score, lives = collect(bus), np.random.default_rng(0), 0, 0
    with wrap(pool("Qbert-v5", 1, episodic_life=True, reward_clip=True), bus) as envs:
        envs.reset()
        while not ends:
            _, reward, terminated, _, info = envs.step(rng.integers(6, size=1))
            score, lives = score + info["reward"][0], lives + terminated[0]
            assert abs(reward) <= 1 and "episode" not in info
    assert (ends[0].episode.get_return(), lives, info["lives"]) == (score, 4, 0) and score >= 25
