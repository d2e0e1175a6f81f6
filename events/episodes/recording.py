"""A rollout that is given after the fact, as steps."""

from typing import Any

import numpy as np

from rlbus.events.types.step import EnvStep, together_on_host
from rlbus.utils import arrays
from rlbus.utils.trees import is_mapping, leaves, map_leaves
from rlbus.utils.types import Array, Info


def recorded_steps(
    rewards: Array, terminated: Array, truncated: Array, first: Array, info: Info, **common: Any
) -> tuple[int, list[EnvStep]]:
    """Return how many slots there must be, and a step for each row. All of it is checked first."""
    rewards, *flags = together_on_host([rewards], [terminated, truncated, first])
    rewards = np.asarray(rewards)
    flags = [np.zeros(rewards.shape, bool) if f is None else np.asarray(f, bool) for f in flags]
    shapes = [array.shape for array in (rewards, *flags)]
    if rewards.ndim != 2 or len(set(shapes)) > 1 or rewards.dtype.kind not in "fiub":
        raise ValueError(
            "EpisodeTracker: rewards, terminated and truncated must each be (T, slots) "
            f"numbers, found shapes {shapes} and rewards of {rewards.dtype}"
        )
    info = None if info is None else _on_host(info, rewards.shape)
    steps = [
        EnvStep(
            obs=None,
            reward=rewards[t],
            terminated=flags[0][t],
            truncated=flags[1][t],
            first=flags[2][t],
            info=info and _row(info, t),
            **common,
        )
        for t in range(len(rewards))
    ]
    slots = steps[0].slots if steps else None
    return rewards.shape[1] if slots is None else int(slots.max(initial=-1)) + 1, steps


def _row(info: Any, t: int) -> Any:
    return map_leaves(lambda column: column[t], info, branch=is_mapping)


def _on_host(info: Any, shape: tuple[int, ...]) -> Any:
    if not is_mapping(info):
        raise TypeError(f"info must be a dict of (T, slots) columns, found {type(info).__name__}")
    columns = [np.asarray(one) for one in arrays.to_host_together(*leaves(info, is_mapping))]
    if wrong := [one.shape for one in columns if one.shape[:2] != shape]:
        raise ValueError(f"info must hold columns of shape {shape}, found one of {wrong[0]}")
    in_turn = iter(columns)
    return map_leaves(lambda _: next(in_turn), info, branch=is_mapping)
