"""The handler that sends a run to Weights & Biases."""

import inspect
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rlbus.events import AlgorithmEnd
from rlbus.handlers.loggers.tracker import NEEDS_THE_END, Row, Tracker
from rlbus.traces import as_recorded
from rlbus.utils.extras import needs_extra

if TYPE_CHECKING:
    import wandb

_AXIS = "global_step"
_EXIT_CODES = {"failed": 1, "interrupted": 255}


class _OpenRow(NamedTuple):
    own_step: int  # the one that W&B counts
    step: int
    keys: set[str]


class WandB(Tracker):
    """Sends the config, results, videos and status of each run to Weights & Biases.

    Results are charted against `global_step`, which is the clock's steps. The W&B run's id is
    `bus.run_id`, so a restored run continues it. A failure is a warning.

    Args:
        run: A run from your own `wandb.init`, which you also finish and resume. With no
            arguments at all, `wandb.run` is used if there is one. Others may log to such a run
            by their own steps, so a result's row is left open until the next result.
        **init: Arguments for `wandb.init`, such as `project` and `mode`. They take the place of
            the defaults for `id`, `name` and `resume`, and a `config` is added to the run's.

    Attributes:
        run: The W&B run that is written to. One that this handler makes exists from the first
            result until the run ends, and does not become `wandb.run`.

    Raises:
        ModuleNotFoundError: Without the extra `wandb`.
        TypeError: `run` is not a run or comes with `init`, or `wandb.init` has no such argument.
    """

    refuses_filters = NEEDS_THE_END

    def __init__(self, run: "wandb.Run | None" = None, **init: Any) -> None:
        with needs_extra("wandb"):
            import wandb

        if run is not None and (init or not isinstance(run, wandb.Run)):
            raise TypeError("WandB takes either a run from wandb.init, or keywords for wandb.init")
        inspect.signature(wandb.init).bind(**init)  # or a misspelling would be only a warning
        if not isinstance(init.get("config"), str | None):  # text is the path of a file
            init["config"] = as_recorded(init["config"])
        super().__init__()
        self.run = self._given = run
        self._wandb, self._arguments = wandb, init
        self._is_own = False
        self._open_row: _OpenRow | None = None

    def _open(self, run_id: str, name: str | None, config: dict[str, Any]) -> None:
        run = self._given or (None if self._arguments else self._wandb.run)
        self._is_own, self._open_row = run is None, None
        if run is None:
            defaults: dict[str, Any] = {"id": run_id, "name": name or None, "resume": "allow"}
            defaults["reinit"] = "create_new"  # or this and another's `init` would share one run
            run = self._wandb.init(**defaults | self._arguments)
        self.run = run
        run.config.update(config, allow_val_change=True)  # type: ignore[no-untyped-call]
        run.define_metric(_AXIS)
        run.define_metric("*", step_metric=_AXIS)
        if self._is_own:  # another's may be finished before this could be put right
            run.summary.update({"rlbus/status": "running", "rlbus/reason": None})

    def _is_open(self) -> bool:
        """rsl_rl finishes `wandb.run` at the end of each `learn`, and the next begins another."""
        is_found = not self._is_own and self._given is None
        return super()._is_open() and (not is_found or self.run is self._wandb.run)

    def _write(self, row: Row) -> None:
        self._log(row.step, dict(row.numbers), commit=True)

    def _write_video(self, step: int, path: Path) -> None:
        self._log(step, {"video": self._wandb.Video(str(path), format="mp4")}, commit=False)

    def _log(self, step: int, values: dict[str, Any], commit: bool) -> None:
        run = self.run
        assert run is not None
        if values.get(_AXIS, step) != step:
            values[f"result/{_AXIS}"] = values[_AXIS]
        row = {**values, _AXIS: step}
        if run.settings.mode == "shared":  # it has no steps of its own
            run.log(row, commit=commit)
        elif self._is_own:  # W&B drops a row whose own step goes back, as after a restore
            run.log(row, step=max(step, run.step), commit=commit)
        else:
            room = self._make_room(run, step, set(values))
            run.log(row, commit=False)
            if commit:
                self._open_row = room

    def _make_room(self, run: "wandb.Run", step: int, keys: set[str]) -> _OpenRow:
        """End a row only when it is in the way: W&B drops what others log to one that has ended."""
        last = self._open_row
        if last is not None and last.own_step == run.step:
            if last.step == step and last.keys.isdisjoint(keys):
                keys |= last.keys
            else:
                run.log({}, commit=True)
        return _OpenRow(run.step, step, keys)

    def _finish(self, end: AlgorithmEnd) -> None:
        run, ending = self.run, {"rlbus/status": end.status, "rlbus/reason": end.reason}
        assert run is not None
        if self._is_own:
            self.run = None
            run.summary.update(ending)
            run.finish(exit_code=_EXIT_CODES.get(end.status, 0))
            return
        with suppress(self._wandb.errors.UsageError):  # its owner has finished it already
            run.summary.update(ending)
            if self._open_row is not None and self._open_row.own_step == run.step:
                run.log({}, commit=True)
