import errno
import fcntl
import os
import stat

import pytest

from rlbus.utils.files import replacing
from rlbus.utils.lock import Locked, WriterLock


def test_the_lock_is_on_a_file_that_is_open_for_writing(tmp_path, monkeypatch):
    seen, flock = [], fcntl.flock

    def spy(descriptor, how):
        mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        seen.append((stat.S_ISREG(os.fstat(descriptor).st_mode), mode))
        flock(descriptor, how)

    monkeypatch.setattr(fcntl, "flock", spy)
    (path := tmp_path / "log").write_text("kept")
    lock = WriterLock(path)
    assert [lock.take("run"), lock.take("run")] == [True, False]
    assert seen == [(True, os.O_WRONLY)]
    with path.open("a") as other, pytest.raises(BlockingIOError):
        flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    lock.release()
    with path.open("a") as other, pytest.raises(Locked, match="another process"):
        flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        lock.take("run")
    assert path.read_text() == "kept"


def test_only_an_idle_holder_yields_within_its_process(tmp_path):
    first, second = (WriterLock(tmp_path / ".lock", temporary=True) for _ in range(2))
    first.take("one")
    first.busy_for = "one"
    with pytest.raises(Locked, match="in this process"):
        second.take("two")
    first.busy_for = None
    assert second.take("two") and not first.is_held
    first.release()
    assert os.listdir(tmp_path) == [".lock"]
    second.release()
    assert os.listdir(tmp_path) == []


def test_a_folder_may_refuse_fsync_and_a_file_may_not(tmp_path, monkeypatch):
    refusing = [stat.S_ISDIR]

    def fsync(descriptor):
        if refusing[0](os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    with replacing(tmp_path / "a") as file:
        file.write(b"first")
    refusing[0] = stat.S_ISREG
    with pytest.raises(OSError, match="Invalid"), replacing(tmp_path / "a") as file:
        file.write(b"second")
    assert (tmp_path / "a").read_bytes() == b"first"
