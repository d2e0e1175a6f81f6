"""The report's few rollouts: one task's best and worst, early and late, and the failures."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from attrs import define

from rlbus.cli.conversation import as_text, facts_of, has_return, turns_of
from rlbus.traces.analysis.scores import Member
from rlbus.traces.format.hiding import without_secrets
from rlbus.traces.format.reading import TraceError, TraceWarning
from rlbus.traces.transcripts.cutting import cut_messages, cut_text
from rlbus.traces.transcripts.finding import transcripts_of
from rlbus.traces.transcripts.format import Record

MAX_RUNS = 8

_MAX_TASKS = 100_000  # that are in the choice: the first ones, and the latest
_MAX_REASONS = 20
_BYTES = 8000  # of one conversation
_TEXT = 300  # characters of a task or an error


@define
class _Task:
    first: int
    last: int
    low: float
    high: float


def rollouts(labels: dict[Member, str]) -> dict[str, Any]:
    """Return the section's data, for the first runs that have transcripts."""
    members = [one for one in labels if any(leg.transcripts for leg in one.run.legs)]
    runs = [{"label": labels[member]} | _of_run(member) for member in members[:MAX_RUNS]]
    return {"runs": runs, "more": len(members) - len(runs)}


def _of_run(member: Member) -> dict[str, Any]:
    try:
        readers = transcripts_of(member.run, skip_bad=member.run.reader.skip_bad)
    except TraceError as error:  # a trace is often passed on without them
        warnings.warn(f"{error}; the report shows none", TraceWarning, stacklevel=2)
        return {"note": "Its transcripts were not found.", "periods": [], "failures": []}

    def read() -> Iterator[Record]:
        return (one for reader in readers for one in reader.rollouts())

    tasks, failures = _survey(read())
    note = "" if tasks else "No rollout with a score is recorded."
    return {"note": note, "periods": _periods(read, tasks) if tasks else [], "failures": failures}


def _survey(rollouts: Iterable[Record]) -> tuple[dict[int, _Task], list[list[str]]]:
    """Return the tasks that have returns, and each reason's count and latest error."""
    tasks: dict[int, _Task] = {}
    counts, errors = Counter[str](), {}
    for one in rollouts:
        if (reason := one["reason"]) is not None:
            reason = reason if reason in counts or len(counts) < _MAX_REASONS else "(others)"
            counts[reason] += 1
            errors[reason] = one["error"] or ""
        elif has_return(one):
            if (key := _key_of(one)) not in tasks and len(tasks) == _MAX_TASKS:
                tasks.popitem()
            step, total = one["step"], one["return"]
            task = tasks.setdefault(key, _Task(step, step, total, total))
            task.first, task.last = min(task.first, step), max(task.last, step)
            task.low, task.high = min(task.low, total), max(task.high, total)
    rows = [[_short(name), f"{n:,}", _short(errors[name])] for name, n in counts.most_common()]
    return tasks, rows


def _periods(read: Callable[[], Iterator[Record]], tasks: dict[int, _Task]) -> list[dict[str, Any]]:
    spans = _spans(tasks)
    extremes: dict[str, tuple[Record, Record]] = {}
    for one in filter(has_return, read()):
        for name, (key, first, last) in spans.items():
            if first <= one["step"] <= last and _key_of(one) == key:
                best, worst = extremes.get(name, (one, one))
                extremes[name] = max(best, one, key=_return), min(worst, one, key=_return)
    return [_period(name, *extremes[name]) for name in spans]


def _spans(tasks: dict[int, _Task]) -> dict[str, tuple[int, float, float]]:
    """Choose each period's task and steps. One whose returns differ has the most to show."""
    steps = max(one.last for one in tasks.values()) - min(one.first for one in tasks.values())
    recurring = {key: one for key, one in tasks.items() if one.last - one.first >= steps / 2}
    choice = recurring or tasks
    choice = {key: one for key, one in choice.items() if one.low < one.high} or choice
    if recurring:
        key, task = max(choice.items(), key=lambda pair: pair[1].last - pair[1].first)
        quarter = (task.last - task.first) / 4
        early = {"Early": (key, task.first, task.first + quarter)}
        return early | ({"Late": (key, task.last - quarter, task.last)} if quarter else {})
    # No task came again, as in a single pass over a dataset, so each period has its own.
    first = min(choice, key=lambda key: choice[key].first)
    last = max(tasks, key=lambda key: (key in choice and key != first, tasks[key].last))
    return {"Early": (first, 0, math.inf), "Late": (last, 0, math.inf)}


def _period(name: str, best: Record, worst: Record) -> dict[str, Any]:
    shown = {"Best": best, "Worst": worst} if best is not worst else {"Best and worst alike": best}
    return {
        "name": name,
        "task": None if best["task"] is None else _short(as_text(best["task"])),
        "rollouts": [
            {"name": kind, "facts": _short(", ".join(facts_of(one))), "turns": _turns(one)}
            for kind, one in shown.items()
        ],
    }


def _turns(rollout: Record) -> list[Any]:
    turns = [{"role": role, "content": text} for role, text in turns_of(rollout)]
    return [
        [one["role"], one["content"]] if isinstance(one, dict) else ["", one]
        for one in cut_messages(without_secrets(turns), _BYTES)  # a cut would hide a secret's shape
    ]


def _short(text: str) -> str:
    return cut_text(without_secrets(text), _TEXT)


def _return(rollout: Record) -> float:
    return float(rollout["return"])


def _key_of(rollout: Record) -> int:
    """A task may be a whole prompt, and there may be many."""
    return hash(as_text(rollout["task"]))
