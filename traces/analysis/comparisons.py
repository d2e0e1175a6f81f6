"""Runs grouped by configuration, and how surely one group beats another."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import define, frozen

from rlbus.traces.analysis.runs import Run
from rlbus.traces.analysis.summary import summarise
from rlbus.traces.format.reading import TraceError
from rlbus.utils.extras import needs_extra
from rlbus.utils.text import nearest

CONFIDENCE = 0.95
NAME = "run"
"""The key under which runs are grouped by their name, unless a config has such a key."""


@frozen(eq=False)
class Member:
    """A run in a comparison. `left_out` says why its score is in no figure, if it is not."""

    run: Run
    summary: dict[str, Any]
    score: float | None
    left_out: str | None


@define(eq=False)
class Group:
    """The runs of one configuration. A figure that too few runs leave unknown is `None`."""

    config: dict[str, Any]
    members: list[Member]
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    iqm: float | None = None
    p_value: float | None = None

    @property
    def scores(self) -> list[float]:
        return [m.score for m in self.members if m.score is not None and not m.left_out]


def compare(
    runs: Sequence[Run], by: Sequence[str] = (), metric: str | None = None, mode: str = "max"
) -> list[Group]:
    """Group the runs, and return the groups with their figures, best first.

    To score by `metric`, the runs must have been read with their results.
    """
    with needs_extra("report"):
        from scipy import stats  # type: ignore[import-untyped]

    settings = {key for run in runs for key in run.config}
    for key in by:
        _require("config key", key, settings | {NAME})
    if metric is not None:
        _require("result", metric, {key for run in runs for leg in run.legs for key in leg.results})
    found: dict[str, Group] = {}
    for run in runs:
        config = _configuration(run, by, NAME in settings)
        group = found.setdefault(identity(config), Group(config, []))
        group.members.append(_member(run, metric))
    for group in found.values():
        if scores := group.scores:
            group.mean, group.iqm = float(np.mean(scores)), float(stats.trim_mean(scores, 0.25))
            if len(scores) > 1:
                half = t_quantile(len(scores)) * _deviation(scores) / math.sqrt(len(scores))
                group.low, group.high = group.mean - half, group.mean + half
    sign = -1 if mode == "max" else 1
    groups = sorted(found.values(), key=lambda g: math.inf if g.mean is None else sign * g.mean)
    for group in groups[1:]:
        group.p_value = _welch(groups[0].scores, group.scores)
    return groups


def t_quantile(count: int) -> float:
    """Return how many standard errors the interval of a mean of `count` runs reaches each way."""
    from scipy import stats

    return float(stats.t.ppf((1 + CONFIDENCE) / 2, count - 1))


def is_seed(key: str) -> bool:
    return key.rpartition("/")[2] == "seed"


def identity(value: Any) -> str:
    """Return a text that equal settings share: NaN equals NaN, 1 equals 1.0, and True neither.

    >>> identity({"a": 1.0, "b": [2]}) == identity({"b": [2.0], "a": 1})
    True
    """
    if isinstance(value, dict):
        return repr(sorted((key, identity(part)) for key, part in value.items()))
    if isinstance(value, list):
        return repr([identity(part) for part in value])
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def repeated_seeds(group: Group) -> list[list[Member]]:
    """Return each set of scored runs with one config, seed and all: they are not independent."""
    alike = defaultdict(list)
    for member in group.members:
        config = member.run.config
        if not member.left_out and any(is_seed(k) and v is not None for k, v in config.items()):
            alike[identity(config)].append(member)
    return [members for members in alike.values() if len(members) > 1]


def unfit(summary: dict[str, Any]) -> str | None:
    """Say what keeps a run from standing for its configuration, if anything does."""
    if summary["stopped_for_nan"]:
        return "stopped on NaN"
    if summary["stopped_for_signal"]:
        return "stopped by a signal"
    return None if summary["status"] in ("completed", "stopped") else str(summary["status"])


def _configuration(run: Run, by: Sequence[str], name_is_taken: bool) -> dict[str, Any]:
    if by:
        known = run.config if name_is_taken else {NAME: run.name, **run.config}
        return {key: known[key] for key in by if key in known}
    # With no config, nothing but the name says that two runs are the same experiment.
    if not run.config:
        return {NAME: run.name}
    return {key: value for key, value in run.config.items() if not is_seed(key)}


def _member(run: Run, metric: str | None) -> Member:
    summary = summarise(run)
    if metric is None:
        score = summary["returns"] and summary["returns"]["recent_mean"]
    else:
        values = run.kept("results", 4, metric)[:, 3]
        score = float(values[-1]) if len(values) else None
    problem = None
    if score is None:
        problem = "no episodes" if metric is None else f"no {metric}"
    elif not math.isfinite(score):
        problem = f"a score of {score}"
    return Member(run, summary, score, unfit(summary) or problem)


def _welch(best: list[float], other: list[float]) -> float | None:
    """Return the two-sided p-value, or `None` where there is no spread to judge by."""
    from scipy import stats

    if min(len(best), len(other)) < 2 or not (_deviation(best) or _deviation(other)):
        return None
    figures = [x for one in (best, other) for x in (np.mean(one), _deviation(one), len(one))]
    return float(stats.ttest_ind_from_stats(*figures, equal_var=False).pvalue)


def _deviation(scores: list[float]) -> float:
    return statistics.stdev(scores)  # exactly 0 for equal scores, where NumPy's may not be


def _require(kind: str, name: str, known: set[str]) -> None:
    if name not in known:
        hint = f"the nearest is {nearest(name, known)!r}" if known else "they have none"
        raise TraceError(f"no run has the {kind} {name!r}; {hint}")
