"""These fail when Stable-Baselines3 changes a private attribute that the adapter uses."""

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from rlbus.adapters.sb3 import private
from support.episode_script import ScriptedEpisodes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_the_last_observations_are_the_first_ones_after_a_reset(algorithm):
    model = algorithm("MlpPolicy", DummyVecEnv([ScriptedEpisodes]), device="cpu").learn(0)
    np.testing.assert_array_equal(private.last_observations(model), [ScriptedEpisodes().reset()[0]])
