"""The rule that lets an Optuna study end a trial early."""

from bisect import bisect_left, bisect_right
from datetime import datetime
from typing import TYPE_CHECKING

from rlbus.events import Priority, TrainResult
from rlbus.handlers.results import OnLiveRun, Watch, Watching
from rlbus.utils.extras import needs_extra

if TYPE_CHECKING:
    import optuna


class OptunaPrune(Watching, OnLiveRun):
    """Reports a metric to an Optuna trial, and stops the run when the study prunes the trial.

    The run ends as `"stopped"`, and `bus.run` then raises `optuna.TrialPruned`. With no `bus.run`,
    the emit of the result raises it.

    A value's step is the clock's steps, or in a loop that counts none, the number of results.
    Pruners compare trials only at equal steps, so once a trial of the study is complete, the others
    report at its steps, on the line between their own two nearest results.

    Args:
        trial: The trial that this run belongs to.
        metric: The key in results. A result that lacks it is passed over.

    Attributes:
        trial: As given.
        metric: As given.

    Raises:
        ImportError: The extra `optuna` is not installed.
    """

    priority = Priority.STOP - 1  # a run that another rule ends is finished, and is not pruned
    hears_source = {TrainResult: "train"}

    def __init__(self, trial: "optuna.trial.BaseTrial", metric: str) -> None:
        with needs_extra("optuna"):
            import optuna
        if not isinstance(trial, optuna.trial.BaseTrial):
            raise TypeError(f"OptunaPrune takes an Optuna trial first, found {trial!r:.80}")
        self.trial, self.metric = trial, metric
        self._watches, self._pruned = [Watch("OptunaPrune", metric)], optuna.TrialPruned
        self._study = trial.study if isinstance(trial, optuna.Trial) else None
        self._complete = optuna.trial.TrialState.COMPLETE
        self._shared_steps: list[int] = []
        self._last: tuple[int, float] | None = None

    def on_train_result(self, event: TrainResult) -> None:
        """Report the metric, and ask the study whether to go on."""
        bus = self.bus
        value = self._watches[0].read(event.result, bus)
        step = bus.clock.steps or bus.clock.iterations
        if value is None or (self._last is not None and step <= self._last[0]):
            return  # Optuna keeps the first value of a step
        points, self._last = self._points_up_to(step, value), (step, value)
        for at, reported in points:
            self.trial.report(reported, at)
            if not bus.stop_requested and self.trial.should_prune():
                self._prune()
                break

    def _points_up_to(self, step: int, value: float) -> list[tuple[int, float]]:
        shared = self._shared_steps = self._shared_steps or self._steps_of_first_trial()
        points = []
        if self._last is not None:
            start, before = self._last
            for at in shared[bisect_right(shared, start) : bisect_left(shared, step)]:
                points.append((at, before + (value - before) * (at - start) / (step - start)))
        if not shared or step > shared[-1] or step in shared:
            points.append((step, value))
        return points

    def _steps_of_first_trial(self) -> list[int]:
        if self._study is None:
            return []
        complete = self._study.get_trials(deepcopy=False, states=[self._complete])
        reported = [trial for trial in complete if trial.intermediate_values]
        if not reported:
            return []
        first = min(reported, key=lambda trial: trial.datetime_complete or datetime.max)
        return sorted(first.intermediate_values)

    def _prune(self) -> None:
        bus = self.bus
        reason = f"pruned by Optuna at result {bus.clock.iterations:,}, on {self.metric}"
        bus.request_stop(reason, "pruned")
        if bus.run_name is None:
            raise self._pruned(reason)
        bus.raise_after_run(self._pruned(reason))
