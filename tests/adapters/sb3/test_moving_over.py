"""Programs that were written for Stable-Baselines3 alone."""

import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecExtractDictObs, VecFrameStack, VecNormalize

from rlbus.adapters.sb3 import BusCallback, pipeline_from, wrap
from rlbus.connectors import MeanStdFilter, NormalizeReward, Pipeline
from rlbus.events import EpisodeEnd
from rlbus.handlers import StopAfter
from support.counting import Counter, collect

pytestmark = pytest.mark.slow


def small(algorithm, env, policy="MlpPolicy"):
    options = {"n_steps": 16, "batch_size": 16, "n_epochs": 1} if algorithm is PPO else {}
    return algorithm(policy, env, seed=0, device="cpu", policy_kwargs={"net_arch": [8]}, **options)


def in_parts(env):
    space = gym.spaces.Dict(
        [("speed", gym.spaces.Box(-8, 8, (1,))), ("angle", gym.spaces.Box(-1, 1, (2,)))]
    )
    return gym.wrappers.TransformObservation(
        env, lambda obs: {"speed": obs[2:], "angle": obs[:2]}, space
    )


@pytest.mark.parametrize(
    ("wrapper", "wrapped"),
    [
        (None, lambda env: VecFrameStack(VecNormalize(env, clip_obs=1.0), 3)),
        (None, lambda env: VecNormalize(VecFrameStack(env, 2), epsilon=0.1, gamma=0.5)),
        (in_parts, lambda env: VecFrameStack(VecNormalize(env), 2)),
        (in_parts, lambda env: VecNormalize(env, norm_obs_keys=["speed"], norm_reward=False)),
    ],
)
def test_a_trained_model_acts_as_before(bus, tmp_path, wrapper, wrapped):
    def make():
        return make_vec_env(
            "Pendulum-v1", 2, 0, wrapper_class=wrapper, env_kwargs={"max_episode_steps": 7}
        )

    theirs = wrapped(make())
    trained = small(PPO, theirs, "MultiInputPolicy" if wrapper else "MlpPolicy").learn(64)
    trained.save(tmp_path / "model")
    trained.get_vec_normalize_env().training = False
    ours = wrap(make(), bus, pipeline := pipeline_from(theirs))
    ours.observation_space = theirs.observation_space
    model = PPO.load(tmp_path / "model", ours)
    ours.seed(1), theirs.seed(1)
    obs, expected = ours.reset(), theirs.reset()
    for _ in range(20):
        action = trained.predict(expected, deterministic=True)[0]
        np.testing.assert_allclose(model.predict(obs, deterministic=True)[0], action, atol=1e-6)
        (obs, reward, *_), (expected, paid, *_) = ours.step(action), theirs.step(action)
        np.testing.assert_allclose(reward, paid, rtol=1e-5)
    assert not pipeline.is_updating


def test_what_a_pipeline_would_lack_is_refused():
    env = make_vec_env("Pendulum-v1", wrapper_class=in_parts)
    with pytest.raises(ValueError, match="work of VecExtractDictObs"):
        pipeline_from(VecExtractDictObs(VecNormalize(env), "speed"))
    with pytest.raises(TypeError, match="never unpickles"):
        pipeline_from("vecnormalize.pkl")


@pytest.mark.filterwarnings("ignore:Training and eval env are not of the same type")
@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_an_eval_callback_on_a_plain_environment_gets_the_pipeline(bus, algorithm):
    model = small(algorithm, wrap(make_vec_env(Counter), bus, Pipeline([MeanStdFilter()])))
    seen, predict = [], model.predict
    model.predict = lambda obs, **options: seen.append(obs) or predict(obs, **options)
    evaluation = EvalCallback(
        plain := make_vec_env(Counter), eval_freq=8, n_eval_episodes=1, verbose=0
    )
    model.learn(16, callback=[BusCallback(bus), evaluation])
    assert len(seen) == 6 and np.abs(seen).max() < 3  # raw ones are 100 and more
    assert evaluation.last_mean_reward == 6 and evaluation.eval_env is plain


@pytest.mark.filterwarnings("ignore:Training and eval env are not of the same type")
@pytest.mark.parametrize("own", [lambda env: env, VecNormalize])
def test_without_a_bus_callback_it_is_refused_with_the_remedy(bus, own):
    model = small(
        PPO, wrap(make_vec_env(Counter), bus, Pipeline([MeanStdFilter(), NormalizeReward()]))
    )
    with pytest.raises((AssertionError, ValueError), match=r"pipeline.frozen\(\), source='eval'"):
        model.learn(16, callback=EvalCallback(own(make_vec_env(Counter)), eval_freq=8))


def test_a_model_whose_count_parts_from_the_clock_is_warned_of(bus):
    model = small(DQN, make_vec_env("CartPole-v1")).learn(8, callback=BusCallback(bus))
    model.learn(8, callback=BusCallback(bus), reset_num_timesteps=False)
    with pytest.warns(UserWarning, match="counted 0 steps and the bus's clock 16"):
        model.learn(8, callback=BusCallback(bus))


@pytest.mark.parametrize("around", [lambda env, bus: env, lambda env, bus: VecNormalize(env), wrap])
def test_ars_reports_its_episodes_and_stops(bus, around):
    ars = pytest.importorskip("sb3_contrib").ARS
    model, ends = ars("MlpPolicy", around(make_vec_env(Counter), bus), n_delta=2), collect(bus)
    bus.add(StopAfter(steps=20))
    model.learn(10_000, callback=BusCallback(bus))
    assert [end.episode.get_return() for end in ends] == [6] * 8
    assert (bus.clock.steps, bus.clock.iterations, model.num_timesteps) == (24, 2, 24)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_supersuits_vector_has_an_episode_for_each_agent(bus, is_wrapped):
    supersuit = pytest.importorskip("supersuit")
    from pettingzoo.classic import rps_v2

    games = supersuit.pettingzoo_env_to_vec_env_v1(rps_v2.parallel_env(max_cycles=4))
    env, ends = (
        supersuit.concat_vec_envs_v1(games, 1, base_class="stable_baselines3"),
        collect(bus, EpisodeEnd),
    )
    model = PPO(
        "MlpPolicy", wrap(env, bus) if is_wrapped else env, n_steps=8, batch_size=16, n_epochs=1
    )
    model.learn(16, callback=BusCallback(bus))
    assert [len(end.episode) for end in ends] == [4] * 4
    assert sum(end.episode.get_return() for end in ends) == 0


def test_an_action_that_the_environment_edits_is_remembered_as_chosen(bus):
    class Edits(Counter):
        def step(self, action):
            action *= 0
            return super().step(action)

    ends, env = collect(bus), wrap(make_vec_env(Edits, env_kwargs={"length": 1}), bus)
    env.reset(), env.step(np.float32([[4]]))
    assert ends[0].episode.get_actions(-1) == 4
