"""Which run a folder holds, and whether a new launch may go on with it."""

import json
import warnings
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rlbus.checkpoints.directory import list_checkpoints
from rlbus.traces import TraceError, TraceWarning, as_recorded, read_trace
from rlbus.traces.analysis.figures import settings_of
from rlbus.traces.analysis.runs import read_runs
from rlbus.traces.format.reading import Reader
from rlbus.utils.files import replacing
from rlbus.utils.text import printable

TRACE = "trace.jsonl"

_FORMAT = 1
_NAME = "rlbus-run.json"
_SHOWN = 80  # characters of a value, in an error

Settings = dict[str, Any]


class Identity(NamedTuple):
    id: str | None
    settings: Settings


def settings_from(config: Any) -> Settings:
    """Flatten a config to what `read` would give back."""
    flat = {} if config is None else settings_of(as_recorded(config))
    return dict(json.loads(json.dumps(flat)))


def read(folder: Path) -> Identity | None:
    """Return the folder's run. That of handlers which were added by hand is in their trace."""
    path, trace = folder / _NAME, folder / TRACE
    if path.exists():
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] <= _FORMAT:
                return Identity(str(stored["run_id"]), dict(stored["config"]))
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"{path} is damaged; delete it, and the trace is read") from None
        raise ValueError(f"{path} has format {stored['format']}, which needs a newer rlbus")
    if not trace.exists() or not trace.stat().st_size:
        return None
    with warnings.catch_warnings(action="ignore", category=TraceWarning):
        run = read_runs(Reader(trace, skip_bad=True))[-1]
    return Identity(run.id, run.config)


def write(folder: Path, identity: Identity) -> None:
    stored = {"format": _FORMAT, "run_id": identity.id, "config": identity.settings}
    with replacing(folder / _NAME) as file:
        file.write(json.dumps(stored, indent=2).encode())


def check_same(folder: Path, then: Settings, now: Settings, may_change: Collection[str]) -> None:
    """Raise `ValueError` if they differ, but for these keys and those beneath them."""
    changed = [
        key
        for key in then | now
        if not any(f"{key}/".startswith(f"{free}/") for free in may_change)
        and not (key in then and key in now and _is_same(then[key], now[key]))
    ]
    if changed:
        changes = "; ".join(f"{k} was {_shown(then, k)}, and is {_shown(now, k)}" for k in changed)
        raise ValueError(
            printable(
                f"{folder} holds a run with another config: {changes}. For a new run, give another "
                f"folder. To go on with this one, pass may_change={[*may_change, *changed]}"
            )
        )


def check_kept(folder: Path, checkpoints: Path) -> None:
    """Raise `ValueError` if the run's checkpoints are gone: to begin anew would undo its work."""
    if list_checkpoints(checkpoints):
        return
    with warnings.catch_warnings(action="ignore", category=TraceWarning), suppress(TraceError):
        if any(read_trace(folder / TRACE, "checkpoint_saved", skip_bad=True)):
            raise ValueError(
                printable(
                    f"{folder} holds a run that has been saved, but {checkpoints} has no "
                    "checkpoint. To go on with it, put one back. For a new run, give another folder"
                )
            )


def _is_same(one: Any, other: Any) -> bool:
    return bool(one == other) or repr(one) == repr(other)  # NaN is not equal to itself


def _shown(settings: Settings, key: str) -> str:
    text = repr(settings[key]) if key in settings else "not set"
    return text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]}…{text[-_SHOWN // 2 :]}"
