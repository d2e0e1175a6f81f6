"""The handler that saves a run, and resumes it."""

import math
import secrets
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path

from rlbus.checkpoints.directory import Directory, find_checkpoint, is_better
from rlbus.checkpoints.format import CheckpointError, Manifest, read_checkpoint, verify
from rlbus.checkpoints.holders import Load, all_or_none
from rlbus.checkpoints.learner import Learner
from rlbus.checkpoints.progress import Baseline
from rlbus.checkpoints.state import RunState
from rlbus.events import (
    AlgorithmEnd,
    AlgorithmInit,
    Bus,
    CheckpointLoaded,
    CheckpointSaved,
    EnvironmentCreated,
    Event,
    Every,
    LearnEnd,
    Priority,
    TrainResult,
)
from rlbus.events.bus.hooks import local_only
from rlbus.events.bus.protocols import Stateful
from rlbus.handlers.results import OnLiveRun, Watch, Watching, as_every, result_gate
from rlbus.handlers.stopping import lost_workers, nan_found, was_signalled
from rlbus.utils.checks import check_choice, check_count
from rlbus.utils.types import StrPath


class Checkpoint(Watching, OnLiveRun):
    """Saves the clock, the pipelines, every handler with `state_dict`, and your model.

    It saves on every `every`th result, on one that improves `best` or stops the run, and at the end
    of a run that completes or stops with something new. In a distributed run rank 0 alone writes.

    Args:
        directory: Where the checkpoints go, each in a folder of its own. It takes one writer.
        every: How many results, or how much of the clock, lie between two checkpoints.
        keep: How many of this run's latest stay, besides the best. `None` keeps all.
        best: The metric in results by which to keep a best checkpoint.
        mode: Whether the best has the `"max"` or the `"min"` of that metric.
        save: A function that writes whatever else you need into the folder that it is given.
        load: A function that reads that folder back.
        objects: By name, anything with `state_dict` and `load_state_dict`, such as a model, an
            optimiser, a scheduler or a gradient scaler. Tensors keep their dtypes and devices.
        random_state: Whether to keep the global generators of `random`, NumPy and torch.

    Attributes:
        directory: The directory, as a `Path`.
        every: The period, as an `Every`.
        keep: As given.
        metric: What was given as `best`.
        mode: As given.

    Raises:
        TypeError: An object has no `state_dict` or no `load_state_dict`.
        ValueError: Another argument is not valid.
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
        objects: Mapping[str, Stateful] | None = None,
        random_state: bool = False,
    ) -> None:
        # A pipeline takes its state once it is set up, before anyone else hears of the environment.
        self.priority = {Event: Priority.CHECKPOINT, EnvironmentCreated: Priority.CONNECT - 1}
        self.directory = Path(directory)
        self.every, self.metric = as_every(every), best
        self.mode = check_choice("mode", mode, ("max", "min"))
        self.keep = None if keep is None else check_count("keep", keep)
        self._watches = [] if best is None else [Watch("Checkpoint", best)]
        self._learner = Learner(objects, random_state, save, load)
        self._disk = Directory(self.directory)
        self._lineage: str | None = None  # shared by a run and the runs that resume it
        self._is_added = self._is_checked = False
        self._restoring: Path | None = None
        self._undone_stop: str | None = None  # a request from before the last restore
        self._unannounced: list[tuple[Path, int | None]] = []  # each with how many to keep
        self._logged: TrainResult | None = None

    @property
    def latest(self) -> Path | None:
        """The newest checkpoint in the directory, leaving out those that a NaN has broken."""
        return self._disk.latest()

    @property
    def best(self) -> Path | None:
        """This run's best checkpoint, or `None`. Before any save or restore, the newest run's.

        On no bus, the metric need not be named if that run had only one.
        """
        return self._best()[0]

    @property
    def best_score(self) -> float | None:
        """The metric's value in `best`."""
        return self._best()[1]

    def attach(self, bus: Bus) -> None:
        """Begin to count results."""
        super().attach(bus)
        self._is_due = result_gate("Checkpoint", self.every, bus.clock)
        self._state, self._baseline = RunState(bus), Baseline(bus.clock)
        self._is_added = True
        self._late = bus.subscribe(
            TrainResult, self._after_loggers, Priority.LOG - 1, "train", name="Checkpoint.publish"
        )

    def detach(self, bus: Bus) -> None:
        """Let another writer have the directory."""
        self._late.cancel()
        self._state.lookout.close()
        self._disk.publish()
        self._disk.lock.release()

    @local_only
    def on_algorithm_init(self, event: AlgorithmInit) -> None:
        """Raise `CheckpointError` now for a state that could not be stored later."""
        self._check()

    @local_only
    def on_environment_created(self, event: EnvironmentCreated) -> None:
        """Give a new environment and its pipeline the restored state that waits for them."""
        self._state.meet_environment(event.source)

    def on_learn_end(self, event: LearnEnd) -> None:
        """Note that the weights have changed."""
        self._baseline.has_learnt = True

    @local_only
    def on_train_result(self, event: TrainResult) -> None:
        """Save, if it is time."""
        if event.source != "train":
            return
        if warning := self._state.unrestored():
            warnings.warn(warning, stacklevel=2)
        score = self._watches[0].read(event.result, self.bus) if self._watches else None
        if score is not None and (not math.isfinite(score) or self._broken()):
            score = None
        if not self._writes():
            return
        if self.directory.is_dir():  # a second writer is told at once, and not when it is due
            self._disk.claim(self.bus)
        if self._is_due() or self.bus.stop_requested or self._improves(score):
            self._draft(score)
            if self._logged is event:  # this handler was given a priority below the loggers'
                self._announce()
        elif not self._is_checked:
            self._check()

    @local_only
    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        """Save what is new, unless the run failed, and let another writer have the directory."""
        try:
            self._announce()  # a handler may have raised before the last result got so far
            ended_well = event.status in ("completed", "stopped")
            by_signal = was_signalled(self.bus)
            if self._writes() and (ended_well or (by_signal and lost_workers(event.error))):
                self._draft_what_is_new(by_signal)
                self._announce()
        finally:
            self._disk.lock.release()
        super().on_algorithm_end(event)

    def save(self) -> Path | None:
        """Write a checkpoint now. A signal handler may call this.

        Returns:
            Its folder, or `None` on a rank other than 0, which writes nothing.

        Raises:
            CheckpointError: A state cannot be stored, or the directory has another writer.
            OSError: The disk is full or read-only. The older checkpoints stay.
        """
        if self.bus.rank:
            return None
        path = self._restoring or self._draft(None)  # half restored, the run is worth nothing
        self._announce()
        return path

    def restore(self, path: StrPath | None = None, slots: bool = False) -> Path | None:
        """Restore a checkpoint: all of it, or none.

        Add the other handlers first; `wrap` may come before or after. In a distributed run, every
        rank calls this. On no bus, it only loads the `objects` that were given and calls `load`.

        Args:
            path: A checkpoint, or a directory of them. By default, `latest`.
            slots: Whether open episodes and frame histories come back too. Restore the environment
                in `load` then, and do not reset it.

        Returns:
            The checkpoint's folder, or `None` if there is none yet.

        Raises:
            CheckpointError: It is damaged or does not fit the run, or on no bus there is none.
        """
        if not self._is_added or self.bus.closed:
            return self._restore_weights(path)
        bus = self.bus
        self._announce()
        if slots and bus.ranks is not None:
            raise CheckpointError("slots=True is for one process: only rank 0's episodes are saved")

        def find() -> Path | None:
            return self.latest if path is None else find_checkpoint(path)

        with nullcontext(find()) if bus.ranks is None else bus.ranks.shared(find) as found:
            if found is not None:
                self._restore_run(found, slots)
        if found is not None:
            bus.emit(CheckpointLoaded(path=found))
        return found

    def _restore_weights(self, given: StrPath | None) -> Path:
        if not self._learner.objects and self._learner.load is None:
            raise CheckpointError(
                "this Checkpoint is on no bus, and has no objects or load to restore; "
                "to resume a run, pass it to bus.add first"
            )
        path = find_checkpoint(self.directory if given is None else given)
        if given is None and self.metric is not None and self.best is None:
            # `restore(checkpoint.best)` must not give the latest in silence.
            known = [f"best={m!r}, mode={mode!r}" for m, mode in self._disk.lineage(None).best]
            raise CheckpointError(
                f"{self.directory} has no best checkpoint for best={self.metric!r}, "
                f"mode={self.mode!r}; it has one for: {'; '.join(known) or 'no metric'}"
            )
        manifest = verify(path)
        with all_or_none(path) as load:
            self._learner.restore(path, manifest, load)
        return path

    def _restore_run(self, path: Path, slots: bool) -> None:
        contents = read_checkpoint(path, slots=slots)
        manifest = contents.manifest

        def load_learner(load: Load) -> None:
            self._learner.restore(path, manifest, load)
            if not self.bus.rank:  # with rank 0's generators, every rank would sample alike
                self._learner.restore_generators(path, manifest, load)

        self._restoring = path
        try:
            self._state.restore(path, contents, slots, load_learner)
            self._lineage, self._undone_stop = manifest["lineage"], self.bus.stop_reason
            self._baseline = Baseline(self.bus.clock, manifest, restored=True)
        finally:
            self._restoring = None

    def _writes(self) -> bool:
        """One that loads weights and cannot save any is there to play them."""
        learner, base = self._learner, self._baseline
        only_loads = learner.load is not None and learner.save is None and not learner.objects
        return not self.bus.rank and not (only_loads and base.would_lose(learner))

    def _check(self) -> None:
        self._is_checked = True
        self._state.check()
        self._learner.check()

    def _broken(self) -> str | None:
        reason = self.bus.stop_reason
        return nan_found(self.bus, None if reason is self._undone_stop else reason)

    def _draft_what_is_new(self, by_signal: bool) -> None:
        base = self._baseline
        if base.manifest is None:
            if not base.is_unmoved or self.latest is None:
                self._draft(None)
        elif base.has_trained:
            self._draft(None)
        elif not base.restored:
            self._draft(None, is_wanted=base.differs)
        elif not base.is_unmoved and not base.would_lose(self._learner):
            # It has only stepped since the restore, so it may have been playing.
            is_wanted = None if by_signal else base.has_other_weights
            self._draft(None, is_wanted, prune=not base.had_results)

    def _draft(
        self,
        score: float | None,
        is_wanted: Callable[[Manifest], bool] | None = None,
        prune: bool = True,
    ) -> Path | None:
        self._disk.claim(self.bus)
        if self._lineage is None and self.latest is not None:
            warnings.warn(
                f"{self.directory} holds checkpoints that this run did not restore; they stay, "
                "and the new ones come after them. To resume, call restore() after bus.add",
                stacklevel=2,
            )
        self._lineage = self._lineage or secrets.token_hex(8)
        contents, scored = self._state.gather(), {"metric": self.metric, "mode": self.mode}
        contents.manifest.update(
            lineage=self._lineage,
            score=None if score is None else scored | {"value": score},
            objects=list(self._learner.objects),
            broken=self._broken(),
        )
        path = self._disk.draft(self.bus, contents, self._write_more, is_wanted or bool)
        if path is not None:
            self._baseline, self._is_checked = Baseline(self.bus.clock, contents.manifest), True
            self._unannounced.append((path, self.keep if prune else None))
        return path

    @local_only
    def _after_loggers(self, event: TrainResult) -> None:
        """A resume never repeats a saved result, so the trace must have it first."""
        self._logged = event
        self._announce()

    def _announce(self) -> None:
        written, self._unannounced = self._unannounced, []
        self._disk.publish()
        for path, keep in written:
            if keep is not None:
                self._disk.lineage(self._lineage).prune(keep)
            self.bus.emit(CheckpointSaved(path=path))

    def _write_more(self, draft: Path) -> None:
        self._state.write_pipelines(draft)
        self._learner.write(draft)

    def _improves(self, score: float | None) -> bool:
        best = None if score is None or self._lineage is None else self.best_score
        return score is not None and (best is None or is_better(score, best, self.mode))

    def _best(self) -> tuple[Path, float] | tuple[None, None]:
        best = self._disk.lineage(self._lineage).best
        if self.metric is None and not self._is_added and len(best) == 1:
            return next(iter(best.values()))
        return best.get((self.metric or "", self.mode)) or (None, None)
