"""Reading a file of transcripts in constant memory, without the work that a resume undid."""

import codecs
import gzip
import math
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson
from attrs import define

from rlbus.traces.format.reading import TraceError, TraceWarning
from rlbus.traces.transcripts.format import (
    FORMAT,
    HEADER,
    MARK,
    MAX_LINE_BYTES,
    Record,
    open_to_read,
    upgrade,
)

_FIELDS: dict[str, Any] = {
    "step": int,
    "task": object,
    "group": object,
    "version": object,
    "return": float | int | str | None,
    "scores": dict,
    "tokens": int,
    "messages": list,
    "reason": str | None,
    "error": str | None,
    "truncated": bool,
    "cut": bool,
}
_TRAINING = b'"source":"train"'  # within a text, the quotes would be escaped

Clock = tuple[int, ...]


@define(eq=False)
class _Leg:
    """A stretch in which the clock only goes forward."""

    run_id: str
    format: int
    start: Clock
    parent: "tuple[_Leg, float] | None" = None
    """The leg that it took up, and the line up to which it did."""
    trained: bool = False
    kept_until: tuple[float, float, float] = (math.inf, math.inf, math.inf)
    """The last line, step and iteration that no resume undid."""

    def keeps(self, *place: int) -> bool:
        return all(at <= last for at, last in zip(place, self.kept_until, strict=True))


class TranscriptReader:
    """One file, which may be read several times. Only the first reading warns.

    Args:
        path: A plain or `.gz` file of transcripts.
        run_id: The one run to read. By default, all that it holds.
        skip_bad: Whether to skip damaged lines, and count them in a warning.
    """

    def __init__(self, path: Path, run_id: str | None = None, *, skip_bad: bool = False) -> None:
        self.path, self._run_id, self._skip_bad = path, run_id, skip_bad
        self._legs: dict[int, _Leg] | None = None  # by their first lines
        self._last_line = 0

    def rollouts(self, source: str = "train") -> Iterator[Record]:
        """Yield one source's rollouts. Lines written since the first reading are left out."""
        is_first = self._legs is None
        legs = self._legs = self._read_legs() if self._legs is None else self._legs
        leg, notes, damaged = None, [], 0
        for number, raw, may_be_cut in self._lines():
            if number > self._last_line:
                break
            leg = legs.get(number, leg)
            try:
                line = orjson.loads(raw)
                if raw.startswith(MARK):
                    continue
                if leg is None:
                    raise ValueError("no header comes before it")
                record = _record(line := upgrade(line, leg.format))
                is_wanted = line["source"] == source and self._run_id in (None, leg.run_id)
                is_wanted &= leg.keeps(number, line["step"], line["iteration"])
            except (ValueError, TypeError, KeyError) as error:
                if may_be_cut and isinstance(error, orjson.JSONDecodeError):
                    notes.append(f"line {number}: skipped a line cut short, as by a kill")
                elif self._skip_bad:
                    damaged += 1
                else:
                    raise TraceError(
                        f"{self.path} is damaged: line {number} is not a rollout; --skip-bad "
                        "(skip_bad=True) reads past it"
                    ) from None
                continue
            if is_wanted:
                yield record
        notes += [f"skipped {damaged:,} damaged line(s)"] if damaged else []
        for note in notes if is_first else ():
            warnings.warn(f"{self.path}: {note}", TraceWarning, stacklevel=2)

    def _lines(self) -> Iterator[tuple[int, bytes, bool]]:
        """Yield each line's number, its text, and whether a writer may have been killed in it."""
        held, number = None, 0
        try:
            with open_to_read(self.path) as file:
                while raw := file.readline(MAX_LINE_BYTES + 2):
                    number, end = number + 1, raw
                    while end and not end.endswith(b"\n"):
                        end = file.readline(MAX_LINE_BYTES)
                    if not raw.startswith(b"{"):
                        raw = raw.removeprefix(codecs.BOM_UTF8).lstrip()
                    if raw:
                        if held is not None:
                            yield *held, HEADER.startswith(raw[: len(HEADER)].rstrip())
                        held = number, raw
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise TraceError(f"cannot decompress {self.path}: {error}") from None
        except OSError as error:
            raise TraceError(f"cannot read {self.path}: {error.strerror}") from error
        if held is not None:
            yield *held, not held[1].endswith(b"\n") and b"}\r{" not in held[1]

    def _read_legs(self) -> dict[int, _Leg]:
        """Read the marks alone. What is damaged is left for `rollouts` to report."""
        legs: dict[int, _Leg] = {}
        named: dict[str, _Leg] = {}
        runs: dict[str, list[_Leg]] = {}
        saves: dict[tuple[str, Clock], tuple[_Leg, float]] = {}
        leg = None
        for number, raw, _ in self._lines():
            self._last_line = number
            if not raw.startswith(MARK):
                if leg is not None and not leg.trained:
                    leg.trained = _TRAINING in raw
                continue
            try:
                mark = orjson.loads(raw)
            except orjson.JSONDecodeError:
                continue
            if mark["kind"] == "rollouts":
                new = self._leg_of(mark)
                leg = legs[number] = named.setdefault(str(mark.get("leg")), new)
                if leg is new:
                    earlier = runs.setdefault(leg.run_id, [])
                    leg.parent = saves.get((leg.run_id, leg.start)) or _passing(earlier, leg.start)
                    earlier.append(leg)
            elif leg is not None:
                saves[leg.run_id, self._clock(mark.get("clock"))] = leg, number
        for run in runs.values():
            _undo(run)
        return legs

    def _leg_of(self, mark: Record) -> _Leg:
        version = mark.get("format")
        if type(version) is not int or not 0 < version <= FORMAT:
            raise TraceError(
                f"{self.path}, line {self._last_line}: it has format {version!r:.20} and this "
                f"rlbus reads up to format {FORMAT}; a newer format needs a newer rlbus"
            )
        return _Leg(str(mark.get("run_id")), version, self._clock(mark.get("start")))

    def _clock(self, counts: Any) -> Clock:
        if type(counts) is not list or list(map(type, counts)) != [int] * 3:
            raise TraceError(f"{self.path} is damaged: line {self._last_line} has no valid clock")
        return tuple(counts)


def _passing(earlier: list[_Leg], start: Clock) -> tuple[_Leg, float] | None:
    """Find where the clock passed `start`, for a checkpoint whose saving is not marked."""
    passed = (leg for leg in reversed(earlier) if leg.trained and leg.start <= start)
    return next(((leg, math.inf) for leg in passed if any(start)), None)


def _undo(legs: list[_Leg]) -> None:
    """Keep the work that leads to the last training. A restore alone undoes nothing."""
    leg = next((leg for leg in reversed(legs) if leg.trained), legs[0])
    for earlier in legs[: legs.index(leg)]:
        earlier.kept_until = (0, 0, 0)
    while leg.parent is not None:
        (steps, _, iterations), (leg, line) = leg.start, leg.parent
        leg.kept_until = (line, steps, iterations)


def _record(line: Record) -> Record:
    record = {name: line[name] for name in _FIELDS}
    if not all(isinstance(record[name], kind) for name, kind in _FIELDS.items()):
        raise TypeError("a field is of the wrong kind")
    record["return"] = _number(record["return"])
    record["scores"] = {name: _number(score) for name, score in record["scores"].items()}
    return record


def _number(value: Any) -> float | None:
    return None if value is None else float(value)
