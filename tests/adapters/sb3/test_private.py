"""These fail when Stable-Baselines3 changes a private attribute that the adapter uses."""

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from rlbus.adapters.sb3 import private
from support.episode_script import ScriptedEpisodes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_the_last_observations_are_the_first_ones_after_a_reset(algorithm):
    model = algorithm("MlpPolicy", DummyVecEnv([ScriptedEpisodes]), device="cpu").learn(0)
    np.testing.assert_array_equal(private.last_observations(model), [ScriptedEpisodes().reset()[0]])


def test_the_models_normalizer_can_be_taken_away():
    model = PPO("MlpPolicy", VecNormalize(DummyVecEnv([ScriptedEpisodes])), device="cpu")
    assert model.get_vec_normalize_env() is model.get_env()
    private.set_normalizer(model, None)
    assert model.get_vec_normalize_env() is None
