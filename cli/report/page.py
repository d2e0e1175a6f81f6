"""The report's one file: its data, with the scripts and styles beside this module.

A section has its data in `_page`, its place in `report.html` and its function in `sections.js`.
"""

import re
from collections.abc import Iterator
from importlib import resources
from typing import Any

import orjson

from rlbus.cli.problems import problems_of
from rlbus.cli.ranking import Ranking
from rlbus.cli.report import health
from rlbus.cli.report.charts import charts
from rlbus.cli.report.private import scrubbed
from rlbus.cli.report.rollouts import rollouts
from rlbus.cli.summary import change_text, summary_rows
from rlbus.cli.text import duration, setting_text
from rlbus.traces.analysis.comparisons import Group
from rlbus.traces.analysis.configurations import differing_keys
from rlbus.traces.analysis.figures import flatten
from rlbus.traces.analysis.inference import t_quantile
from rlbus.traces.analysis.scores import Member, unfit
from rlbus.utils.extras import needs_extra
from rlbus.utils.text import number

_MARKS = 6000  # of one kind on all the timelines
_VALUES = 10  # in one cell of the config


def render(ranking: Ranking) -> str:
    """Return one page that needs no network."""
    with needs_extra("report"):
        from plotly import offline  # type: ignore[import-untyped]

    launches = (leg.launch or {} for member in ranking.run_labels for leg in member.run.legs)
    hosts = {str(launch.get("host") or "") for launch in launches}
    page = scrubbed(_page(ranking), hosts) | charts(ranking.comparison)
    # With no "<" in it, nothing in the data can end its script element.
    data = orjson.dumps(page).decode().replace("<", "\\u003c")
    parts = {"DATA": data, "PLOTLY": offline.get_plotlyjs()}
    return re.sub(r"@([\w.]+)@", lambda at: parts.get(at[1]) or _read(at[1]), _read("report.html"))


def _read(name: str) -> str:
    return resources.files("rlbus.cli.report").joinpath(name).read_text("utf-8")


def _page(ranking: Ranking) -> dict[str, Any]:
    """Return all but the curves."""
    groups, labels, tasks = ranking.groups, ranking.run_labels, ranking.comparison.tasks
    places = {task.name: place for place, task in enumerate(tasks)}
    by_step = ranking.comparison.unit == "step"
    marks = min(_MARKS // len(labels), 60)
    largest = max(len(group.members) for group in groups)
    return {
        "title": _title(ranking),
        "statuses": health.statuses(labels),
        "facts": list(_facts(groups[0].members[0])) if len(labels) == 1 else [],
        "verdict": ranking.verdict(),
        "notes": list(ranking.notes()),
        "columns": ranking.columns,
        "groups": [
            {"label": label, "cells": ranking.cells(group), "bar": ranking.bar(group)}
            for label, group in zip(ranking.labels, groups, strict=True)
        ],
        "tasks": [{"name": task.name, "step": by_step and task.step} for task in tasks],
        "task_table": ranking.task_table(),
        "runs": [
            {"label": labels[member], "group": index, "task": places[member.task]}
            | _run(member, marks)
            for index, group in enumerate(groups)
            for member in group.members
        ],
        "t_quantiles": [t_quantile(freedom) for freedom in range(1, largest)],
        "rollouts": rollouts(labels),
        "config": _config(groups, labels),
    }


def _title(ranking: Ranking) -> str:
    runs, tasks = len(ranking.run_labels), len(ranking.comparison.tasks)
    title = f"{runs:,} runs of {len(ranking.groups):,} configurations"
    if len(ranking.groups) == 1:
        title = ranking.labels[0] + f", {runs:,} runs" * (runs > 1)
    return title + f" on {tasks:,} tasks" * (tasks > 1)


def _facts(member: Member) -> Iterator[tuple[str, str]]:
    """Yield the figures of a run that has the page to itself, whether or not it has ended."""
    summary = member.summary
    if member.metric is not None and member.score is not None:
        yield member.metric, number(member.score)
    if (returns := summary["returns"]) and returns["recent_mean"] is not None:
        yield f"Mean return, last {summary['recent_episodes']:,}", number(returns["recent_mean"])
    if (evaluations := summary["evaluations"]) and evaluations["last"] is not None:
        yield "Last evaluation", number(evaluations["last"])
    for count in ("steps", "episodes", "iterations"):
        if summary[count]:
            yield count.capitalize(), number(summary[count])
    yield "Duration", duration(summary["duration_s"])
    if rate := summary["steps_per_second"]:
        yield "Steps a second", number(rate)


def _run(member: Member, marks: int) -> dict[str, Any]:
    run, summary = member.run, member.summary
    rows = [("trace", f"{run.trace}, run {run.index}"), *summary_rows(summary)]
    if packages := flatten((summary["provenance"] or {}).get("packages")):
        rows.append(("packages", ", ".join(f"{name} {one}" for name, one in packages.items())))
    return {
        "score": None if member.score is None else number(member.score),
        "left_out": member.left_out,
        # A run that has no score, such as one with results alone, still has curves to average.
        "unfit": bool(unfit(summary)) or (summary["biased_by_resets"] and member.metric is None),
        "status": health.status_of(summary),
        "ending": health.ending_of(summary),
        "health": health.health_of(summary),
        "problems": [problem._asdict() for problem in problems_of(summary)],
        "marks": list(health.marks_of(member, marks)),
        "steps": run.tip.end[0],
        "duration": duration(summary["duration_s"]),
        "rows": rows,
    }


def _config(groups: list[Group], labels: dict[Member, str]) -> list[dict[str, Any]]:
    """Return a row for each key and a cell for each group, with the keys that vary first."""
    configs = {member: member.run.config for member in labels}
    changed = [change["key"] for member in labels for change in member.summary["config_changes"]]
    varied = dict.fromkeys([*differing_keys([*configs.values()]), *changed])
    keys = varied | dict.fromkeys(key for config in configs.values() for key in config)

    def cell(key: str, group: Group) -> Iterator[str]:
        """Yield the values that a group's runs have, and then each change at a resume."""
        own = (configs[member] for member in group.members)
        texts = [*dict.fromkeys(setting_text(c[key]) if key in c else "(not set)" for c in own)]
        more = f" and {len(texts) - _VALUES:,} more" * (len(texts) > _VALUES)
        yield ", ".join(texts[:_VALUES]) + more
        for member in group.members:
            for change in member.summary["config_changes"]:
                if change["key"] == key:
                    yield change_text(change) + f" ({labels[member]})" * (len(group.members) > 1)

    return [
        {"key": key, "differs": key in varied, "cells": [[*cell(key, group)] for group in groups]}
        for key in keys
    ]
