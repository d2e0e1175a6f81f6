"""The handler that writes results for TensorBoard."""

from pathlib import Path
from typing import Any

from rlbus.adapters.extras import needs_extra
from rlbus.events import AlgorithmEnd, Bus, Priority, TrainResult
from rlbus.handlers.callback import Callback
from rlbus.handlers.results import flat_numbers
from rlbus.utils.files import StrPath


class TensorBoard(Callback):
    """Writes every number in each result against the clock's steps. It needs the extra of its name.

    In a loop that counts no steps, the axis is the number of results.
    """

    priority = Priority.LOG

    def __init__(self, logdir: StrPath) -> None:
        with needs_extra("tensorboard"):
            import tensorboard.summary  # type: ignore[import-untyped]

        self.logdir = Path(logdir)
        self._open = tensorboard.summary.Writer
        self._writer: Any = None

    def attach(self, bus: Bus) -> None:
        self.logdir.mkdir(parents=True, exist_ok=True)
        super().attach(bus)

    def on_train_result(self, event: TrainResult) -> None:
        if event.runner is not None:
            return
        if self._writer is None:
            self._writer = self._open(str(self.logdir))
        clock = self.bus.clock
        prefix = "" if event.source == "train" else f"{event.source}/"
        for tag, value in flat_numbers(event.result, prefix).items():
            self._writer.add_scalar(tag, float(value), clock.steps or clock.iterations)
        self._writer.flush()  # so that a live view is current, and a kill loses nothing

    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        self.close()

    def detach(self, bus: Bus) -> None:
        self.close()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
