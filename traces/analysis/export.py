"""A trace as a CSV table, or as Chrome's trace-event JSON."""

import csv
import io
from collections.abc import Iterator
from typing import Any, BinaryIO

import orjson

from rlbus.traces.analysis.figures import Spans, episode_return, flat_field, flatten
from rlbus.traces.analysis.runs import Run, lines_by_run
from rlbus.traces.format.encoding import decoded_data
from rlbus.traces.format.reading import Line, Reader, TraceError

TABLES = ("episodes", "agents", "results")
MAX_COLUMNS = 16_000

_PLACE = ("run", "source", "runner", "time", "step", "episodes", "iteration")
_MARKS = (
    "algorithm_init",
    "algorithm_end",
    "checkpoint_saved",
    "checkpoint_loaded",
    "handler_failed",
)


def write_csv(file: BinaryIO, reader: Reader, runs: list[Run], table: str, source: str) -> int:
    """Write one source's rows, less those that a resume undid, and return their number."""
    columns: dict[str, None] = {}
    for row in _rows(reader, runs, table, source):
        columns.update(dict.fromkeys(row))
        if len(columns) > MAX_COLUMNS:
            raise TraceError(f"{reader.path} has more {table} columns than {MAX_COLUMNS:,}")
    if not columns:
        raise TraceError(f"{reader.path} has no {table} of the source {source!r}")
    text = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    count = 0
    for row in _rows(reader, runs, table, source):
        writer.writerow([_cell(row.get(column)) for column in columns])
        count += 1
    text.detach()
    return count


def _rows(reader: Reader, runs: list[Run], table: str, source: str) -> Iterator[dict[str, Any]]:
    event = "train_result" if table == "results" else "episode_end"
    for index, undone, line in lines_by_run(reader, runs):
        if line["event"] != event or line["source"] != source or undone:
            continue
        if table == "results":
            values = flat_field(line, "result")
        elif (values := _episode(line, table)) == {}:
            continue
        row = {"run_index": index, **{name: line[name] for name in _PLACE}}
        for key, value in values.items():
            name = key
            while name in row or (name != key and name in values):
                name = f"result/{name}"
            row[name] = value
        yield row


def _episode(line: Line, table: str) -> dict[str, Any]:
    data = decoded_data(line)
    episode = data.get("episode")
    if not isinstance(episode, dict):
        return {}
    own = {key: value for key, value in episode.items() if key != "custom_data"}
    own["env_index"] = data.get("env_index")
    own.update(flatten({"custom": episode.get("custom_data", {})}))
    if table == "agents":
        return own if "agent_id" in episode else {}
    if (value := episode_return(line)) is None:
        return {}
    if "game_return" not in data:
        return own
    return {"id": episode.get("env_episode_id"), "return": value, "length": data.get("game_length")}


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return repr(value)
    # A spreadsheet would run such text as a formula.
    if isinstance(value, str) and (
        value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
    ):
        return f"'{value}"
    return value


def write_perfetto(file: BinaryIO, reader: Reader, runs: list[Run]) -> int:
    """Write a process for each run and a track for each runner, and return the number of spans."""
    file.write(b'{"displayTimeUnit":"ms","traceEvents":[')
    separator, spans = b"\n", 0
    for entry in _entries(reader, runs):
        file.write(separator + orjson.dumps(entry))
        separator = b",\n"
        spans += entry["ph"] == "X"
    file.write(b"\n]}\n")
    return spans


def _entries(reader: Reader, runs: list[Run]) -> Iterator[dict[str, Any]]:
    for pid, run in enumerate(runs, 1):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": run.name or "run"}}
    tracks: dict[tuple[int, int | None], int] = {}
    spans, zero = Spans(), None
    for index, undone, line in lines_by_run(reader, runs):
        zero = line["time"] if zero is None else zero
        if "format" in line:  # what a killed process left open never ended
            spans = Spans()
        args = {"source": line["source"], "step": line["step"], "undone": undone}
        if line["event"] in _MARKS:
            details = {key: v for key, v in line["data"].items() if isinstance(v, str)}
            entry = {"ph": "i", "s": "t", "name": line["event"], "args": {**details, **args}}
            start = line["time"]
        elif line["event"] in Spans.EVENTS and (span := spans.see(line)):
            phase, start, end = span
            # Both ends are rounded alike, so that neighbouring spans never overlap.
            length = _micro(end - zero) - _micro(start - zero)
            entry = {"ph": "X", "name": phase, "dur": length, "args": args}
        else:
            continue
        runner = line["runner"]
        is_new = (index, runner) not in tracks
        track = {"pid": index + 1, "tid": tracks.setdefault((index, runner), len(tracks) + 1)}
        if is_new:
            name = "main" if runner is None else f"runner {runner}"
            yield {"ph": "M", "name": "thread_name", **track, "args": {"name": name}}
        yield {**entry, **track, "ts": _micro(start - zero)}


def _micro(seconds: float) -> int:
    return round(seconds * 1e6)
