"""What happened in a run, as plain data."""

from itertools import pairwise
from typing import Any

import numpy as np

from rlbus.traces.analysis.figures import PHASES
from rlbus.traces.analysis.legs import Leg
from rlbus.traces.analysis.runs import Rows, Run, rows_of

RECENT = 100
"""The number of episodes in the latest mean return."""

_TREND_POINTS = 32


def summarise(run: Run) -> dict[str, Any]:
    """Return the figures of `rlbus summary`. Undone work counts in the times and failures only."""
    legs = run.legs
    # A script that only loads a checkpoint to look at it does not change how the run ended.
    final = next((leg for leg in reversed(legs) if leg.initialised or leg.trained), legs[-1])
    base = (0, 0, 0) if run.root.inherits else run.root.start
    steps, episodes, iterations = (end - zero for end, zero in zip(run.tip.end, base, strict=True))
    returns = run.kept("returns", 3)
    duration = sum(leg.duration for leg in legs)
    taken = sum(leg.end[0] - leg.start[0] for leg in legs)
    return {
        "run": run.name,
        **_ending(final),
        "started": legs[0].began,
        "duration_s": duration,
        "steps": steps,
        # A loop that emits its own episodes may not tell the clock.
        "episodes": episodes or len(returns),
        "iterations": iterations,
        "steps_per_second": taken / duration if duration and taken else None,
        "returns": _returns(returns),
        "other_sources": _other_sources(run),
        "evaluations": _evaluations(run.kept("evaluations", 3)),
        "checkpoints": _checkpoints(run),
        "resumes": _resumes(run),
        "undone_steps": taken - _kept_steps(run),
        "handler_failures": _failures(run),
        "first_non_finite": next((leg.non_finite for leg in legs if leg.non_finite), None),
        "time_s": _times(run, duration),
    }


def _ending(leg: Leg) -> dict[str, Any]:
    if leg.ending is None:
        return {"status": "unfinished", "reason": None}
    reason = leg.ending.get("reason")
    return {"status": str(leg.ending.get("status")), "reason": reason and str(reason)}


def _best(rows: Rows) -> dict[str, Any]:
    if np.isnan(rows[:, 2]).all():
        return {"best": None, "best_step": None}
    _, step, value = rows[np.nanargmax(rows[:, 2])].tolist()
    return {"best": value, "best_step": int(step)}


def _mean(values: Rows) -> float:
    with np.errstate(all="ignore"):  # the mean of both infinities is NaN, and is shown as that
        return float(values.mean())


def _returns(rows: Rows) -> dict[str, Any] | None:
    if not len(rows):
        return None
    values = rows[:, 2]
    return {
        "count": len(values),
        "first": float(values[0]),
        **_best(rows),
        "last": float(values[-1]),
        "recent_mean": _mean(values[-RECENT:]),
        "trend": _trend(rows[:, 1], values),
    }


def _trend(steps: Rows, values: Rows) -> list[float]:
    """Average over equal stretches of steps, or the many short episodes would fill the line."""
    if len(values) <= _TREND_POINTS or steps[0] == steps[-1]:
        parts = np.array_split(values, min(len(values), _TREND_POINTS))
    else:
        bounds = np.linspace(steps[0], steps[-1], _TREND_POINTS + 1)[1:-1]
        parts = np.split(values, np.searchsorted(steps, bounds))
    return [_mean(part) for part in parts if len(part)]


def _other_sources(run: Run) -> dict[str, Any]:
    found = {}
    for source in sorted({source for leg in run.legs for source in leg.other_returns}):
        rows = run.kept("other_returns", 3, source)
        if len(rows):
            found[source] = {"episodes": len(rows), "mean_return": _mean(rows[:, 2])}
    return found


def _evaluations(rows: Rows) -> dict[str, Any] | None:
    if not len(rows):
        return None
    best = _best(rows)
    last = None if best["best"] is None else float(rows[-1, 2])
    return {"count": len(rows), **best, "last": last}


def _checkpoints(run: Run) -> dict[str, Any] | None:
    paths = [path for leg in run.legs for path in leg.checkpoint_paths]
    steps = [int(leg.checkpoints[-3]) for leg in run.legs if leg.checkpoints]
    return {"count": len(paths), "last_path": paths[-1], "last_step": steps[-1]} if paths else None


def _resumes(run: Run) -> list[dict[str, Any]]:
    first = run.legs[0]
    pairs: list[tuple[Leg | None, Leg]] = [*pairwise(run.legs)]
    if first.inherits and any(first.start):  # what came before is in another file
        pairs.insert(0, (None, first))
    return [
        {
            "step": leg.start[0],
            "path": leg.restored_from and str(leg.restored_from),
            "after": before and ("running" if leg.continues else _ending(before)["status"]),
            "after_step": before and before.end[0],
        }
        for before, leg in pairs
    ]


def _kept_steps(run: Run) -> int:
    """Count the steps in this trace that lead to the tip."""
    leg = run.tip
    steps = leg.end[0] - leg.start[0]
    while leg in run.parents:
        child, leg = leg, run.parents[leg][0]
        steps += min(child.start[0], leg.end[0]) - leg.start[0]
    return steps


def _failures(run: Run) -> list[dict[str, Any]]:
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for leg in run.legs:
        for (handler, kind), failure in leg.failures.items():
            first = {
                "handler": handler,
                "event": failure.event,
                "error": f"{kind}: {failure.message}",
                "first_step": int(failure.steps[0]),
                "count": 0,
            }
            found.setdefault((handler, kind), first)["count"] += len(failure.steps)
    return list(found.values())


def _times(run: Run, duration: float) -> dict[str, float | None]:
    """A phase with no whole span in the trace is `None`: unknown, which is not zero."""
    spans = {
        phase: np.concatenate([rows_of(leg.spans.get(phase), 2) for leg in run.legs])
        for phase in PHASES
    }
    times = {phase: _covered(rows) if len(rows) else None for phase, rows in spans.items()}
    return {**times, "other": max(duration - _covered(np.concatenate([*spans.values()])), 0.0)}


def _covered(spans: Rows) -> float:
    """Return the time within any span, so that runners at work together count once."""
    starts, ends = np.sort(spans[:, 0]), np.sort(spans[:, 1])
    starts[1:] = np.maximum(starts[1:], ends[:-1])
    return float((ends - starts).sum())
