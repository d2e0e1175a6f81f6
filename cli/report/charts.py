"""The curves of the report's charts: each run's own, and the same on its configuration's grid."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rlbus.traces.analysis.comparisons import Group
from rlbus.traces.analysis.curves import common_grid, on_grid, thin
from rlbus.traces.analysis.runs import Rows, Run

MAX_CHARTS = 500

_POINTS = 100_000  # in all the runs' curves together, and as many again on the grids: about 4 MB
_WIDE = 4  # a return curve is drawn wide, so it gets several times a small chart's points
_GRID = 300

Curve = tuple[Rows, Rows]


def charts(groups: list[Group]) -> dict[str, Any]:
    """Return the page's `returns` and `results` charts, and how far each kind of axis reaches."""
    runs = [member.run for group in groups for member in group.members]
    keys = list(dict.fromkeys(key for run in runs for leg in run.legs for key in leg.results))
    charted = keys[:MAX_CHARTS]
    points = min(max(_POINTS // (len(runs) * (len(charted) + 2 * _WIDE)), 5), 1500)
    # A loop may never count its steps, and its curves would be one vertical line.
    by_step = all(run.tip.end[0] for run in runs if run.tip.trained)
    episodes, results = ("step", "step") if by_step else ("episode", "iteration")
    wide = [
        _chart(key, episodes, groups, partial(read, by_step=by_step), _WIDE * points)
        for key, read in (("Episode return", _returns), ("Evaluation return", _evaluations))
    ]
    small = [
        _chart(key, results, groups, partial(_results, key=key, by_step=by_step), points)
        for key in charted
    ]
    spans = {"step": float(max(leg.end[0] for run in runs for leg in run.legs))}
    for chart in wide + small:
        ends = [part["grid"][-1] for part in chart["groups"]]
        spans[chart["unit"]] = max([spans.get(chart["unit"], 0.0), *ends])
    return {
        "returns": [chart for chart in wide if chart["groups"]],
        "results": [chart for chart in small if chart["groups"]],
        "uncharted": len(keys) - len(charted),
        "unit": results,
        "spans": spans,
    }


def _returns(run: Run, by_step: bool) -> Curve:
    rows = run.kept("returns", 3)
    return rows[:, 1] if by_step else np.arange(1.0, len(rows) + 1), rows[:, 2]


def _evaluations(run: Run, by_step: bool) -> Curve:
    rows = run.kept("evaluations", 3)
    rows = rows[~np.isnan(rows[:, 2])]
    if by_step:
        return rows[:, 1], rows[:, 2]
    return np.searchsorted(run.kept("returns", 3)[:, 0], rows[:, 0]).astype(float), rows[:, 2]


def _results(run: Run, key: str, by_step: bool) -> Curve:
    rows = run.kept("results", 4, key)
    return rows[:, 1 if by_step else 2], rows[:, 3]


def _chart(
    key: str, unit: str, groups: list[Group], read: Callable[[Run], Curve], points: int
) -> dict[str, Any]:
    parts, non_finite, first = [], 0, 0
    for index, group in enumerate(groups):
        curves = {first + place: read(member.run) for place, member in enumerate(group.members)}
        curves = {run: curve for run, curve in curves.items() if len(curve[0])}
        first += len(group.members)
        if curves:
            grid = common_grid([x for x, _ in curves.values()], min(points, _GRID))
            series = [_series(run, *curve, grid, points) for run, curve in curves.items()]
            parts.append({"group": index, "grid": grid.tolist(), "series": series})
            non_finite += sum(int((~np.isfinite(y)).sum()) for _, y in curves.values())
    return {"key": key, "unit": unit, "non_finite": non_finite, "groups": parts}


def _series(run: int, x: Rows, y: Rows, grid: Rows, points: int) -> dict[str, Any]:
    """NaN and infinity become null in the page, which is drawn as a gap."""
    start, values = on_grid(x, y, grid)
    chosen = thin(y, points)
    raw = {"x": x[chosen].astype(np.int64).tolist(), "y": y[chosen].tolist()}
    return {"run": run, "start": start, "y": values.tolist(), "raw": raw}
