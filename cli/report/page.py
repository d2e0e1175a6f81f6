"""The data of the report's page, which `report.html` draws."""

import re
from collections import Counter
from importlib import resources
from pathlib import PurePath
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from rlbus.cli.text import resume_text, summary_rows
from rlbus.traces.analysis.curves import thin, trailing_mean
from rlbus.traces.analysis.figures import flatten
from rlbus.traces.analysis.runs import Rows, Run, rows_of
from rlbus.traces.analysis.summary import summarise

MAX_CHARTS = 500
MAX_RUNS = 100

_POINTS = 100_000  # in all the curves together: about 3 MB
_WINDOWS = (10, 100, 1000)
_TEXT = 500


def render(runs: list[tuple[str, Run]]) -> str:
    """Return one page that needs no network. Each run comes after the name of its file."""
    from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

    # With no "<" in it, nothing in the data can end its script element.
    data = orjson.dumps(_page(runs)).decode().replace("<", "\\u003c")
    parts = {"DATA": data, "PLOTLY": get_plotlyjs()}
    page = resources.files("rlbus.cli.report").joinpath("report.html").read_text("utf-8")
    return re.sub(r"@(DATA|PLOTLY)@", lambda match: parts[match[1]], page)


def _page(named: list[tuple[str, Run]]) -> dict[str, Any]:
    runs = [run for _, run in named]
    keys = list(dict.fromkeys(key for run in runs for leg in run.legs for key in leg.results))
    charted = keys[:MAX_CHARTS]
    # A return curve is drawn wide, so it gets several times a small chart's points.
    share = _POINTS // (len(runs) * (len(charted) + 3 * (len(_WINDOWS) + 4)))
    points = min(max(share, 5), 1500)
    # A loop may never count its steps, and its curves would be one vertical line.
    by_step = all(run.tip.end[0] for run in runs if run.tip.trained)
    return {
        "axes": ["step", "step"] if by_step else ["episode", "iteration"],
        "windows": _WINDOWS,
        "keys": charted,
        "uncharted": len(keys) - len(charted),
        "runs": [
            _run(label, file, run, charted, points, by_step)
            for label, (file, run) in zip(_labels(named), named, strict=True)
        ],
    }


def _labels(named: list[tuple[str, Run]]) -> list[str]:
    """Tell runs of one name apart by what differs in their paths, or else by a number."""
    labels = [run.name or file for file, run in named]
    paths = [PurePath(file).parts for file, _ in named]
    shared = set(paths[0]).intersection(*paths)
    counts = Counter(labels)
    for index, parts in enumerate(paths):
        own = "/".join(part for part in parts if part not in shared)
        if counts[labels[index]] > 1 and own:
            labels[index] += f" ({own})"
    counts = Counter(labels)
    return [f"{text} #{i}" if counts[text] > 1 else text for i, text in enumerate(labels)]


def _run(
    label: str, file: str, run: Run, keys: list[str], points: int, by_step: bool
) -> dict[str, Any]:
    summary = summarise(run)
    returns = run.kept("returns", 3)
    x = returns[:, 1] if by_step else np.arange(1.0, len(returns) + 1)
    tests = run.kept("evaluations", 3)
    tests = tests[~np.isnan(tests[:, 2])]
    tested_at = tests[:, 1] if by_step else np.searchsorted(returns[:, 0], tests[:, 0])
    results = {}
    for key in keys:
        rows = run.kept("results", 4, key)
        if len(rows):
            results[key] = _curve(rows[:, 1 if by_step else 2], rows[:, 3], points)
    config = next((leg.config for leg in reversed(run.legs) if leg.config is not None), None)
    settings = flatten(config if isinstance(config, dict | None) else {"config": config})
    return {
        "label": label[:_TEXT],
        "file": file,
        "status": summary["status"],
        "rows": [(name, text[:_TEXT]) for name, text in summary_rows(summary, charted=True)],
        "episodes": len(returns),
        "steps": run.tip.end[0],
        "returns": _curve(x, returns[:, 2], 3 * points),
        "smoothed": {
            str(window): _curve(x, trailing_mean(returns[:, 2], window), 3 * points)
            for window in _WINDOWS
        },
        "evaluations": _curve(tested_at, tests[:, 2], points),
        "results": [results.get(key) for key in keys],
        "times": summary["time_s"],
        "marks": _marks(run, summary, points),
        "config": [(key, _setting(value)) for key, value in settings.items()],
    }


def _setting(value: Any) -> str:
    text = value if isinstance(value, str) else orjson.dumps(value).decode()
    return text if len(text) <= _TEXT else f"{text[:_TEXT]}…"


def _curve(x: NDArray[Any], y: Rows, points: int) -> dict[str, Any]:
    chosen = thin(y, points)
    return {
        "x": [int(value) for value in x[chosen].tolist()],
        "y": y[chosen].tolist(),  # NaN and infinity become null, which is drawn as a gap
        "non_finite": int((~np.isfinite(y)).sum()),
    }


def _marks(run: Run, summary: dict[str, Any], points: int) -> dict[str, list[tuple[int, str]]]:
    """Return the timeline's steps and texts by kind, spread evenly if they are too many."""
    marks: dict[str, list[tuple[int, str]]] = {"checkpoint": [], "failure": [], "resume": []}
    for leg in run.legs:
        steps = rows_of(leg.checkpoints, 4)[:, 1]
        for place in _spread(len(steps), points):
            marks["checkpoint"].append((int(steps[place]), leg.checkpoint_paths[place]))
        for (handler, kind), failure in leg.failures.items():
            for place in _spread(len(failure.steps), points):
                marks["failure"].append((int(failure.steps[place]), f"{handler}: {kind}"))
        if leg.ending is not None and leg.ending.get("status") == "failed":
            marks["failure"].append((leg.end[0], f"the run failed: {leg.ending.get('reason')}"))
    marks["resume"] = [(resume["step"], resume_text(resume)) for resume in summary["resumes"]]
    return {
        kind: [(found[i][0], found[i][1][:120]) for i in _spread(len(found), max(points // 3, 10))]
        for kind, found in marks.items()
    }


def _spread(size: int, limit: int) -> list[int]:
    places: list[int] = np.linspace(0, size - 1, min(size, limit)).round().astype(int).tolist()
    return places
