"""A run's troubles over all its resumes: when, how often, which ended it, which were undone."""

from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np

from rlbus.traces.analysis.legs import Leg
from rlbus.traces.analysis.runs import Run, rows_of
from rlbus.traces.analysis.troubles import Trouble

Entry = dict[str, Any]
Seen = list[tuple[Leg, Trouble]]


def problems(run: Run, *, is_alive: bool) -> dict[str, Any]:
    """Return the part of a summary that says what went wrong."""
    first_non_finite = (leg.troubles.first_non_finite for leg in run.legs)
    return {
        "handler_failures": [_failure(seen) for seen in _gathered(run, "failures")],
        "errors": [_error(run, seen) for seen in _gathered(run, "errors")],
        "kills": [kill for kill in _kills(run) if kill["resumed"] or not is_alive],
        "interruptions": _interruptions(run),
        "stalls": [stall for leg in run.legs for stall in leg.troubles.stalls],
        "first_non_finite": next(filter(None, first_non_finite), None),
        "non_finite": [_entry(run, seen) for seen in _gathered(run, "non_finite")],
        "skipped_lines": run.reader.skipped,
        "disordered_line": next((int(leg.disorder) for leg in run.legs if leg.disorder), None),
    }


def _gathered(run: Run, kind: str) -> list[Seen]:
    found = defaultdict(list)
    for leg in run.legs:
        for key, trouble in getattr(leg.troubles, kind).items():
            found[key].append((leg, trouble))
    return list(found.values())


def _entry(run: Run, seen: Seen) -> Entry:
    """`step` is that of the first. `undone_step` and `fatal_step` are those of the last such."""
    tables = [(leg, rows_of(trouble.places, 2)) for leg, trouble in seen]
    undone = np.concatenate([rows[rows[:, 0] > leg.kept_until, 1] for leg, rows in tables])
    fatal = [(leg, int(trouble.places[-1])) for leg, trouble in seen if trouble.fatal]
    first, last = seen[0][1], seen[-1][1]
    return {
        **first.about,
        "count": sum(len(rows) for _, rows in tables),
        "step": int(first.places[1]),
        "last_step": int(last.places[-1]),
        "undone": len(undone),
        "undone_step": int(undone[-1]) if len(undone) else None,
        "fatal": bool(fatal),
        "fatal_step": fatal[-1][1] if fatal else None,
        "resumed": bool(fatal) and _went_on(run, fatal[-1][0]),
    }


def _error(run: Run, seen: Seen) -> Entry:
    troubles = [trouble for _, trouble in seen]
    shown = next((one for one in reversed(troubles) if one.fatal), troubles[0])
    return _entry(run, seen) | {
        "last_message": troubles[-1].about["last_message"],
        "traceback": shown.about["traceback"],
        "handlers": [*dict.fromkeys(name for one in troubles for name in one.about["handlers"])],
    }


def _failure(seen: Seen) -> Entry:
    first = seen[0][1]
    count = sum(len(trouble.places) for _, trouble in seen) // 2
    return {**first.about, "first_step": int(first.places[1]), "count": count}


def _kills(run: Run) -> list[Entry]:
    """List the processes that began the run and never ended it."""
    continued = {before for before, leg in pairwise(run.legs) if leg.continues}
    return [
        {"step": leg.end[0], "resumed": _went_on(run, leg)}
        for leg in run.legs
        if leg.initialised and leg.ending is None and leg not in continued
    ]


def _interruptions(run: Run) -> list[Entry]:
    """List the processes that a signal or Ctrl-C ended early."""
    return [
        {"step": leg.end[0], "reason": leg.reason, "resumed": _went_on(run, leg)}
        for leg in run.legs
        if leg.status == "interrupted" or leg.cut_short_by("signal")
    ]


def _went_on(run: Run, leg: Leg) -> bool:
    return any(later.initialised or later.trained for later in run.legs[run.legs.index(leg) + 1 :])
