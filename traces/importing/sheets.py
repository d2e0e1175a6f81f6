"""Tables as programs, people and spreadsheets save them."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

from rlbus.traces.format.reading import TraceError

_DELIMITERS = ",;\t| "
_TITLE_ROWS = 50  # how far down the header is looked for
_MISSING = frozenset({"", "-", "na", "n/a", "#n/a", "null", "none"})
_WHOLE = r"(\d+|[1-9]\d?\d?([{thousands}'\s]\d\d\d)+)"
_NUMBER = r"[-+]?((" + _WHOLE + r"([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?|nan|inf|infinity)"
_BY_MARK = {
    ".": re.compile(_NUMBER.format(mark=".", thousands=","), re.I),
    ",": re.compile(_NUMBER.format(mark=",", thousands="."), re.I),
}

Row = tuple[int, list[str]]
"""The number of a row's line, and its cells."""


class Sheet:
    """A table whose header has the `required` names, in any case, or whose `columns` are given."""

    def __init__(self, path: Path, required: Collection[str], columns: Sequence[str] = ()) -> None:
        self.path = path
        self._delimiter, head, rows = _split(path, read_text(path), required, columns)
        names = [name.lower() if name.lower() in required else name for name in head]
        self.places = {name: place for place, name in enumerate(names) if name}
        """Where each column is. One with no name, such as pandas's index, is left out."""
        if twice := [name for name in self.places if names.count(name) > 1]:
            raise TraceError(f"{path} has two columns named {twice[0]!r}")
        self.rows: list[Row] = []
        for line, cells in rows:
            if any(cells[len(names) :]):
                raise self.error(line, f"has {len(cells)} cells, for {len(names)} columns")
            if cells != head:
                self.rows.append((line, cells + [""] * (len(names) - len(cells))))
        if not self.rows:
            raise TraceError(f"{path} has no rows")

    def texts(self, name: str) -> list[str]:
        return [cells[self.places[name]] for _, cells in self.rows]

    def has_numbers(self, name: str) -> bool:
        """Tell whether most of a column's values are numbers, so that the others are mistakes."""
        filled = [text for text in self.texts(name) if text.lower() not in _MISSING]
        return bool(filled) and 2 * sum(bool(_readings(text)) for text in filled) >= len(filled)

    def numbers(self, name: str) -> list[float | None]:
        """Return a column's numbers, with `None` for an empty cell."""
        lines = (line for line, _ in self.rows)
        return [self._number(*cell, name) for cell in zip(lines, self.texts(name), strict=True)]

    def filled(self, name: str) -> list[float]:
        """Return a column that must have a finite number in each row."""
        numbers = []
        for (line, _), number in zip(self.rows, self.numbers(name), strict=True):
            if number is None or not math.isfinite(number):
                raise self.error(line, f"has no finite number under {name!r}")
            numbers.append(number)
        return numbers

    def error(self, line: int, problem: str) -> TraceError:
        return TraceError(f"{self.path}, line {line}: {problem}")

    def _number(self, line: int, text: str, name: str) -> float | None:
        if text.lower() in _MISSING:
            return None
        readings = _readings(text)
        if not readings:
            raise self.error(line, f"{text!r} under {name!r} is not a number")
        if len(set(map(repr, readings.values()))) == 1:
            return next(iter(readings.values()))
        if self._decimal_mark is None and ("," in text or self._delimiter == ";"):
            raise self.error(
                line,
                f"{text!r} under {name!r} may be {readings['.']:g} or {readings[',']:g}; save the "
                "table with commas between cells, decimal points and no thousands marks",
            )
        return readings[self._decimal_mark or "."]

    @cached_property
    def _decimal_mark(self) -> str | None:
        """The mark that the table's other numbers show it to use, for reading one such as 1,234."""
        readings = (_readings(cell) for _, cells in self.rows for cell in cells)
        marks = {mark for one in readings if len(one) == 1 for mark in one}
        return marks.pop() if len(marks) == 1 else None


def read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise TraceError(f"{path} is not text in UTF-8; save it as that")
    return text


def read_ranges(path: Path) -> dict[str, tuple[float, float]]:
    """Read the table of `--normalize`."""
    sheet = Sheet(path, ("task", "low", "high"))
    columns = sheet.rows, sheet.texts("task"), sheet.filled("low"), sheet.filled("high")
    ranges: dict[str, tuple[float, float]] = {}
    for (line, _), task, low, high in zip(*columns, strict=True):
        if low >= high:
            raise sheet.error(line, "low must be below high; for a cost, use --mode min")
        if ranges.setdefault(task, (low, high)) != (low, high):
            raise sheet.error(line, f"the task {task!r} has another row, with other numbers")
    return ranges


def _readings(text: str) -> dict[str, float]:
    """Return the number that a text is, under each decimal mark that fits it.

    >>> _readings("1,234"), _readings("1.234,5")
    ({'.': 1234.0, ',': 1.234}, {',': 1234.5})
    """
    text = text.replace("\N{MINUS SIGN}", "-")
    return {
        mark: float(re.sub(rf"[^\w{mark}+-]", "", text).replace(",", "."))
        for mark, pattern in _BY_MARK.items()
        if pattern.fullmatch(text)
    }


def _split(
    path: Path, text: str, required: Collection[str], columns: Sequence[str]
) -> tuple[str, list[str], Iterator[Row]]:
    """Return the delimiter under which a header is found, the header, and the rows below it."""
    for delimiter in _DELIMITERS:
        rows = _rows(path, text, delimiter)
        if columns:
            if len(next(rows, (0, []))[1]) == len(columns):
                return delimiter, [*columns], _rows(path, text, delimiter)
            continue
        for _, cells in islice(rows, _TITLE_ROWS):
            if {cell.lower() for cell in cells}.issuperset(required):
                return delimiter, cells, rows
    if columns:
        raise TraceError(f"the first row of {path} does not have the {len(columns)} columns named")
    raise TraceError(f"{path} has no header that names {', '.join(map(repr, required))}")


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows that are neither empty nor comments."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not cells[0].startswith("#"):
                yield reader.line_num, cells
    except csv.Error as error:
        raise TraceError(f"{path}, line {reader.line_num}: {error}") from None
