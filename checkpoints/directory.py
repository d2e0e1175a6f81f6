"""The store: a directory with one writer, in which a checkpoint appears whole or not at all."""

import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlbus.checkpoints import format as disk
from rlbus.checkpoints.format import CheckpointError, Contents, Manifest
from rlbus.checkpoints.ranks import add_other_ranks
from rlbus.events import Bus
from rlbus.utils.files import sync
from rlbus.utils.lock import Locked, WriterLock
from rlbus.utils.types import StrPath

_NAME = re.compile(r"checkpoint-([0-9]{6,})")
_LEFTOVERS = ".checkpoint-[0-9]*.????????.tmp"

Best = dict[tuple[str, str], tuple[Path, float]]
"""A checkpoint and its score, for each metric and mode."""


class _Lineage:
    """The checkpoints of a run and of the runs that resume it, oldest first."""

    def __init__(self, name: str | None, manifests: dict[Path, Manifest]) -> None:
        unbroken = (one["lineage"] for one in reversed(manifests.values()) if not one["broken"])
        self.name = name or next(unbroken, None)
        self.manifests: dict[Path, Manifest] = {}
        self.best: Best = {}
        for path, manifest in manifests.items():
            self.add(path, manifest)

    def add(self, path: Path, manifest: Manifest) -> None:
        if manifest["lineage"] != self.name:
            return
        self.manifests[path] = manifest
        if (score := manifest["score"]) is not None:
            rule = (score["metric"], score["mode"])
            if rule not in self.best or is_better(score["value"], self.best[rule][1], rule[1]):
                self.best[rule] = (path, score["value"])

    def prune(self, keep: int) -> None:
        best = {path for path, _ in self.best.values()}
        later: list[set[str]] = []
        broken_later = False
        for path in sorted(self.manifests, key=_serial_of, reverse=True):
            manifest = self.manifests.get(path)
            if manifest is None or not path.is_dir():  # gone meanwhile, or deleted by hand
                self.manifests.pop(path, None)
                continue
            weights = set() if manifest["broken"] else disk.weights_of(manifest)
            is_spare = sum(weights <= others for others in later) >= keep
            if manifest["broken"]:
                is_spare, broken_later = is_spare or broken_later, True
            else:
                later.append(weights)
            if is_spare and path not in best and not path.is_symlink():
                self.manifests.pop(path, None)
                # Under another name first, so that a kill midway leaves no part of one.
                shutil.rmtree(path.rename(_hidden(path)), ignore_errors=True)


class Directory:
    """The checkpoints in one folder. Its writer reads them once, since no one else adds any.

    Attributes:
        path: The folder.
        lineage: What the checkpoints of this run, and of the runs that it resumes, have in
            common. It is `None` until one is written or restored.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lineage: str | None = None
        self._lock = WriterLock(path / ".lock", temporary=True)
        self._serial = 0
        self._known: _Lineage | None = None
        self._ours: set[str | None] = set()

    def latest(self) -> Path | None:
        """Return the newest that is not broken. Damage is left for the reader to report."""
        for path in reversed(list_checkpoints(self.path)):
            with suppress(CheckpointError):
                if disk.read_manifest(path)["broken"]:
                    continue
            return path
        return None

    def best(self) -> Best:
        """Return the best of this lineage, or if there is none yet, those of the newest."""
        return self._current().best

    def claim(self, bus: Bus) -> None:
        """Become the one writer.

        Raises:
            CheckpointError: There is another, or the checkpoints here are another run's.
        """
        with _naming(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                is_new = self._lock.take(bus)
            except Locked as who:
                raise CheckpointError(
                    f"{who} is writing checkpoints there, and a directory takes one writer at a "
                    "time; stop that one, or give this run a directory of its own"
                ) from None
            if is_new:
                self._move_in(bus.run_id)
        if bus.run_name is not None:
            self._lock.busy_for = bus

    def release(self) -> None:
        """Let another writer have the directory."""
        self._lock.release()

    def write(
        self, bus: Bus, contents: Contents, save: Callable[[Path], object] | None
    ) -> Path | None:
        """Write a checkpoint, and return its folder. Other ranks only hand over what differs."""
        parts, manifest = disk.packed(contents), contents.manifest
        if bus.ranks is not None:
            add_other_ranks(bus.ranks, bus.rank, manifest, parts)
        if bus.rank:
            return None
        self.claim(bus)
        self.lineage = manifest["lineage"] = self.lineage or secrets.token_hex(8)
        self._ours.add(self.lineage)
        if manifest["broken"]:
            manifest["score"] = None
        if self._path_of(self._serial + 1).exists():  # copied in by hand
            self._serial = self._last_serial()
        # The number is taken first, since a signal handler may save in the middle of this.
        serial = self._serial = self._serial + 1
        path = self._path_of(serial)
        hidden, was_busy_for, self._lock.busy_for = _hidden(path), self._lock.busy_for, bus
        try:
            with _naming(path):
                disk.write_checkpoint(hidden, contents, parts, save)
                hidden.rename(path)
                sync(self.path)
        except BaseException:
            shutil.rmtree(hidden, ignore_errors=True)
            self._serial -= self._serial == serial
            raise
        finally:
            self._lock.busy_for = was_busy_for
        if self._known is not None:
            self._known.add(path, manifest)
        if manifest["broken"]:
            import structlog  # slow to import, and most runs never get here

            message = "a checkpoint is broken, and restore() will pass over it"
            structlog.get_logger("rlbus").warning(message, path=str(path), why=manifest["broken"])
        return path

    def prune(self, keep: int) -> None:
        """Remove each of this lineage that `keep` later ones can stand in for, unless it is a best.

        A broken one stands in for none, nor does one for another that holds weights which it lacks.
        Only the last broken one stays.
        """
        self._current().prune(keep)

    def _move_in(self, run_id: str) -> None:
        manifests = [one for one in self._manifests().values() if not one["broken"]]
        self._ours |= {
            self.lineage,
            *(one["lineage"] for one in manifests if one["run_id"] == run_id),
        }
        if manifests and not any(one["lineage"] in self._ours for one in manifests):
            self.release()
            raise CheckpointError(
                "it holds the checkpoints of another run. To resume that, call restore() after "
                "bus.add; to start afresh, give this run a directory of its own"
            )
        self._serial, self._known = self._last_serial(), None
        for leftover in self.path.glob(_LEFTOVERS):  # of a killed process
            shutil.rmtree(leftover, ignore_errors=True)

    def _current(self) -> _Lineage:
        known = self._known
        is_current = self._lock.is_held and known is not None and known.name == self.lineage
        if not (known and is_current and all(path.is_dir() for path, _ in known.best.values())):
            known = self._known = _Lineage(self.lineage, self._manifests())
        return known

    def _manifests(self) -> dict[Path, Manifest]:
        manifests = {}
        for path in list_checkpoints(self.path):
            with suppress(CheckpointError):
                manifests[path] = disk.read_manifest(path)
        return manifests

    def _path_of(self, serial: int) -> Path:
        return self.path / f"checkpoint-{serial:06d}"

    def _last_serial(self) -> int:
        taken = (one for one in self.path.iterdir() if _NAME.fullmatch(one.name))
        return max(map(_serial_of, taken), default=0)


def is_better(value: float, than: float, mode: str) -> bool:
    """Tell whether one score beats another, where `mode` is `"max"` or `"min"`."""
    return value > than if mode == "max" else value < than


def list_checkpoints(directory: StrPath) -> list[Path]:
    """Return the folders that are named as checkpoints, oldest first."""
    paths = Path(directory).glob("checkpoint-*")
    return sorted((p for p in paths if _NAME.fullmatch(p.name) and p.is_dir()), key=_serial_of)


def find_checkpoint(path: StrPath) -> Path:
    """Return `path` if it is a checkpoint, or else the latest in that directory or run's folder."""
    path = Path(path)
    if not path.is_dir():
        raise CheckpointError(f"{path} is not a checkpoint: there is no such folder")
    if _NAME.fullmatch(path.name) or (path / disk.MANIFEST).exists():
        return path
    if found := Directory(path).latest() or Directory(path / "checkpoints").latest():
        return found
    raise CheckpointError(f"{path} is not a checkpoint, and holds none to restore")


def describe_checkpoint(path: StrPath) -> dict[str, Any]:
    """Check a checkpoint, or the latest in a directory of them, and describe it as plain data."""
    found = find_checkpoint(path)
    manifest, directory = disk.verify(found), Directory(found.parent)
    directory.lineage = manifest["lineage"]
    described = {
        "path": str(found),
        **{name: manifest[name] for name in ("format", "run", "run_id", "time", "clock", "broken")},
        **{name: manifest[name] for name in ("handlers", "pipelines", "objects")},
        "has_random_state": disk.RANDOM in manifest["files"],
        "has_slots": not manifest["no_slots"],
        "user_files": {
            name.removeprefix(disk.USER): size
            for name, (size, _) in manifest["files"].items()
            if name.startswith(disk.USER)
        },
        "score": manifest["score"],
        "best": [
            {"metric": metric, "mode": mode, "value": value, "path": str(at)}
            for (metric, mode), (at, value) in directory.best().items()
        ],
    }
    if manifest["other_ranks"]:
        described["ranks"] = 1 + len(manifest["other_ranks"])
    if found != Path(path):
        described["checkpoints"] = [one.name for one in list_checkpoints(found.parent)]
    return described


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A full disk names no file, and a hidden name would mean nothing to the user."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"cannot write {path}: {error}") from None
    except OSError as error:
        if error.errno is None:
            raise OSError(f"cannot write the checkpoint {path}: {error}") from error
        raise OSError(error.errno, error.strerror, str(path)) from error


def _serial_of(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def _hidden(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
