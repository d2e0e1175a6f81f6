"""Traces as a CSV table, or as Chrome's trace-event JSON."""

import csv
import io
from collections.abc import Iterator
from itertools import groupby
from typing import Any, BinaryIO

import orjson

from rlbus.traces.analysis.figures import Spans
from rlbus.traces.analysis.runs import Run, lines_by_run
from rlbus.traces.analysis.tables import Row, Table
from rlbus.traces.format.reading import Line

_MARKS = (
    "algorithm_init",
    "algorithm_end",
    "checkpoint_saved",
    "checkpoint_loaded",
    "handler_failed",
)


def write_csv(file: BinaryIO, table: Table | list[Row]) -> int:
    """Write the table, and return the number of its rows."""
    text = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(text)
    if isinstance(table, Table):
        columns = table.columns
    else:
        columns = [*dict.fromkeys(column for row in table for column in row)]
    writer.writerow(map(spreadsheet_cell, columns))
    count = 0
    for row in table:
        writer.writerow([spreadsheet_cell(row.get(column)) for column in columns])
        count += 1
    text.detach()
    return count


def spreadsheet_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return repr(value)
    # A spreadsheet would run such text as a formula.
    if isinstance(value, str) and (
        value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
    ):
        return f"'{value}"
    return value


def write_perfetto(file: BinaryIO, runs: list[Run]) -> int:
    """Write a process for each run and a track for each runner, and return the number of spans."""
    file.write(b'{"displayTimeUnit":"ms","traceEvents":[')
    separator, spans = b"\n", 0
    for entry in _entries(runs):
        file.write(separator + orjson.dumps(entry))
        separator = b",\n"
        spans += entry["ph"] == "X"
    file.write(b"\n]}\n")
    return spans


def _entries(runs: list[Run]) -> Iterator[dict[str, Any]]:
    for pid, run in enumerate(runs, 1):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": run.name or "run"}}
    tracks: dict[tuple[int, int | None], int] = {}
    spans, zero = Spans(), min(run.legs[0].began for run in runs)
    for index, undone, line in _lines(runs):
        if line["seq"] == 0:  # what a killed process left open never ended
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


def _lines(runs: list[Run]) -> Iterator[tuple[int, bool, Line]]:
    """As `lines_by_run`, over all the traces and with an index into all their runs."""
    before = 0
    for reader, group in groupby(runs, lambda run: run.reader):
        own = list(group)
        for index, undone, line in lines_by_run(reader, own):
            yield before + index, undone, line
        before += len(own)


def _micro(seconds: float) -> int:
    return round(seconds * 1e6)
