"""The handler that writes results for TensorBoard."""

import time
from pathlib import Path
from typing import Any

from rlbus.events import AlgorithmEnd, Bus, Priority, TrainResult
from rlbus.events.bus.hooks import local_only
from rlbus.handlers.callback import Callback
from rlbus.handlers.results import flat_numbers
from rlbus.utils.extras import needs_extra
from rlbus.utils.types import StrPath


class TensorBoard(Callback):
    """Writes every number in each result against the clock's steps. It needs the extra of its name.

    In a loop that counts no steps, the axis is the number of results.
    """

    priority = Priority.LOG

    def __init__(self, logdir: StrPath) -> None:
        with needs_extra("tensorboard"):
            from tensorboard.compat.proto import event_pb2  # type: ignore[import-untyped]
            from tensorboard.summary.writer import event_file_writer  # type: ignore[import-untyped]

        self.logdir = Path(logdir)
        self._open, self._record = event_file_writer.EventFileWriter, event_pb2.Event
        self._writer: Any = None

    def attach(self, bus: Bus) -> None:
        self.logdir.mkdir(parents=True, exist_ok=True)
        super().attach(bus)

    @local_only
    def on_train_result(self, event: TrainResult) -> None:
        if self._writer is None:
            self._writer = self._open(str(self.logdir))
        clock = self.bus.clock
        prefix = "" if event.source == "train" else f"{event.source}/"
        # One record for the whole result: a record for each number costs several times as much.
        record = self._record(wall_time=time.time(), step=clock.steps or clock.iterations)
        for tag, value in flat_numbers(event.result, prefix).items():
            record.summary.value.add(tag=tag, simple_value=float(value))
        self._writer.add_event(record)
        self._writer.flush()  # so that a live view is current, and a kill loses nothing

    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        self.close()

    def detach(self, bus: Bus) -> None:
        self.close()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
