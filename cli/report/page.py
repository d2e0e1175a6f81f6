"""The report's one file: its data, with the scripts and styles beside this module."""

import re
from collections.abc import Iterator
from importlib import resources
from typing import Any

import orjson

from rlbus.cli.ranking import COLUMNS, Ranking, differing_keys
from rlbus.cli.report import health
from rlbus.cli.report.charts import charts
from rlbus.cli.text import change_text, setting_text, summary_rows
from rlbus.traces.analysis.comparisons import Group, Member, t_quantile
from rlbus.utils.extras import needs_extra


def render(ranking: Ranking) -> str:
    """Return one page that needs no network."""
    with needs_extra("report"):
        from plotly import offline  # type: ignore[import-untyped]

    # With no "<" in it, nothing in the data can end its script element.
    data = orjson.dumps(_page(ranking)).decode().replace("<", "\\u003c")
    parts = {"DATA": data, "PLOTLY": offline.get_plotlyjs()}
    return re.sub(r"@([\w.]+)@", lambda at: parts.get(at[1]) or _read(at[1]), _read("report.html"))


def _read(name: str) -> str:
    return resources.files("rlbus.cli.report").joinpath(name).read_text("utf-8")


def _page(ranking: Ranking) -> dict[str, Any]:
    groups, labels = ranking.groups, ranking.run_labels
    title = f"{len(labels)} runs of {len(groups)} configurations"
    if len(groups) == 1:
        title = ranking.labels[0] + (f", {len(labels)} runs" if len(labels) > 1 else "")
    largest = max(len(group.scores) for group in groups)
    return {
        "title": title,
        "statuses": health.statuses(labels),
        "verdict": ranking.verdict(),
        "notes": list(ranking.notes()),
        "columns": COLUMNS,
        "groups": [
            {"label": label, "cells": ranking.cells(group)}
            | {"low": group.low, "mean": group.mean, "high": group.high}
            for label, group in zip(ranking.labels, groups, strict=True)
        ],
        "runs": [
            _run(member, labels[member], index)
            for index, group in enumerate(groups)
            for member in group.members
        ],
        "t_quantiles": [t_quantile(count) for count in range(2, largest + 1)],
        "config": _config(groups, labels),
        **charts(groups),
    }


def _run(member: Member, label: str, group: int) -> dict[str, Any]:
    run, summary = member.run, member.summary
    return {
        "label": label,
        "group": group,
        "left_out": member.left_out,
        "status": health.status_of(summary),
        "ending": health.ending_of(summary),
        "health": health.health_of(summary),
        "problems": health.problems_of(summary),
        "marks": list(health.marks_of(member)),
        "steps": run.tip.end[0],
        "rows": [("trace", f"{run.trace}, run {run.index}"), *summary_rows(summary)],
    }


def _config(groups: list[Group], labels: dict[Member, str]) -> list[dict[str, Any]]:
    """Return a row for each key and a cell for each group, with the keys that vary first."""
    configs = [member.run.config for member in labels]
    changed = [change["key"] for member in labels for change in member.summary["config_changes"]]
    varied = [*differing_keys(configs), *changed]
    keys = dict.fromkeys([*varied, *(key for config in configs for key in config)])
    return [
        {"key": key, "differs": key in varied, "cells": [[*_cell(key, g, labels)] for g in groups]}
        for key in keys
    ]


def _cell(key: str, group: Group, labels: dict[Member, str]) -> Iterator[str]:
    """Yield the values that a group's runs have, and then each change at a resume."""
    configs = (member.run.config for member in group.members)
    texts = (setting_text(config[key]) if key in config else "(not set)" for config in configs)
    yield ", ".join(dict.fromkeys(texts))
    for member in group.members:
        for change in member.summary["config_changes"]:
            if change["key"] == key:
                yield change_text(change) + (f" ({labels[member]})" * (len(group.members) > 1))
