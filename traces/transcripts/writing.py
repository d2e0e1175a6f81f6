"""Appending rollouts to a file of transcripts."""

import os
import secrets
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple
from weakref import WeakKeyDictionary

import orjson

from rlbus.events import Bus, RolloutEnd, TranscriptsOpened
from rlbus.traces.format.configs import by_value
from rlbus.traces.format.encoding import as_plain, encode_whole
from rlbus.traces.format.hiding import Secrets
from rlbus.traces.format.writing import lock_of
from rlbus.traces.transcripts.cutting import cut_messages, cut_text, cut_value
from rlbus.traces.transcripts.format import (
    FORMAT,
    MAX_LINE_BYTES,
    MAX_MESSAGES_BYTES,
    is_transcripts,
    spelt,
)
from rlbus.utils.checks import as_number
from rlbus.utils.lock import Locked, WriterLock
from rlbus.utils.types import StrPath

_IDS = ("task", "group", "version")
_MAX_ID_BYTES = 2**20  # a task may be a whole prompt
_MAX_ERROR = 2000  # characters
_COUNTS = ("steps", "episodes", "iterations")


class _Leg(NamedTuple):
    """A stretch of one bus's work, up to a new run or a restore."""

    name: str
    run_id: str
    restored: dict[str, float] | None


_LEGS: WeakKeyDictionary[Bus, _Leg] = WeakKeyDictionary()  # a second writer goes on with the same


class TranscriptWriter:
    """Makes rollouts into lines, and appends them with the marks that tell which were undone.

    `rlbus.handlers.Transcripts` is this, with the choice of rollouts. Any thread may write.

    Args:
        bus: The bus that they are emitted on.
        path: The file. It is opened by the first write, and its folder is made if it is missing.
    """

    def __init__(self, bus: Bus, path: StrPath) -> None:
        self._bus, self._path = bus, Path(path).absolute()  # the program may change its directory
        self._secrets = Secrets()
        self._turn = threading.RLock()
        self._lock = WriterLock(lock_of(self._path), temporary=True)
        self._file: IO[bytes] | None = None
        self._leg: _Leg | None = None
        self._is_closed = False

    def hide_secrets_of(self, config: Any) -> None:
        """Keep this config's secrets out of the lines, where a tool or an error repeats them."""
        with self._turn:
            self._secrets.hide({"config": as_plain(by_value(config))})

    def line_of(self, end: RolloutEnd) -> bytes:
        """Return a rollout as it is written."""
        clock = self._bus.clock
        line: dict[str, Any] = {"step": clock.steps, "iteration": clock.iterations}
        given = {name: _id(getattr(end, name)) for name in _IDS} | {
            "source": end.source,
            "return": spelt(end.total),
            "scores": {name: spelt(score) for name, score in end.scores.items()},
            "tokens": end.tokens,
            "truncated": end.truncated,
            "reason": end.reason,
            "error": end.error and cut_text(end.error, _MAX_ERROR),
            "messages": list(map(_message, end.messages)),
        }
        raw = encode_whole(given)["data"]
        line |= orjson.loads(raw)
        with self._turn:
            # A model's text may well speak of passwords, so it changes only if it has a known one.
            keys = ("error", "messages", *_IDS) if self._secrets.may_be_in("", raw) else ("error",)
            line |= {key: self._secrets.hide(line[key]) for key in keys}
        cut = {name: cut_value(line[name], _MAX_ID_BYTES) for name in _IDS}
        cut["messages"] = cut_messages(line["messages"], MAX_MESSAGES_BYTES)
        cut["cut"] = any(value is not line[name] for name, value in cut.items())
        raw = orjson.dumps(line | cut, option=orjson.OPT_APPEND_NEWLINE)
        if len(raw) > MAX_LINE_BYTES:
            raise ValueError(f"a rollout's {len(end.scores):,} scores are too large to be written")
        return raw

    def write(self, lines: Iterable[bytes]) -> None:
        """Append lines, each with the operating system on return. Once closed, do nothing.

        Raises:
            RuntimeError: The file has another writer.
            ValueError: It holds something else.
        """
        bus, has_begun = self._bus, False
        with self._turn:
            for line in () if self._is_closed else lines:
                if (leg := _leg_of(bus)) is not self._leg:
                    self._begin(leg)
                    has_begun = True
                self._append(line)
            self._lock.busy_for = None if bus.run_name is None else bus
        if has_begun:
            bus.emit(TranscriptsOpened(path=self._path))

    def mark_saved(self) -> None:
        """Note that a checkpoint holds the work so far."""
        if self._file is not None:
            clock = [getattr(self._bus.clock, count) for count in _COUNTS]
            self.write([_mark("saved", clock=clock)])

    def close(self) -> None:
        """Close the file, and let another writer have it."""
        with self._turn:
            self._is_closed = True
            if self._file is not None:
                self._file.close()
            self._lock.release()

    def _begin(self, leg: _Leg) -> None:
        if self._file is None:
            self._open()
        with self._path.open("rb") as file:  # readers forgive a cut line only before such a mark
            file.seek(max(os.fstat(file.fileno()).st_size - 1, 0))
            gap = b"" if file.read() in (b"", b"\n") else b"\n"
        start = [leg.restored[count] if leg.restored else 0 for count in _COUNTS]
        header = _mark("rollouts", format=FORMAT, run_id=leg.run_id, leg=leg.name, start=start)
        self._append(gap + header)
        self._leg = leg

    def _open(self) -> None:
        path = self._path
        if path.exists() and path.stat().st_size and not is_transcripts(path):
            raise ValueError(f"{path} holds something else; give Transcripts a file of its own")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.take(self._bus)
        except Locked as who:
            raise RuntimeError(
                f"{who} is writing {path}, which takes one writer at a time; stop that one, or "
                "give this run a path of its own"
            ) from None
        self._file = path.open("ab", buffering=0)

    def _append(self, line: bytes) -> None:
        assert self._file is not None
        leg, self._leg = self._leg, None  # after a line that is cut, a mark must follow
        try:
            while (written := self._file.write(line)) < len(line):
                line = line[written:]
        except OSError as error:  # a full disk names no file
            raise OSError(error.errno, error.strerror, str(self._path)) from error
        self._leg = leg


def _leg_of(bus: Bus) -> _Leg:
    leg, restored = _LEGS.get(bus), bus.clock.restored
    if leg is None or leg.run_id != bus.run_id or leg.restored is not restored:
        leg = _LEGS[bus] = _Leg(secrets.token_hex(8), bus.run_id, restored)
    return leg


def _mark(kind: str, **fields: Any) -> bytes:
    return orjson.dumps({"kind": kind, **fields}, option=orjson.OPT_APPEND_NEWLINE)


def _id(value: Any) -> Any:
    if value is None or isinstance(value, str | tuple | list | dict):
        return value
    return str(value) if (number := as_number(value)) is None else number


def _message(message: Any) -> Any:
    """The clients of most model servers give pydantic's objects."""
    return message.model_dump(exclude_none=True) if hasattr(message, "model_dump") else message
