"""The lines of a file of transcripts. Each is one JSON object.

{"kind":"rollouts","format":1,"run_id":...,"leg":...,"start":...}   a launch, new run or restore
{"kind":"saved","clock":...}                                        a checkpoint
{"step":...,"iteration":...,"task":...,"messages":...}              a rollout

A clock is a list of its steps, episodes and iterations.
"""

import codecs
import gzip
import math
import os
import zlib
from typing import IO, Any

from rlbus.utils.types import StrPath

FORMAT = 1

MAX_MESSAGES_BYTES = 2**22
"""The most that the messages of one rollout take. Past it, they are cut in their middle."""

MAX_LINE_BYTES = 2**23

MARK = b'{"kind":'
"""How every line begins that is no rollout."""

HEADER = b'{"kind":"rollouts",'

Record = dict[str, Any]


def upgrade(line: Record, version: int) -> Record:
    """Return a rollout that was written in format `version` with the fields of today's."""
    return line  # there has been one format


def open_to_read(path: StrPath) -> IO[bytes]:
    file: Any = (gzip.open if os.fsdecode(path).endswith(".gz") else open)(path, "rb")
    return file  # type: ignore[no-any-return]


def is_transcripts(path: StrPath) -> bool:
    """Tell whether a file begins as these do, even if a kill has cut its first line."""
    try:
        if not os.path.isfile(path):  # a pipe can be read only once
            return False
        with open_to_read(path) as file:
            start = file.readline(64).removeprefix(codecs.BOM_UTF8).strip()
    except (OSError, EOFError, zlib.error):
        return False
    return start.startswith(HEADER[:3]) and HEADER.startswith(start[: len(HEADER)])


def spelt(number: float | None) -> float | str | None:
    """JSON has no NaN, and `null` means no score. So those are text, which `float` reads back."""
    if number is None:
        return None
    return float(number) if math.isfinite(number) else str(float(number))
