"""What the report says went wrong: how each run ended, its problems, and its timeline's marks."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlbus.cli.text import error_text, non_finite_text, resume_text
from rlbus.traces.analysis.comparisons import Member, unfit
from rlbus.traces.analysis.runs import rows_of

_NAMED = 4  # runs whose reason stands at the top of the page
_MARKS = 60  # of one kind on one run's timeline

Mark = tuple[str, int, str]


def status_of(summary: dict[str, Any]) -> str:
    return unfit(summary) or str(summary["status"])


def ending_of(summary: dict[str, Any]) -> str:
    if summary["status"] == "unfinished":
        return "unfinished: killed, or still running"
    return ": ".join(filter(None, (status_of(summary), summary["reason"])))


def health_of(summary: dict[str, Any]) -> str:
    """Return the colour of a run's status: good, doubtful or bad."""
    if summary["status"] == "failed" or summary["stopped_for_nan"]:
        return "bad"
    return "doubtful" if unfit(summary) or summary["errors"] or summary["non_finite"] else "good"


def statuses(labels: dict[Member, str]) -> list[tuple[str, str]]:
    """Return the texts and colours at the top of the page: the worst runs, then counts."""
    if len(labels) == 1:
        (summary,) = (member.summary for member in labels)
        return [(ending_of(summary), health_of(summary))]
    unwell = [member for member in labels if unfit(member.summary)]
    named = sorted(unwell, key=lambda member: health_of(member.summary))[:_NAMED]
    found = [(f"{labels[m]}: {ending_of(m.summary)}", health_of(m.summary)) for m in named]
    counts = Counter(_counted_as(m.summary) for m in labels if m not in named)
    return found + [(f"{count} {text}", health) for (text, health), count in counts.items()]


def problems_of(summary: dict[str, Any]) -> list[tuple[str, str | None]]:
    """Return each problem's text and traceback, in the order of their steps."""
    found = [(e["step"], error_text(e), e["traceback"]) for e in summary["errors"]]
    found += [(n["step"], non_finite_text(n), None) for n in summary["non_finite"]]
    found += [(k["step"], _kill_text(k), None) for k in summary["kills"]]
    return [(text, traceback) for _, text, traceback in sorted(found, key=lambda one: one[0])]


def marks_of(member: Member) -> Iterator[Mark]:
    """Yield the timeline's kinds, steps and texts, spread evenly where they are too many."""
    summary, legs = member.summary, member.run.legs
    kinds = {
        "checkpoint": [
            (int(step), f"checkpoint {path}")
            for leg in legs
            for step, path in zip(
                rows_of(leg.checkpoints, 4)[:, 1], leg.checkpoint_paths, strict=True
            )
        ],
        "resume": [(one["step"], f"resumed {resume_text(one)}") for one in summary["resumes"]],
        "kill": [(one["step"], _kill_text(one)) for one in summary["kills"]],
        "error": [(one["step"], error_text(one)) for one in summary["errors"]],
        "nan": [(one["step"], non_finite_text(one)) for one in summary["non_finite"]],
    }
    for kind, marks in kinds.items():
        for place in np.linspace(0, len(marks) - 1, min(len(marks), _MARKS)).round().astype(int):
            yield kind, *marks[place]


def _counted_as(summary: dict[str, Any]) -> tuple[str, str]:
    health = health_of(summary)
    despite = " with problems" if health != "good" and not unfit(summary) else ""
    return status_of(summary) + despite, health


def _kill_text(kill: dict[str, Any]) -> str:
    fate = "and later resumed" if kill["resumed"] else "or still running"
    return f"killed, {fate}, at step {kill['step']:,}"
