"""What this adapter needs of a model and can get in no public way."""

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from rlbus.utils.types import Tree


def last_observations(model: BaseAlgorithm) -> Tree:
    """Return what the model will act on next. No hook is given the first observations."""
    return model._last_obs  # noqa: SLF001


def set_normalizer(model: BaseAlgorithm, normalizer: VecNormalize | None) -> None:
    """Change what `get_vec_normalize_env` gives, which the model found among its wrappers."""
    model._vec_normalize_env = normalizer  # noqa: SLF001
