"""The handler that writes results for TensorBoard."""

import time
from pathlib import Path
from typing import Any

from rlbus.events import AlgorithmEnd, Bus
from rlbus.handlers.loggers.tracker import Tracker
from rlbus.utils.extras import needs_extra
from rlbus.utils.types import StrPath


class TensorBoard(Tracker):
    """Writes every number in each result against the clock's steps, for TensorBoard.

    In a loop that counts no steps, the axis is the number of results. After a restore,
    TensorBoard drops the points that it undid. A failure to write is a warning.

    Args:
        logdir: The folder of this run's event files. It is made if it is missing.

    Raises:
        ModuleNotFoundError: Without the extra `tensorboard`.
    """

    def __init__(self, logdir: StrPath) -> None:
        with needs_extra("tensorboard"):
            from tensorboard.compat.proto import event_pb2  # type: ignore[import-untyped]
            from tensorboard.summary.writer import event_file_writer  # type: ignore[import-untyped]

        super().__init__()
        self.logdir = Path(logdir)
        self._new_writer, self._messages = event_file_writer.EventFileWriter, event_pb2
        self._writer: Any = None
        self._restored: dict[str, float] | None = None

    def attach(self, bus: Bus) -> None:
        """Make the folder, so that a wrong path is found at once."""
        if not bus.rank:
            self.logdir.mkdir(parents=True, exist_ok=True)
        super().attach(bus)

    def _open(self, run_id: str, name: str | None, config: dict[str, Any]) -> None:
        """The first result makes the file."""

    def _write(self, step: int, numbers: dict[str, float]) -> None:
        self._writer = self._writer or self._new_writer(str(self.logdir))
        if (restored := self.bus.clock.restored) is not None and restored is not self._restored:
            self._drop_after(int(restored["steps"] or restored["iterations"]))
            self._restored = restored
        # One record for the whole result: a record for each number costs several times as much.
        record = self._messages.Event(wall_time=time.time(), step=step)
        for tag, value in numbers.items():
            record.summary.value.add(tag=tag, simple_value=float(value))
        self._writer.add_event(record)
        self._writer.flush()  # so that a live view is current, and a kill loses nothing

    def _drop_after(self, step: int) -> None:
        start = self._messages.SessionLog(status=self._messages.SessionLog.START)
        record = self._messages.Event(wall_time=time.time(), step=step + 1, session_log=start)
        for _ in range(2):  # TensorBoard takes a folder's first such record for no restart
            self._writer.add_event(record)

    def _finish(self, end: AlgorithmEnd) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
