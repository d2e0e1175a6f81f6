"""Each run's score, taken at a step that makes the runs of a task comparable."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from attrs import define, frozen

from rlbus.traces.analysis.configurations import require
from rlbus.traces.analysis.runs import Rows, Run
from rlbus.traces.analysis.summary import RECENT, biased_by_resets, recent, summarise
from rlbus.traces.format.reading import TraceError

SCORES = ("final", "best", "mean")
RETURN_KEYS = ("episode_return_mean", "evaluation/episode_return_mean")
"""The results that score a run with no episodes, in the order in which they are tried."""

_SLACK = 0.02


@frozen
class Scoring:
    """The options of `rlbus compare`. `normalize` maps a task to its low and its high."""

    by: Sequence[str] = ()
    metric: str | None = None
    mode: str = "max"
    at: int | Literal["end"] | None = None
    score: str = "final"
    task: str | None = None
    normalize: Mapping[str, tuple[float, float]] | None = None

    @property
    def keys(self) -> tuple[str, ...]:
        """The results that runs must be read with."""
        return RETURN_KEYS if self.metric is None else (self.metric,)


@define(eq=False)
class Member:
    """A run in a comparison. `left_out` says why its score is in no figure, if it is not."""

    run: Run
    summary: dict[str, Any]
    task: str
    metric: str | None
    """The result that scores it, or `None` if its episodes do."""
    rows: Rows
    """The line, the step and the value of each of those."""
    end: int
    step: int = 0
    """Where it was scored."""
    age: int = 0
    """How many steps before that its last value was."""
    score: float | None = None
    left_out: str | None = None
    broke: bool = False
    """Whether it is left out for a fault of its configuration, which a kill or a signal is not."""


def scored(runs: Sequence[Run], tasks: Sequence[str], scoring: Scoring) -> tuple[list[Member], str]:
    """Score the runs, and say what their steps count: a loop may have counted no steps."""
    if scoring.metric is not None:
        _check_metric(runs, scoring.metric)
    members = [_member(run, task, scoring) for run, task in zip(runs, tasks, strict=True)]
    _leave_out_copies(members)
    unit = "step"
    if not all(member.end for member in members if not member.left_out):
        unit = "result" if any(member.metric for member in members) else "episode"
        for member in members:
            member.step = member.end = len(member.rows)
            member.rows[:, 1] = np.arange(1, member.end + 1)
    if scoring.at != "end":
        for task in counted(members).values():
            step = min(member.end for member in task) if scoring.at is None else scoring.at
            for member in task:
                _score_at(member, step, unit, scoring)
    return members, unit


def counted(members: Iterable[Member]) -> dict[str, list[Member]]:
    """Return the runs whose scores count, by task."""
    found = defaultdict(list)
    for member in members:
        if not member.left_out:
            found[member.task].append(member)
    return dict(sorted(found.items()))


def running(member: Member) -> tuple[Rows, Rows]:
    """Return the steps at which a run's final score changed, and what it then was."""
    lines, steps, values = member.rows.T
    if member.metric is not None or not len(values):
        return steps, values
    ends = np.flatnonzero(np.diff(lines, append=math.inf)) + 1
    starts = np.searchsorted(lines, lines[np.maximum(ends - RECENT, 0)])
    with np.errstate(all="ignore"):
        sums = np.append(0, values.cumsum())
        return steps[ends - 1], (sums[ends] - sums[starts]) / (ends - starts)


def unfit(summary: dict[str, Any]) -> str | None:
    """Say what keeps a run from standing for its configuration, if anything does."""
    if summary["disordered_line"]:
        return "lines repeated or mixed"
    if summary["stopped_for_nan"]:
        return "stopped on NaN"
    if summary["stopped_for_signal"]:
        return "stopped by a signal"
    return None if summary["status"] in ("completed", "stopped") else str(summary["status"])


def _leave_out_copies(members: list[Member]) -> None:
    """A backup of a trace is no further seed."""
    firsts: dict[tuple[Any, ...], Member] = {}
    for member in members:
        run = member.run
        if run.id is not None and not member.left_out:
            first = firsts.setdefault((run.id, run.name, repr(run.config)), member)
            if first is not member and np.array_equal(first.rows[:, 1:], member.rows[:, 1:]):
                member.left_out = "a copy of another"


def _check_metric(runs: Sequence[Run], metric: str) -> None:
    keys = [pair for run in runs for leg in run.legs for pair in leg.result_keys.items()]
    numbers = {key for key, is_number in keys if is_number}
    # A large array is recorded as its shape and range.
    if metric not in numbers and {metric, f"{metric}/shape"} & {key for key, _ in keys}:
        raise TraceError(
            f"the result {metric!r} is not one number, so it cannot score a run; "
            "report its mean, or record each seed as a run of its own"
        )
    require("result", metric, numbers)


def _member(run: Run, task: str, scoring: Scoring) -> Member:
    """Score a run at its own end."""
    summary = summarise(run)
    metric, rows = _values(run, scoring)
    rows[:, 1] -= run.base[0]
    member = Member(run, summary, task, metric, rows, summary["steps"], step=summary["steps"])
    member.left_out = unfit(summary)
    member.broke = summary["stopped_for_nan"] or summary["status"] == "failed"
    if len(rows):
        _score(member, rows, scoring)
    elif not member.left_out:
        member.left_out = f"no {scoring.metric or 'episodes'}"
    return member


def _values(run: Run, scoring: Scoring) -> tuple[str | None, Rows]:
    if scoring.metric is None and len(returns := run.kept("returns", 3)):
        return None, returns.copy()
    for key in scoring.keys:
        if len(rows := run.kept("results", 4, key)[:, [0, 1, 3]]):
            # A mean is NaN until there is something to average.
            return key, rows[np.isnan(rows[:, 2]).argmin() :]
    return scoring.metric, np.empty((0, 3))


def _score_at(member: Member, step: int, unit: str, scoring: Scoring) -> None:
    steps = member.rows[:, 1]
    count = int(np.searchsorted(steps, step, "right"))
    if scoring.at is None and member.metric is not None and count < len(steps):
        # Runs with one budget end a little apart, and each must keep its closing evaluation.
        late, early = steps[count] - step, step - steps[count - 1] if count else math.inf
        if late < min(early, _SLACK * step):
            count = int(np.searchsorted(steps, steps[count], "right"))
    if member.end < step:
        member.left_out = f"ended before {unit} {step:,}"
        member.broke = member.summary["stopped_for_pruning"]  # it was dropped for its score
        return
    member.step = step
    if count:
        _score(member, member.rows[:count], scoring)
    else:
        member.score, member.left_out = None, f"no score yet at {unit} {step:,}"


def _score(member: Member, rows: Rows, scoring: Scoring) -> None:
    values = rows[:, 2]
    with np.errstate(all="ignore"):
        if scoring.score == "mean":
            score = values.mean()
        elif scoring.score == "final":
            score = recent(rows)[:, 2].mean() if member.metric is None else values[-1]
        else:
            if member.metric is None:  # the first few episodes alone could be the best by luck
                steps, means = running(member)
                values = means[(steps >= rows[:RECENT][-1, 1]) & (steps <= rows[-1, 1])]
            score = values.max() if scoring.mode == "max" else values.min()
    member.score, member.age = float(score), max(member.step - int(rows[-1, 1]), 0)
    if not math.isfinite(score):
        member.left_out, member.broke = member.left_out or f"a score of {score}", True
    elif not member.metric and biased_by_resets(member.run, rows, member.run.base[0] + member.step):
        member.score, member.left_out = None, member.left_out or "resets cut its long episodes"
