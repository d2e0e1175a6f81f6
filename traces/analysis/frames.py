"""A table as a pandas frame, made in one pass over the traces."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np

from rlbus.traces.analysis.columns import Block, Columns, joined, keys_of
from rlbus.traces.analysis.runs import Run, runs_in
from rlbus.traces.analysis.scores import SCORES, Scoring
from rlbus.traces.analysis.tables import (
    PLACE,
    ROW_MAKERS,
    TABLES,
    Survey,
    check_columns,
    run_columns,
    run_rows,
)
from rlbus.traces.format.finding import Paths, find_traces
from rlbus.traces.format.reading import Line, Place, Reader
from rlbus.utils.checks import check_choice
from rlbus.utils.extras import needs_extra

if TYPE_CHECKING:
    import pandas as pd  # type: ignore[import-untyped]

_place = itemgetter(*PLACE)


def read_table(
    paths: Paths,
    table: str = "results",
    *,
    source: str = "train",
    skip_bad: bool = False,
    metric: str | None = None,
    at: int | Literal["end"] | None = None,
    score: str = "final",
    task: str | None = None,
) -> "pd.DataFrame":
    """Read the results, the episodes or the scores of any number of runs into one pandas frame.

    Work that a resume undid is left out. Runs that failed or never ended are included, as their
    `status` shows. A `TraceWarning` names each trace that has no such rows, or whose values were
    cut.

    Args:
        paths: A file, a folder to search, a glob pattern, `"-"` for standard input, or a list.
        table: `"results"`, `"episodes"` (a multi-agent game is one row), `"agents"` for each
            agent's episode, or `"runs"`. That gives each run's `score` as `rlbus compare` takes
            it, the `step` of that, and in `left_out` why it would not count, if it would not.
        source: The source whose rows to read, such as `"eval"`.
        skip_bad: Skip damaged lines, and count them in one `TraceWarning`.
        metric: For `"runs"`, as the option of `rlbus compare`.
        at: Likewise.
        score: Likewise.
        task: Likewise.

    Returns:
        A frame with the columns of `rlbus export --to csv`: where each row stands in its run, its
        values, the name of its `trace`, its run's `status`, and its run's latest config as
        `config/<key>`. `trace` and `run_index` together tell runs apart.

    Raises:
        TraceError: If a trace cannot be read, or none has such rows.
        ValueError: If `table`, `at` or `score` is none of its choices, or an option does not go
            with the table.
        ModuleNotFoundError: Without the extra `report`.
    """
    check_choice("table", table, TABLES)
    if not (at in (None, "end") or (isinstance(at, int | float | np.integer) and at > 0)):
        raise ValueError(f"expected at to be a step above 0, 'end' or None, found {at!r}")
    scoring = Scoring(metric=metric, at=at, score=check_choice("score", score, SCORES), task=task)
    if source != "train" if table == "runs" else scoring != Scoring():
        raise ValueError("metric, at, score and task go with table='runs', and source does not")
    with needs_extra("report"):
        import pandas as pd

    readers = find_traces(paths, skip_bad=skip_bad)
    if table == "runs":
        return pd.DataFrame(run_rows(runs_in(readers, results=scoring.keys), scoring))
    runs = runs_in(_Gatherer(reader, table, source, skip_bad) for reader in readers)
    return _frame(runs, Survey(runs, table, source))


class _Gatherer(Reader):
    """Keeps a table's rows as it reads. Which of them a resume undid is known only at the end."""

    def __init__(self, reader: Reader, table: str, source: str, skip_bad: bool) -> None:
        super().__init__(reader.name, skip_bad=skip_bad)
        self._makers, self._source = ROW_MAKERS[table], source
        self.numbers: list[Place] = []
        self.places: list[tuple[Any, ...]] = []
        self.rows = Columns(partial(check_columns, self.name, table))
        self.cuts: list[tuple[Place, str, Any]] = []

    def lines(self, wait: Callable[[], None] | None = None) -> Iterator[tuple[Place, Line]]:
        for number, line in super().lines(wait):
            make = self._makers.get(line["event"])
            rows = make(line) if make and line["source"] == self._source else ()
            for row in rows:
                self.numbers.append(number)
                self.places.append(_place(line))
                self.rows.append(row)
            if "cut" in line and (rows or line["event"] == "algorithm_init"):
                self.cuts.append((number, line["event"], line["cut"]))
            yield number, line


def _frame(runs: list[Run], survey: Survey) -> "pd.DataFrame":
    import pandas as pd

    places: list[tuple[Any, ...]] = []
    blocks: list[Block] = []
    counts = []
    for run in runs:
        gathered, before = cast(_Gatherer, run.reader), len(blocks)
        for leg in run.legs:
            kept = _between(gathered.numbers, leg.first_line, min(leg.last_line, leg.kept_until))
            places += gathered.places[kept]
            blocks += gathered.rows.blocks(kept.start, kept.stop)
            for number, event, cut in gathered.cuts:
                is_kept = number <= leg.kept_until or event == "algorithm_init"
                if is_kept and leg.first_line <= number <= leg.last_line:
                    survey.see_cuts(run, cut)
        shapes = [keys for block in blocks[before:] for keys in block.shapes]
        counts.append(len(shapes))
        if shapes:
            survey.see_keys(run, keys_of(shapes))
    own = pd.DataFrame([{"run_index": run.index} | run_columns(run) for run in runs])
    own = own.take(np.repeat(own.index, counts)).reset_index(drop=True)
    names = survey.finish(own.columns)
    values = pd.DataFrame({name: joined(blocks, key) for key, name in names.items()}, own.index)
    parts = own.iloc[:, :1], pd.DataFrame(places, columns=PLACE), values, own.iloc[:, 1:]
    return pd.concat(parts, axis=1)


def _between(numbers: list[Place], first: Place, last: Place) -> slice:
    return slice(bisect_left(numbers, first), bisect_right(numbers, last))
