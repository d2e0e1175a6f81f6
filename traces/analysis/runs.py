"""The runs of a trace: legs joined across resumes, without the work that a resume undid."""

import math
import warnings
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from attrs import Factory, define
from numpy.typing import NDArray

from rlbus.traces.analysis.figures import settings_of
from rlbus.traces.analysis.legs import Leg, Reading, Wanted, read_legs
from rlbus.traces.format.reading import Line, Reader, TraceWarning
from rlbus.utils.text import as_utf8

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
    reader: Reader
    index: int
    """Its place among the runs of its trace."""
    parents: dict[Leg, tuple[Leg, float]] = Factory(dict)
    """The leg that each resume took up, and the line up to which it did."""
    is_latest: bool = False
    """Whether it wrote its trace's last line, and so may still be at work."""

    @property
    def name(self) -> str | None:
        return self.legs[0].name

    @property
    def id(self) -> str | None:
        """The `bus.run_id` that it last had, which an old trace lacks."""
        return self.tip.id or self.legs[-1].id

    @property
    def final(self) -> Leg:
        """The leg that says how it ended. One that only loads a checkpoint to look does not."""
        at_work = (leg for leg in reversed(self.legs) if leg.initialised or leg.trained)
        return next(at_work, self.legs[-1])

    @property
    def base(self) -> Reading:
        """Where its counts start: a second run on one bus finds the clock past zero."""
        return (0, 0, 0) if self.root.inherits else self.root.start

    @property
    def trace(self) -> str:
        """The name of its file, as text that can be written anywhere."""
        return as_utf8(self.reader.name)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The latest config, under names such as `"a/b"`."""
        return next((config for _, config in reversed(self.configs())), {})

    def configs(self) -> list[tuple[int, dict[str, Any]]]:
        """Return each config that it was started with, after the step at which it was."""
        return [
            (leg.start[0], settings_of(leg.config)) for leg in self.legs if leg.config is not None
        ]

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


def runs_in(readers: Iterable[Reader], *, results: Wanted = False) -> list[Run]:
    runs = [run for reader in readers for run in read_runs(reader, results=results)]
    seen: dict[tuple[str | None, ...], Run] = {}
    for run in runs:
        # Seeds that all start from one checkpoint share its id.
        first = seen.setdefault((run.id, run.name, repr(run.config.get("seed"))), run)
        if run.id is not None and first.reader is not run.reader:
            warnings.warn(
                f"{first.trace} and {run.trace} hold parts or copies of one run, which count "
                "apart; join parts with cat, the earliest first",
                TraceWarning,
                stacklevel=2,
            )
    return runs


def read_runs(reader: Reader, *, results: Wanted = False) -> list[Run]:
    """Return one trace's runs."""
    known = _Known()
    runs: list[Run] = []
    run = None
    for leg in read_legs(reader, results=results):
        run = known.resumed_by(leg, run)
        if run is None:
            run = Run([leg], leg, leg, reader, len(runs))
            runs.append(run)
        else:
            if parent := known.saving(run, leg) or _parent_by_clock(run, leg.start):
                run.parents[leg] = parent
            run.legs.append(leg)
        if leg.trained:
            run.tip = leg
        known.add(run, leg)
    if run is not None:
        run.is_latest = True
    for run in runs:
        _undo(run)
    return runs


class _Known:
    """The runs so far, by what a later leg can know them by."""

    def __init__(self) -> None:
        self._by_id: dict[str | None, list[Run]] = {}
        self._trained: dict[str | None, Run] = {}
        self._saved: dict[Reading, list[tuple[Run, Leg, float, str]]] = {}

    def add(self, run: Run, leg: Leg) -> None:
        if leg.id is not None and run not in self._by_id.setdefault(leg.id, []):
            self._by_id[leg.id].append(run)
        if leg.trained:
            self._trained[run.name] = run
        rows = rows_of(leg.checkpoints, 4).tolist()
        for (line, *clock), path in zip(rows, leg.checkpoint_paths, strict=True):
            self._saved.setdefault(tuple(clock), []).append((run, leg, line, path))

    def resumed_by(self, leg: Leg, latest: Run | None) -> Run | None:
        """Return the run that the leg goes on with. `latest` has the leg before it."""
        carried = leg.resumed == "checkpoint"
        same = self._by_id.get(leg.id, []) if carried else []
        if leg.continues and (not same or latest in same):
            return latest
        if not leg.is_resume:
            return None
        if not same:  # an id that is new to the file can stem only from a run that had none
            run = self._guess(leg) if any(leg.start) else None
            return None if run is None or (carried and run.id is not None) else run
        # A restore before `bus.run` has no name yet, and keeps none if the process dies there.
        named = [run for run in same if leg.name in (None, run.name, run.legs[-1].name)]
        # Under another name, what starts from a finished run is a new one, such as a fine-tuning.
        return next(reversed(named or [run for run in same if not run.tip.finished]), None)

    def saving(self, run: Run, leg: Leg) -> tuple[Leg, float] | None:
        """Return the leg and the line in which the run saved what this leg starts from."""
        return next((save[1:3] for save in self._saves(leg) if save[0] is run), None)

    def _guess(self, leg: Leg) -> Run | None:
        savers = (run for run, *_ in self._saves(leg) if leg.name in (None, run.name))
        return next(savers, self._trained.get(leg.name))

    def _saves(self, leg: Leg) -> list[tuple[Run, Leg, float, str]]:
        """Return the saves at the leg's start: those to the path it read first, then the latest."""
        saves = reversed(self._saved.get(leg.start, []))
        return sorted(saves, key=lambda save: save[3] != leg.restored_from)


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
