"""What another tool recorded of one run, in one form for all tools."""

import math
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from attrs import Factory, define

from rlbus.traces.format.reading import TraceWarning

MEAN, EVALUATION_MEAN = "episode_return_mean", "evaluation/episode_return_mean"

_RENAMED = {
    MEAN: (
        *("env_runners/episode_return_mean", "episode_reward_mean"),  # RLlib
        "rollout/ep_rew_mean",  # Stable-Baselines3
        *("Training/mean_reward", "Train/mean_reward"),  # rsl_rl
        "charts/avg_episodic_return",  # CleanRL with EnvPool
    ),
    "episode_len_mean": (
        *("env_runners/episode_len_mean", "rollout/ep_len_mean"),
        *("Training/mean_episode_length", "Train/mean_episode_length"),
    ),
    EVALUATION_MEAN: (
        *("evaluation/env_runners/episode_return_mean", "evaluation/episode_reward_mean"),
        "eval/mean_reward",
    ),
}


class Result(NamedTuple):
    step: int
    time: float | None
    values: dict[str, float]


class Ending(NamedTuple):
    step: int
    time: float | None
    total: float
    length: int
    custom: dict[str, float] | None = None


@define
class Log:
    """Each list is in the order of its steps."""

    name: str | None = None
    config: dict[str, Any] = Factory(dict)
    began: float | None = None
    results: list[Result] = Factory(list)
    episodes: list[Ending] = Factory(list)
    evaluated: list[Ending] = Factory(list)


Point = TypeVar("Point", bound=tuple[Any, ...])


def renamed(values: dict[str, float]) -> dict[str, float]:
    """Give a tool's means the names that rlbus has for them."""
    for ours, theirs in _RENAMED.items():
        if (key := next((key for key in theirs if key in values), None)) is not None:
            values[ours] = values.pop(key)
    return values


def last_attempt(points: Iterable[Point], path: Path) -> list[Point]:
    """Where the steps go back, as at a resume, drop what is then done again."""
    kept: list[Point] = []
    for point in points:
        if kept and point[0] < kept[-1][0]:
            warn(f"{path}: the steps go back, as at a resume, so what they repeat is left out")
            while kept and kept[-1][0] >= point[0]:
                kept.pop()
        kept.append(point)
    return kept


def setting(text: str) -> Any:
    """Return the value that a text stands for.

    >>> [setting(text) for text in ("3", "3e-4", "True", "None", "1_000", "nan")]
    [3, 0.0003, True, None, '1_000', 'nan']
    """
    words = {"true": True, "false": False, "none": None, "null": None}
    for kind in (int, float):
        try:
            if "_" not in text and math.isfinite(number := kind(text)):
                return number
        except (ValueError, OverflowError):
            continue
    return words.get(text.lower(), text)


def warn(message: str) -> None:
    warnings.warn(message, TraceWarning, stacklevel=2)
