import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, Text

from rlbus import connectors as c
from rlbus.connectors import Connector, ConnectorError, PerAgent, Pipeline
from rlbus.utils.trees import map_leaves, stack_rows
from support.libraries import JAX, STRICT, STRICT32, TORCH, on
from support.pipelines import MEMBERS, draw, trained
from support.steps import assert_same, box, ready, start, step


def cut(tree, *index):
    return map_leaves(lambda leaf: leaf[index], tree)


def windows(size=3, steps=6):
    obs, *others = draw(np.random.default_rng(size), size, steps)
    return obs, *cut(tuple(others), slice(None), slice(1, None))


@pytest.mark.parametrize("lookback", [0, 2])
@pytest.mark.parametrize("name", MEMBERS)
def test_it_equals_replay_on_each_episode_of_each_window(name, lookback):
    pipeline = trained(name)
    before = pipeline.state_dict()
    for size in (3, 5, 2):
        obs, actions, rewards, extras = windows(size)
        first = np.zeros((size, 6), bool)
        first[np.arange(size), np.arange(size) + 1] = first[:, 0] = True
        got = pipeline.replay_batch(
            obs, actions, rewards, first=first, lookback=lookback, extras=extras
        )
        for row in range(size):
            parts = []
            for a, z in ((0, row + 1), (row + 1, 6)):
                given = cut((actions, rewards, extras), row, slice(a, z - 1))
                parts.append(
                    pipeline.replay(cut(obs, row, slice(a, z)), *given[:2], extras=given[2])
                )
            expected = map_leaves(lambda *leaves: np.concatenate(leaves)[lookback:], *parts)
            assert_same(cut(got.obs, row), expected, 1e-6)
        assert got.rewards.shape == (size, 5 - lookback)
    assert_same(pipeline.state_dict(), before)


@pytest.mark.parametrize("name", MEMBERS)
def test_replay_gives_what_the_policy_was_served(name):
    pipeline, (obs, *others) = trained(name), cut(windows(), 0)
    view, rows = pipeline.frozen(), [cut(obs, t) for t in range(6)]
    actions, rewards, extras = ([cut(column, t) for t in range(5)] for column in others)
    seen = [view.start(rows[0])]
    for row, action, reward, extra in zip(rows[1:], actions, rewards, extras, strict=True):
        view.act(action, extra)
        seen.append(view.observe(row, reward))
    assert_same(pipeline.replay(rows, actions, rewards, extras=extras), stack_rows(seen), 1e-6)
    assert_same(pipeline.replay(obs, *others[:2], 2, extras=others[2]), stack_rows(seen[2:]), 1e-6)


def test_history_that_is_missing_is_not_made_up():
    pipeline, obs = ready(c.FrameStack(3)), np.float32([[[2], [3], [4]]])
    for lookback, first in ((0, None), (1, None), (1, [[0, 0, 0]]), (1, [[0, 0, 1]])):
        with pytest.raises(ConnectorError, match=r"2 earlier steps.*lookback=pipeline.lookback"):
            pipeline.replay_batch(obs, first=first, lookback=lookback)
    assert_same(pipeline.replay_batch(obs, lookback=pipeline.lookback).obs, [[[2, 3, 4]]])
    assert_same(pipeline.replay_batch(obs, first=[[1, 0, 0]]).obs[0, :2], [[0, 0, 2], [0, 2, 3]])
    assert_same(pipeline.replay_batch(obs, first=[[0, 1, 0]], lookback=1).obs[0, 1], [0, 3, 4])


def test_text_comes_through_whole():
    pipeline = ready(c.FrameStack(2, keys=["x"]), obs=Dict(task=Text(20), x=box(1)))
    rows = [{"task": "go", "x": [1]}, {"task": "turn around", "x": [2]}]
    seen = pipeline.replay(rows)
    assert (seen["task"].tolist(), seen["x"].tolist()) == (["go", "turn around"], [[0, 1], [1, 2]])


@pytest.mark.parametrize("frames", [1, 2])
def test_rewards_are_scaled_by_the_present_statistics(frames):
    pipeline = ready(c.FrameStack(frames), c.NormalizeReward(gamma=0, clip=None))
    obs, rewards = np.zeros((1, 4, 1), "f"), np.array([[1.0, 2.0, 6.0]])
    pipeline(start(0, 0))
    for paid, deviation in (([1, 3], 2**0.5), ([2, 2], (2 / 3) ** 0.5)):
        pipeline(step(0, 0, reward=paid))
        got = pipeline.replay_batch(obs, rewards=rewards, lookback=1).rewards
        np.testing.assert_allclose(got, rewards[:, 1:] / deviation, rtol=1e-5)
    assert pipeline.replay_batch(obs, lookback=1).rewards is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["first frames", "state"])  # at once, and step by step
def test_jax_arrays_stay_jax_arrays(name):
    """JAX compiles each operation, so the other pipelines are left to a device with its dtypes."""
    test_tensors_stay_tensors(JAX, name)


@on(TORCH, STRICT, STRICT32)
@pytest.mark.parametrize("name", MEMBERS)
def test_tensors_stay_tensors(library, name):
    *given, extras = windows()
    expected = trained(name).replay_batch(*given, lookback=3, extras=extras)
    pipeline = trained(name, keep_tensors=True)
    got = pipeline.replay_batch(*library(tuple(given)), lookback=3, extras=library(extras))
    assert_same(library.read(tuple(got)), tuple(expected), 2e-5)


def test_it_follows_edits_settings_and_a_users_own_attributes():
    class Shift(Connector):
        def __init__(self):
            self.by = [1.0]

        def on_env_step(self, event):
            event.obs = event.obs + self.by[0]

    pipeline, obs, rewards = ready(c.ClipReward(limit=1)), np.ones((1, 2, 1), "f"), [[9.0]]
    got = pipeline.replay_batch(obs, None, rewards)
    assert got.rewards == 1 and not np.shares_memory(got.obs, obs)
    pipeline[0].limit = 2
    assert pipeline.replay_batch(obs, None, rewards).rewards == 2
    pipeline.append(Shift())
    assert pipeline.replay_batch(obs).obs[0, 0] == 2
    pipeline[1].by[0] = 5
    assert pipeline.replay_batch(obs).obs[0, 0] == 6


def test_an_agents_windows_go_through_its_policys_pipeline():
    policies = {"a": Pipeline([c.FrameStack(2)]), "b": Pipeline([c.FrameStack(2, pad="first")])}
    pipeline = PerAgent(policies, lambda agent: agent[0]).setup(box(1), Discrete(2))
    obs = np.float32([[[1], [2]], [[3], [4]]])
    first = [[True, False]] * 2
    for agent, padding in (("a1", 0), ("b1", 3), ("a2", 0)):
        seen = pipeline.replay_batch(obs, first=first, agent_id=agent).obs
        assert seen[1].tolist() == [[padding, 3], [3, 4]]


def test_windows_that_do_not_fit_are_refused():
    pipeline, (obs, actions, rewards, _) = trained("previous"), windows()
    with pytest.raises(ConnectorError, match="PrevActionsPrevRewards needs the episode's actions"):
        pipeline.replay_batch(obs, None, rewards)
    with pytest.raises(ConnectorError, match=r"rewards .* shape \(3, 5\).*found \(3, 5, 1\)"):
        pipeline.replay_batch(obs, actions, rewards[..., None])
    with pytest.raises(ConnectorError, match=r"first .* shape \(3, 6\)"):
        pipeline.replay_batch(obs, actions, rewards, first=np.zeros((3, 5)))
    with pytest.raises(ConnectorError, match="more observations than lookback=6"):
        pipeline.replay_batch(obs, actions, rewards, lookback=6)
