"""One writer at a time. The operating system holds the lock, so a kill releases it."""

import os
import sys
import time
import weakref
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_HELD: "weakref.WeakValueDictionary[tuple[int, int], WriterLock]" = weakref.WeakValueDictionary()
"""This process's locks, by the device and inode of their file."""


class Locked(Exception):
    """Another writer has the lock. The text says who, as `"another process"` does."""


class WriterLock:
    """A lock on a file that is open for writing, since no other kind crosses NFS clients.

    An idle holder yields to another in its own process, as when a notebook's cell runs again. On
    Windows, and on a file system that has no locks, it holds within one process only.

    Args:
        path: The file. It is made if it is missing, and never written to.
        temporary: Whether the file is there for the lock alone, and so goes with it.

    Attributes:
        busy_for: The owner whose work is under way, or `None`. No other may take over meanwhile.
    """

    def __init__(self, path: Path, *, temporary: bool = False) -> None:
        self._path, self._is_temporary = path, temporary
        self._key = (0, 0)
        self._close: weakref.finalize[[int], WriterLock] | None = None
        self.busy_for: object = None

    @property
    def is_held(self) -> bool:
        return self._close is not None

    def take(self, owner: object) -> bool:
        """Hold the lock, and return whether it is newly taken. Raises `Locked`."""
        holder = _HELD.get(_key_of(self._path))
        if holder is self:
            return False
        self.release()
        if holder is not None:
            if holder.busy_for not in (None, owner):
                raise Locked("another run in this process")
            holder.release()
        self._open()
        while self._key != _key_of(self._path):  # the last holder has just removed the file
            self.forget()
            self._open()
        return True

    def take_soon(self, owner: object) -> None:
        """As `take`, for a file that `is_locked` may be holding for a moment."""
        try:
            self.take(owner)
        except Locked:
            time.sleep(0.1)
            self.take(owner)

    def release(self) -> None:
        if self.is_held and self._is_temporary and self._key == _key_of(self._path):
            with suppress(OSError):
                self._path.unlink()
        self.forget()

    def forget(self) -> None:
        """Close this process's descriptor, and leave the file."""
        close, self._close, self.busy_for = self._close, None, None
        if close is not None:
            del _HELD[self._key]
            close()

    def _open(self) -> None:
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
        self._key, self._close = _key_of(descriptor), weakref.finalize(self, os.close, descriptor)
        _HELD[self._key] = self
        try:
            if sys.platform != "win32":
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.forget()
            raise Locked("another process") from None
        except OSError:  # a file system that has no locks must still be written to
            pass


def is_locked(path: Path) -> bool | None:
    """Tell whether a writer holds this file. Where there are no locks, return `None`."""
    if sys.platform == "win32":
        return None
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        return False if isinstance(error, FileNotFoundError) else None
    return False


def _key_of(file: Path | int) -> tuple[int, int]:
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return 0, 0
    return status.st_dev, status.st_ino


def _let_go_in_child() -> None:
    """A forked worker may outlive a killed run, and must not keep its lock alive."""
    for lock in list(_HELD.values()):
        lock.forget()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_let_go_in_child)
