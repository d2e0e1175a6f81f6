"""What gymnasium's own users do to an environment works on a wrapped one."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import FrameStack, MeanStdFilter, NormalizeActions, Pipeline
from rlbus.events import Bus, EnvAction, EnvStep
from support.counting import Counter, collect, counters
from support.runs import Corridor


@pytest.mark.slow
@pytest.mark.parametrize("members", [[], [FrameStack], [MeanStdFilter, FrameStack]])
def test_check_env_passes_with_no_check_skipped(bus, members, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    pipeline = Pipeline([cls(2) if cls is FrameStack else cls() for cls in members])
    with wrap(gym.make("CartPole-v1"), bus, pipeline) as env, pytest.warns(UserWarning) as caught:
        check_env(env)
    said = {str(one.message) for one in caught}
    assert [text for text in said if "unwrapped" not in text and "infinity" not in text] == []


@pytest.mark.parametrize(
    "space",
    [
        spaces.Sequence(spaces.Discrete(9)),
        spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
        spaces.OneOf([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
        spaces.Dict(a=spaces.Sequence(spaces.Discrete(9)), b=spaces.Discrete(3)),
    ],
    ids=lambda space: type(space).__name__,
)
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_vector_of_a_space_with_no_array_form(bus, space, mode):
    shown = []

    def show(obs):
        shown.append(space.sample())
        return shown[-1]

    def make():
        return gym.wrappers.TransformObservation(Corridor(2), show, space)

    ends = collect(bus)
    with wrap(SyncVectorEnv([make] * 3, autoreset_mode=mode), bus, history=None) as envs:
        first = envs.reset()[0]
        assert first in envs.observation_space
        for _ in range(2):
            envs.step(np.zeros(3, int))
    last = shown[6::2] if mode is AutoresetMode.SAME_STEP else shown[6:]
    for slot, end in enumerate(ends):
        expected = [shown[slot], shown[3 + slot], last[slot]]
        assert data_equivalence(list(end.episode.get_observations()), expected)
    assert len(ends) == 3


@pytest.mark.slow
@pytest.mark.parametrize("keep_tensors", [False, True])
def test_a_vector_of_tensors_gives_tensors_of_the_same_values(keep_tensors):
    import torch

    mode = AutoresetMode.NEXT_STEP  # NumpyToTorch cannot convert the other mode's `final_obs`

    def play(env, action):
        pipeline = Pipeline([MeanStdFilter(), FrameStack(2)], keep_tensors=keep_tensors)
        with Bus() as bus, wrap(env, bus, pipeline) as envs:
            envs.reset()
            return [part for _ in range(9) for part in envs.step(action)[:4]]

    expected = play(counters(mode), np.ones((3, 1), "f"))
    found = play(gym.wrappers.vector.NumpyToTorch(counters(mode)), torch.ones(3, 1))
    for tensor, array in zip(found, expected, strict=True):
        np.testing.assert_allclose(tensor.numpy(), array, atol=1e-5)


def test_under_same_step_the_summary_in_info_belongs_to_the_episode_that_ended(bus):
    ends = collect(bus)
    inner = gym.wrappers.vector.RecordEpisodeStatistics(counters(AutoresetMode.SAME_STEP))
    with wrap(inner, bus, history=None) as envs:
        envs.reset()
        for _ in range(8):
            envs.step(np.ones((3, 1), "f"))
    assert len(ends) == 12
    for end in ends:
        *earlier, last = end.episode.get_infos()
        assert "episode" in last and not any("episode" in info for info in earlier)


@pytest.mark.parametrize("is_vector", [False, True])
def test_an_action_that_the_environment_edits_is_remembered_as_chosen(bus, is_vector):
    class Editing(Counter):
        def step(self, action):
            action *= 0
            return super().step(action)

    steps = collect(bus, EnvStep)
    with wrap(SyncVectorEnv([Editing]) if is_vector else Editing(), bus) as env:
        env.reset()
        env.step(np.full((1, 1) if is_vector else 1, 7, "f"))
    assert steps[-1].action.tolist() == steps[-1].policy_action.tolist() == [[7]]


def test_a_subclass_of_pipeline_hears_the_actions(bus):
    class Doubling(Pipeline):
        def on_env_action(self, event: EnvAction):
            super().on_env_action(event)
            event.action = event.action * 2

    for members, got in [([], 2), ([NormalizeActions()], 20)]:
        with wrap(Counter(), bus, Doubling(members)) as env:
            env.reset()
            assert env.step(np.ones(1, "f"))[-1]["got"] == got


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_vector_reward_is_named(bus, is_vector):
    class Paying(gym.vector.VectorWrapper):
        def step(self, actions):
            obs, _, *rest = super().step(actions)
            return obs, np.ones((1, 2)), *rest

    inner = Paying(SyncVectorEnv([Corridor])) if is_vector else Corridor(reward=np.ones(2))
    with wrap(inner, bus) as env, pytest.raises(ValueError, match="reward must be one number"):
        env.reset()
        env.step(env.action_space.sample())
