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
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlbus.utils.archive import ArchiveError, read_archive, write_archive
from rlbus.utils.files import StrPath, sync

FORMAT = 1
MANIFEST, STATE, SLOTS, USER = "manifest.npz", "state.npz", "slots.npz", "user"

_NAME = re.compile(r"checkpoint-([0-9]{6,})")
_LEFTOVER = re.compile(r"\.checkpoint-[0-9]{6,}\.[0-9a-f]{8}\.tmp")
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


class CheckpointError(ValueError):
    """A checkpoint is damaged, does not fit this run, or cannot hold some handler's state."""


def list_checkpoints(directory: StrPath) -> list[Path]:
    """Return the folders that are named as checkpoints, oldest first."""
    try:
        paths = list(Path(directory).iterdir())
    except FileNotFoundError:
        return []
    return sorted((p for p in paths if _NAME.fullmatch(p.name) and p.is_dir()), key=_serial)


def find_checkpoint(path: StrPath) -> Path:
    """Return `path` if it is a checkpoint, or else the latest one in it."""
    path = Path(path)
    if not path.is_dir():
        raise CheckpointError(f"{path} is not a checkpoint: there is no such folder")
    if _NAME.fullmatch(path.name) or (path / MANIFEST).exists():
        return path
    if found := list_checkpoints(path):
        return found[-1]
    raise CheckpointError(f"{path} is not a checkpoint, and holds none")


def write_checkpoint(
    directory: Path,
    manifest: Manifest,
    state: Any,
    slots: Any,
    save: Callable[[Path], object] | None,
) -> tuple[Path, Manifest]:
    """Add a checkpoint after the others. On any error, the directory stays as it was."""
    path, manifest = directory, dict(manifest)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        names = [one for one in directory.iterdir() if _NAME.fullmatch(one.name)]
        path = directory / f"checkpoint-{max(map(_serial, names), default=0) + 1:06d}"
        draft = _hidden(path)
        try:
            (draft / USER).mkdir(parents=True)
            _write(draft / STATE, state, "checkpoint state")
            try:
                _write(draft / SLOTS, slots, "checkpoint slots")
            except ArchiveError as error:  # only an exact resume needs them
                manifest["no_slots"] = _cause(error, draft / SLOTS)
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
            raise CheckpointError(f"cannot write {path}: {_cause(error, draft / STATE)}") from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        sync(directory)
    except OSError as error:
        # A full disk names no file, and the draft's name would mean nothing to the user.
        if error.errno is None:
            raise OSError(f"cannot write the checkpoint {path}: {error}") from error
        raise OSError(error.errno, error.strerror, str(path)) from error
    return path, manifest


def remove_checkpoint(path: Path) -> None:
    """Delete a checkpoint, so that a kill midway leaves no part of one under its name."""
    hidden = _hidden(path)
    path.rename(hidden)
    shutil.rmtree(hidden, ignore_errors=True)


def remove_leftovers(directory: Path) -> None:
    """Delete what a killed process left half written or half deleted."""
    with suppress(OSError):
        for path in directory.iterdir():
            if _LEFTOVER.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)


def read_manifest(path: Path) -> Manifest:
    manifest = _read(path / MANIFEST, "checkpoint")
    for name, kind in _FIELDS.items():
        fields: Any = manifest if isinstance(manifest, dict) else {}
        if not isinstance(fields.get(name, ...), kind):
            raise CheckpointError(f"{path} is damaged: its manifest has no valid {name!r}")
    return dict(manifest)


def read_checkpoint(path: Path, *, slots: bool) -> tuple[Manifest, Any, Any]:
    """Check every file, then return the manifest, the state and, if asked, the per-slot state."""
    manifest = read_manifest(path)
    _verify(path, manifest)
    if slots and manifest["no_slots"]:
        raise CheckpointError(
            f"{path} has no per-slot state, so it restores only with slots=False: "
            f"{manifest['no_slots']}"
        )
    state = _read(path / STATE, "checkpoint state")
    return manifest, state, _read(path / SLOTS, "checkpoint slots") if slots else {}


def readable_manifests(directory: Path, known: dict[Path, Manifest]) -> dict[Path, Manifest]:
    """Return the manifests of a directory, oldest first. Those in `known` are not read again."""
    found = {}
    for path in list_checkpoints(directory):
        with suppress(CheckpointError):
            found[path] = known.get(path) or read_manifest(path)
    return found


def best_checkpoints(
    manifests: dict[Path, Manifest], lineage: str
) -> dict[tuple[str, str], tuple[Path, float]]:
    """Return a run's best checkpoint and score for each metric and mode. Ties go to the first."""
    best: dict[tuple[str, str], tuple[Path, float]] = {}
    for path, manifest in manifests.items():
        if manifest["lineage"] == lineage and (score := manifest["score"]) is not None:
            rule = (score["metric"], score["mode"])
            if rule not in best or is_better(score["value"], best[rule][1], score["mode"]):
                best[rule] = (path, score["value"])
    return best


def is_better(value: float, than: float, mode: str) -> bool:
    return value > than if mode == "max" else value < than


def describe_checkpoint(path: StrPath) -> dict[str, Any]:
    """Check a checkpoint, or the latest in a directory of them, and describe it as plain data."""
    found = find_checkpoint(path)
    manifest = read_manifest(found)
    _verify(found, manifest)
    beside = readable_manifests(found.parent, {found: manifest}) or {found: manifest}
    best = best_checkpoints(beside, manifest["lineage"])
    described = {
        "path": str(found),
        "format": FORMAT,
        **{name: manifest[name] for name in ("run", "time", "clock", "handlers", "pipelines")},
        "has_slots": not manifest["no_slots"],
        "user_files": {
            name.removeprefix(f"{USER}/"): size
            for name, (size, _) in manifest["files"].items()
            if name.startswith(f"{USER}/")
        },
        "score": manifest["score"],
        "best": [
            {"metric": metric, "mode": mode, "value": value, "path": str(where)}
            for (metric, mode), (where, value) in best.items()
        ],
    }
    if found != Path(path):
        described["checkpoints"] = [one.name for one in list_checkpoints(path)]
    return described


def _verify(path: Path, manifest: Manifest) -> None:
    # Only files found in the folder are opened, whatever the manifest names.
    present = {one.relative_to(path).as_posix(): one for one in path.rglob("*") if one.is_file()}
    for name, expected in manifest["files"].items():
        if name not in present:
            raise CheckpointError(f"{path} is damaged: {name!r} is missing")
        if _fingerprint(present[name]) != expected:
            raise CheckpointError(f"{path} is damaged: {name!r} is not as it was written")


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


def _cause(error: ArchiveError, path: Path) -> str:
    return str(error).removeprefix(f"cannot write {path}: ")


def _serial(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def _hidden(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
