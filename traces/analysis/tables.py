"""The episodes or results of many runs as one table."""

import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rlbus.traces.analysis.figures import episode_return, flat_field, flatten
from rlbus.traces.analysis.runs import Run, lines_by_run, runs_in
from rlbus.traces.format.encoding import decoded_data
from rlbus.traces.format.finding import Paths, find_traces
from rlbus.traces.format.lines import COLUMNS
from rlbus.traces.format.reading import Line, TraceError, TraceWarning
from rlbus.utils.checks import check_choice
from rlbus.utils.extras import needs_extra

if TYPE_CHECKING:
    import pandas as pd  # type: ignore[import-untyped]

TABLES = ("episodes", "agents", "results")
MAX_COLUMNS = 16_000

_PLACE = ("run", "source", "runner", "time", "step", "episodes", "iteration")

Row = dict[str, Any]


def read_table(
    paths: Paths, table: str = "results", *, source: str = "train", skip_bad: bool = False
) -> "pd.DataFrame":
    """Read the results or the episodes of any number of runs into one pandas frame.

    Work that a resume undid is left out. Runs that failed or never ended are included. A
    `TraceWarning` names each trace that has no such rows, or whose values were cut.

    Args:
        paths: A file, a folder to search, a glob pattern, `"-"` for standard input, or a list.
        table: `"results"`, `"episodes"` (a multi-agent game is one row), or `"agents"` for
            each agent's episode.
        source: The source whose rows to read, such as `"eval"`.
        skip_bad: Skip damaged lines, and count them in one `TraceWarning`.

    Returns:
        A frame with the columns of `rlbus export --to csv`: where each row stands in its run, its
        values, the name of its `trace`, and its run's latest config as `config/<key>`. `trace`
        and `run_index` together tell runs apart.

    Raises:
        TraceError: If a trace cannot be read, or none has such rows.
        ValueError: If `table` is none of the three.
        ModuleNotFoundError: Without the extra `report`.
    """
    check_choice("table", table, TABLES)
    with needs_extra("report"):
        import pandas as pd

    readers = find_traces(paths, skip_bad=skip_bad)
    for reader in readers:
        reader.keep()
    rows = Table(runs_in(readers), table, source)
    columns: dict[str, list[Any]] = {name: [] for name in rows.columns}
    for row in rows:
        for name, values in columns.items():
            values.append(row.get(name))
    return pd.DataFrame(columns)


class Table:
    """One source's rows, less those that a resume undid. Each pass reads the traces again."""

    def __init__(self, runs: list[Run], table: str, source: str) -> None:
        self._runs, self._table, self._source = runs, table, source
        self._ends = {run: {"trace": run.trace, **flatten({"config": run.config})} for run in runs}
        last = dict.fromkeys(name for end in self._ends.values() for name in end)
        self._taken = {"run_index", *_PLACE, *last}
        self._cut: dict[str, Counter[str]] = {}
        self.columns = [*self._survey(), *last]
        for trace, cuts in self._cut.items():
            place, count = cuts.most_common(1)[0]
            _warn(
                f"{trace}: the table lacks what was cut when it was recorded, such as {place} "
                f"in {count:,} line(s)"
            )

    def __iter__(self) -> Iterator[Row]:
        return (row | self._ends[run] for run, row in self._rows())

    def _survey(self) -> list[str]:
        columns: dict[str, None] = {}
        filled = set()
        for run, row in self._rows():
            filled.add(run.trace)
            columns.update(dict.fromkeys(row))
            if len(columns) > MAX_COLUMNS:
                raise TraceError(
                    f"{run.trace} makes more {self._table} columns than {MAX_COLUMNS:,}"
                )
        empty = [*dict.fromkeys(run.trace for run in self._runs if run.trace not in filled)]
        if empty:
            verb = "has" if len(empty) == 1 else "have"
            message = f"{', '.join(empty)} {verb} no {self._table} of the source {self._source!r}"
            if not filled:
                raise TraceError(message)
            _warn(message)
        return list(columns)

    def _rows(self) -> Iterator[tuple[Run, Row]]:
        self._cut = {}
        for reader, group in groupby(self._runs, lambda run: run.reader):
            runs = list(group)
            for index, undone, line in lines_by_run(reader, runs):
                if line["event"] == "algorithm_init":
                    self._note_cuts(runs[index], line)
                if undone or line["source"] != self._source:
                    continue
                found = _values(line, self._table)
                if found:
                    self._note_cuts(runs[index], line)
                    place = {"run_index": index, **{name: line[name] for name in _PLACE}}
                    for values in found:
                        yield runs[index], place | self._named(values)

    def _note_cuts(self, run: Run, line: Line) -> None:
        if isinstance(cut := line.get("cut"), dict) and cut:
            notes = (f"{what} of {place}" for place, what in cut.items())
            self._cut.setdefault(run.trace, Counter()).update(notes)

    def _named(self, values: Row) -> Row:
        """Give a value another name where its own is that of a column which every row has."""
        if self._taken.isdisjoint(values):
            return values
        named: Row = {}
        for key, value in values.items():
            name = key
            while name in self._taken or name in named or (name != key and name in values):
                name = f"result/{name}"
            named[name] = value
        return named


def _warn(message: str) -> None:
    warnings.warn(message, TraceWarning, stacklevel=3)


def _values(line: Line, table: str) -> list[Row]:
    event = line["event"]
    if table == "results":
        return [flat_field(line, "result")] if event == "train_result" else []
    if event == "episodes_ended" and table == "episodes":
        data = decoded_data(line)
        return [_batched(*row) for row in zip(*(data[name] for name in COLUMNS), strict=True)]
    return _episode(line, table) if event == "episode_end" else []


def _batched(slot: int, total: float, length: int, terminated: bool, truncated: bool) -> Row:
    """The same columns as a single episode's, of which a batch does not record all."""
    flags = {"terminated": terminated, "truncated": truncated}
    totals = {"id": None, "return": total, "length": length}
    return {**totals, **flags, "duration_s": None, "env_index": slot}


def _episode(line: Line, table: str) -> list[Row]:
    data = decoded_data(line)
    episode = data.get("episode")
    if not isinstance(episode, dict):
        return []
    own = {key: value for key, value in episode.items() if key != "custom_data"}
    own["env_index"] = data.get("env_index")
    own.update(flatten({"custom": episode.get("custom_data", {})}))
    if table == "agents":
        return [own] if "agent_id" in episode else []
    if (value := episode_return(line)) is None:
        return []
    if "game_return" not in data:
        return [own]
    return [
        {"id": episode.get("env_episode_id"), "return": value, "length": data.get("game_length")}
    ]
