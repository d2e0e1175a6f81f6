"""The results, episodes or scores of many runs as the rows of one table."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby
from typing import Any

from rlbus.traces.analysis.configurations import design_of
from rlbus.traces.analysis.figures import episode_return, flatten
from rlbus.traces.analysis.runs import Run, lines_by_run
from rlbus.traces.analysis.scores import Scoring, scored
from rlbus.traces.format.encoding import decoded_data
from rlbus.traces.format.lines import COLUMNS
from rlbus.traces.format.reading import Line, TraceError, TraceWarning
from rlbus.utils.moved import moved_to

__getattr__ = moved_to("rlbus.traces", "read_table")

TABLES = ("episodes", "agents", "results", "runs")
MAX_COLUMNS = 16_000

PLACE = ("run", "source", "runner", "time", "step", "episodes", "iteration")
"""The fields of a line that begin each of its rows, after `run_index`."""

Row = dict[str, Any]


class Table:
    """One source's rows, less those that a resume undid. Each pass reads the traces again."""

    def __init__(self, runs: list[Run], table: str, source: str) -> None:
        self._runs, self._makers, self._source = runs, ROW_MAKERS[table], source
        self._ends = {run: run_columns(run) for run in runs}
        survey = Survey(runs, table, source)
        for run, line, rows in self._lines():
            survey.see_cuts(run, line.get("cut"))
            for row in rows:
                survey.see_keys(run, row)
        last = dict.fromkeys(name for end in self._ends.values() for name in end)
        self._names = survey.finish(last)
        self.columns = ["run_index", *PLACE, *self._names.values(), *last]

    def __iter__(self) -> Iterator[Row]:
        for run, line, rows in self._lines():
            shared = {"run_index": run.index, **{key: line[key] for key in PLACE}} | self._ends[run]
            for row in rows:
                yield shared | {self._names[key]: value for key, value in row.items()}

    def _lines(self) -> Iterator[tuple[Run, Line, list[Row]]]:
        for reader, group in groupby(self._runs, lambda run: run.reader):
            runs = list(group)
            for index, undone, line in lines_by_run(reader, runs):
                make = self._makers.get(line["event"])
                rows = make(line) if make and not undone and line["source"] == self._source else []
                if rows or line["event"] == "algorithm_init":
                    yield runs[index], line, rows


class Survey:
    """Finds the columns of a table, and tells what the table lacks."""

    def __init__(self, runs: Sequence[Run], table: str, source: str) -> None:
        self._table, self._source = table, source
        self._empty = dict.fromkeys(run.trace for run in runs)
        self._keys: dict[str, None] = {}
        self._cut: dict[str, Counter[str]] = defaultdict(Counter)
        self._has_rows = False

    def see_keys(self, run: Run, keys: Collection[str]) -> None:
        """Take the keys of one or more of a run's rows."""
        self._has_rows = True
        self._empty.pop(run.trace, None)
        self._keys.update(dict.fromkeys(keys))
        check_columns(run.trace, self._table, self._keys)

    def see_cuts(self, run: Run, cut: Any) -> None:
        if isinstance(cut, dict) and cut:
            self._cut[run.trace].update(f"{what} of {place}" for place, what in cut.items())

    def finish(self, last: Collection[str]) -> dict[str, str]:
        """Warn, and return each key's column: another name, if every row has one of its own."""
        if self._empty:
            traces = f"{', '.join(self._empty)} {'has' if len(self._empty) == 1 else 'have'}"
            message = f"{traces} no {self._table} of the source {self._source!r}"
            if not self._has_rows:
                raise TraceError(message)
            warnings.warn(message, TraceWarning, stacklevel=4)
        for trace, cuts in self._cut.items():
            place, count = cuts.most_common(1)[0]
            warnings.warn(
                f"{trace}: the table lacks what was cut when it was recorded, such as {place} "
                f"in {count:,} line(s)",
                TraceWarning,
                stacklevel=4,
            )
        names, taken = {}, {"run_index", *PLACE, *last}
        for key in self._keys:
            name = key
            while name in taken or (name != key and name in self._keys):
                name = f"result/{name}"
            names[key] = name
            taken.add(name)
        return names


def check_columns(trace: str, table: str, keys: Collection[str]) -> None:
    if len(keys) > MAX_COLUMNS:
        raise TraceError(f"{trace} makes more {table} columns than {MAX_COLUMNS:,}")


def run_columns(run: Run) -> Row:
    """Return the columns that end each of a run's rows."""
    return {"trace": run.trace, "status": run.final.status, **flatten({"config": run.config})}


def run_rows(runs: Sequence[Run], scoring: Scoring) -> list[Row]:
    """Return a row for each of the runs, which were read with the results `scoring.keys`."""
    members, _ = scored(runs, design_of(runs, task=scoring.task).tasks, scoring)
    return [
        {"run_index": member.run.index, "run": member.run.name}
        | {"score": member.score, "step": member.step, "left_out": member.left_out}
        | {key: member.summary[key] for key in ("steps", "episodes", "iterations", "duration_s")}
        | run_columns(member.run)
        for member in members
    ]


def _result(line: Line) -> list[Row]:
    result = decoded_data(line).get("result")
    if type(result) is dict and dict not in set(map(type, result.values())):
        return [result]
    return [flatten(result)]


def _batch(line: Line) -> list[Row]:
    """The same columns as a single episode's, of which a batch does not record all."""
    data = decoded_data(line)
    rows = [
        {"id": None, "return": total, "length": length}
        | {"terminated": terminated, "truncated": truncated, "duration_s": None, "env_index": slot}
        for slot, total, length, terminated, truncated in zip(*map(data.get, COLUMNS), strict=True)
    ]
    for key, column in data.get("custom", {}).items():
        for row, value in zip(rows, column, strict=True):
            row[f"custom/{key}"] = value
    return rows


def _episode(line: Line) -> list[Row]:
    if (value := episode_return(line)) is None:
        return []
    data = decoded_data(line)
    if "game_return" not in data:
        return [_own(data)]
    game = data["episode"].get("env_episode_id")
    return [{"id": game, "return": value, "length": data.get("game_length")}]


def _agent(line: Line) -> list[Row]:
    episode = line["data"].get("episode")
    return [_own(decoded_data(line))] if isinstance(episode, dict) and "agent_id" in episode else []


def _own(data: dict[str, Any]) -> Row:
    own = {key: value for key, value in data["episode"].items() if key != "custom_data"}
    own["env_index"] = data.get("env_index")
    return own | flatten({"custom": data["episode"].get("custom_data", {})})


ROW_MAKERS: dict[str, dict[str, Callable[[Line], list[Row]]]] = {
    "results": {"train_result": _result},
    "episodes": {"episode_end": _episode, "episodes_ended": _batch},
    "agents": {"episode_end": _agent},
}
"""For each table, the events whose lines give its rows."""
