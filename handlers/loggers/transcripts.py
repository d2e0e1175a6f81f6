"""The handler that writes down what was said in each rollout."""

import hashlib
import itertools
from collections import deque
from pathlib import Path

from rlbus.events import (
    FILTERS,
    AlgorithmEnd,
    AlgorithmEvent,
    AlgorithmInit,
    Bus,
    CheckpointLoaded,
    CheckpointSaved,
    Priority,
    RolloutEnd,
    TrainResult,
)
from rlbus.handlers.results import OnLiveRun
from rlbus.traces import TranscriptWriter
from rlbus.utils.checks import check_number
from rlbus.utils.types import StrPath


class Transcripts(OnLiveRun):
    """Appends each rollout to `path` as a line of JSON, for `read_rollouts` and `rlbus rollouts`.

    A line is with the operating system once its rollout's block is left, and the bus's trace names
    the file. Messages of over 4 MiB in all are cut in their middle, and marked. The secrets of the
    run's config are left out. Among ranks, each needs one: rank 0 writes, and adds the others'
    rollouts at each result and at the run's end.

    Args:
        path: The file, best in the folder of the trace. Its folder is made if it is missing.
        keep: The share of the groups to keep, each whole, chosen by its id. Every failure is kept.

    Attributes:
        path: As given.
        keep: As given.

    Raises:
        ValueError: `path` ends in `.gz`, or `keep` is not from 0 to 1. From the first rollout, the
            file holds something else.
    """

    priority = Priority.LOG
    hears_source = {TrainResult: "train"}
    hears_relayed = {AlgorithmEvent: False}
    refuses_filters = FILTERS

    def __init__(self, path: StrPath, keep: float = 1.0) -> None:
        self.path, self.keep = Path(path), check_number("keep", keep, at_least=0, at_most=1)
        if self.path.suffix == ".gz":
            raise ValueError(
                f"cannot write {path}: transcripts are written as plain text, so that a kill "
                "loses no line; compress them afterwards"
            )
        self._waiting: deque[bytes] = deque()  # for rank 0
        self._loners = itertools.count()

    def attach(self, bus: Bus) -> None:
        """Get ready to write. The file is opened by the first rollout."""
        self._bus, self._writer = bus, TranscriptWriter(bus, self.path)

    def on_algorithm_init(self, event: AlgorithmInit) -> None:
        """Learn the config's secrets."""
        self._writer.hide_secrets_of(event.config)

    def on_rollout_end(self, event: RolloutEnd) -> None:
        """Write the rollout, if it failed or its group is kept."""
        if event.reason is not None or self._is_kept(event.group):
            line = self._writer.line_of(event)
            if self._bus.rank:
                self._waiting.append(line)
            else:
                self._writer.write([line])

    def on_train_result(self, event: TrainResult | AlgorithmEnd) -> None:
        """Write the other ranks' rollouts."""
        if (ranks := self._bus.ranks) is not None:
            own = [self._waiting.popleft() for _ in range(len(self._waiting))]
            gathered = ranks.gather(own, "the writing of transcripts", everywhere=False)
            self._writer.write(itertools.chain.from_iterable(gathered))

    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        """Write their last ones, unless a failure has cut the ranks off from each other."""
        if event.status in ("completed", "stopped"):
            self.on_train_result(event)

    def on_checkpoint_saved(self, event: CheckpointSaved) -> None:
        """Mark the place, since a resume from there undoes what follows."""
        self._writer.mark_saved()

    def on_checkpoint_loaded(self, event: CheckpointLoaded) -> None:
        """Drop the rollouts that the restore has undone before they were written."""
        self._waiting.clear()

    def detach(self, bus: Bus) -> None:
        """As `close`."""
        self.close()

    def close(self) -> None:
        """Close the file."""
        self._writer.close()

    def _is_kept(self, group: object) -> bool:
        """By a digest, on which all ranks agree, and which draws on no generator of the run's."""
        key = (self._bus.rank, next(self._loners)) if group is None else group
        digest = hashlib.blake2b(str(key).encode(errors="replace"), digest_size=6).digest()
        return int.from_bytes(digest) < self.keep * 2**48
