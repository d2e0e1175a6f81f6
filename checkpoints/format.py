"""A checkpoint on the disk: a folder that appears whole or not at all.

checkpoint-000012/
    manifest.npz    the clock, the score, and the size and CRC of every other file
    state.npz       the handlers and pipelines
    slots.npz       the open episodes, if they could be stored
    pipelines/      each source's pipeline again, as a file that loads alone
    objects/        the state of each of `objects`
    random.npz      the global generators
    user/           whatever the user's `save` wrote
"""

import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from rlbus.utils.archive import ArchiveError, read_archive, write_archive
from rlbus.utils.files import sync
from rlbus.utils.types import StrPath

FORMAT = 1
MANIFEST, STATE, SLOTS, USER = "manifest.npz", "state.npz", "slots.npz", "user"
OBJECTS, PIPELINES, RANDOM = "objects", "pipelines", "random.npz"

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
    "run_id": str,
    "objects": list,
    "broken": str | None,
    "turns": dict | None,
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
    return sorted((p for p in paths if NAME.fullmatch(p.name) and p.is_dir()), key=serial_of)


def path_of(directory: Path, serial: int) -> Path:
    return directory / f"checkpoint-{serial:06d}"


def last_serial(directory: Path) -> int:
    names = (one for one in directory.iterdir() if NAME.fullmatch(one.name))
    return max(map(serial_of, names), default=0)


def write_draft(
    path: Path,
    contents: Contents,
    write_more: Callable[[Path], None],
    is_wanted: Callable[[Manifest], bool],
) -> Path | None:
    """Write a checkpoint under a hidden name. Unless it is whole and wanted, nothing is left."""
    (manifest, state, slots), draft = contents, _hidden(path)
    with ExitStack() as undo:
        undo.callback(shutil.rmtree, draft, ignore_errors=True)
        (draft / USER).mkdir(parents=True)
        write_part(draft / STATE, state, "checkpoint state")
        try:
            write_part(draft / SLOTS, slots, "checkpoint slots")
        except CheckpointError as error:  # only an exact resume needs them
            manifest["no_slots"] = str(error)
        ours = set(draft.iterdir())
        write_more(draft)
        written = sorted(draft.rglob("*"))
        if not ours.issubset(written):  # where no lock reaches, another writer may have been here
            raise CheckpointError("its draft was deleted meanwhile; is there a second writer?")
        files = [one for one in written if one.is_file()]
        manifest["files"] = {f.relative_to(draft).as_posix(): _fingerprint(f) for f in files}
        if not is_wanted(manifest):
            return None
        write_part(draft / MANIFEST, manifest, "checkpoint")
        for one in (*written, draft / MANIFEST, draft):
            if not one.is_symlink():
                sync(one)
        undo.pop_all()
    return draft


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A full disk names no file, and a draft's name would mean nothing to the user."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"cannot write {path}: {error}") from None
    except OSError as error:
        if error.errno is None:
            raise OSError(f"cannot write the checkpoint {path}: {error}") from error
        raise OSError(error.errno, error.strerror, str(path)) from error


def remove_checkpoint(path: Path) -> None:
    """Delete a checkpoint, so that a kill midway leaves no part of one under its name."""
    hidden = _hidden(path)
    path.rename(hidden)
    shutil.rmtree(hidden, ignore_errors=True)


def read_manifest(path: Path) -> Manifest:
    found = read_part(path / MANIFEST, "checkpoint")
    manifest: Manifest = dict(found) if isinstance(found, dict) else {}
    # Version 0.1 wrote none of these.
    later: Manifest = {"objects": [], "broken": None, "turns": None}
    manifest = {"run_id": manifest.get("lineage"), **later, **manifest}
    for name, kind in _FIELDS.items():
        if not isinstance(manifest.get(name, ...), kind):
            raise CheckpointError(f"{path} is damaged: its manifest has no valid {name!r}")
    return manifest


def weights_of(manifest: Manifest) -> dict[str, list[int]]:
    """Return the size and CRC of each file that holds an object or was written by the user."""
    folders = (f"{USER}/", f"{OBJECTS}/")
    return {name: mark for name, mark in manifest["files"].items() if name.startswith(folders)}


def parts_of(manifest: Manifest) -> set[str | None]:
    """Return the names of a checkpoint's objects, and `None` if it has files of the user's."""
    has_user_files = any(name.startswith(f"{USER}/") for name in manifest["files"])
    return {*manifest["objects"], *[None] * has_user_files}


def read_checkpoint(path: Path, *, slots: bool) -> Contents:
    """Check every file, then return the manifest, the state and, if asked, the per-slot state."""
    manifest = verify(path)
    if slots and manifest["no_slots"]:
        raise CheckpointError(
            f"{path} has no per-slot state, so it restores only with slots=False: "
            f"{manifest['no_slots']}"
        )
    state = read_part(path / STATE, "checkpoint state")
    return Contents(manifest, state, read_part(path / SLOTS, "checkpoint slots") if slots else {})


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


def write_part(path: Path, data: Any, kind: str, name: str = "data") -> None:
    large = path.name != MANIFEST
    try:  # open episodes hold many tiny arrays, which go inline
        write_archive(
            path, data, kind=kind, version=FORMAT, inline=1024, draft=True, large=large, name=name
        )
    except ArchiveError as error:
        raise CheckpointError(str(error).removeprefix(f"cannot write {path}: ")) from None


def read_part(path: Path, kind: str) -> Any:
    try:
        return read_archive(path, kind=kind, version=FORMAT, large=path.name != MANIFEST)
    except ArchiveError as error:
        raise CheckpointError(str(error)) from error


def _fingerprint(path: Path) -> list[int]:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            crc = zlib.crc32(chunk, crc)
        return [os.fstat(file.fileno()).st_size, crc]


def serial_of(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def _hidden(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
