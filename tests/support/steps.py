"""Short ways to build spaces, pipelines and steps."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlbus.connectors import Pipeline
from rlbus.events import EnvStep


def box(*shape, dtype=np.float32):
    return Box(-np.inf, np.inf, shape, dtype)


def ready(*members, obs=None, act=None):
    """A pipeline that is set up, by default for one float and two actions."""
    return Pipeline(members).setup(box(1) if obs is None else obs, act or Discrete(2))


def column(*values):
    return np.array(values, np.float32)[:, None]


def start(*values, **options):
    """First rows of one float each."""
    return EnvStep.start(column(*values), **options)


def step(*values, reward=None, **options):
    """Transitions of one float each."""
    reward = np.ones(len(values)) if reward is None else reward
    return EnvStep(obs=column(*values), reward=reward, **options)


def assert_same(actual, expected, tolerance=0.0):
    """Compare nested values, structure and shapes included."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key], tolerance)
    elif isinstance(expected, tuple | list) and isinstance(actual, tuple | list):
        assert len(actual) == len(expected)
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other, tolerance)
    elif expected is None or isinstance(expected, str):
        assert actual == expected
    else:
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(
            np.asarray(actual, float), np.asarray(expected, float), tolerance, tolerance
        )
