from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("rsl_rl")

import torch
from gymnasium.spaces import Box
from gymnasium.vector.utils import batch_space
from tensordict import TensorDict

from rlbus.adapters.rsl_rl import wrap
from rlbus.connectors import (
    ClipActions,
    ClipReward,
    ConnectorError,
    Flatten,
    FrameStack,
    MeanStdFilter,
    Pipeline,
)
from rlbus.events import EnvStep, EpisodeAborted, EpisodeEnd
from support.rsl_rl import Stairs

pytestmark = pytest.mark.slow


def play(env, steps):
    with torch.inference_mode():
        return [env.step(torch.full((4, 1), 3.0)) for _ in range(steps)]


def ended(bus):
    events = []
    bus.subscribe(EpisodeEnd, events.append)
    return events


def test_episodes_end_as_dones_and_time_outs_say(bus):
    ends = ended(bus)
    play(wrap(Stairs(), bus, history=None), 12)
    assert (bus.clock.steps, bus.clock.episodes, len(ends)) == (48, 6 + 4 + 3 + 2, 15)
    for end in ends:
        slot, episode = end.env_index, end.episode
        assert episode.get_rewards() == list(range(1, slot + 3))
        assert (episode.is_terminated, episode.is_truncated) == (slot % 2 == 0, slot % 2 == 1)
        seen = [float(obs["policy"][0]) for obs in episode.get_observations()]
        assert seen == [10 * slot + t for t in range(slot + 3)]
        assert int(episode.get_infos(-1)["t"]) == slot + 2


def test_the_runner_gets_groups_rewards_and_final_obs_through_the_pipeline(bus):
    ends, inner = ended(bus), Stairs()
    pipeline = Pipeline([FrameStack(2), ClipReward(limit=1.5), ClipActions()])
    env = wrap(inner, bus, pipeline, action_space=Box(-1, 2, (1,)))
    assert env.get_observations()["policy"].tolist() == [[0, 0], [0, 10], [0, 20], [0, 30]]
    _, (obs, rewards, dones, extras) = play(env, 2)
    assert isinstance(obs, TensorDict) and obs.batch_size == (4,) and obs is env.get_observations()
    assert obs["policy"].tolist() == [[0, 0], [11, 12], [21, 22], [31, 32]]
    assert extras["final_obs"]["critic"][0].tolist() == [1, -1, 2, -2]
    assert inner.extras["final_obs"]["critic"][0].tolist() == [2, -2]
    assert (rewards.dtype, rewards.tolist()) == (torch.float32, [1.5] * 4)
    assert dones.tolist() == [1, 0, 0, 0] and extras["time_outs"] is inner.extras["time_outs"]
    assert inner.actions[0].tolist() == [[2]] * 4
    assert ends[0].episode.get_return() == 3


@pytest.mark.parametrize("has_final_obs", [True, False])
def test_each_real_observation_counts_once(bus, has_final_obs):
    pipeline = Pipeline([MeanStdFilter()])
    env = wrap(Stairs() if has_final_obs else Stairs(final_groups=()), bus, pipeline)
    for _ in range(3):
        env.get_observations()
    *_, (_, _, _, extras) = play(env, 12)
    values = [10 * slot + t % (slot + 2) for slot in range(4) for t in range(13)]
    if has_final_obs:
        values += [11 * slot + 2 for slot in range(4) for _ in range(12 // (slot + 2))]
    assert ("final_obs" in extras) == has_final_obs
    assert pipeline[0].count == len(values)
    np.testing.assert_allclose(pipeline[0].mean["policy"], np.mean(values))
    np.testing.assert_allclose(pipeline[0].var["critic"], [np.var(values, ddof=1)] * 2)


def test_observations_stay_tensors_throughout_by_default(bus):
    kinds = set()
    bus.subscribe(EnvStep, lambda event: kinds.add(type(event.obs["policy"])))
    play(wrap(Stairs(), bus, Pipeline([MeanStdFilter(), FrameStack(2)])), 3)
    assert kinds == {torch.Tensor}


def test_a_group_that_final_obs_lacks_repeats_the_step_before(bus):
    ends = ended(bus)
    play(wrap(Stairs(final_groups=["policy"]), bus), 2)
    last = ends[0].episode.get_observations(-1)
    assert (last["policy"].tolist(), last["critic"].tolist()) == ([2], [1, -1])


def test_attributes_are_the_environments_own(bus):
    inner, aborted = Stairs(), []
    bus.subscribe(EpisodeAborted, aborted.append)
    with wrap(inner, bus) as env:
        env.episode_length_buf = lengths = torch.ones(4, dtype=torch.long)
        assert inner.episode_length_buf is lengths is env.episode_length_buf
        assert (env.num_envs, env.num_actions, env.cfg, env.env) == (4, 1, {}, inner)
        env.get_observations()
    assert inner.closed and len(aborted) == 4
    wrap(inner, bus)  # it is free again


@pytest.mark.parametrize(
    "space",
    [
        Box(-1, 2, (1,)),
        batch_space(Box(-1, 2, (1,)), 4),  # Isaac Lab's
        SimpleNamespace(shape=(4, 1), dtype="float32", low=-1.0, high=2.0),  # mjlab's
    ],
)
def test_the_actions_bounds_are_found(bus, space):
    inner = Stairs()
    inner.action_space = space
    play(wrap(env=inner, bus=bus, pipeline=Pipeline([ClipActions()])), 1)
    assert inner.actions[0].tolist() == [[2]] * 4


def test_an_episode_that_began_before_wrap_is_not_scored(bus):
    ends, inner = ended(bus), Stairs()
    inner.episode_length_buf[1] = 2
    play(wrap(inner, bus), 4)
    assert [end.episode.get_return() for end in ends if end.env_index == 1] == [1 + 2 + 3]


def test_mistakes_are_named(bus):
    with pytest.raises(TypeError, match="env must be a VecEnv"):
        wrap(object(), bus)
    inner = Stairs()
    with pytest.raises(ConnectorError, match="needs observation groups"):
        wrap(inner, bus, Pipeline([Flatten()]))
    inner.action_space = Box(0, np.float32([[1], [1], [1], [2]]))
    with pytest.raises(ValueError, match="different bounds"):
        wrap(inner, bus, Pipeline([ClipActions()]))
    env = wrap(inner, bus)
    for taken in (env, inner):
        with pytest.raises(ValueError, match="on a bus already"):
            wrap(taken, bus, source="other")
