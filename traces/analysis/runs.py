"""The runs of a trace: legs joined across resumes, without the work that a resume undid."""

import math
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
from attrs import Factory, define
from numpy.typing import NDArray

from rlbus.traces.analysis.legs import Leg, Reading, read_legs
from rlbus.traces.format.reading import Line, Reader

Rows = NDArray[np.float64]

# These tell what became of a process, which stays true when its training is undone.
_NEVER_UNDONE = frozenset(
    {"algorithm_init", "algorithm_end", "checkpoint_loaded", "environment_created"}
)


@define(eq=False)
class Run:
    """A run and its resumes. `tip` is the last leg that trained, and stems from `root`."""

    legs: list[Leg]
    root: Leg
    tip: Leg
    parents: dict[Leg, tuple[Leg, float]] = Factory(dict)
    """The leg that each resume took up, and the line up to which it did."""

    @property
    def name(self) -> str | None:
        return self.legs[0].name

    def kept(self, table: str, width: int, key: str | None = None) -> Rows:
        """Join one table of every leg, or the one under `key` in it, less the undone rows."""
        parts = []
        for leg in self.legs:
            found = getattr(leg, table)
            rows = rows_of(found if key is None else found.get(key), width)
            parts.append(rows[: np.searchsorted(rows[:, 0], leg.kept_until, "right")])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def rows_of(table: "array[float] | None", width: int) -> Rows:
    return np.frombuffer(table or b"").reshape(-1, width)


def read_runs(reader: Reader, *, results: bool = False) -> list[Run]:
    legs = read_legs(reader, results=results)
    saved: dict[tuple[Any, ...], tuple[Run, Leg, float]] = {}
    trained: dict[str | None, Run] = {}
    runs: list[Run] = []
    run = None
    for leg in legs:
        parent = None
        # A restore before `bus.run` has no name yet, and keeps none if the process dies there.
        checkpoint = saved.get((leg.name, *leg.start))
        if leg.continues and run is not None:
            if checkpoint is not None and checkpoint[0] is run:
                parent = checkpoint[1:]
        elif not (leg.inherits and any(leg.start)):
            run = None
        elif checkpoint is not None:
            run, parent = checkpoint[0], checkpoint[1:]
        else:
            run = trained.get(leg.name)
        if run is None:
            run = Run([leg], leg, leg)
            runs.append(run)
        else:
            if parent := parent or _parent_by_clock(run, leg.start):
                run.parents[leg] = parent
            run.legs.append(leg)
        if leg.trained:
            run.tip, trained[run.name] = leg, run
        for line, *clock in map(np.ndarray.tolist, rows_of(leg.checkpoints, 4)):
            saved[run.name, *clock] = saved[None, *clock] = run, leg, line
    for run in runs:
        _undo(run)
    return runs


def _parent_by_clock(run: Run, start: Reading) -> tuple[Leg, float] | None:
    """Find where the clock passed `start`, for a checkpoint whose saving is not in the trace."""
    for leg in reversed(run.legs):
        if leg.trained and leg.start <= start:
            returns, results = rows_of(leg.returns, 3), rows_of(leg.iterations, 3)
            later = np.append(
                returns[returns[:, 1] > start[0], 0],
                results[(results[:, 1] > start[0]) | (results[:, 2] > start[2]), 0],
            )
            if leg.end == start or not later.size:
                return leg, math.inf
            # A loop that counts its steps once a round has not yet counted those of the next.
            exact = results[(results[:, 1] == start[0]) & (results[:, 2] == start[2]), 0]
            return leg, float(exact[-1] if exact.size else later.min() - 1)
    return None


def _undo(run: Run) -> None:
    """Keep the work that leads to the tip. A restore with no training after it undoes nothing."""
    for leg in run.legs[: run.legs.index(run.tip)]:
        leg.kept_until = 0
    leg = run.tip
    while leg in run.parents:
        leg, until = run.parents[leg]
        leg.kept_until = until
    run.root = leg


def lines_by_run(reader: Reader, runs: list[Run]) -> Iterator[tuple[int, bool, Line]]:
    """Read the trace again, giving each line after its run's index and whether it was undone.

    Lines written since `runs` was read are left out.
    """
    legs = [(leg, index) for index, run in enumerate(runs) for leg in run.legs]
    legs.sort(key=lambda pair: (pair[0].first_line, pair[0].last_line), reverse=True)
    leg, index = legs.pop()
    for number, line in reader.lines():
        while number > leg.last_line:
            if not legs:
                return
            leg, index = legs.pop()
        yield index, number > leg.kept_until and line["event"] not in _NEVER_UNDONE, line
