"""Reading a trace file line by line, and telling a kill from damage."""

import codecs
import gzip
import io
import mmap
import operator
import os
import re
import shutil
import sys
import tempfile
import warnings
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import orjson

from rlbus.events import Event, event_classes
from rlbus.traces.format.batches import PIECE
from rlbus.traces.format.encoding import decoded_data
from rlbus.traces.format.hiding import Secrets
from rlbus.traces.format.lines import COLUMNS, FORMAT
from rlbus.traces.format.upgrading import upgrade
from rlbus.utils.types import StrPath

MAX_BYTES = 2**20
"""The longest line that is read."""

MAX_DEPTH = 100
"""The deepest nesting that is read."""

STDIN = "-"
"""The path that means standard input."""

SEE_IMPORT = "rlbus import converts other tools' logs"

Line = dict[str, Any]

Place = float
"""A line's number. A whole line that lost its end, and shares the next one's, has a half less."""

_NUMBER = (float, int)
_header = operator.itemgetter(
    "event", "time", "seq", "run", "source", "runner", "step", "episodes", "iteration", "data"
)
_FIRST_LINE = re.compile(rb'{"format":\d+,"(?:event|excerpt|run_id)":')
_MAX_JOINED = 16  # writers in a row that were killed within their first line
_TAIL_BYTES = 2**23  # room for the episodes that thousands of slots abort after a run's end
_LAST_TIME = 2**37  # in the year 6325; a time in milliseconds is later


class TraceError(ValueError):
    """A file cannot be read as a trace. The message names the file and any line at fault."""


class TraceWarning(UserWarning):
    """A part of a trace was skipped, or cannot be given back as it was."""


class _Damage(Exception):
    def __init__(self, why: str, *, maybe_cut: bool = False) -> None:
        self.why, self.maybe_cut = why, maybe_cut


def read_trace(
    path: StrPath,
    events: str | type[Event] | Iterable[str | type[Event]] | None = None,
    *,
    skip_bad: bool = False,
) -> Iterator[Line]:
    """Yield a trace's lines in today's format and without secrets, in constant memory.

    A line that a kill cut short is skipped with a `TraceWarning`. Work that a resume undid is
    included.

    Args:
        path: A plain or `.gz` trace, or `"-"` for standard input.
        events: Keep only these events, given by name or by class (with its subclasses).
        skip_bad: Skip damaged lines, and count them in one `TraceWarning`.

    Returns:
        An iterator of dicts, in which NaN and infinity are `None` and listed in `non_finite`.

    Raises:
        TraceError: While iterating, if the file is missing, damaged, empty or not a trace.
        TypeError: If `events` holds something other than names and event classes.
    """
    names = None if events is None else _names(events)
    lines = Reader(path, skip_bad=skip_bad).lines()
    return (line for _, line in lines if names is None or line["event"] in names)


def last_lines(path: Path) -> Iterator[Line]:
    """Yield the whole lines near a trace's end, the last first. Only a packed one is all read."""
    if path.suffix == ".gz":
        yield from reversed(deque(read_trace(path), maxlen=_TAIL_BYTES // 256))
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = len(content)
        first = max(end - _TAIL_BYTES, 0)
        while end > first:
            start = max(content.rfind(b"\n", first, end - 1) + 1, first)
            with suppress(_Damage):
                _check(line := _parse(content[start:end].removeprefix(codecs.BOM_UTF8)))
                yield line
            end = start


def _names(events: Any) -> set[str]:
    names = set()
    for event in [events] if isinstance(events, str | type) else events:
        if isinstance(event, str):
            names.add(event)
        elif isinstance(event, type) and issubclass(event, Event):
            known = event_classes().items()
            names |= {name for name, classes in known for cls in classes if issubclass(cls, event)}
        else:
            raise TypeError(f"expected an event's name or class, found {event!r}")
    return names


class Reader:
    """One trace file, which may be read several times. Only the first reading warns."""

    def __init__(self, path: StrPath, *, skip_bad: bool = False) -> None:
        self.name = os.fsdecode(path)
        self.path = None if path == STDIN else Path(path)
        self.skipped = 0
        """The damaged lines that the latest reading skipped."""
        self.progress: Callable[[int], None] | None = None
        """Is told now and then how many bytes have been read."""
        self._label = "standard input" if self.path is None else self.name
        self.skip_bad = skip_bad
        self._copy: IO[bytes] | None = None
        self._readings = 0
        self._first_damage = ""

    def keep(self) -> None:
        """Get ready to be read more than once: what a pipe gives goes to a temporary file."""
        if self.path is None or self.path.is_fifo():
            copy = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, copy.close)
            with self._open() as file:
                shutil.copyfileobj(file, copy)
            self._copy = copy

    def lines(self, wait: Callable[[], None] | None = None) -> Iterator[tuple[Place, Line]]:
        """Yield each line after its number. With `wait`, call it at a file's end and read on."""
        if self.path is not None and self.path.is_dir():
            raise TraceError(f"{self._label} is a folder; give a trace file")
        self._readings += 1
        self.skipped = 0
        try:
            with self._open() as file:
                yield from self._parsed(self._split(file, wait))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise TraceError(f"cannot decompress {self._label}: {error}") from None
        except BrokenPipeError:  # from what `wait` printed
            raise
        except OSError as error:
            raise TraceError(f"cannot read {self._label}: {error.strerror}") from error

    def warn(self, message: str) -> None:
        if self._readings == 1:
            warnings.warn(message, TraceWarning, stacklevel=2)

    def _open(self) -> AbstractContextManager[IO[bytes]]:
        if self._copy is not None:
            self._copy.seek(0)
            return nullcontext(self._copy)
        return nullcontext(sys.stdin.buffer) if self.path is None else open(self.path, "rb")

    def _split(self, file: IO[bytes], wait: Callable[[], None] | None) -> Iterator[bytes]:
        """Yield the raw lines. Of one that is too long, only enough to show that."""
        stream: Any = file
        if self.name.endswith(".gz"):
            stream, wait = io.BufferedReader(gzip.GzipFile(fileobj=file)), None
        elif self.path is None or not self.path.is_file():
            wait = None  # a pipe waits by itself
        read, count = stream.readline, 0
        while True:
            raw = read(MAX_BYTES + 1)
            while wait is not None and not raw.endswith(b"\n") and len(raw) <= MAX_BYTES:
                wait()
                now = os.stat(self.name)
                if not os.path.samestat(now, os.fstat(file.fileno())) or now.st_size < file.tell():
                    raise TraceError(
                        f"{self._label} was replaced or shortened while it was followed"
                    )
                raw += read(MAX_BYTES + 1 - len(raw))
            if not raw:
                return
            yield raw
            while len(raw) > MAX_BYTES and not raw.endswith(b"\n"):
                raw = read(MAX_BYTES + 1)
            count += 1
            if not count % 8192 and self.progress is not None:
                self.progress(file.tell())

    def _parsed(self, raws: Iterator[bytes]) -> Iterator[tuple[Place, Line]]:
        found = cut = False
        version, secrets = 1, Secrets()
        pieces: list[Line] = []
        # A broken line was cut by a kill if the file ends within it or a new writer begins next.
        held: tuple[int, _Damage] | None = None
        for number, raw in enumerate(raws, 1):
            if raw[0] != 123:  # not "{"
                raw = raw.removeprefix(codecs.BOM_UTF8)
                if not raw.strip() and len(raw) <= MAX_BYTES:
                    continue
            if held is not None:
                if b'{"format":'.startswith(raw[:10].rstrip()):
                    self._was_cut(held[0])
                else:
                    self._damaged(*held, found)
                held = None
            try:
                try:
                    line = _parse(raw)
                except _Damage as damage:
                    before, line = _unjoin(raw, damage)
                    if before is None:
                        self._was_cut(number)
                    else:
                        upgrade(before, version)
                        secrets.hide_in(before)
                        yield number - 0.5, before
                if type(stated := line.get("format")) is int and stated > FORMAT:
                    raise TraceError(
                        f"{self._label}, line {number}: the trace has format {stated} and this "
                        f"rlbus reads format {FORMAT}; a newer format needs a newer rlbus"
                    )
                if "pieces" in line:
                    line = _joined(pieces, line)
                _check(line)
            except _Damage as damage:
                if not damage.maybe_cut:
                    self._damaged(number, damage, found)
                elif raw.endswith(b"\n"):
                    held = number, damage
                else:
                    cut = True
                    self._was_cut(number)
                continue
            found, version = True, stated or version
            if version < FORMAT:
                upgrade(line, version)
            if line["event"] == PIECE:
                pieces.append(line)
                continue
            if secrets.may_be_in(line["event"], raw):
                secrets.hide_in(line)
            yield number, line
        if held is not None:
            self._damaged(*held, found)
        if not found and self.skipped:
            raise TraceError(
                f"{self._label} is not an rlbus trace: {self._first_damage}; {SEE_IMPORT}"
            )
        if not found:
            raise TraceError(f"{self._label} " + ("has no whole line" if cut else "is empty"))
        if self.skipped:
            self.warn(
                f"{self._label}: skipped {self.skipped:,} damaged line(s); {self._first_damage}"
            )

    def _was_cut(self, number: int) -> None:
        self.warn(f"{self._label}, line {number}: skipped a line cut short, as by a kill")

    def _damaged(self, number: int, damage: _Damage, is_trace: bool) -> None:
        what = f"line {number} {damage.why}"
        if not self.skip_bad:
            raise TraceError(
                f"{self._label} is damaged: {what}; --skip-bad (skip_bad=True) reads past it"
                if is_trace
                else f"{self._label} is not an rlbus trace, or its start is damaged: {what}; "
                f"{SEE_IMPORT}"
            ) from None
        if not self.skipped:
            self._first_damage = what
        self.skipped += 1


def _parse(raw: bytes) -> Line:
    if len(raw) > MAX_BYTES:
        raise _Damage(f"is longer than the limit of {MAX_BYTES:,} bytes")
    try:
        line = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg:
            raise _Damage(f"is nested deeper than the limit of {MAX_DEPTH}") from None
        # A power cut can leave zeros where the last lines were.
        maybe_cut = raw[:2].rstrip() in (b"{", b'{"', b"{{", b"\0\0") and b"}\r{" not in raw
        raise _Damage(f"is not JSON in UTF-8 ({error.msg})", maybe_cut=maybe_cut) from None
    if type(line) is not dict:
        raise _Damage("is not a JSON object")
    if raw.count(b"{") + raw.count(b"[") > MAX_DEPTH:
        _check_depth(line)
    return line


def _check_depth(line: Line) -> None:
    level: list[Any] = [line]
    for _ in range(MAX_DEPTH):
        members = (m for one in level for m in (one.values() if type(one) is dict else one))
        level = [member for member in members if type(member) in (dict, list)]
    if level:
        raise _Damage(f"is nested deeper than the limit of {MAX_DEPTH}")


def _unjoin(raw: bytes, damage: _Damage) -> tuple[Line | None, Line]:
    """Part a killed writer's last line from the first line that `cat` put straight after it.

    Return the one if it is whole, and the other. Raise `damage` if this is no such pair.
    """
    starts = [match.start() for match in _FIRST_LINE.finditer(raw, 1)] if damage.maybe_cut else []
    for start in starts[:_MAX_JOINED]:
        try:
            first = _parse(raw[start:])
        except _Damage:
            continue
        try:
            _check(last := _parse(raw[:start].removesuffix(codecs.BOM_UTF8)))
        except _Damage:
            return None, first
        return last, first
    raise damage


def _joined(pieces: list[Line], line: Line) -> Line:
    """Give a line the fields that were too long for it, and the marks on their first piece."""
    try:
        count = line.pop("pieces")
        first, texts = pieces[-count], [piece["data"]["text"] for piece in pieces[-count:]]
        joined: Line = first | line | orjson.loads("".join(texts))
    except (LookupError, TypeError, orjson.JSONDecodeError):
        raise _Damage("lacks some of the pieces that come before it") from None
    finally:
        pieces.clear()
    _check_depth(joined)
    return joined


def _check(line: Line) -> None:
    """Refuse what the readers of a line could not rely on."""
    if line.get("format", FORMAT) not in (1, FORMAT):
        raise _Damage("has a `format` that is not a version of rlbus's")
    try:
        event, time, seq, run, source, runner, step, episodes, iteration, data = _header(line)
    except KeyError as error:
        raise _Damage(f"has no `{error.args[0]}`") from None
    agent_steps = line.get("agent_steps", 0)
    # Spelt out, since a loop over the fields takes longer than parsing the line.
    if not (type(event) is type(source) is str and (run is None or type(run) is str)):
        raise _Damage("has an `event`, `source` or `run` that is not text")
    if type(time) not in _NUMBER or not 0 <= time < _LAST_TIME:
        raise _Damage("has a `time` that is not in Unix seconds")
    if not (
        type(step) is type(episodes) is type(iteration) is type(agent_steps) is type(seq) is int
        and (step | episodes | iteration | agent_steps) >= 0
        and type(line.get("seconds", 0)) in _NUMBER
    ):
        raise _Damage("has a count that is negative or not a whole number")
    if type(data) is not dict or not (runner is None or type(runner) is int):
        raise _Damage("has a wrong kind of `data` or `runner`")
    if "restored" in line and not (
        type(restored := line["restored"]) is list
        and [type(count) is int and count >= 0 for count in restored] == [True] * 3
    ):
        raise _Damage("has a wrong kind of `restored`")
    if type(line.get("run_id", "")) is not str:
        raise _Damage("has a `run_id` that is not text")
    places = line.get("non_finite", ())
    if places != () and not (
        type(places) is dict and all(v in ("nan", "inf", "-inf") for v in places.values())
    ):
        raise _Damage("has a wrong kind of `non_finite`")
    if event == "episode_end":
        episode = data.get("episode")
        if type(episode) is dict and not (
            (type(episode.get("return")) in _NUMBER or "data.episode.return" in places)
            and type(episode.get("length")) is int
            and (type(data.get("game_return", 0)) in _NUMBER or "data.game_return" in places)
        ):
            raise _Damage("has an episode whose return or length is not a number")
    elif event == "algorithm_end" and not _are_stops(data.get("stops", [])):
        raise _Damage("has `stops` that are not a list of kinds and reasons")
    elif event == "episodes_ended" and not _is_batch(decoded_data(line)):
        raise _Damage("has episodes whose columns differ in length, or are not numbers")


def _are_stops(stops: Any) -> bool:
    return type(stops) is list and all(
        type(stop) is dict and stop.keys() >= {"kind", "reason", "undone"} for stop in stops
    )


def _is_batch(data: dict[str, Any]) -> bool:
    custom = data.get("custom", {})
    return (
        all(
            type(column := data.get(name)) is list
            and len(column) == len(data["slots"]) > 0
            and set(map(type, column)) <= {kind, int}
            for name, kind in COLUMNS.items()
        )
        and type(custom) is dict
        and all(type(one) is list and len(one) == len(data["slots"]) for one in custom.values())
    )
