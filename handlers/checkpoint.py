"""The handler that saves a run, and resumes it."""

import math
import secrets
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from attrs import Factory, define

from rlbus.checkpoints import format as disk
from rlbus.checkpoints.format import CheckpointError
from rlbus.checkpoints.state import (
    Holders,
    States,
    all_or_none,
    match_handlers,
    match_source,
    states_of,
)
from rlbus.events import (
    AlgorithmEnd,
    Bus,
    CheckpointLoaded,
    CheckpointSaved,
    EnvironmentCreated,
    EpisodeTracker,
    Event,
    Every,
    PostprocessTrajectory,
    Priority,
    SampleStart,
    StepEvent,
    Subscription,
    TrainResult,
)
from rlbus.handlers.callback import Callback
from rlbus.handlers.results import Watch, as_every, check_mode, result_gate
from rlbus.utils.files import StrPath
from rlbus.utils.reductions import check_count

Pairs = list[tuple[Any, Any]]


@define
class _Waiting:
    """Restored state whose environment does not exist yet, by source."""

    path: Path | None = None
    slots: bool = False
    pipelines: States = Factory(dict)
    streams: States = Factory(dict)

    @property
    def sources(self) -> set[str]:
        return self.pipelines.keys() | self.streams.keys()


class Checkpoint(Callback):
    """Saves the clock, the pipelines, every handler with `state_dict`, and `save(folder)`.

    It saves on every `every`th result, on one that improves the metric `best` or stops the run,
    and when a run completes or stops. It keeps this run's last `keep` (`None`: all) and its best.
    """

    def __init__(
        self,
        directory: StrPath,
        *,
        every: int | Every = 1,
        keep: int | None = 3,
        best: str | None = None,
        mode: str = "max",
        save: Callable[[Path], object] | None = None,
        load: Callable[[Path], object] | None = None,
    ) -> None:
        if not all(function is None or callable(function) for function in (save, load)):
            raise TypeError(
                f"save and load must be functions of a folder, found {save!r}, {load!r}"
            )
        # A pipeline takes its state once it is set up, before anyone else hears of the environment.
        self.priority = {Event: Priority.CHECKPOINT, EnvironmentCreated: Priority.CONNECT - 1}
        self.directory = Path(directory)
        self.every, self.mode, self.metric = as_every(every), check_mode(mode), best
        self.keep = None if keep is None else check_count("keep", keep)
        self._watch = None if best is None else Watch("Checkpoint", best)
        self._save_user, self._load_user = save, load
        self._lineage: str | None = None  # shared by a run and the runs that resume it
        self._manifests: dict[Path, disk.Manifest] = {}
        self._waiting = _Waiting()
        self._lookout: Subscription | None = None
        self._last_slots: tuple[int, States] = (-1, {})
        self._had_environment = False
        self._refused: list[Any] = []  # pipelines of a failed `wrap`, which the bus still lists

    @property
    def latest(self) -> Path | None:
        """The newest checkpoint in the directory."""
        return next(reversed(disk.list_checkpoints(self.directory)), None)

    @property
    def best(self) -> Path | None:
        """This run's best checkpoint. Before any save or restore, that of the newest run."""
        return self._best(self._lineage)[0]

    @property
    def best_score(self) -> float | None:
        return self._best(self._lineage)[1]

    def attach(self, bus: Bus) -> None:
        super().attach(bus)
        self._is_due = result_gate("Checkpoint", self.every, bus.clock)
        self._note_environment()

    def detach(self, bus: Bus) -> None:
        self._wait_for(_Waiting())

    def close(self) -> None:
        if self._watch is not None:
            self._watch.warn()

    def on_train_result(self, event: TrainResult) -> None:
        if event.source != "train" or event.runner is not None:
            return
        if self._waiting.pipelines.get("train"):
            warnings.warn(
                f"the pipeline in {self._waiting.path} is not restored, as the bus has none",
                stacklevel=2,
            )
        score = None if self._watch is None else self._watch.read(event.result, self.bus)
        if score is not None and not math.isfinite(score):
            score = None
        if self._is_due() or self.bus.stop_requested or self._improves(score):
            self._write(score)

    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        if event.status in ("completed", "stopped") and event.runner is None:
            self.save()
            self.close()

    def on_environment_created(self, event: EnvironmentCreated) -> None:
        if event.runner is not None:
            return
        self._note_environment()
        # Attaching a pipeline moves it to the end of the list, so this environment's is the last.
        newest = Holders(self.bus).pipelines.get(event.source, [])[-1:]
        self._refused = [one for one in self._refused if one not in newest]
        try:
            self._deliver(event.source)
        except CheckpointError:
            self._refused += newest
            raise

    def save(self) -> Path:
        """Write a checkpoint now, and return its path."""
        return self._write(None)

    def restore(self, path: StrPath | None = None, slots: bool = False) -> Path | None:
        """Restore `path`, by default the latest. Return it, or `None` if there is none yet.

        Add the other handlers first; `wrap` may come before or after. With `slots`, open episodes
        and frame histories come back too: restore the environment in `load`, and do not reset it.
        """
        bus = self.bus
        found = self.latest if path is None else disk.find_checkpoint(path)
        if found is None:
            return None
        manifest, state, streams = disk.read_checkpoint(found, slots=slots)
        waiting = _Waiting(found, slots)
        with _naming(found), all_or_none() as load:
            holders = Holders(bus, self._refused)
            handlers = match_handlers(holders.handlers, state["handlers"])
            pairs = _match_or_hold(holders, state["pipelines"], streams, waiting)
            for holder, saved in [(bus.clock, manifest["clock"]), *handlers]:
                load(holder, saved)
            trackers = [pair for pair in pairs if isinstance(pair[0], EpisodeTracker)]
            for holder, saved in pairs:
                if not isinstance(holder, EpisodeTracker):
                    load(holder, saved, slots=slots)
            if self._load_user is not None:  # late, as it alone cannot be undone
                self._load_user(found / disk.USER)
            elif self._save_user is not None:
                warnings.warn("Checkpoint has save but no load to undo it", stacklevel=2)
            for holder, saved in trackers:
                load(holder, saved, slots=slots)
        self._lineage, self._last_slots = manifest["lineage"], (bus.clock.steps, streams)
        self._wait_for(waiting)
        bus.emit(CheckpointLoaded(path=found))
        return found

    def _note_environment(self) -> None:
        trackers = (one for one in self.bus.handlers if isinstance(one, EpisodeTracker))
        self._had_environment |= any(tracker.source == "train" for tracker in trackers)

    def _wait_for(self, waiting: _Waiting) -> None:
        self._waiting = waiting
        if self._lookout is not None:
            self._lookout.cancel()
        if waiting.sources:
            self._lookout = self.bus.subscribe(
                Event, self._look_out, Priority.CONNECT + 1, exclude=EnvironmentCreated
            )

    def _look_out(self, event: Event) -> None:
        """Serve a loop that adds its pipeline by hand, and announces no environment."""
        source = event.source
        if source not in self._waiting.sources or event.runner is not None:
            return
        if isinstance(event, StepEvent) or (
            isinstance(event, SampleStart | PostprocessTrajectory | TrainResult)
            and source in Holders(self.bus, self._refused).pipelines
        ):
            self._deliver(source)

    def _deliver(self, source: str) -> None:
        waiting, pairs = self._waiting, []
        if source not in waiting.sources:
            return
        with _naming(waiting.path), all_or_none() as load:
            holders = Holders(self.bus, self._refused)
            if source in waiting.pipelines:
                pairs += match_source("pipeline(s)", source, holders.pipelines, waiting.pipelines)
            if source in waiting.streams:
                pairs += match_source(_STREAMS, source, holders.streams, waiting.streams)
            for holder, saved in pairs:
                load(holder, saved, slots=waiting.slots)
        waiting.pipelines.pop(source, None)
        waiting.streams.pop(source, None)
        self._wait_for(waiting)

    def _write(self, score: float | None) -> Path:
        bus, holders = self.bus, Holders(self.bus, self._refused)
        # What is still waiting goes on into this checkpoint, or pruning would lose it.
        pipelines: States = {source: [] for source in holders.streams}
        pipelines |= states_of(holders.pipelines) | self._waiting.pipelines
        state = {"handlers": states_of(holders.handlers), "pipelines": pipelines}
        streams, no_slots = self._slot_states(holders)
        if self._lineage is None:
            self._begin_lineage()
        disk.remove_leftovers(self.directory)
        manifest = {
            "lineage": self._lineage,
            "run": bus.run_name,
            "time": time.time(),
            "clock": bus.clock.state_dict(),
            "score": None
            if score is None
            else {"metric": self.metric, "mode": self.mode, "value": score},
            "handlers": [name for name, group in holders.handlers.items() for _ in group],
            "pipelines": [source for source, group in pipelines.items() for _ in group],
            "no_slots": no_slots,
        }
        path, manifest = disk.write_checkpoint(
            self.directory, manifest, state, streams, self._save_user
        )
        self._manifests[path] = manifest
        self._prune()
        bus.emit(CheckpointSaved(path=path))
        return path

    def _slot_states(self, holders: Holders) -> tuple[States, str | None]:
        """Return the open episodes by source, or why they cannot be had."""
        try:
            streams = states_of(holders.streams)
        except Exception as error:  # such as custom_data that cannot be copied
            return {}, f"the open episodes could not be read ({type(error).__name__}: {error})"
        steps, last = self._last_slots
        # A wrapper usually closes just before its run ends, with no step since the last result.
        streams = (last if steps == self.bus.clock.steps else {}) | streams | self._waiting.streams
        self._last_slots = (self.bus.clock.steps, streams)
        if self._had_environment and "train" not in streams:
            return {}, "its environment had been closed"
        return streams, None

    def _begin_lineage(self) -> None:
        if self.latest is not None:
            warnings.warn(
                f"{self.directory} holds checkpoints that this run did not restore; they stay, "
                "and the new ones come after them. To resume, call restore() first",
                stacklevel=2,
            )
        self._lineage = secrets.token_hex(8)

    def _improves(self, score: float | None) -> bool:
        if score is None:
            return False
        best = None if self._lineage is None else self.best_score
        return best is None or disk.is_better(score, best, self.mode)

    def _best(self, lineage: str | None) -> tuple[Path, float] | tuple[None, None]:
        if lineage is None:  # another process may be writing them
            self._manifests = {}
        self._manifests = manifests = disk.readable_manifests(self.directory, self._manifests)
        if not manifests or self.metric is None:
            return None, None
        best = disk.best_checkpoints(manifests, lineage or [*manifests.values()][-1]["lineage"])
        return best.get((self.metric, self.mode)) or (None, None)

    def _prune(self) -> None:
        self._manifests = manifests = disk.readable_manifests(self.directory, self._manifests)
        if self.keep is None or self._lineage is None:
            return
        best = {path for path, _ in disk.best_checkpoints(manifests, self._lineage).values()}
        own = [path for path, manifest in manifests.items() if manifest["lineage"] == self._lineage]
        for path in own[: -self.keep]:
            if path not in best and not path.is_symlink():
                disk.remove_checkpoint(path)


_STREAMS = "holder(s) of per-slot state"


def _match_or_hold(
    holders: Holders, pipelines: States, streams: States, waiting: _Waiting
) -> Pairs:
    """Pair the saved states with what is on the bus, and leave the rest in `waiting`."""
    pairs = []
    for source in sorted(pipelines.keys() | holders.pipelines.keys()):
        if source in holders.pipelines or source in holders.streams:
            pairs += match_source("pipeline(s)", source, holders.pipelines, pipelines)
        else:
            waiting.pipelines[source] = pipelines[source]
    for source in streams:
        if source in holders.streams:
            pairs += match_source(_STREAMS, source, holders.streams, streams)
        else:
            waiting.streams[source] = streams[source]
    return pairs


@contextmanager
def _naming(path: Path | None) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"cannot restore {path}: {error}") from error.__cause__
