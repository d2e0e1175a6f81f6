"""The handler that writes results for TensorBoard."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rlbus.events import AlgorithmEnd, Bus
from rlbus.handlers.loggers.tracker import Row, Tracker
from rlbus.utils.extras import needs_extra
from rlbus.utils.types import StrPath


class TensorBoard(Tracker):
    """Writes every number in each result against the clock's steps, for TensorBoard.

    In a loop that counts no steps, the axis is the number of results. After a restore,
    TensorBoard drops the points that it undid. A failure to write is a warning. It needs no
    PyTorch.

    Args:
        logdir: The folder of the event files. It is made if it is missing. If it holds another
            run's, this run writes in its subfolder `run-<bus.run_id>`.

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

    def attach(self, bus: Bus) -> None:
        """Make the folder, so that a wrong path is found at once."""
        if not bus.rank:
            self.logdir.mkdir(parents=True, exist_ok=True)
        super().attach(bus)

    def _open(self, run_id: str, name: str | None, config: dict[str, Any]) -> None:
        self._run_id = run_id  # a run with no results makes no file, and takes no folder

    def _write(self, row: Row) -> None:
        # One record for the whole result: a record for each number costs several times as much.
        record = self._messages.Event(wall_time=row.time, step=row.step)
        for tag, value in row.numbers.items():
            record.summary.value.add(tag=tag, simple_value=value)
        self._add(record)

    def _drop_after(self, step: int) -> None:
        start = self._messages.SessionLog(status=self._messages.SessionLog.START)
        record = self._messages.Event(wall_time=time.time(), step=step + 1, session_log=start)
        for _ in range(2):  # TensorBoard takes a folder's first such record for no restart
            self._add(record)

    def _add(self, record: Any) -> None:
        self._writer = self._writer or self._new_writer(str(_folder_of(self._run_id, self.logdir)))
        self._writer.add_event(record)
        self._writer.flush()  # so that a live view is current, and a kill loses nothing

    def _finish(self, end: AlgorithmEnd) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


def _folder_of(run_id: str, logdir: Path) -> Path:
    """TensorBoard draws all the files of a folder as one run, so the first run alone gets it."""
    owner, name = logdir / "rlbus-run", f"run-{quote(run_id, safe='')}"
    logdir.mkdir(parents=True, exist_ok=True)
    if not any(logdir.glob("*tfevents*")):
        with suppress(FileExistsError), owner.open("x") as file:  # seeds may start together
            file.write(name)
    return logdir if owner.exists() and owner.read_text() == name else logdir / name
