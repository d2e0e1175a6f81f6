"""Writing and reading the files of one checkpoint, which the package's docstring lists."""

import functools
import hashlib
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import xxhash
from attrs import Factory, define

from rlbus.checkpoints.pipeline_files import PipelineFiles, read_pipelines, write_pipelines
from rlbus.checkpoints.upgrading import FORMAT, upgrade
from rlbus.utils.archive import ArchiveError, Packed, pack, read_numbered
from rlbus.utils.files import sync
from rlbus.utils.types import State

MANIFEST, STATE, SLOTS, RANDOM = "manifest.npz", "state.npz", "slots.npz", "random.npz"
USER = "user/"

_FIELDS: dict[str, Any] = {
    "lineage": str,  # shared by a run and the runs that resume it
    "run": str | None,
    "run_id": str,
    "time": float,
    "clock": dict,
    "score": dict | None,
    "broken": str | None,
    "masks": dict,  # by leaf of the objects, what it has always held that is not finite
    "handlers": list,
    "objects": list,
    "pipelines": list,
    "turns": dict,  # by source, how often its pipeline had been replaced
    "has_replaced_pipelines": bool,  # whether their states come before those in use
    "retired": list,  # the sources whose pipeline was out of use
    "other_ranks": list,  # for each, its objects, and whether their values differ from rank 0's
    "no_slots": str | None,
    "checksum": str,
    "files": dict,
}

Manifest = dict[str, Any]
States = dict[str, list[Any]]
"""By label or by source, in the order of adding."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, does not fit this run, or cannot hold some handler's state."""


@define
class Contents:
    """One rank's view of a checkpoint, in memory."""

    manifest: Manifest
    handlers: States = Factory(dict)
    pipelines: States = Factory(dict)
    pipeline_files: PipelineFiles = Factory(dict)
    slots: States = Factory(dict)
    objects: dict[str, Any] = Factory(dict)
    generators: State | None = None


def object_file(name: str) -> str:
    return f"objects/{quote(name, safe='')}.npz"


def rank_file(rank: int, file: str) -> str:
    return f"ranks/{rank}/{file}"


def objects_of(manifest: Manifest, rank: int) -> list[str]:
    """Return the names of a rank's objects. A rank that the run did not have gets rank 0's."""
    by_rank = [manifest["objects"], *manifest["other_ranks"]]
    return list(by_rank[rank if rank < len(by_rank) else 0])


def weights_of(manifest: Manifest) -> set[str]:
    """Return the names of a checkpoint's objects, and `USER` if it has files of the user's."""
    return {*manifest["objects"], *(USER for name in manifest["files"] if name.startswith(USER))}


def packed(contents: Contents) -> dict[str, Packed]:
    """Return the archives by file name. If open episodes cannot be stored, the manifest says so."""
    state = {"handlers": contents.handlers, "pipelines": contents.pipelines}
    parts = {STATE: pack_part(state, "checkpoint state")}
    for name, one in contents.objects.items():
        parts[object_file(name)] = pack_part(one, "checkpoint object", f"objects[{name!r}]")
    if contents.generators is not None:
        parts[RANDOM] = pack_part(contents.generators, "checkpoint generators")
    try:
        parts[SLOTS] = pack_part(contents.slots, "checkpoint slots")
    except CheckpointError as error:  # only an exact resume needs them
        contents.manifest["no_slots"] = str(error)
    return parts


def write_checkpoint(
    folder: Path,
    contents: Contents,
    parts: Mapping[str, Packed],
    save: Callable[[Path], object] | None,
) -> None:
    """Fill a new folder and sync it. The manifest comes last, and gains `files`."""
    (folder / USER).mkdir(parents=True)
    for name, part in parts.items():
        _write(folder / name, part)
    write_pipelines(folder, contents.pipeline_files)
    if save is not None:
        save(folder / USER)
    files = _files_in(folder)
    if not parts.keys() <= files.keys():  # where no lock reaches, another writer may have been here
        raise CheckpointError("its files were deleted meanwhile; is there a second writer?")
    marks = {name: _fingerprint(file, "xxh3") for name, file in files.items()}
    contents.manifest |= {"checksum": "xxh3", "files": marks}
    _write(folder / MANIFEST, pack_part(contents.manifest, "checkpoint"))
    for one in (*folder.rglob("*"), folder):
        if not one.is_symlink():
            sync(one)


def read_manifest(path: Path) -> Manifest:
    """Return the manifest, with the number of the `format` that it was written in."""
    try:
        number, found = read_numbered(path / MANIFEST, kind="checkpoint", version=FORMAT)
    except ArchiveError as error:
        raise CheckpointError(str(error)) from error
    try:
        manifest: Manifest = upgrade("checkpoint", found, number) | {"format": number}
    except (KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged: it has no valid manifest ({error})") from None
    for name, kind in _FIELDS.items():
        if not isinstance(manifest.get(name, ...), kind):
            raise CheckpointError(f"{path} is damaged: its manifest has no valid {name!r}")
    return manifest


def verify(path: Path) -> Manifest:
    """Check every file against the manifest, and return that."""
    manifest = read_manifest(path)
    present = _files_in(path)  # only these are opened, whatever the manifest names
    for name, expected in manifest["files"].items():
        if name not in present:
            raise CheckpointError(f"{path} is damaged: {name!r} is missing")
        if _fingerprint(present[name], manifest["checksum"]) != expected:
            raise CheckpointError(f"{path} is damaged: {name!r} is not as it was written")
    return manifest


def read_weights(path: Path, objects: Iterable[str], rank: int = 0) -> Contents:
    """Check every file, and return the manifest and those of these objects that it has."""
    contents = Contents(manifest := verify(path))
    for name in set(objects).intersection(objects_of(manifest, rank)):
        contents.objects[name] = _read(path, manifest, object_file(name), "checkpoint object", rank)
    return contents


def read_checkpoint(
    path: Path, *, slots: bool, objects: Iterable[str] = (), rank: int = 0
) -> Contents:
    """As `read_weights`, with the rest of the run too, and if asked its per-slot state."""
    contents = read_weights(path, objects, rank)
    manifest = contents.manifest
    if slots and manifest["no_slots"]:
        raise CheckpointError(
            f"{path} has no per-slot state, so it restores only with slots=False: "
            f"{manifest['no_slots']}"
        )
    state = _read(path, manifest, STATE, "checkpoint state")
    contents.handlers, contents.pipelines = state["handlers"], state["pipelines"]
    contents.pipeline_files = read_pipelines(path, contents.pipelines)
    if rank:
        contents.handlers = _read(path, manifest, STATE, "checkpoint state", rank)["handlers"]
    if slots:
        contents.slots = _read(path, manifest, SLOTS, "checkpoint slots")
    # With rank 0's generators, a rank that the run did not have would sample as that one does.
    if RANDOM in manifest["files"] and rank <= len(manifest["other_ranks"]):
        contents.generators = _read(path, manifest, RANDOM, "checkpoint generators", rank)
    return contents


def pack_part(data: Any, kind: str, name: str = "data") -> Packed:
    try:
        return pack(data, kind=kind, version=FORMAT, name=name)
    except ArchiveError as error:
        raise CheckpointError(f"cannot checkpoint this run: {error}") from None


def _write(path: Path, part: Packed) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        part.write(file)


def _read(path: Path, manifest: Manifest, name: str, kind: str, rank: int = 0) -> Any:
    """Read a rank's own file, which leaves out the arrays of rank 0's, or else that one."""
    files = [path / one for one in (rank_file(rank, name), name) if one in manifest["files"]]
    if not files:
        raise CheckpointError(f"{path} is damaged: its manifest does not list {name!r}")
    base = files[1] if len(files) > 1 else None
    try:
        number, data = read_numbered(files[0], kind=kind, version=FORMAT, checked=True, base=base)
    except ArchiveError as error:
        raise CheckpointError(str(error)) from error
    return upgrade(kind, data, number)


def _files_in(folder: Path) -> dict[str, Path]:
    files = (one for one in sorted(folder.rglob("*")) if one.is_file())
    return {file.relative_to(folder).as_posix(): file for file in files}


def _fingerprint(path: Path, checksum: str) -> list[int]:
    """Return a file's size and its checksum. CRC takes as long as the rest of a restore."""
    with path.open("rb") as file:
        if checksum == "crc32":
            chunks = iter(functools.partial(file.read, 2**18), b"")
            total = functools.reduce(lambda crc, chunk: zlib.crc32(chunk, crc), chunks, 0)
        else:
            total = int(hashlib.file_digest(file, xxhash.xxh3_64).hexdigest(), 16)
        return [os.fstat(file.fileno()).st_size, total]
