"""What happened in a run, as plain data."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from rlbus.traces.analysis.figures import PHASES
from rlbus.traces.analysis.legs import Leg
from rlbus.traces.analysis.problems import problems
from rlbus.traces.analysis.runs import Rows, Run, rows_of
from rlbus.traces.live import ALIVE, live_state
from rlbus.utils.windows import are_aborts_routine

RECENT = 100
"""The number of episodes in the latest mean return."""

_TREND_POINTS = 32


def summarise(run: Run) -> dict[str, Any]:
    """Return the figures of `rlbus summary`. Undone work counts in the times and failures only."""
    legs, final = run.legs, run.final
    steps, episodes, iterations = np.subtract(run.tip.end, run.base).tolist()
    returns = run.kept("returns", 3)
    is_biased = biased_by_resets(run, returns)
    duration = sum(leg.duration for leg in legs)
    taken = sum(leg.end[0] - leg.start[0] for leg in legs)
    state, idle = _state(run, final)
    return {
        "run": run.name,
        "run_id": run.id,
        "status": final.status,
        "state": state,
        "idle_seconds": idle,
        "reason": final.reason,
        "stops": final.stops,
        # The figures are the tip's, even if a later launch began and trained nothing.
        "stopped_for_nan": final.diverged or run.tip.diverged,
        "stopped_for_signal": final.cut_short_by("signal"),
        "stopped_for_pruning": final.cut_short_by("pruned"),
        "started": legs[0].began,
        "duration_s": duration,
        "steps": steps,
        # A loop that emits its own episodes may not tell the clock.
        "episodes": episodes or len(returns),
        "aborted_episodes": int(run.kept("aborted", 3)[:, 2].sum()),
        "iterations": iterations,
        "steps_per_second": taken / duration if duration and taken else None,
        "returns": _returns(returns, is_biased),
        "biased_by_resets": is_biased,
        "recent_episodes": len(recent(returns)),
        "other_sources": _other_sources(run),
        "evaluations": _evaluations(run.kept("evaluations", 3)),
        "checkpoints": _checkpoints(run),
        "resumes": _resumes(run),
        "undone_steps": taken - _kept_steps(run),
        **problems(run, is_alive=state in ALIVE),
        "provenance": next((leg.launch for leg in reversed(legs) if leg.launch), None),
        "config": run.config,
        "config_changes": _config_changes(run),
        "time_s": _times(run, duration),
    }


def recent(returns: Rows) -> Rows:
    """Return the rows of the last `RECENT` episodes, and of any that ended together with them."""
    if len(returns) <= RECENT:
        return returns
    return returns[np.searchsorted(returns[:, 0], returns[-RECENT, 0]) :]


def biased_by_resets(run: Run, returns: Rows, until: float = math.inf) -> bool:
    """Tell whether resets kept cutting episodes short among the last of these, up to a step.

    Only the short episodes then have a return, so their mean is not the policy's.
    """
    since = returns[-RECENT, 0] if len(returns) >= RECENT else 0
    cuts = run.kept("cuts", 3)
    counts = cuts[(cuts[:, 0] > since) & (cuts[:, 1] <= until), 2]
    return are_aborts_routine(len(counts), float(counts.sum()), min(len(returns), RECENT))


def result_figures(run: Run) -> dict[str, dict[str, Any]]:
    """Return each result's first, last and extreme values, of a run read with its results."""
    figures: dict[str, dict[str, Any]] = {}
    for key in dict.fromkeys(key for leg in run.legs for key in leg.results):
        rows = run.kept("results", 4, key)
        if not len(rows):
            continue
        figures[key] = {"count": len(rows), "first": float(rows[0, 3]), "last": float(rows[-1, 3])}
        known = rows[~np.isnan(rows[:, 3])]
        for name, find in (("min", np.argmin), ("max", np.argmax)):
            row = known[find(known[:, 3])].tolist() if len(known) else None
            figures[key] |= {name: row and row[3], f"{name}_step": row and int(row[1])}
    return figures


def _state(run: Run, final: Leg) -> tuple[str, float | None]:
    """Return how it ended, or else whether it is at work and for how long it has been silent."""
    if final.ending is None and not run.is_latest and final.initialised:
        return "dead", None  # another has written to its trace since
    if final.ending is None and run.is_latest and (live := live_state(run.reader.name, final.id)):
        return live.state, live.idle_seconds
    return final.status, None


def _best(rows: Rows) -> dict[str, Any]:
    if np.isnan(rows[:, 2]).all():
        return {"best": None, "best_step": None}
    _, step, value = rows[np.nanargmax(rows[:, 2])].tolist()
    return {"best": value, "best_step": int(step)}


def _mean(values: Rows) -> float:
    with np.errstate(all="ignore"):  # the mean of both infinities is NaN, and is shown as that
        return float(values.mean())


def _returns(rows: Rows, is_biased: bool) -> dict[str, Any] | None:
    if not len(rows):
        return None
    values = rows[:, 2]
    return {
        "count": len(values),
        "first": float(values[0]),
        **_best(rows),
        "last": float(values[-1]),
        "recent_mean": None if is_biased else _mean(recent(rows)[:, 2]),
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
            "after": before and ("running" if leg.continues else before.status),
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
