"""RLlib's `result.json` and `progress.csv`, of its old stack and its new."""

import ast
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rlbus.traces.analysis.figures import flatten
from rlbus.traces.format.reading import TraceError
from rlbus.traces.importing.logs import Log, Result, last_attempt, renamed
from rlbus.traces.importing.records import count_in, csv_rows, numbers_in, warn_of_cut, whole_lines
from rlbus.traces.importing.sheets import read_text

ITERATION = "training_iteration"

_CLOCKS = (
    "num_env_steps_sampled_lifetime",
    "env_runners/num_env_steps_sampled_lifetime",
    "timesteps_total",
    ITERATION,  # offline training samples nothing
)
_TRIAL = re.compile(r"([A-Za-z]\w*?)_.*\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d")


def read_results(path: Path, log: Log) -> None:
    rows = []
    lines = read_text(path).split("\n")
    for line, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            result = json.loads(text)  # orjson refuses its bare NaN
        except (ValueError, RecursionError):
            result = None
            if line == len(lines) > 1:
                warn_of_cut(path)
                break
        if not isinstance(result, dict):
            raise TraceError(f"{path}, line {line}: is not one of RLlib's results in JSON")
        if isinstance(config := result.pop("config", None), dict):
            log.config = config
        rows.append({key: v for key, v in flatten(result).items() if type(v) in (int, float)})
    add_results(path, rows, log)


def read_progress(path: Path, log: Log) -> None:
    rows = [row for _, row in csv_rows(path, whole_lines(path))]
    if rows and "config" in rows[-1]:
        # It is a `repr`, and one that holds an object cannot be read.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            log.config = dict(ast.literal_eval(rows[-1]["config"]))
    numbers = ({k: v for k, v in numbers_in(row).items() if k != "trial_id"} for row in rows)
    add_results(path, [*numbers], log)


def add_results(path: Path, rows: list[dict[str, float]], log: Log) -> None:
    """Take flat results, from any of the three files that hold them."""
    clock = next((key for key in _CLOCKS if any(row.get(key, 0) > 0 for row in rows)), ITERATION)
    results, step = [], 0
    for place, values in enumerate(rows, 1):
        if clock == ITERATION or not math.isnan(values.get(clock, math.nan)):
            step = count_in(values, clock, f"{path}, result {place}")
        results.append(Result(step, values.get("timestamp"), renamed(dict(_known(values)))))
    log.results = last_attempt(results, path)
    if rows and "timestamp" in rows[0]:
        log.began = rows[0]["timestamp"] - rows[0].get("time_total_s", 0)
    if trial := _TRIAL.match(path.resolve().parent.name):
        log.name = trial[1]


def _known(values: dict[str, float]) -> Iterable[tuple[str, float]]:
    """Leave out the NaN that stands for "no episode has ended", which is no divergence."""
    for key, value in values.items():
        part, found, _ = key.partition("episode_")
        length = values.get(f"{part}episode_len_mean", math.nan)
        if not (found and math.isnan(value) and math.isnan(length)):
            yield key, value
