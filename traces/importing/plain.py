"""A plain table, in which `step` is the clock and the other numbers are results."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from rlbus.traces.analysis.configurations import seeds_of
from rlbus.traces.format.reading import TraceError
from rlbus.traces.importing.logs import MEAN, Log, Result, renamed, setting, warn
from rlbus.traces.importing.sheets import Sheet


def read_plain(path: Path, columns: Sequence[str]) -> list[Log]:
    """Return the table's run, or its runs if columns of text or seeds tell several apart."""
    sheet = Sheet(path, ["step"], columns)
    lines, steps = [line for line, _ in sheet.rows], sheet.filled("step")
    for line, step in zip(lines, steps, strict=True):
        if not (0 <= step < 2**63 and step.is_integer()):
            raise sheet.error(line, f"the step {step:g} is not a whole number from 0 up")
    others = [name for name in sheet.places if name != "step"]
    seeds = seeds_of(dict.fromkeys(others))
    numbers = {
        key: sheet.numbers(key) for key in others if key not in seeds and sheet.has_numbers(key)
    }
    if not numbers:
        raise TraceError(f"{path} has no column of numbers besides 'step'")
    labels = {key: sheet.texts(key) for key in others if key not in numbers}
    # Text that changes within a run, such as a date, is no setting.
    most = 1 if len(set(steps)) == len(steps) else len(steps) // 2
    labels = {
        key: texts
        for key, texts in labels.items()
        if all(texts) and (key in seeds or len(set(texts)) <= most)
    }
    for key in others:
        if key not in numbers and key not in labels and any(sheet.texts(key)):
            warn(f"{path}: the column {key!r} is left out, since it is not numbers or a setting")
    numbers = {
        MEAN if key.lower().replace(" ", "_") == MEAN else key: column
        for key, column in numbers.items()
    }
    runs = defaultdict(list)
    for row in range(len(steps)):
        runs[tuple(texts[row] for texts in labels.values())].append(row)
    logs = []
    for texts, rows in runs.items():
        back = [row for before, row in pairwise(rows) if steps[row] < steps[before]]
        if back and len({steps[row] for row in rows}) < len(rows):
            problem = "the steps start again; tell runs apart by a column 'seed', or by a file each"
            raise sheet.error(lines[back[0]], problem)
        log = Log(config=dict(zip(labels, map(setting, texts), strict=True)))
        for row in sorted(rows, key=steps.__getitem__):
            values = {key: v for key, column in numbers.items() if (v := column[row]) is not None}
            log.results.append(Result(int(steps[row]), None, renamed(values)))
        logs.append(log)
    return logs
