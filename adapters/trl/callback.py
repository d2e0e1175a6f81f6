"""The trainer's callback, which emits its events and obeys the bus."""

import itertools
import os
from statistics import fmean
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from rlbus.adapters.trl import resuming
from rlbus.adapters.trl.rewards import Rewards
from rlbus.events import Bus, CheckpointSaved, EvaluateEnd, EvaluateStart, TrainResult
from rlbus.events.rollouts import end_rollouts


class BusCallback(TrainerCallback):  # type: ignore[misc]
    """It comes after the trainer's own, so it sees what those have decided."""

    def __init__(self, bus: Bus, trainer: Any, rewards: Rewards) -> None:
        self._bus, self._trainer, self._rewards = bus, trainer, rewards
        self._evaluated: list[tuple[float, int]] | None = None  # returns and lengths
        self._saved_step: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_step = None
        self._bus.clock.has_environment = True
        resuming.begin(self._bus, state, args.output_dir)

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        end_rollouts(self._bus, self._rewards.take())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        end_rollouts(self._bus, self._rewards.take())
        self._obey(args, state, control)
        may_be_best = control.should_evaluate and args.save_strategy == "best"
        # Ranks pool their work at a result, and only then does one of them hold the run's state.
        control.should_log |= control.should_save or may_be_best or control.should_training_stop

    on_epoch_end = on_step_end

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        result = dict(given["logs"])
        if "loss" not in result:  # it is an evaluation's, or the closing summary
            return
        if self._trainer.accelerator.optimizer_step_was_skipped:
            result.pop("grad_norm", None)  # in float16 it overflows routinely, and harms nothing
        self._bus.emit(TrainResult(result=result, algorithm=self._trainer))
        self._obey(args, state, control)
        resuming.keep(self._bus, state, _folder(args, state))

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        bus, ends = self._bus, self._rewards.take()
        if self._evaluated is None:
            self._evaluated = []
            bus.emit(EvaluateStart(source="eval", algorithm=self._trainer))
        if bus.ranks is not None:  # which by themselves pool only their training episodes
            ends = list(itertools.chain.from_iterable(bus.ranks.gather(ends, "an evaluation")))
        self._evaluated += [(end.total, end.tokens) for end in ends if end.total is not None]
        end_rollouts(bus, [] if bus.rank else ends)

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        figures, evaluated, self._evaluated = dict(given["metrics"]), self._evaluated, None
        if evaluated:
            means = map(fmean, zip(*evaluated, strict=True))
            figures.update(zip(("episode_return_mean", "episode_len_mean"), means, strict=True))
        whose: Any = {"source": "eval", "algorithm": self._trainer}
        self._bus.emit(EvaluateEnd(evaluation_metrics=figures, **whose))
        self._bus.emit(TrainResult(result=dict(figures), **whose))
        if self._trainer.is_in_train:
            self._obey(args, state, control)
            resuming.keep(self._bus, state, _folder(args, state))

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        self.on_evaluate(args, state, control, metrics=metrics)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_step = state.global_step
        self._bus.emit(CheckpointSaved(path=_folder(args, state)))

    def _obey(self, args: Any, state: Any, control: Any) -> None:
        if self._bus.stop_requested:
            control.should_training_stop = True
            # Broken weights would push good ones out, and be the ones that a resume takes.
            is_broken = self._bus.current_run.diverged is not None
            control.should_save = not is_broken and self._saved_step != state.global_step
            if args.save_strategy == "best" or is_broken:  # its outcome would decide on the save
                control.should_evaluate = False


def _folder(args: Any, state: Any) -> str:
    return os.path.join(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
