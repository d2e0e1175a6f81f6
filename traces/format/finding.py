"""From the files, folders and patterns that a user names to the traces among them."""

import glob
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from rlbus.traces.format.reading import SEE_IMPORT, STDIN, Line, Reader, TraceError, TraceWarning
from rlbus.traces.transcripts.format import is_transcripts
from rlbus.utils.types import StrPath

Paths = StrPath | Iterable[StrPath]


def find_traces(paths: Paths, *, skip_bad: bool = False) -> list[Reader]:
    """Return a reader for each trace, once, in the order given and within a folder by name.

    A path is a file, a folder to search, a glob pattern, or `"-"` for standard input.
    """
    found: dict[str, StrPath] = {}
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        for match in _matches(given):
            is_folder = match != STDIN and os.path.isdir(match)
            for path in _in_folder(Path(match), skip_bad) if is_folder else [match]:
                found.setdefault(STDIN if path == STDIN else os.path.realpath(path), path)
    # A shell's `*.jsonl` matches the transcripts beside the traces too.
    if traces := [path for path in found.values() if not is_transcripts(path)]:
        return [Reader(path, skip_bad=skip_bad) for path in traces]
    for path in found.values():
        raise TraceError(f"{path} holds transcripts, which rlbus rollouts reads; give its trace")
    raise TraceError("no trace was given")


def first_line(path: StrPath, *, skip_bad: bool = False) -> Line:
    """Return a trace's first line, or raise `TraceError`. Its warnings wait for a whole reading."""
    with warnings.catch_warnings(action="ignore", category=TraceWarning):
        return next(Reader(path, skip_bad=skip_bad).lines())[1]


def _matches(path: StrPath) -> list[StrPath]:
    text = os.fspath(path)
    if os.path.lexists(text) or glob.escape(text) == text:
        return [path]
    if matches := sorted(glob.glob(text, recursive=True)):
        return [*matches]
    raise TraceError(f"no file or folder matches {text}")


def _in_folder(folder: Path, skip_bad: bool) -> list[StrPath]:
    traces: list[StrPath] = []
    for path in traces_among(sorted(folder.rglob("*.jsonl*"))):
        if is_transcripts(path):
            continue
        try:
            line = first_line(path, skip_bad=skip_bad)
        except TraceError as error:
            warnings.warn(f"{error}; it is left out", TraceWarning, stacklevel=2)
            continue
        if not is_excerpt(line):
            traces.append(path)
    if not traces:
        raise TraceError(
            f"the folder {folder} holds no trace named *.jsonl or *.jsonl.gz; {SEE_IMPORT}"
        )
    return traces


def is_excerpt(first: Line) -> bool:
    """A flight record is not another run. An old one is known by its late start."""
    return "excerpt" in first or ("format" in first and first["seq"] > 0 and "run_id" not in first)


def traces_among(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield the files that are named as traces are."""
    for path in paths:
        is_packed = path.name.endswith(".jsonl.gz") and not path.with_suffix("").exists()
        if (path.suffix == ".jsonl" or is_packed) and path.is_file():
            yield path
