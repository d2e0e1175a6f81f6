"""The handler that sends a run to Weights & Biases."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlbus.events import AlgorithmEnd
from rlbus.handlers.loggers.tracker import Tracker
from rlbus.utils.extras import needs_extra

if TYPE_CHECKING:
    import wandb

_AXIS = "global_step"
_EXIT_CODES = {"failed": 1, "interrupted": 255}


class WandB(Tracker):
    """Sends the config, results, videos and status of each run to Weights & Biases.

    Results are charted against `global_step`, which is the clock's steps. The W&B run's id is
    `bus.run_id`, so a restored run continues it. A failure is a warning.

    Args:
        run: A run from your own `wandb.init`, which you also finish and resume. With no
            arguments at all, `wandb.run` is used if there is one.
        **init: Arguments for `wandb.init`, such as `project` and `mode`. They take the place of
            the defaults for `id`, `name` and `resume`, and a `config` is added to the run's.

    Attributes:
        run: The W&B run that is written to. One that this handler makes exists from the first
            result until the run ends.

    Raises:
        ModuleNotFoundError: Without the extra `wandb`.
        TypeError: `run` is not a run or comes with `init`, or `wandb.init` has no such argument.
    """

    def __init__(self, run: "wandb.Run | None" = None, **init: Any) -> None:
        with needs_extra("wandb"):
            import wandb

        if run is not None and (init or not isinstance(run, wandb.Run)):
            raise TypeError("WandB takes either a run from wandb.init, or keywords for wandb.init")
        inspect.signature(wandb.init).bind(**init)  # or a misspelling would be only a warning
        super().__init__()
        self.run = self._given = run
        self._wandb, self._arguments = wandb, init
        self._is_own = False

    def _open(self, run_id: str, name: str | None, config: dict[str, Any]) -> None:
        run = self._given or (None if self._arguments else self._wandb.run)
        self._is_own = run is None
        if run is None:
            defaults: dict[str, Any] = {"id": run_id, "name": name or None, "resume": "allow"}
            if self._wandb.run is not None:  # or `init` would hand back that run
                defaults["reinit"] = "create_new"
            run = self._wandb.init(**defaults | self._arguments)
        self.run = run
        run.config.update(config, allow_val_change=True)  # type: ignore[no-untyped-call]
        run.define_metric(_AXIS)
        run.define_metric("*", step_metric=_AXIS)
        run.summary.update({"rlbus/status": "running", "rlbus/reason": None})

    def _write(self, step: int, numbers: dict[str, float]) -> None:
        self._log(step, numbers, commit=True)

    def _write_video(self, step: int, path: Path) -> None:
        self._log(step, {"video": self._wandb.Video(str(path), format="mp4")}, commit=False)

    def _log(self, step: int, values: dict[str, Any], commit: bool) -> None:
        assert self.run is not None
        if _AXIS in values and values[_AXIS] != step:
            values[f"result/{_AXIS}"] = values[_AXIS]
        # W&B drops a row whose own step goes back, as after a restore, or stands still.
        own = (
            max(step, self.run.step)
            if self._is_own and self.run.settings.mode != "shared"
            else None
        )
        self.run.log({**values, _AXIS: step}, step=own, commit=commit)

    def _finish(self, end: AlgorithmEnd) -> None:
        run = self.run
        assert run is not None
        run.summary.update({"rlbus/status": end.status, "rlbus/reason": end.reason})
        if self._is_own:
            self.run = None
            run.finish(exit_code=_EXIT_CODES.get(end.status, 0))
