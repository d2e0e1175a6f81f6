"""Appending encoded lines to a trace file."""

import os
from pathlib import Path

from rlbus.traces.format.lines import FORMAT
from rlbus.utils.types import StrPath


def checked_path(path: StrPath) -> Path:
    path = Path(path)
    if path.suffix == ".gz":
        raise ValueError(
            f"cannot write {path}: a trace is written as plain text, so that a kill loses no "
            "line; compress it afterwards"
        )
    return path


def as_first(line: bytes) -> bytes:
    """Mark an encoded line as the first of its writer."""
    return b'{"format":%d,%b' % (FORMAT, line[1:])


class TraceFile:
    """A file open for appending. Each line is with the operating system when `write` returns."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        self._fresh = True

    def write(self, line: bytes) -> None:
        try:
            if self._fresh:
                line = b"\n" * self._ends_midway() + as_first(line)
            # After a write that fails partway, the next begins as a new writer does after a kill.
            self._fresh = True
            while (written := self._file.write(line)) < len(line):
                line = line[written:]
            self._fresh = False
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
