import errno
from collections import deque

import numpy as np
import pytest

from rlbus.utils.archive import ArchiveError, read_archive, write_archive
from rlbus.utils.files import replacing


@pytest.mark.parametrize("inline", [0, 1024])
def test_plain_data_comes_back_with_its_types(tmp_path, inline):
    data = {
        "numbers": [1, 2**100, 0.1, float("-inf"), True, None, np.float32(0.1)],
        "keys": {(1, "a"): b"\0", 2: {"$": {3}}},
        "window": deque([1, 2], maxlen=2),
        "array": np.arange(6, dtype=np.int8).reshape(2, 3).T,
        "random": np.random.default_rng(0).bit_generator.state,
    }
    write_archive(tmp_path / "a", data, kind="test", version=1, inline=inline)
    assert repr(read_archive(tmp_path / "a", kind="test", version=2)) == repr(data)


def test_what_cannot_be_stored_is_named_and_nothing_is_written(tmp_path):
    cycle = []
    cycle.append(cycle)
    for data, message in (({"a": [object()]}, r"data\.a\[0\]"), (cycle, "cyclic")):
        with pytest.raises(ArchiveError, match=message):
            write_archive(tmp_path / "a", data, kind="test", version=1)
    assert list(tmp_path.iterdir()) == []


def test_a_failed_write_names_the_path_and_keeps_the_old_file(tmp_path):
    path = tmp_path / "a"
    path.write_text("old")
    with pytest.raises(OSError, match="No space") as raised, replacing(path) as file:
        file.write(b"new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (raised.value.filename, path.read_text()) == (str(path), "old")
    assert list(tmp_path.iterdir()) == [path]
