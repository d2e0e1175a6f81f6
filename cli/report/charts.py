"""The curves of the report's charts: each run's own, and the same on its configuration's grid."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rlbus.traces.analysis.comparisons import Comparison
from rlbus.traces.analysis.curves import common_grid, on_grid, thin
from rlbus.traces.analysis.runs import Rows, Run
from rlbus.traces.analysis.scores import RETURN_KEYS

MAX_CHARTS = 500
MAX_CURVES = 100_000
"""Of all the runs' results together."""

_POINTS = 100_000  # in all the curves together, unless that leaves each fewer than `_FEWEST`
_FEWEST, _MOST = 30, 1500
_WIDE = 4  # a return curve is drawn wide, so it gets several times a small chart's points
_GRID = 300
_SPIKY_CURVES = 10_000  # past this many, a small chart has only the grid's values
_DIGITS = 7

Curve = tuple[Rows, Rows]
Read = Callable[[Run], Curve]
Cells = dict[tuple[int, int], dict[int, Run]]
"""For each task and configuration, its runs by their place in the page."""


def charts(comparison: Comparison) -> dict[str, Any]:
    """Return the page's `returns` and `results` charts, and how far each kind of axis reaches."""
    cells = _cells(comparison)
    runs = [run for cell in cells.values() for run in cell.values()]
    keys = list(dict.fromkeys(key for run in runs for leg in run.legs for key in leg.results))
    charted = keys[: min(MAX_CHARTS, MAX_CURVES // len(runs))]
    curves = len(runs) * (len(charted) + 2 * _WIDE)
    points = min(max(_POINTS // curves, _FEWEST), _MOST)
    # A loop may never count its steps, and its curves would be one vertical line.
    unit = "step" if all(run.tip.end[0] for run in runs if run.tip.trained) else "iteration"
    has_episodes = any(leg.returns for run in runs for leg in run.legs)
    of_returns = "episode" if unit != "step" and has_episodes else unit
    leading: list[tuple[str, str, Read]] = [
        ("Episode return", of_returns, partial(_returns, unit=of_returns)),
        ("Evaluation return", of_returns, partial(_evaluations, unit=of_returns)),
    ]
    if (metric := comparison.scoring.metric) is not None:
        leading.insert(0, (metric, unit, partial(_results, key=metric, unit=unit)))
    wide = [_chart(*chart, cells, _WIDE * points, spikes=True) for chart in leading]
    spikes = curves <= _SPIKY_CURVES
    small = [
        _chart(key, unit, partial(_results, key=key, unit=unit), cells, points, spikes=spikes)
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
        "unit": unit,
        "spans": spans,
    }


def _cells(comparison: Comparison) -> Cells:
    tasks = {task.name: index for index, task in enumerate(comparison.tasks)}
    members = [(g, member) for g, group in enumerate(comparison.groups) for member in group.members]
    cells: Cells = defaultdict(dict)
    for place, (group, member) in enumerate(members):
        cells[tasks[member.task], group][place] = member.run
    return cells


def _returns(run: Run, unit: str) -> Curve:
    rows = run.kept("returns", 3)
    if not len(rows) and unit != "episode":
        return _results(run, RETURN_KEYS[0], unit)
    x = rows[:, 1] - run.base[0] if unit == "step" else np.arange(1.0, len(rows) + 1)
    return x, rows[:, 2]


def _evaluations(run: Run, unit: str) -> Curve:
    rows = run.kept("evaluations", 3)
    rows = rows[~np.isnan(rows[:, 2])]
    if not len(rows) and unit != "episode":
        return _results(run, RETURN_KEYS[1], unit)
    if unit == "step":
        return rows[:, 1] - run.base[0], rows[:, 2]
    counted = run.kept("returns" if unit == "episode" else "iterations", 3)
    return np.searchsorted(counted[:, 0], rows[:, 0]).astype(float), rows[:, 2]


def _results(run: Run, key: str, unit: str) -> Curve:
    rows = run.kept("results", 4, key)
    return rows[:, 1] - run.base[0] if unit == "step" else rows[:, 2] - run.base[2], rows[:, 3]


def _chart(
    key: str, unit: str, read: Read, cells: Cells, points: int, *, spikes: bool
) -> dict[str, Any]:
    parts = []
    for (task, group), runs in cells.items():
        curves = {place: curve for place, run in runs.items() if len((curve := read(run))[0])}
        if not curves:
            continue
        grid = common_grid([x for x, _ in curves.values()], min(points, _GRID))
        series = [
            {"run": place, **_series(*curve, grid, points if spikes else 0)}
            for place, curve in curves.items()
        ]
        gaps = sum(int((~np.isfinite(y)).sum()) for _, y in curves.values())
        parts.append(
            {"task": task, "group": group, "grid": _short(grid), "series": series, "gaps": gaps}
        )
    return {"key": key, "unit": unit, "groups": parts}


def _series(x: Rows, y: Rows, grid: Rows, points: int) -> dict[str, Any]:
    """NaN and infinity become null in the page, which is drawn as a gap.

    `raw` holds the run's own points. It is true if they are those of the grid, and false if the
    page has no room for them.
    """
    if np.array_equal(x, grid):
        return {"start": 0, "y": _short(y), "raw": True}
    start, values = on_grid(x, y, grid)
    if not points and len(values):
        return {"start": start, "y": _short(values), "raw": False}
    chosen = thin(y, points or _FEWEST)
    raw = {"x": x[chosen].astype(np.int64).tolist(), "y": _short(y[chosen])}
    return {"start": start, "y": _short(values), "raw": raw}


def _short(values: Rows) -> Any:
    """Round to more digits than the page shows, which halves its size. The whole part stays.

    >>> _short(np.array([1 / 3, 123456789.25, 0, -np.inf]))
    [0.3333333, 123456789.0, 0.0, -inf]
    """
    with np.errstate(all="ignore"):
        scale = 10 ** np.clip(_DIGITS - np.ceil(np.log10(np.abs(values))), 0, 300)
        return (np.round(values * scale) / scale).tolist()
