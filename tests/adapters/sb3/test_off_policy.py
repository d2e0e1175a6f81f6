import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from rlbus import connectors as c
from rlbus.adapters.sb3 import BusCallback, wrap
from rlbus.connectors import Connector, Pipeline
from support.counting import Counter

pytestmark = pytest.mark.slow


def build(env, algorithm=SAC, policy="MlpPolicy", **options):
    options = {"buffer_size": 600, "learning_starts": 20, "batch_size": 8, **options}
    return algorithm(policy, env, seed=0, device="cpu", policy_kwargs={"net_arch": [8]}, **options)


def counters():
    return make_vec_env(Counter, 2)


@pytest.mark.parametrize("with_callback", [True, False])
@pytest.mark.parametrize("frames", [1, 2])
def test_the_buffer_is_raw_and_samples_have_the_present_statistics(bus, frames, with_callback):
    members = [c.NormalizeReward(), c.FrameStack(frames), c.MeanStdFilter(clip=None)]
    model = build(wrap(counters(), bus, Pipeline(members)))
    model.learn(60, callback=BusCallback(bus) if with_callback else None)
    buffer, steps = model.replay_buffer, np.arange(30)
    before = 100 * (steps // 3 + 1) + steps % 3
    assert buffer.observations[:30, 0, -1].tolist() == before.tolist()
    assert buffer.next_observations[:30, 1, -1].tolist() == (before + 1).tolist()
    assert buffer.rewards[:30, 0].tolist() == (steps % 3 + 1).tolist()

    sample = buffer.sample(50, model.get_vec_normalize_env())
    mean, deviation = members[2].mean[-1], members[2].var[-1] ** 0.5
    raw = sample.next_observations[:, -1].numpy() * deviation + mean
    np.testing.assert_allclose(raw, raw.round(), atol=1e-2)
    np.testing.assert_allclose(
        sample.rewards[:, 0] * members[0].var ** 0.5, raw.round() % 100, 1e-4
    )


class Reach(gym.Env):
    """Its goals lie within 0.02 of each other, so every reward is 0 unless they are scaled."""

    observation_space = gym.spaces.Dict(
        {
            key: gym.spaces.Box(-1, 1, (1,))
            for key in ("observation", "achieved_goal", "desired_goal")
        }
    )
    action_space = gym.spaces.Box(-1, 1, (1,))

    def see(self):
        return {
            key: self.np_random.uniform(0, 0.01, 1).astype("f") for key in self.observation_space
        }

    def compute_reward(self, achieved, desired, info):
        return -(np.abs(achieved - desired)[..., 0] > 0.02).astype("f")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.see(), {}

    def step(self, action):
        self.t += 1
        return self.see(), 0.0, False, self.t == 5, {}


def her(bus, *members):
    env = wrap(make_vec_env(Reach), bus, Pipeline(members))
    return build(env, policy="MultiInputPolicy", replay_buffer_class=HerReplayBuffer).learn(40)


def test_her_computes_rewards_on_raw_goals(bus):
    model = her(bus, c.FrameStack(2, keys=["observation"]), c.MeanStdFilter())
    sample = model.replay_buffer.sample(200, model.get_vec_normalize_env())
    assert not sample.rewards.any() and sample.observations["achieved_goal"].std() > 0.5


def test_her_on_stacked_goals_is_refused(bus):
    with pytest.raises(ValueError, match=r"HER would compute rewards on a \w+_goal"):
        her(bus, c.FrameStack(2))


@pytest.mark.parametrize("with_callback", [True, False])
@pytest.mark.parametrize(
    "members",
    [
        lambda: [c.MeanStdFilter(), c.FrameStack(2)],
        lambda: [c.NormalizeReward(), c.PrevActionsPrevRewards(), c.Flatten()],
    ],
)
def test_moving_statistics_under_history_are_refused(bus, members, with_callback):
    model = build(wrap(counters(), bus, Pipeline(members())))
    with pytest.raises(ValueError, match=r"stale.*Warm up.*training = False.*allow_stale=True"):
        model.learn(10, callback=BusCallback(bus) if with_callback else None)
    assert (model.replay_buffer.size(), bus.run_name) == (0, None)


def test_warming_up_and_freezing_is_a_remedy(bus):
    pipeline = Pipeline([c.MeanStdFilter(), c.FrameStack(2)])
    model = build(env := wrap(counters(), bus, pipeline))
    env.reset(), env.step(np.ones((2, 1)))
    pipeline.training = False
    model.learn(16, callback=BusCallback(bus))
    assert (model.replay_buffer.size(), pipeline[0].count) == (8, 4)
    expected = (200 - 100.5) / np.std([100, 100, 101, 101], ddof=1)
    assert model.replay_buffer.observations[0, 0].tolist() == [0, min(expected, 10)]


@pytest.mark.parametrize("on_wrap", [True, False])
def test_allow_stale_is_a_remedy(bus, on_wrap):
    pipeline = Pipeline([c.MeanStdFilter(), c.FrameStack(2)])
    model = build(wrap(counters(), bus, pipeline, allow_stale=on_wrap))
    model.learn(30, callback=BusCallback(bus, allow_stale=not on_wrap))
    assert model.replay_buffer.size() == 15


def test_a_frame_stack_outside_the_wrapper_is_stale_too(bus):
    env = VecFrameStack(wrap(counters(), bus, Pipeline([c.MeanStdFilter()])), 2)
    with pytest.raises(ValueError, match="stale"):
        build(env).learn(10, callback=BusCallback(bus))
    model = build(env).learn(30, callback=BusCallback(bus, allow_stale=True))
    assert model.replay_buffer.observations.shape[2:] == (2,)


def test_a_users_connector_after_the_statistics_is_checked(bus):
    class Shaping(Connector):
        weight = 0.0

        def on_env_step(self, event):
            event.obs, event.reward = event.obs * 2, event.reward + self.weight * event.obs[:, 0]

    model = build(wrap(counters(), bus, Pipeline([c.MeanStdFilter(), shaping := Shaping()])))
    assert model.learn(30).replay_buffer.observations[0, 0] == 100
    shaping.weight = 1.0
    with pytest.raises(ValueError, match="other values on a sample than on the step"):
        model.learn(30)


def test_pictures_are_stored_as_the_model_transposes_them(bus):
    class Screen(Counter):
        observation_space, action_space = (
            gym.spaces.Box(0, 255, (6, 5, 1), np.uint8),
            gym.spaces.Discrete(2),
        )

        def observe(self):
            return np.full((6, 5, 1), self.t, np.uint8)

        def step(self, action):
            return super().step([action])

    env = wrap(make_vec_env(Screen), bus, Pipeline([c.FrameStack(2), c.NormalizeReward()]))
    buffer = build(env, DQN).learn(30).replay_buffer
    assert buffer.next_observations[:3, 0, :, 0, 0].tolist() == [[0, 1], [1, 2], [2, 3]]
