"""One writer for a directory. The operating system holds the lock, so a kill releases it."""

import os
import sys
import weakref
from pathlib import Path

from rlbus.checkpoints.format import CheckpointError

if sys.platform != "win32":
    import fcntl

_HELD: "weakref.WeakValueDictionary[tuple[int, int], WriterLock]" = weakref.WeakValueDictionary()
"""This process's locks, by the device and inode of their directory."""


class WriterLock:
    """An idle holder yields to another in its own process, as when a notebook's cell runs again."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._key = (0, 0)
        self._close: weakref.finalize[[int], WriterLock] | None = None
        self.busy_for: object = None
        """The bus whose run or write is under way. No other bus may take over meanwhile."""

    @property
    def is_held(self) -> bool:
        return self._close is not None

    def take(self, bus: object) -> bool:
        """Hold the lock, and return whether it is newly taken."""
        status = os.stat(self._directory)
        key = (status.st_dev, status.st_ino)
        holder = _HELD.get(key)
        if holder is self:
            return False
        self.release()
        if holder is not None:
            if holder.busy_for not in (None, bus):
                raise self._refusal("another run in this process")
            holder.release()
        # Windows cannot open a folder, so there the lock holds within one process only.
        descriptor = os.open(
            os.devnull if sys.platform == "win32" else self._directory, os.O_RDONLY
        )
        self._key, self._close = key, weakref.finalize(self, os.close, descriptor)
        _HELD[key] = self
        try:
            if sys.platform != "win32":
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            raise self._refusal("another process") from None
        except OSError:  # a file system that has no locks must still take checkpoints
            pass
        return True

    def release(self) -> None:
        close, self._close, self.busy_for = self._close, None, None
        if close is not None:
            del _HELD[self._key]
            close()

    def _refusal(self, who: str) -> CheckpointError:
        return CheckpointError(
            f"{who} is writing checkpoints there, and a directory takes one writer at a "
            "time; stop that one, or give this run a directory of its own"
        )


def _let_go_in_child() -> None:
    """A forked worker may outlive a killed run, and must not keep its lock alive."""
    for lock in list(_HELD.values()):
        lock.release()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_let_go_in_child)
