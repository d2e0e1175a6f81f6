"""The handler that says when a run is saved, and resumes it."""

import math
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from pathlib import Path
from types import EllipsisType

from rlbus.checkpoints import (
    CheckpointError,
    Directory,
    Learner,
    RunState,
    find_checkpoint,
    is_better,
    read_checkpoint,
)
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
    Stateful,
    Stop,
    TrainResult,
)
from rlbus.handlers.results import OnLiveRun, Watch, Watching, as_every, result_gate
from rlbus.handlers.stopping import lost_workers
from rlbus.utils.checks import check_choice, check_count
from rlbus.utils.types import StrPath


class Checkpoint(Watching, OnLiveRun):
    """Saves the clock, the pipelines, every handler with `state_dict`, and your model.

    It saves on every `every`th result, and on one that improves `best` or stops the run, once
    every handler has heard it. It saves what is new when a run completes or stops, and when the
    bus closes. Among ranks, each needs one, and rank 0 writes for all.

    A handler that uses a pipeline which may be on no bus has it saved by offering
    `held_pipelines`, a dict of them by name, as `Evaluate` does.

    Args:
        directory: Where the checkpoints go, each in a folder of its own. It takes one writer, and
            one run with those that resume it.
        every: How many results, or how much of the clock, lie between two checkpoints.
        keep: How many of this run's latest stay, besides the best. `None` keeps all.
        best: The metric in results by which to keep a best checkpoint.
        mode: Whether the best has the `"max"` or the `"min"` of that metric.
        save: A function that writes whatever else you need into the folder that it is given.
        load: A function that reads that folder back.
        objects: By name, anything with `state_dict` and `load_state_dict`, such as a model, an
            optimiser, a scheduler or a gradient scaler. Tensors keep their dtypes and devices,
            and containers get the classes that the object's present state has. A named tuple of a
            class that is nowhere in that gets a stand-in with the same fields.
        random_state: Whether to keep the global generators of `random`, NumPy and torch.
        allow_nonfinite: The names of the objects that may come to hold NaN or infinity, as a
            buffer of masked logits does. In any other, that marks the checkpoint as broken.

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

    priority = {
        Event: Priority.CHECKPOINT,
        EnvironmentCreated: Priority.CONNECT - 1,  # once the pipeline is set up, before the rest
        TrainResult: -math.inf,
    }
    hears_source = {TrainResult: "train"}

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
        random_state: bool = True,
        allow_nonfinite: Collection[str] = (),
    ) -> None:
        self.directory = Path(directory)
        self.every, self.metric = as_every(every), best
        self.mode = check_choice("mode", mode, ("max", "min"))
        self.keep = None if keep is None else check_count("keep", keep)
        self._watches = [] if best is None else [Watch("Checkpoint", best)]
        self._learner = Learner(objects, random_state, save, load, _names(allow_nonfinite))
        self._store = Directory(self.directory)
        self._is_added = self._is_requested = self._has_trained = self._only_plays = False
        self._restoring: Path | None = None

    @property
    def latest(self) -> Path | None:
        """The newest checkpoint in the directory, leaving out those that a NaN has broken."""
        return self._store.latest()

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
        self._state, self._is_added = RunState(bus, self._learner), True
        self._handled = sys.exception()  # the bus may live within an `except`
        self._may_be_playing = False
        self._mark_as_saved()
        self._learner.take_as_healthy()
        bus.added.connect(self._state.meet)
        bus.closing.connect(self._on_closing)

    def detach(self, bus: Bus) -> None:
        """Let another writer have the directory."""
        bus.added.disconnect(self._state.meet)
        bus.closing.disconnect(self._on_closing)
        self._state.close()
        self._store.release()

    def on_algorithm_init(self, event: AlgorithmInit) -> None:
        """Raise `CheckpointError` now for a state that could not be stored later."""
        self._state.check()
        if self._store.lineage is None and not self._has_trained:  # the set-up may make masks
            self._learner.take_as_healthy()

    def on_environment_created(self, event: EnvironmentCreated) -> None:
        """Give a new environment and its pipeline the restored state that waits for them."""
        self._state.meet_environment(event.source)

    def on_learn_end(self, event: LearnEnd) -> None:
        """Note that the weights have changed."""
        if not self._has_trained:
            self._go_on()

    def on_train_result(self, event: TrainResult) -> None:
        """Save, if it is time."""
        self._go_on()
        score = self._watches[0].read(event.result, self.bus) if self._watches else None
        score = score if score is not None and math.isfinite(score) else None
        is_time = self._is_due() or self.bus.stop_requested or self._improves(score)
        if self._agree(self._is_requested or (is_time and not self.bus.rank)):
            self._save(score)

    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        """Save what is new, unless the run failed, and let another writer have the directory."""
        by_signal = any(one.kind == "signal" and one not in self._stops for one in event.stops)
        # Ranks hang up on a failure, and one alone has not all the objects.
        was_cut_off = by_signal and lost_workers(event.error) and self.bus.ranks is None
        try:
            if event.status in ("completed", "stopped") or was_cut_off:
                is_new = self._has_trained or self._is_requested or by_signal or self._has_moved()
                if self._agree(is_new and not self._state.lacks_weights):
                    self._save(None)
        finally:
            self._has_trained = self._is_requested = False
            self._store.release()
        super().on_algorithm_end(event)

    def request_save(self) -> None:
        """Have the next result saved. Any thread, signal handler or one rank may call this."""
        self._is_requested = True

    def save(self) -> Path | None:
        """Write a checkpoint now. Every rank calls this; with only one, a signal handler may.

        Returns:
            Its folder, or `None` on a rank other than 0, which writes nothing.

        Raises:
            CheckpointError: A state cannot be stored, or the directory is another's.
            OSError: The disk is full or read-only. The older checkpoints stay.
        """
        return self._restoring or self._save(None)  # half restored, the run is worth nothing

    def restore(
        self,
        path: StrPath | EllipsisType | None = ...,
        slots: bool = False,
        *,
        optional: Collection[str] = (),
    ) -> Path | None:
        """Restore a checkpoint: all of it, or none. Every rank calls this.

        Handlers, pipelines and environments get their states whenever they are added, before or
        after this. A state that is still unclaimed at the next result or update is an error. On no
        bus, it only loads the `objects` that were given and calls `load`. If `load` raises,
        all but its own work is undone.

        Args:
            path: A checkpoint, or a directory of them. By default, `latest`. `None` means the same,
                but is refused if there is no `best`, since that is what it may stand for.
            slots: Whether open episodes and frame histories come back too. Restore the environment
                in `load` then, and do not reset it. This is refused if an open episode could not be
                stored, or the environment had stepped on and closed before the save.
            optional: The names of objects that the checkpoint may lack, and of states that may stay
                unclaimed, as the error gives them. What both sides have is still loaded.

        Returns:
            The checkpoint's folder, or `None` if there is none yet.

        Raises:
            CheckpointError: It is damaged or does not fit the run, or on no bus there is none.
        """
        if not self._is_added or self.bus.closed:
            return self._restore_weights(path, _names(optional))
        bus = self.bus
        if slots and bus.ranks is not None:
            raise CheckpointError("slots=True is for one process: only rank 0's episodes are saved")

        def find() -> Path | None:
            return self._find(path)

        with nullcontext(find()) if bus.ranks is None else bus.ranks.shared(find) as found:
            if found is not None:
                self._restore_run(found, slots, _names(optional))
        if found is not None:
            bus.emit(CheckpointLoaded(path=found))
        return found

    def _find(self, path: StrPath | EllipsisType | None) -> Path | None:
        if path is not None and path is not ...:
            return find_checkpoint(path)
        latest = self.latest
        if path is None and latest is not None and self.best is None:
            known = [f"best={metric!r}, mode={mode!r}" for metric, mode in self._store.best()]
            raise CheckpointError(
                f"restore was given None, and {self.directory} has no best checkpoint for "
                f"best={self.metric!r}, mode={self.mode!r}; it has one for: "
                f"{'; '.join(known) or 'no metric'}. For the latest, call restore() with no path"
            )
        return latest

    def _restore_weights(self, given: StrPath | EllipsisType | None, optional: set[str]) -> Path:
        if not self._learner.objects and self._learner.load is None:
            raise CheckpointError(
                "this Checkpoint is on no bus, and has no objects or load to restore; "
                "to resume a run, pass it to bus.add first"
            )
        path = self._find(given) or find_checkpoint(self.directory)
        self._learner.restore_alone(path, optional)
        return path

    def _restore_run(self, path: Path, slots: bool, optional: set[str]) -> None:
        learner = self._learner
        contents = read_checkpoint(path, slots=slots, objects=learner.objects, rank=self.bus.rank)
        self._restoring = path
        try:
            self._state.apply(path, contents, slots, optional)
        finally:
            self._restoring = None
        self._store.lineage = contents.manifest["lineage"]
        self._only_plays = learner.only_loads(contents.manifest)
        self._may_be_playing = self.bus.clock.iterations > 0
        self._mark_as_saved()

    def _go_on(self) -> None:
        self._state.go_on()
        if not self._only_plays:
            if not self.bus.rank:  # a run that may not write is told now, and not when it is due
                self._store.claim(self.bus)
            self._has_trained, self._may_be_playing = True, False

    def _has_moved(self) -> bool:
        """Steps alone are new, but for a restored run that had results: that is playing."""
        if self._may_be_playing or self.bus.rank:
            return False
        is_first = self._store.lineage is None and self.latest is None
        return is_first or self.bus.clock.steps != self._steps

    def _on_closing(self, bus: Bus) -> None:
        """Save a loop that has trained outside `bus.run`, unless an error is closing the bus."""
        if self._has_trained and sys.exception() is self._handled:
            self._save(None)

    def _agree(self, wants: bool) -> bool:
        wants, ranks = wants and not self._only_plays, self.bus.ranks
        return wants if ranks is None else any(ranks.gather(wants, "the choice to save"))

    def _save(self, score: float | None) -> Path | None:
        self._is_requested = False
        contents, rule = self._state.capture(), {"metric": self.metric, "mode": self.mode}
        contents.manifest["score"] = None if score is None else rule | {"value": score}
        path = self._store.write(self.bus, contents, self._learner.save)
        self._mark_as_saved()
        if path is not None:
            # Until the metric has come, there is no telling which is the best.
            if self.keep is not None and (self.metric is None or self.best is not None):
                self._store.prune(self.keep)
            self.bus.emit(CheckpointSaved(path=path))
        return path

    def _mark_as_saved(self) -> None:
        self._has_trained, self._steps = False, self.bus.clock.steps
        self._stops: tuple[Stop, ...] = self.bus.current_run.stops

    def _improves(self, score: float | None) -> bool:
        best = None if score is None or self.bus.rank else self.best_score
        return score is not None and (best is None or is_better(score, best, self.mode))

    def _best(self) -> tuple[Path, float] | tuple[None, None]:
        best = self._store.best()
        if self.metric is None and not self._is_added and len(best) == 1:
            return next(iter(best.values()))
        return best.get((self.metric or "", self.mode)) or (None, None)


def _names(given: Collection[str]) -> set[str]:
    return {given} if isinstance(given, str) else set(given)
