"""All that the adapter relies on outside rsl_rl's public interface."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from rlbus.adapters.patching import replaced


class _Stopped(Exception):
    pass


@contextmanager
def on_each_iteration(runner: Any, goes_on: Callable[[dict[str, Any]], bool]) -> Iterator[None]:
    """Put this around `runner.learn`. The function gets an iteration's figures, and may end it.

    Version 5 has no callbacks, so the figures are taken on their way to the logger. Only an
    exception leaves the loop. It comes once the iteration is logged, and the end of `learn` is
    done here, or the last model would be lost and the run marked as crashed.
    """
    logger, log = runner.logger, runner.logger.log

    def report_and_log(**figures: Any) -> None:
        is_last = not goes_on(_named(figures))
        log(**figures)
        if is_last:
            stack.enter_context(replaced(logger, abort_logging_writer=lambda: None))
            raise _Stopped

    try:
        with ExitStack() as stack:
            stack.enter_context(replaced(logger, log=report_and_log))
            yield
    except _Stopped:
        if logger.writer is not None:
            runner.save(str(Path(logger.log_dir, f"model_{runner.current_learning_iteration}.pt")))
        logger.stop_logging_writer()


def _named(figures: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `Logger.log` under the names that this version logs them by."""
    named = {f"Loss/{key}": value for key, value in figures["loss_dict"].items()}
    if "stats_dict" in figures:
        return {**named, **figures["stats_dict"]}
    named["Loss/learning_rate"] = figures["learning_rate"]
    named["Policy/mean_std"] = figures["action_std"].mean().item()
    if figures["rnd_weight"] is not None:
        named["Rnd/weight"] = figures["rnd_weight"]
    return named


@contextmanager
def without_uploads(runner: Any) -> Iterator[None]:
    """Put this around a `runner.save` of a file that will not stay."""
    quiet = copy.copy(runner.logger)
    quiet.writer = quiet.logger_type = None  # mjlab's runners look at the second
    with replaced(runner, logger=quiet):
        yield


def put_around(exported: Any, first: nn.Module | None, last: nn.Module | None) -> None:
    """Add modules at the ends of what a model's `as_jit` or `as_onnx` gave."""
    if first is not None:
        exported.obs_normalizer = nn.Sequential(first, exported.obs_normalizer)
    if last is not None:
        exported.deterministic_output = nn.Sequential(exported.deterministic_output, last)
