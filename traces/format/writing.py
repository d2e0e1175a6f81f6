"""Appending encoded lines to a trace file."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlbus.traces.format.encoding import encode
from rlbus.traces.format.lines import FORMAT, Identity
from rlbus.utils.types import StrPath

_MAX_ID = 128


def trace_path(path: StrPath) -> Path:
    """Return a path that a trace can be written to. Raises `ValueError` for one in `.gz`."""
    path = Path(path)
    if path.suffix == ".gz":
        raise ValueError(
            f"cannot write {path}: a trace is written as plain text, so that a kill loses no "
            "line; compress it afterwards"
        )
    return path


def lock_of(trace: Path) -> Path:
    """Name the file that a trace's writer locks. On SMB, a lock on the trace would bar readers."""
    trace = trace.resolve()
    return trace.with_name(f".{trace.name}.lock")


class Marks:
    """Adds what a writer says once: its format, and each change of the run's identity."""

    def __init__(self, *, excerpt: bool = False) -> None:
        self.is_first = True
        self.identity: Identity | None = None
        self._excerpt = excerpt

    def add(self, line: bytes, identity: Identity | None) -> bytes:
        if not self.is_first and identity == self.identity:
            return line
        marks: dict[str, Any] = {"format": FORMAT} if self.is_first else {}
        if self._excerpt:
            marks["excerpt"] = True
        if identity is not None:
            marks["run_id"] = str(identity[0])[:_MAX_ID]
            if identity[1] is not None:
                marks["resumed"] = identity[1]
        return b"%b,%b" % (encode(marks).removesuffix(b"}\n"), line[1:])

    def written(self, identity: Identity | None) -> None:
        self.is_first, self.identity = False, identity


class TraceFile:
    """A file open for appending. Each line is with the operating system when `write` returns.

    An `excerpt` repeats a part of a run, so a search of its folder passes over it.
    """

    def __init__(
        self, path: Path, identify: Callable[[], Identity], *, excerpt: bool = False
    ) -> None:
        self.path, self._identify = path, identify
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        self._marks = Marks(excerpt=excerpt)
        self._ends_whole = False  # as far as is known

    def write(self, line: bytes) -> None:
        identity = self._identify()
        try:
            needs_marks = not self._ends_whole or identity != self._marks.identity
            if needs_marks:
                # Readers forgive a cut line only before a first line, so the next is marked as one.
                is_cut = not self._ends_whole and self._ends_midway()
                self._marks.is_first |= is_cut
                line = b"\n" * is_cut + self._marks.add(line, identity)
            self._ends_whole = False
            while (written := self._file.write(line)) < len(line):
                line = line[written:]
            if needs_marks:
                self._marks.written(identity)
            self._ends_whole = True
        except OSError as error:  # a full disk names no file
            raise OSError(error.errno, error.strerror, str(self.path)) from error

    def close(self) -> None:
        self._file.close()

    def _ends_midway(self) -> bool:
        if not os.fstat(self._file.fileno()).st_size or not self.path.is_file():
            return False
        with open(self.path, "rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read() != b"\n"
