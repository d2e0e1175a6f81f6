"""The handler that saves a run, and resumes it."""

import math
import secrets
import warnings
from collections.abc import Callable
from pathlib import Path

from rlbus.checkpoints.directory import Directory, find_checkpoint, is_better
from rlbus.checkpoints.format import USER, read_checkpoint
from rlbus.checkpoints.state import RunState
from rlbus.events import (
    AlgorithmEnd,
    Bus,
    CheckpointLoaded,
    CheckpointSaved,
    EnvironmentCreated,
    Event,
    Every,
    Priority,
    TrainResult,
)
from rlbus.events.bus.hooks import local_only
from rlbus.handlers.results import OnLiveRun, Watch, Watching, as_every, result_gate
from rlbus.utils.checks import check_choice, check_count, check_function
from rlbus.utils.types import StrPath


class Checkpoint(Watching, OnLiveRun):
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
        # A pipeline takes its state once it is set up, before anyone else hears of the environment.
        self.priority = {Event: Priority.CHECKPOINT, EnvironmentCreated: Priority.CONNECT - 1}
        self.directory = Path(directory)
        self.every, self.metric = as_every(every), best
        self.mode = check_choice("mode", mode, ("max", "min"))
        self.keep = None if keep is None else check_count("keep", keep)
        self._watches = [] if best is None else [Watch("Checkpoint", best)]
        self._save_user = None if save is None else check_function("save", save)
        self._load_user = None if load is None else check_function("load", load)
        self._lineage: str | None = None  # shared by a run and the runs that resume it
        self._disk = Directory(self.directory)

    @property
    def latest(self) -> Path | None:
        """The newest checkpoint in the directory."""
        return self._disk.latest()

    @property
    def best(self) -> Path | None:
        """This run's best checkpoint. Before any save or restore, that of the newest run."""
        return self._best()[0]

    @property
    def best_score(self) -> float | None:
        return self._best()[1]

    def attach(self, bus: Bus) -> None:
        super().attach(bus)
        self._is_due = result_gate("Checkpoint", self.every, bus.clock)
        self._state = RunState(bus)

    def detach(self, bus: Bus) -> None:
        self._state.lookout.close()

    @local_only
    def on_train_result(self, event: TrainResult) -> None:
        if event.source != "train":
            return
        if self._state.waiting_pipelines.get("train"):
            warnings.warn(
                f"the pipeline in {self._state.origin} is not restored, as the bus has none",
                stacklevel=2,
            )
        score = self._watches[0].read(event.result, self.bus) if self._watches else None
        if score is not None and not math.isfinite(score):
            score = None
        if self._is_due() or self.bus.stop_requested or self._improves(score):
            self._write(score)

    @local_only
    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        if event.status in ("completed", "stopped"):
            self.save()
            self.close()

    @local_only
    def on_environment_created(self, event: EnvironmentCreated) -> None:
        self._state.meet_environment(event.source)

    def save(self) -> Path:
        """Write a checkpoint now, and return its path."""
        return self._write(None)

    def restore(self, path: StrPath | None = None, slots: bool = False) -> Path | None:
        """Restore `path`, by default the latest. Return it, or `None` if there is none yet.

        Add the other handlers first; `wrap` may come before or after. With `slots`, open episodes
        and frame histories come back too: restore the environment in `load`, and do not reset it.
        """
        found = self.latest if path is None else find_checkpoint(path)
        if found is None:
            return None
        contents = read_checkpoint(found, slots=slots)
        self._state.restore(found, contents, slots, lambda: self._load(found))
        self._lineage = contents.manifest["lineage"]
        self.bus.emit(CheckpointLoaded(path=found))
        return found

    def _load(self, path: Path) -> None:
        if self._load_user is not None:
            self._load_user(path / USER)
        elif self._save_user is not None:
            warnings.warn("Checkpoint has save but no load to undo it", stacklevel=2)

    def _write(self, score: float | None) -> Path:
        bus, contents = self.bus, self._state.gather()
        if self._lineage is None and self.latest is not None:
            warnings.warn(
                f"{self.directory} holds checkpoints that this run did not restore; they stay, "
                "and the new ones come after them. To resume, call restore() first",
                stacklevel=2,
            )
        self._lineage = self._lineage or secrets.token_hex(8)
        scored = {"metric": self.metric, "mode": self.mode, "value": score}
        contents.manifest.update(lineage=self._lineage, score=None if score is None else scored)
        path = self._disk.add(contents, self._save_user)
        if self.keep is not None:
            self._disk.prune(self._lineage, self.keep)
        bus.emit(CheckpointSaved(path=path))
        return path

    def _improves(self, score: float | None) -> bool:
        best = None if score is None or self._lineage is None else self.best_score
        return score is not None and (best is None or is_better(score, best, self.mode))

    def _best(self) -> tuple[Path, float] | tuple[None, None]:
        return self._disk.best(self._lineage).get((self.metric or "", self.mode)) or (None, None)
