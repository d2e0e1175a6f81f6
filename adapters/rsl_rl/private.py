"""All that the adapter relies on outside rsl_rl's public interface: ending `learn` early.

Only an exception leaves its loop. One from an iteration's callback would lose that iteration's
log and the last model, and mark the run as crashed. So the exception comes from the logger, once
it has logged, and the end of `learn` is done here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class _Stopped(Exception):
    pass


class _LastLog:
    """Stands in for the runner's logger, for the rest of one iteration."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)

    def log(self, **figures: Any) -> None:
        self._logger.log(**figures)
        self.abort_logging_writer = lambda: None
        raise _Stopped


def stop_after_logging(runner: Any) -> None:
    """Call this in an iteration's callback, within `stoppable`."""
    runner.logger = _LastLog(runner.logger)


@contextmanager
def stoppable(runner: Any) -> Iterator[None]:
    """Put this around `runner.learn`."""
    logger = runner.logger
    try:
        yield
    except _Stopped:
        if logger.writer is not None:
            runner.save(str(Path(logger.log_dir, f"model_{runner.current_learning_iteration}.pt")))
        logger.stop_logging_writer()
    finally:
        runner.logger = logger
