"""Reading a trace file line by line, and telling a kill from damage."""

import codecs
import gzip
import io
import operator
import os
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import orjson

from rlbus.events import Event, event_classes
from rlbus.traces.format.lines import FORMAT
from rlbus.utils.types import StrPath

MAX_BYTES = 2**20
"""The longest line that is read."""

MAX_DEPTH = 100
"""The deepest nesting that is read."""

Line = dict[str, Any]

_NUMBER = (float, int)
_header = operator.itemgetter(
    "event", "time", "seq", "run", "source", "runner", "step", "episodes", "iteration", "data"
)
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
    """Yield the lines of a plain or `.gz` trace as they were written, in constant memory.

    `events` keeps only these events, given by name or by class (with its subclasses). A line
    that a kill cut short is skipped with a `TraceWarning`. Other damage raises `TraceError`, or
    with `skip_bad` is skipped and counted in one warning.
    """
    names = None if events is None else _names(events)
    lines = Reader(path, skip_bad=skip_bad).lines()
    return (line for _, line in lines if names is None or line["event"] in names)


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

    def __init__(
        self,
        path: StrPath,
        *,
        skip_bad: bool = False,
        progress: Callable[[int], None] | None = None,
    ) -> None:
        self.path = Path(path)
        self.skipped = 0
        """The damaged lines that the latest reading skipped."""
        self._skip_bad = skip_bad
        self._progress = progress  # is told now and then how many bytes have been read
        self._readings = 0
        self._first_damage = ""

    def lines(self, wait: Callable[[], None] | None = None) -> Iterator[tuple[int, Line]]:
        """Yield each line after its number. With `wait`, call it at the end and read on."""
        if self.path.is_dir():
            raise TraceError(f"{self.path} is a folder; give a trace file")
        if self._readings and not self.path.is_file():
            raise TraceError(f"{self.path} must be read twice, so it must be a file and not a pipe")
        self._readings += 1
        self.skipped = 0
        try:
            with open(self.path, "rb") as file:
                yield from self._parsed(self._split(file, wait))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise TraceError(f"cannot decompress {self.path}: {error}") from None
        except BrokenPipeError:  # from what `wait` printed
            raise
        except OSError as error:
            raise TraceError(f"cannot read {self.path}: {error.strerror}") from error

    def warn(self, message: str) -> None:
        if self._readings == 1:
            warnings.warn(message, TraceWarning, stacklevel=2)

    def _split(self, file: io.BufferedReader, wait: Callable[[], None] | None) -> Iterator[bytes]:
        """Yield the raw lines. Of one that is too long, only enough to show that."""
        stream: Any = file
        if self.path.suffix == ".gz":
            stream, wait = io.BufferedReader(gzip.GzipFile(fileobj=file)), None
        read, count = stream.readline, 0
        while True:
            raw = read(MAX_BYTES + 1)
            while wait is not None and not raw.endswith(b"\n") and len(raw) <= MAX_BYTES:
                wait()
                now = os.stat(self.path)
                if not os.path.samestat(now, os.fstat(file.fileno())) or now.st_size < file.tell():
                    raise TraceError(f"{self.path} was replaced or shortened while it was followed")
                raw += read(MAX_BYTES + 1 - len(raw))
            if not raw:
                return
            yield raw
            while len(raw) > MAX_BYTES and not raw.endswith(b"\n"):
                raw = read(MAX_BYTES + 1)
            count += 1
            if not count % 8192 and self._progress is not None:
                self._progress(file.tell())

    def _parsed(self, raws: Iterator[bytes]) -> Iterator[tuple[int, Line]]:
        found = cut = False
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
                line = _parse(raw)
                if type(version := line.get("format")) is int and version > FORMAT:
                    raise TraceError(
                        f"{self.path}, line {number}: the trace has format {version} and this "
                        f"rlbus reads format {FORMAT}; a newer format needs a newer rlbus"
                    )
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
            found = True
            yield number, line
        if held is not None:
            self._damaged(*held, found)
        if not found and self.skipped:
            raise TraceError(f"{self.path} is not an rlbus trace: {self._first_damage}")
        if not found:
            raise TraceError(f"{self.path} " + ("has no whole line" if cut else "is empty"))
        if self.skipped:
            self.warn(
                f"{self.path}: skipped {self.skipped:,} damaged line(s); {self._first_damage}"
            )

    def _was_cut(self, number: int) -> None:
        self.warn(f"{self.path}, line {number}: skipped a line cut short, as by a kill")

    def _damaged(self, number: int, damage: _Damage, is_trace: bool) -> None:
        what = f"line {number} {damage.why}"
        if not self._skip_bad:
            raise TraceError(
                f"{self.path} is damaged: {what}; --skip-bad (skip_bad=True) reads past it"
                if is_trace
                else f"{self.path} is not an rlbus trace, or its start is damaged: {what}"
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
        maybe_cut = raw[:2].rstrip() in (b"{", b'{"', b"\0\0") and b"}\r{" not in raw
        raise _Damage(f"is not JSON in UTF-8 ({error.msg})", maybe_cut=maybe_cut) from None
    if type(line) is not dict:
        raise _Damage("is not a JSON object")
    if raw.count(b"{") + raw.count(b"[") > MAX_DEPTH:
        level: list[Any] = [line]
        for _ in range(MAX_DEPTH):
            members = (m for one in level for m in (one.values() if type(one) is dict else one))
            level = [member for member in members if type(member) in (dict, list)]
        if level:
            raise _Damage(f"is nested deeper than the limit of {MAX_DEPTH}")
    return line


def _check(line: Line) -> None:
    """Refuse what the readers of a line could not rely on."""
    if line.get("format", FORMAT) != FORMAT:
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
