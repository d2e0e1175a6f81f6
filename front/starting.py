"""`rlbus.run`: a whole job from ordinary handlers."""

import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlbus import identity
from rlbus.events import Bus, Every, HandlerGroup, Stateful
from rlbus.handlers import (
    Background,
    Checkpoint,
    Heartbeat,
    Metrics,
    Progress,
    Provenance,
    StopAfter,
    StopOnNaN,
    StopOnSignal,
    Trace,
)
from rlbus.handlers.provenance import script
from rlbus.utils.text import printable
from rlbus.utils.types import StrPath


@contextmanager
def run(
    path: StrPath,
    config: object = None,
    *,
    name: str | None = None,
    objects: Mapping[str, Stateful] | None = None,
    handlers: Iterable[object] = (),
    steps: float | None = None,
    best: str | None = None,
    may_change: Iterable[str] = (),
    stall_after: float | None = 600,
    optional: Iterable[str] = (),
) -> Iterator[Bus]:
    """Give a bus inside its run, which is traced, saved and watched in the folder `path`.

    If the folder holds a run, it resumes. The bus has `Metrics`, `Progress`, `StopOnNaN`,
    `StopOnSignal` (in the main thread), `Provenance`, `Heartbeat`, a `Trace` in `trace.jsonl`, and
    a `Checkpoint` in `checkpoints` that saves each minute, on a new best and at the end.

    Args:
        path: The run's own folder. It is made if it is missing.
        config: Its settings, such as a dict, a dataclass or parsed arguments.
        name: What reports call it. By default, the script's name, or `"run"` in a notebook.
        objects: By name, what to save and restore: anything with `state_dict` and
            `load_state_dict`, such as a model and its optimiser.
        handlers: More handlers. One of the same class as a stock one replaces it. Among ranks,
            give `Distributed()` here.
        steps: The environment steps after which to request a stop, counted over all launches.
        best: The key in results whose highest value keeps its checkpoint.
        may_change: The keys of `config` that may differ from the earlier launch's. A nested one
            is spelt `"optimiser/lr"`, and `"optimiser"` covers all that is beneath it.
        stall_after: The seconds without an event after which the run is stalled.
        optional: The names of objects that the checkpoint may lack, and of saved states that may
            stay unloaded, after the program has changed. The error for either gives them.

    Raises:
        ValueError: The folder's run has another config or has lost its checkpoints, or `objects`
            or `best` is given beside a `Checkpoint` of your own. Nothing is changed.
        RuntimeError: A live run has the folder.
        CheckpointError: The folder's checkpoint does not fit this program.
    """
    folder = Path(path).absolute()  # the program may change its directory
    given = list(HandlerGroup(_listed(handlers)).handlers())
    if any(isinstance(one, Checkpoint) for one in given) and (objects or best):
        raise ValueError("your Checkpoint replaces the stock one, so give it the objects and best")
    stock = [
        Metrics(),
        Progress(steps or None),
        StopOnNaN(),
        *([StopOnSignal()] if threading.current_thread() is threading.main_thread() else []),
        Provenance(),
        Trace(folder / identity.TRACE),
        Checkpoint(folder / "checkpoints", every=Every(seconds=60), best=best, objects=objects),
        Heartbeat(folder, stall_after),
    ]
    chosen = [one for one in stock if not any(_replaces(own, one) for own in given)] + given
    chosen += [] if steps is None else [StopAfter(steps=steps)]
    # Ranks are known before anything is opened, and a run says that it is over once all is saved.
    first = [one for one in chosen if hasattr(one, "defer_stop")]
    rest = sorted((one for one in chosen if one not in first), key=_is_heartbeat)
    settings = identity.settings_from(config)
    with Bus() as bus:
        for handler in first:
            bus.add(handler)
        checkpoint = next(one for one in rest if isinstance(one, Checkpoint))
        earlier = _earlier_run(bus, folder, checkpoint.directory, settings, _listed(may_change))
        for handler in rest:
            bus.add(handler)
        restored = checkpoint.restore(optional=_listed(optional))
        if restored is None and earlier is not None:
            bus.current_run.resume(earlier)
        if not bus.rank:
            identity.write(folder, identity.Identity(bus.run_id, settings))
            if bus.resumed:
                how = f"from {restored.name}" if restored else "as it has no checkpoint yet"
                line = f"rlbus: resuming {path} at step {bus.clock.steps:,}, {how}"
                print(printable(line), file=sys.stderr, flush=True)
        with bus.run(_script_name() if name is None else name, config):
            yield bus


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]


def _replaces(own: object, stock: object) -> bool:
    """`Metrics(source="eval")` leaves the stock one its work."""
    own = own.handler if isinstance(own, Background) else own
    is_same_source = getattr(own, "source", "train") == "train"
    return isinstance(own, type(stock)) and is_same_source


def _is_heartbeat(handler: object) -> bool:
    return isinstance(handler, Heartbeat)


def _earlier_run(
    bus: Bus, folder: Path, checkpoints: Path, settings: identity.Settings, may_change: list[str]
) -> str | None:
    """Return its id. Rank 0's disk and config decide, and a refusal is raised on every rank."""
    outcome: str | ValueError | None = None
    try:
        if not bus.rank and (found := identity.read(folder)) is not None:
            identity.check_same(folder, found.settings, settings, may_change)
            identity.check_kept(folder, checkpoints)
            outcome = found.id
    except ValueError as error:
        outcome = error
    if bus.ranks is not None:
        outcome = bus.ranks.gather(outcome, "the start of rlbus.run")[0]
    if isinstance(outcome, ValueError):
        raise outcome
    return outcome


def _script_name() -> str:
    path = script()
    if path is None:
        return "run"
    return path.parent.name if path.stem == "__main__" else path.stem
