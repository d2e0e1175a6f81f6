"""What happened in a run, as plain data."""

import re
from itertools import pairwise
from typing import Any

import numpy as np

from rlbus.traces.analysis.figures import PHASES
from rlbus.traces.analysis.legs import Leg
from rlbus.traces.analysis.runs import Rows, Run, rows_of

RECENT = 100
"""The number of episodes in the latest mean return."""

_TREND_POINTS = 32
_NAN_STOP = re.compile(r" is (nan|-?inf)$")  # the reason that `StopOnNaN` gives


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
    ending = _ending(final)
    is_stopped = ending["status"] == "stopped"
    first_non_finite = (leg.troubles.first_non_finite for leg in legs)
    return {
        "run": run.name,
        "run_id": run.id,
        **ending,
        "stopped_for_nan": is_stopped and bool(_NAN_STOP.search(ending["reason"] or "")),
        "stopped_for_signal": is_stopped and final.stopped_by_signal,
        "started": legs[0].began,
        "duration_s": duration,
        "steps": steps,
        # A loop that emits its own episodes may not tell the clock.
        "episodes": episodes or len(returns),
        "aborted_episodes": int(run.kept("aborted", 3)[:, 2].sum()),
        "iterations": iterations,
        "steps_per_second": taken / duration if duration and taken else None,
        "returns": _returns(returns),
        "recent_episodes": len(recent(returns)),
        "other_sources": _other_sources(run),
        "evaluations": _evaluations(run.kept("evaluations", 3)),
        "checkpoints": _checkpoints(run),
        "resumes": _resumes(run),
        "undone_steps": taken - _kept_steps(run),
        "handler_failures": _failures(run),
        "errors": _errors(run),
        "kills": _kills(run),
        "first_non_finite": next(filter(None, first_non_finite), None),
        "non_finite": _non_finite(run),
        "config": run.config,
        "config_changes": _config_changes(run),
        "time_s": _times(run, duration),
    }


def recent(returns: Rows) -> Rows:
    """Return the rows of the last `RECENT` episodes, and of any that ended together with them."""
    if len(returns) <= RECENT:
        return returns
    return returns[np.searchsorted(returns[:, 0], returns[-RECENT, 0]) :]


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
        "recent_mean": _mean(recent(rows)[:, 2]),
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
    if first.is_resume and any(first.start):  # what came before is in another file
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
        for (handler, kind), failure in leg.troubles.failures.items():
            first = {
                "handler": handler,
                "event": failure.event,
                "error": f"{kind}: {failure.message}",
                "first_step": int(failure.steps[0]),
                "count": 0,
            }
            found.setdefault((handler, kind), first)["count"] += len(failure.steps)
    return list(found.values())


def _went_on(run: Run, place: int) -> bool:
    return any(leg.initialised or leg.trained for leg in run.legs[place + 1 :])


def _errors(run: Run) -> list[dict[str, Any]]:
    found: dict[tuple[str, ...], dict[str, Any]] = {}
    for place, leg in enumerate(run.legs):
        for key, error in leg.troubles.errors.items():
            entry = found.setdefault(key, {**error, "count": 0, "resumed": False})
            entry["count"] += error["count"]
            entry["handlers"] = list(dict.fromkeys(entry["handlers"] + error["handlers"]))
            if error["fatal"]:
                entry.update(fatal=True, resumed=_went_on(run, place))
    return list(found.values())


def _kills(run: Run) -> list[dict[str, Any]]:
    """List the processes that began the run and never ended it. The last may still be at work."""
    continued = {before for before, leg in pairwise(run.legs) if leg.continues}
    return [
        {"step": leg.end[0], "resumed": _went_on(run, place)}
        for place, leg in enumerate(run.legs)
        if leg.initialised and leg.ending is None and leg not in continued
    ]


def _non_finite(run: Run) -> list[dict[str, Any]]:
    found: dict[tuple[str, ...], dict[str, Any]] = {}
    for leg in run.legs:
        for key, entry in leg.troubles.non_finite.items():
            found.setdefault(key, {**entry, "count": 0})["count"] += entry["count"]
    return list(found.values())


def _config_changes(run: Run) -> list[dict[str, Any]]:
    """`before` or `after` is left out where that config lacked the key."""
    changes = []
    for (_, before), (step, after) in pairwise(run.configs()):
        for key in before | after:
            sides = {"before": before, "after": after}
            values = {side: config[key] for side, config in sides.items() if key in config}
            if len(values) == 1 or not _is_same(before[key], after[key]):
                changes.append({"key": key, "step": step, **values})
    return changes


def _is_same(one: Any, other: Any) -> bool:
    return bool(one == other) or repr(one) == repr(other)  # NaN too, at any depth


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
