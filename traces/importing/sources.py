"""Finding other tools' files, and telling which of them are of one run."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from attrs import frozen

from rlbus.traces.format.reading import TraceError
from rlbus.traces.importing import rllib, sb3
from rlbus.traces.importing.configs import config_in
from rlbus.traces.importing.events import read_events
from rlbus.traces.importing.logs import Log, warn
from rlbus.traces.importing.plain import read_plain

_TABLES = (".csv", ".tsv", ".txt", ".dat")
_PARTS = re.compile(r"eval(uation)?s?(_logs?)?|monitors?|tb|tensorboard|summaries", re.I)
_EVALUATION = re.compile(r"(?<![a-z])eval", re.I)
_SINGLE = ("rllib_results", "rllib_progress", "sb3_progress", "evaluations")


@frozen
class Source:
    """A run's folder and its files by kind, or a plain table and no files."""

    path: Path
    files: dict[str, list[Path]]

    def read(self, columns: Sequence[str]) -> list[Log]:
        """Of files that hold the same results, read the one that has the most digits."""
        if not (files := self.files):
            return read_plain(self.path, columns)
        for kind in _SINGLE:
            if len(paths := files.get(kind, [])) > 1:
                raise TraceError(f"{paths[0]} and {paths[1]} are of two runs; give each a folder")
        log = Log()
        if "monitors" in files:
            sb3.read_monitors(files["monitors"], log)
        if "rllib_results" in files:
            rllib.read_results(files["rllib_results"][0], log)
        elif "rllib_progress" in files:
            rllib.read_progress(files["rllib_progress"][0], log)
        elif "sb3_progress" in files:
            sb3.read_progress(files["sb3_progress"][0], log)
        if "events" in files and not log.results:
            read_events(files["events"], log)
        if "evaluations" in files:
            sb3.read_evaluations(files["evaluations"][0], log)
        beside = config_in(self.path)
        if "env" in beside:
            log.config.pop("env_id", None)
        log.config = beside | log.config
        return [log]


def find_sources(paths: Iterable[Path], has_columns: bool) -> list[Source]:
    """A folder with a tool's files is a run, and so is each table that lies in no such folder."""
    folders: dict[Path, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    tables: dict[Path, None] = {}
    for given in paths:
        if not given.exists():
            raise TraceError(f"there is no file or folder {given}")
        top, found = given.resolve(), []
        for path in sorted(filter(Path.is_file, top.rglob("*"))) if top.is_dir() else [top]:
            kind = _kind(path, is_named=path == top)
            if kind == "monitors" and path != top and _is_of_evaluation(path):
                warn(f"{path} is left out, since its name says that it is not of training")
            elif kind is not None:
                own = folders[_run_folder(path, top)][kind]
                own += [path] * (path not in own)
            elif path == top or (path.suffix in _TABLES and (has_columns or _has_steps(path))):
                found.append(path)
        tables |= dict.fromkeys(
            p for p in found if p == top or folders.keys().isdisjoint(p.parents)
        )
        if top.is_dir() and not found and not any(f.is_relative_to(top) for f in folders):
            raise TraceError(
                f"{given} holds no log of Stable-Baselines3, RLlib or TensorBoard, and no table "
                "with a column 'step'; --columns names those of a table that has no header"
            )
    _join_parts(folders)
    return [Source(path, dict(files)) for path, files in folders.items()] + [
        Source(path, {}) for path in tables
    ]


def _kind(path: Path, *, is_named: bool) -> str | None:
    """A file that the user named may have been renamed."""
    if ".tfevents" in path.name:
        return "events"
    if path.name == "evaluations.npz" or (is_named and path.suffix == ".npz"):
        return "evaluations"
    if path.suffix not in (".csv", ".json"):
        return None
    first = _start(path).partition("\n")[0]
    if path.suffix == ".json":
        is_results = is_named or (path.name == "result.json" and f'"{rllib.ITERATION}"' in first)
        return "rllib_results" if is_results else None
    if path.name.endswith("monitor.csv") or first.startswith('#{"t_start"'):
        return "monitors"
    names = first.strip().split(",")
    if "step" in names:
        return None
    if sb3.CLOCK in names:
        return "sb3_progress"
    return "rllib_progress" if rllib.ITERATION in names else None


def _start(path: Path) -> str:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return "".join(file.readlines(2**12))


def _has_steps(path: Path) -> bool:
    return bool(re.search(r"(^|[,;\t|])[ \"]*step[ \"]*[,;\t| ]", _start(path), re.I | re.M))


def _is_of_evaluation(path: Path) -> bool:
    in_part = _PARTS.fullmatch(path.parent.name) and _EVALUATION.match(path.parent.name)
    return bool(in_part or _EVALUATION.search(path.name))


def _run_folder(path: Path, top: Path) -> Path:
    is_part = _PARTS.fullmatch(path.parent.name) and path.parent != top
    return path.parent.parent if is_part else path.parent


def _join_parts(folders: dict[Path, dict[str, list[Path]]]) -> None:
    """Give a run the folders inside its own, such as `PPO_1`, if no kind of file comes twice."""
    inside = defaultdict(list)
    for folder in folders:
        if outer := next((one for one in reversed(folder.parents) if one in folders), None):
            inside[outer].append(folder)
    for outer, parts in inside.items():
        kinds = [kind for folder in (outer, *parts) for kind in folders[folder]]
        if len(set(kinds)) == len(kinds):
            for part in parts:
                folders[outer] |= folders.pop(part)
