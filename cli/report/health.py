"""What the report says went wrong: how each run ended, and its timeline's marks."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlbus.cli.problems import ending_text, problems_of
from rlbus.cli.summary import resume_text
from rlbus.traces.analysis.runs import rows_of
from rlbus.traces.analysis.scores import Member, unfit

_NAMED = 3  # runs whose reason stands at the top of the page
_UNENDED = {
    "running": "running when this page was made",
    "stalled": "stalled when this page was made",
    "dead": "dead: it never ended",
    "unfinished": "unfinished: killed, or still running",
}

Mark = tuple[str, int, str]


def status_of(summary: dict[str, Any]) -> str:
    if summary["status"] == "unfinished":
        return str(summary["state"])
    return unfit(summary) or str(summary["status"])


def ending_of(summary: dict[str, Any]) -> str:
    if summary["status"] == "unfinished":
        return _UNENDED[summary["state"]]
    return status_of(summary) + ending_text(summary).removeprefix(summary["status"])


def health_of(summary: dict[str, Any]) -> str:
    """Return the colour of a run's status: bad, doubtful, good or live."""
    if summary["status"] == "failed" or summary["stopped_for_nan"]:
        return "bad"
    if _is_unwell(summary) or problems_of(summary):
        return "doubtful"
    return "live" if summary["state"] == "running" else "good"


def statuses(labels: dict[Member, str]) -> list[tuple[str, str]]:
    """Return the texts and colours at the top of the page: the worst runs, then counts."""
    if len(labels) == 1:
        (summary,) = (member.summary for member in labels)
        despite = _despite(summary) and ", after problems"
        return [(ending_of(summary) + despite, health_of(summary))]
    unwell = [member for member in labels if _is_unwell(member.summary)]
    named = sorted(unwell, key=lambda member: health_of(member.summary))[:_NAMED]
    found = [(f"{labels[m]}: {ending_of(m.summary)}", health_of(m.summary)) for m in named]
    rest = (member.summary for member in labels if member not in named)
    counts = Counter((status_of(one) + _despite(one), health_of(one)) for one in rest)
    told = {status_of(member.summary) for member in named}
    for (text, health), count in sorted(counts.items(), key=lambda item: item[0][1]):
        found.append((f"{count:,} {'more ' * (text in told)}{text}", health))
    return found


def marks_of(member: Member, most: int) -> Iterator[Mark]:
    """Yield the timeline's kinds, steps and texts, spread evenly where a kind has too many."""
    kinds: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
    for leg in member.run.legs:
        for step, path in zip(rows_of(leg.checkpoints, 4)[:, 1], leg.checkpoint_paths, strict=True):
            kinds["checkpoint"].append((int(step), f"checkpoint {path}"))
    for resume in member.summary["resumes"]:
        kinds["resume"].append((resume["step"], f"resumed {resume_text(resume)}"))
    for problem in problems_of(member.summary):
        kinds[problem.kind] += [(step, problem.text) for step in problem.steps]
    for kind, marks in kinds.items():
        for place in np.linspace(0, len(marks) - 1, min(len(marks), most)).round().astype(int):
            yield kind, *marks[place]


def _is_unwell(summary: dict[str, Any]) -> bool:
    return bool(unfit(summary)) and summary["state"] != "running"


def _despite(summary: dict[str, Any]) -> str:
    return " with problems" if not _is_unwell(summary) and problems_of(summary) else ""
