"""A pipeline's file: its members, settings, spaces and statistics, without per-slot history."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from rlbus.connectors import registry, upgrades
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.composite import Composite, load_state, state_of
from rlbus.utils.archive import ArchiveError, read_archive, write_archive
from rlbus.utils.types import StrPath

P = TypeVar("P", bound=Composite)


def save(pipeline: Composite, path: StrPath) -> None:
    entry = registry.describe(pipeline)
    # Better to find now than at loading that the file would give another pipeline.
    rebuilt = registry.describe(registry.build(entry))
    if repr(rebuilt) != repr(entry):
        raise ConnectorError(
            f"cannot write {path}: expected config() to rebuild {entry}, found {rebuilt}"
        )
    version = upgrades.FILE_FORMAT
    data = {"version": version, "pipeline": entry, "state": state_of(pipeline, slots=False)}
    try:
        write_archive(path, data, kind="pipeline", version=version)
    except ArchiveError as error:
        raise ConnectorError(str(error)) from None


def files_of(checkpoint: Path, source: str) -> tuple[Path, Path]:
    """Return where a source's pipeline is, and where the reason is if it could not be written."""
    stem = quote(source, safe="")
    return checkpoint / "pipelines" / f"{stem}.npz", checkpoint / "pipelines" / f"{stem}.txt"


def file_at(path: StrPath, source: str) -> StrPath:
    """Return the path itself, or if it is a checkpoint's, that of the source's pipeline in it."""
    if path is None:
        raise TypeError("expected a path, found None; `best` and `latest` are None until one is")
    if not os.path.isdir(path):
        return path
    file, note = files_of(Path(path), source)
    if file.is_file():
        return file
    if note.is_file():
        reason = note.read_text(encoding="utf-8")
    elif file.parent.is_dir():
        sources = sorted(unquote(one.stem) for one in file.parent.iterdir())
        reason = f"it has none for source {source!r}, only for {sources}"
    elif Path(path, "manifest.npz").is_file():
        reason = (
            "rlbus 0.1 wrote this checkpoint, with the pipeline's state and not its members. Call "
            "checkpoint.restore(path) in the training script, and then pipeline.save(file)"
        )
    else:
        reason = (
            "it is no checkpoint; for a folder of them, pass Checkpoint(folder).best or .latest"
        )
    raise ConnectorError(f"cannot load a pipeline from {path}: {reason}")


def read(path: StrPath) -> Any:
    """Return a file's data, in today's format, with no connector built."""
    data = _stored(path)
    with _reading(path):
        return upgrades.upgrade_file(data, [])


def load(path: StrPath, base: type[P]) -> P:
    data = _stored(path)
    with _reading(path):
        pipeline = registry.build(data["pipeline"])
        if not isinstance(pipeline, base):
            raise ConnectorError(f"expected a {base.__name__}, found a {pipeline.name}")
        data = upgrades.upgrade_file(data, pipeline.connectors())
        load_state(pipeline, data["state"], slots=False)
    return pipeline


def _stored(path: StrPath) -> Any:
    try:
        return read_archive(path, kind="pipeline", version=upgrades.FILE_FORMAT)
    except ArchiveError as error:
        raise ConnectorError(str(error)) from error.__cause__


@contextmanager
def _reading(path: StrPath) -> Iterator[None]:
    try:
        yield
    except ConnectorError as error:
        raise ConnectorError(f"cannot read {path}: {error}") from None
    except Exception as error:  # whatever a damaged manifest makes a constructor raise
        raise ConnectorError(f"cannot read {path}: it is damaged ({error!r:.200})") from error
