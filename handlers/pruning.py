"""The rule that lets an Optuna study end a trial early."""

from typing import TYPE_CHECKING

from rlbus.events import Priority, TrainResult
from rlbus.events.bus.hooks import local_only
from rlbus.handlers.results import OnLiveRun, Watch, Watching
from rlbus.utils.extras import needs_extra

if TYPE_CHECKING:
    import optuna


class OptunaPrune(Watching, OnLiveRun):
    """Reports a metric to an Optuna trial, and stops the run when the study prunes the trial.

    The run ends as `"stopped"`, and `bus.run` then raises `optuna.TrialPruned`. With no `bus.run`,
    the emit of the result raises it. A value's step is the number of its result.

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

    def __init__(self, trial: "optuna.trial.BaseTrial", metric: str) -> None:
        with needs_extra("optuna"):
            import optuna
        if not isinstance(trial, optuna.trial.BaseTrial):
            raise TypeError(f"OptunaPrune takes an Optuna trial first, found {trial!r:.80}")
        self.trial, self.metric = trial, metric
        self._watches, self._pruned = [Watch("OptunaPrune", metric)], optuna.TrialPruned

    @local_only
    def on_train_result(self, event: TrainResult) -> None:
        """Report the metric, and ask the study whether to go on."""
        bus = self.bus
        value = self._watches[0].read(event.result, bus) if event.source == "train" else None
        if value is None:
            return
        # Pruners compare trials at equal steps, and trials' counts of environment steps differ.
        self.trial.report(value, bus.clock.iterations)
        if not bus.stop_requested and self.trial.should_prune():
            reason = f"pruned by Optuna at result {bus.clock.iterations:,}, on {self.metric}"
            bus.request_stop(reason)
            if bus.run_name is None:
                raise self._pruned(reason)
            bus.raise_after_run(self._pruned(reason))
