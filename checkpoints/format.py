"""A checkpoint on the disk: a folder that appears whole or not at all.

checkpoint-000012/
    manifest.npz    the clock, the score, and the size and CRC of every other file
    state.npz       the handlers and pipelines
    slots.npz       the open episodes, if they could be stored
    user/           whatever the user's `save` wrote
"""

import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rlbus.utils.archive import ArchiveError, read_archive, write_archive
from rlbus.utils.files import sync
from rlbus.utils.types import StrPath

FORMAT = 1
MANIFEST, STATE, SLOTS, USER = "manifest.npz", "state.npz", "slots.npz", "user"

NAME = re.compile(r"checkpoint-([0-9]{6,})")
LEFTOVERS = ".checkpoint-[0-9]*.????????.tmp"
_FIELDS: dict[str, Any] = {
    "lineage": str,
    "run": str | None,
    "time": float,
    "clock": dict,
    "score": dict | None,
    "handlers": list,
    "pipelines": list,
    "no_slots": str | None,
    "files": dict,
}

Manifest = dict[str, Any]
States = dict[str, list[Any]]
"""By label or by source, in the order of adding."""


class Contents(NamedTuple):
    manifest: Manifest
    state: dict[str, States]
    slots: States


class CheckpointError(ValueError):
    """A checkpoint is damaged, does not fit this run, or cannot hold some handler's state."""


def list_checkpoints(directory: StrPath) -> list[Path]:
    """Return the folders that are named as checkpoints, oldest first."""
    paths = Path(directory).glob("checkpoint-*")
    return sorted((p for p in paths if NAME.fullmatch(p.name) and p.is_dir()), key=_serial)


def write_checkpoint(
    directory: Path, contents: Contents, save: Callable[[Path], object] | None
) -> Path:
    """Add a checkpoint after the others. On any error, the directory stays as it was."""
    path, (manifest, state, slots) = directory, contents
    try:
        directory.mkdir(parents=True, exist_ok=True)
        names = [one for one in directory.iterdir() if NAME.fullmatch(one.name)]
        path = directory / f"checkpoint-{max(map(_serial, names), default=0) + 1:06d}"
        draft = _hidden(path)
        try:
            (draft / USER).mkdir(parents=True)
            _write(draft / STATE, state, "checkpoint state")
            try:
                _write(draft / SLOTS, slots, "checkpoint slots")
            except ArchiveError as error:  # only an exact resume needs them
                manifest["no_slots"] = str(error).removeprefix(f"cannot write {draft / SLOTS}: ")
            if save is not None:
                save(draft / USER)
            written = sorted(draft.rglob("*"))
            files = [one for one in written if one.is_file()]
            manifest["files"] = {f.relative_to(draft).as_posix(): _fingerprint(f) for f in files}
            _write(draft / MANIFEST, manifest, "checkpoint")
            for one in (*written, draft / MANIFEST, draft):
                if not one.is_symlink():
                    sync(one)
            draft.rename(path)
        except ArchiveError as error:
            raise CheckpointError(str(error).replace(str(draft / STATE), str(path))) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        sync(directory)
    except OSError as error:
        # A full disk names no file, and the draft's name would mean nothing to the user.
        if error.errno is None:
            raise OSError(f"cannot write the checkpoint {path}: {error}") from error
        raise OSError(error.errno, error.strerror, str(path)) from error
    return path


def remove_checkpoint(path: Path) -> None:
    """Delete a checkpoint, so that a kill midway leaves no part of one under its name."""
    hidden = _hidden(path)
    path.rename(hidden)
    shutil.rmtree(hidden, ignore_errors=True)


def read_manifest(path: Path) -> Manifest:
    manifest = _read(path / MANIFEST, "checkpoint")
    for name, kind in _FIELDS.items():
        if not isinstance(manifest, dict) or not isinstance(manifest.get(name, ...), kind):
            raise CheckpointError(f"{path} is damaged: its manifest has no valid {name!r}")
    return dict(manifest)


def read_checkpoint(path: Path, *, slots: bool) -> Contents:
    """Check every file, then return the manifest, the state and, if asked, the per-slot state."""
    manifest = verify(path)
    if slots and manifest["no_slots"]:
        raise CheckpointError(
            f"{path} has no per-slot state, so it restores only with slots=False: "
            f"{manifest['no_slots']}"
        )
    state = _read(path / STATE, "checkpoint state")
    return Contents(manifest, state, _read(path / SLOTS, "checkpoint slots") if slots else {})


def verify(path: Path) -> Manifest:
    """Check every file against the manifest, and return that."""
    manifest = read_manifest(path)
    # Only files found in the folder are opened, whatever the manifest names.
    present = {one.relative_to(path).as_posix(): one for one in path.rglob("*") if one.is_file()}
    for name, expected in manifest["files"].items():
        if name not in present:
            raise CheckpointError(f"{path} is damaged: {name!r} is missing")
        if _fingerprint(present[name]) != expected:
            raise CheckpointError(f"{path} is damaged: {name!r} is not as it was written")
    return manifest


def _write(path: Path, data: Any, kind: str) -> None:
    # Open episodes hold many tiny arrays.
    write_archive(path, data, kind=kind, version=FORMAT, inline=1024, draft=True)


def _read(path: Path, kind: str) -> Any:
    try:
        return read_archive(path, kind=kind, version=FORMAT)
    except ArchiveError as error:
        raise CheckpointError(str(error)) from error


def _fingerprint(path: Path) -> list[int]:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            crc = zlib.crc32(chunk, crc)
        return [os.fstat(file.fileno()).st_size, crc]


def _serial(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def _hidden(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
