"""Files that a program wrote a line at a time, and whose last line a kill may have cut."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from rlbus.traces.format.reading import TraceError
from rlbus.traces.importing.logs import warn
from rlbus.traces.importing.sheets import read_text

_LONGEST_CELL = 2**30  # RLlib puts each episode's return in one


def whole_lines(path: Path) -> str:
    whole, end, rest = read_text(path).rpartition("\n")
    if rest.strip():
        warn_of_cut(path)
    return whole + end


def warn_of_cut(path: Path) -> None:
    warn(f"{path}: its last record has no end, as after a kill, and is left out")


def csv_rows(path: Path, text: str, skipped: int = 0) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row after the number of its line. `skipped` lines came before the text."""
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(io.StringIO(text))
    try:
        head = next(reader, [])
        for cells in reader:
            line = reader.line_num + skipped
            if cells and len(cells) != len(head):
                raise TraceError(f"{path}, line {line}: has {len(cells)} cells, not {len(head)}")
            if cells and cells != head:
                yield line, dict(zip(head, cells, strict=True))
    except csv.Error as error:
        raise TraceError(f"{path}, line {reader.line_num + skipped}: {error}") from None


def numbers_in(row: dict[str, str]) -> dict[str, float]:
    """
    >>> numbers_in({"a": "1", "b": "", "c": "text", "d": "-inf"})
    {'a': 1.0, 'd': -inf}
    """
    numbers = {}
    for key, text in row.items():
        try:
            numbers[key] = float(text)
        except ValueError:
            continue
    return numbers


def count_in(values: dict[str, float], key: str, where: str) -> int:
    if not 0 <= values.get(key, -1) < 2**63:
        raise TraceError(f"{where}: has no count under {key!r}")
    return round(values[key])
