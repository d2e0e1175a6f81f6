"""A directory of checkpoints: which is the latest, which the best, and which may go."""

import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlbus.checkpoints import format as disk
from rlbus.checkpoints.format import CheckpointError, Contents, Manifest
from rlbus.checkpoints.lock import WriterLock
from rlbus.events import Bus
from rlbus.utils.files import sync
from rlbus.utils.types import StrPath

Best = dict[tuple[str, str], tuple[Path, float]]
"""A checkpoint and its score, for each metric and mode."""


class Lineage:
    """The checkpoints of a run and of the runs that resume it, oldest first."""

    def __init__(self, name: str, manifests: dict[Path, Manifest]) -> None:
        self.name = name
        self.manifests: dict[Path, Manifest] = {}
        self.best: Best = {}
        for path, manifest in manifests.items():
            if manifest["lineage"] == name:
                self.add(path, manifest)

    def add(self, path: Path, manifest: Manifest) -> None:
        self.manifests[path] = manifest
        if (score := manifest["score"]) is not None:
            rule = (score["metric"], score["mode"])
            if rule not in self.best or is_better(score["value"], self.best[rule][1], rule[1]):
                self.best[rule] = (path, score["value"])

    def prune(self, keep: int) -> None:
        """Remove each checkpoint that `keep` later ones can stand in for, unless it is a best.

        A broken one stands in for none, nor does one for another that holds weights which it lacks.
        Only the last broken one stays.
        """
        best = {path for path, _ in self.best.values()}
        later: list[set[str | None]] = []
        broken_later = False
        for path in sorted(self.manifests, key=disk.serial_of, reverse=True):
            manifest = self.manifests.get(path)
            if manifest is None or not path.is_dir():  # gone meanwhile, or deleted by hand
                self.manifests.pop(path, None)
                continue
            parts = set() if manifest["broken"] else disk.parts_of(manifest)
            is_spare = sum(parts <= others for others in later) >= keep
            if manifest["broken"]:
                is_spare, broken_later = is_spare or broken_later, True
            else:
                later.append(parts)
            if is_spare and path not in best and not path.is_symlink():
                self.manifests.pop(path, None)
                disk.remove_checkpoint(path)


class Directory:
    """The checkpoints in one folder. Its writer reads them once, since no one else adds any."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = WriterLock(path)
        self._serial = 0
        self._lineage: Lineage | None = None
        self._drafts: list[tuple[Path, Path, Manifest]] = []
        self._publishing = threading.RLock()

    def latest(self) -> Path | None:
        """Return the newest that is not broken. Damage is left for the reader to report."""
        self.publish()
        for path in reversed(disk.list_checkpoints(self.path)):
            with suppress(CheckpointError):
                if disk.read_manifest(path)["broken"]:
                    continue
            return path
        return None

    def lineage(self, name: str | None) -> Lineage:
        """Return the lineage of this name, by default the newest one."""
        self.publish()
        known = self._lineage
        is_current = self.lock.is_held and known is not None and known.name == name
        if known and is_current and all(path.is_dir() for path, _ in known.best.values()):
            return known
        manifests = {}
        for path in disk.list_checkpoints(self.path):
            with suppress(CheckpointError):
                manifests[path] = disk.read_manifest(path)
        newest = (one["lineage"] for one in reversed(manifests.values()) if not one["broken"])
        self._lineage = Lineage(name or next(newest, ""), manifests)
        return self._lineage

    def claim(self, bus: Bus) -> None:
        """Become the one writer, or raise `CheckpointError`."""
        with disk.naming(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            if self.lock.take(bus):
                self._serial, self._lineage = disk.last_serial(self.path), None
                for leftover in self.path.glob(disk.LEFTOVERS):  # of a killed process
                    shutil.rmtree(leftover, ignore_errors=True)
        if bus.run_name is not None:
            self.lock.busy_for = bus

    def draft(
        self,
        bus: Bus,
        contents: Contents,
        write_more: Callable[[Path], None],
        is_wanted: Callable[[Manifest], bool],
    ) -> Path | None:
        """Write a checkpoint, and return the path that `publish` will give it, if it was wanted."""
        self.claim(bus)
        if disk.path_of(self.path, self._serial + 1).exists():  # copied in by hand
            self._serial = disk.last_serial(self.path)
        # The number is taken first, since a signal handler may save in the middle of this.
        serial = self._serial = self._serial + 1
        path, draft = disk.path_of(self.path, serial), None
        was_busy_for, self.lock.busy_for = self.lock.busy_for, bus
        try:
            with disk.naming(path):
                draft = disk.write_draft(path, contents, write_more, is_wanted)
        finally:
            self.lock.busy_for = was_busy_for
            if draft is None and self._serial == serial:
                self._serial -= 1
        if draft is None:
            return None
        self._drafts.append((draft, path, contents.manifest))
        return path

    def publish(self) -> None:
        """Give the finished drafts their names. Whoever looks at the directory does this first."""
        with self._publishing:
            drafts, self._drafts = self._drafts, []
            for draft, path, manifest in drafts:
                with disk.naming(path):
                    draft.rename(path)
                    sync(self.path)
                if self._lineage is not None and self._lineage.name == manifest["lineage"]:
                    self._lineage.add(path, manifest)


def is_better(value: float, than: float, mode: str) -> bool:
    return value > than if mode == "max" else value < than


def find_checkpoint(path: StrPath) -> Path:
    """Return `path` if it is a checkpoint, or else the latest one in it."""
    path = Path(path)
    if not path.is_dir():
        raise CheckpointError(f"{path} is not a checkpoint: there is no such folder")
    if disk.NAME.fullmatch(path.name) or (path / disk.MANIFEST).exists():
        return path
    if found := Directory(path).latest():
        return found
    raise CheckpointError(f"{path} is not a checkpoint, and holds none to restore")


def describe_checkpoint(path: StrPath) -> dict[str, Any]:
    """Check a checkpoint, or the latest in a directory of them, and describe it as plain data."""
    found = find_checkpoint(path)
    manifest = disk.verify(found)
    best = Directory(found.parent).lineage(manifest["lineage"]).best
    described = {
        "path": str(found),
        "format": disk.FORMAT,
        **{name: manifest[name] for name in ("run", "run_id", "time", "clock", "broken")},
        **{name: manifest[name] for name in ("handlers", "pipelines", "objects")},
        "has_random_state": disk.RANDOM in manifest["files"],
        "has_slots": not manifest["no_slots"],
        "user_files": {
            name.removeprefix(f"{disk.USER}/"): size
            for name, (size, _) in manifest["files"].items()
            if name.startswith(f"{disk.USER}/")
        },
        "score": manifest["score"],
        "best": [
            {"metric": metric, "mode": mode, "value": value, "path": str(at)}
            for (metric, mode), (at, value) in best.items()
        ],
    }
    if found != Path(path):
        described["checkpoints"] = [one.name for one in disk.list_checkpoints(path)]
    return described
