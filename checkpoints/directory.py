"""A directory of checkpoints: which is the latest, which the best, and which may go."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlbus.checkpoints import format as disk
from rlbus.checkpoints.format import CheckpointError, Contents, Manifest
from rlbus.utils.types import StrPath

Best = dict[tuple[str, str], tuple[Path, float]]
"""A checkpoint and its score, for each metric and mode."""


class Directory:
    """The checkpoints in one folder. A lineage is those of a run and of the runs that resume it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._known: dict[Path, Manifest] = {}

    def latest(self) -> Path | None:
        return next(reversed(disk.list_checkpoints(self.path)), None)

    def best(self, lineage: str | None) -> Best:
        """Return a lineage's best, by default the newest lineage's. Ties go to the first."""
        if lineage is None:  # another process may be writing them
            self._known = {}
            lineage = next((one["lineage"] for one in reversed(self._read().values())), None)
        best: Best = {}
        for path, manifest in self._read().items():
            if manifest["lineage"] == lineage and (score := manifest["score"]) is not None:
                rule = (score["metric"], score["mode"])
                if rule not in best or is_better(score["value"], best[rule][1], score["mode"]):
                    best[rule] = (path, score["value"])
        return best

    def add(self, contents: Contents, save: Callable[[Path], object] | None) -> Path:
        """Write a checkpoint after the others."""
        for leftover in self.path.glob(disk.LEFTOVERS):  # of a killed process
            shutil.rmtree(leftover, ignore_errors=True)
        return disk.write_checkpoint(self.path, contents, save)

    def prune(self, lineage: str, keep: int) -> None:
        """Remove a lineage's checkpoints, but for the last `keep` and the best."""
        best = {path for path, _ in self.best(lineage).values()}
        own = [path for path, manifest in self._known.items() if manifest["lineage"] == lineage]
        for path in own[:-keep]:
            if path not in best and not path.is_symlink():
                disk.remove_checkpoint(path)

    def _read(self) -> dict[Path, Manifest]:
        known, self._known = self._known, {}
        for path in disk.list_checkpoints(self.path):
            with suppress(CheckpointError):
                self._known[path] = known.get(path) or disk.read_manifest(path)
        return self._known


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
    raise CheckpointError(f"{path} is not a checkpoint, and holds none")


def describe_checkpoint(path: StrPath) -> dict[str, Any]:
    """Check a checkpoint, or the latest in a directory of them, and describe it as plain data."""
    found = find_checkpoint(path)
    manifest = disk.verify(found)
    best = Directory(found.parent).best(manifest["lineage"])
    described = {
        "path": str(found),
        "format": disk.FORMAT,
        **{name: manifest[name] for name in ("run", "time", "clock", "handlers", "pipelines")},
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
