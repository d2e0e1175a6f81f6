"""Stable-Baselines3's monitor files, `progress.csv` and `evaluations.npz`."""

import json
import zipfile
import zlib
from pathlib import Path

import numpy as np

from rlbus.traces.format.reading import TraceError
from rlbus.traces.importing.logs import EVALUATION_MEAN, Ending, Log, Result, last_attempt, renamed
from rlbus.traces.importing.records import count_in, csv_rows, numbers_in, whole_lines

CLOCK = "time/total_timesteps"


def read_monitors(paths: list[Path], log: Log) -> None:
    """Join the episodes by time. As in `load_results`, their lengths add up to the steps."""
    rows, starts, tasks = [], [], set()
    for path in paths:
        head, _, text = whole_lines(path).partition("\n")
        if not head:
            continue
        try:
            header = json.loads(head.removeprefix("#"))
            starts.append(start := float(header["t_start"]))
        except (ValueError, KeyError, TypeError):
            raise TraceError(f"{path} does not begin with a monitor's t_start") from None
        tasks.add(str(header.get("env_id")))
        for line, row in csv_rows(path, text, 1):
            values = numbers_in(row)
            if not values.keys() >= {"r", "l", "t"}:
                raise TraceError(f"{path}, line {line}: has no numbers under r, l and t")
            length = count_in(values, "l", f"{path}, line {line}")
            custom = {key: value for key, value in values.items() if key not in ("r", "l", "t")}
            rows.append((start + values["t"], values["r"], length, custom))
    if len(tasks := tasks - {"None"}) == 1:
        log.config["env_id"] = tasks.pop()
    log.began, step = min(starts, default=None), 0
    for time, total, length, custom in sorted(rows, key=lambda row: row[0]):
        step += length
        log.episodes.append(Ending(step, time, total, length, custom))


def read_progress(path: Path, log: Log) -> None:
    rows = [(line, numbers_in(row)) for line, row in csv_rows(path, whole_lines(path))]
    # Only the seconds since the start are in the file, which was last written at the end.
    began = path.stat().st_mtime - max((v.get("time/time_elapsed", 0) for _, v in rows), default=0)
    results, step = [], 0
    for line, values in rows:
        if CLOCK in values:
            step = count_in(values, CLOCK, f"{path}, line {line}")
        elapsed = values.get("time/time_elapsed")
        results.append(Result(step, None if elapsed is None else began + elapsed, renamed(values)))
    log.results = last_attempt(results, path)


def read_evaluations(path: Path, log: Log) -> None:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            steps, lengths = arrays["timesteps"].astype(np.uint64), arrays["ep_lengths"].astype(int)
            totals = arrays["results"].astype(float).reshape(lengths.shape)
        rows = last_attempt(zip(steps.tolist(), totals, lengths, strict=True), path)
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise TraceError(f"{path} is not what EvalCallback saves: {error}") from None
    by_step = {result.step: result for result in log.results}
    by_step |= {result.step: result for result in log.results if EVALUATION_MEAN in result.values}
    for step, own_totals, own_lengths in rows:
        pairs = zip(own_totals.ravel().tolist(), own_lengths.ravel().tolist(), strict=True)
        log.evaluated += (Ending(step, None, total, length) for total, length in pairs)
        if step not in by_step:
            log.results.append(by_step.setdefault(step, Result(step, None, {})))
        by_step[step].values[EVALUATION_MEAN] = float(own_totals.mean())
    log.results.sort(key=lambda result: result.step)
