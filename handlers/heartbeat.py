"""The handler through which a run is seen and reached from outside."""

import math
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from rlbus.events import (
    FILTERS,
    AlgorithmEnd,
    AlgorithmEvent,
    AlgorithmInit,
    Bus,
    EnvAction,
    EnvReset,
    EpisodeEvent,
    Event,
    Priority,
    Stalled,
    StepEvent,
    StepRecorded,
    TrainResult,
)
from rlbus.handlers.callback import Callback
from rlbus.handlers.checkpoint import Checkpoint
from rlbus.handlers.stalls import report_stall
from rlbus.traces import Status, StatusFile
from rlbus.utils.checks import check_number
from rlbus.utils.lock import Locked
from rlbus.utils.text import number, printable
from rlbus.utils.types import StrPath

_LOOK_SECONDS, _BEAT_SECONDS = 0.2, 1.0


class Heartbeat(Callback):
    """Answers `rlbus status`, `stop` and `save` through files in a folder, and sees a stall.

    A thread rewrites a small file each second. After `stall_after` seconds with no event, it emits
    `Stalled` with every thread's stack, once. Requests are read at each result. Among ranks, every
    one watches for stalls and rank 0 alone has the files, so add `Distributed` first.

    Args:
        folder: The run's own folder. It is made if it is missing.
        stall_after: The seconds without an event that count as a stall. `None` means never.

    Attributes:
        folder: As given, as an absolute `Path`.
        stall_after: As given.

    Raises:
        RuntimeError: From `bus.add`, if a live run has that folder.
    """

    # A run has ended only once all is saved.
    priority = {Event: math.inf, TrainResult: Priority.STOP, AlgorithmEnd: -math.inf}
    # These come beside a step, and are built or relayed only if someone hears them.
    exclude = (EpisodeEvent, EnvAction, EnvReset, StepRecorded, Stalled)
    hears_relayed = {StepEvent: False, AlgorithmEvent: False}
    refuses_filters = FILTERS

    def __init__(self, folder: StrPath, stall_after: float | None = 600) -> None:
        if stall_after is not None:
            stall_after = check_number("stall_after", stall_after, above=0)
        self.folder, self.stall_after = Path(folder).absolute(), stall_after
        self._file = StatusFile(self.folder)
        self._thread: threading.Thread | None = None
        self._done = threading.Event()
        self._writing = threading.Lock()
        self._has_heard = False

    def attach(self, bus: Bus) -> None:
        """Take the folder, and begin to beat."""
        if self._thread is not None:
            raise ValueError("this Heartbeat is on a bus already; give each bus its own")
        super().attach(bus)
        self._begin()

    def on_event(self, event: Event) -> None:
        """Note that the run is not stalled."""
        self._has_heard = True

    def on_algorithm_init(self, event: AlgorithmInit) -> None:
        """Say which run this is."""
        if self._thread is None:
            self._begin()
        self._write("running")

    def on_train_result(self, event: TrainResult) -> None:
        """Do what has been asked."""
        if event.source != "train" or not self._file.lock.is_held:
            return
        for request in self._file.take_requests(self._launch):
            if request == "stop":
                self.bus.request_stop("asked by rlbus stop")
            else:
                for checkpoint in self._checkpoints():
                    checkpoint.request_save()

    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        """Say how the run ended, and let go of the folder."""
        self._end(event.status)

    def detach(self, bus: Bus) -> None:
        """Let go of the folder."""
        self._end(None)

    def _begin(self) -> None:
        if not self.bus.rank:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                self._file.lock.take_soon(self.bus)
            except Locked as who:
                raise RuntimeError(
                    f"{who} is running in {self.folder}, and a folder takes one run at a time; "
                    "stop that one, or give this run a folder of its own. Ranks of one run need "
                    "Distributed, added first"
                ) from None
            self._file.lock.busy_for = self
            self._file.drop_requests()
        self._launch, self._active_at = secrets.token_hex(8), time.time()
        self._write("running")
        self._done.clear()
        self._thread = threading.Thread(target=self._watch, name="rlbus heartbeat", daemon=True)
        self._thread.start()

    def _end(self, state: str | None) -> None:
        thread, self._thread = self._thread, None
        if thread is None:
            return
        self._done.set()
        thread.join()
        if self._file.lock.is_held:
            self._active_at = time.time()
            with suppress(OSError):
                self._file.drop_requests()
                self._file.remove() if state is None else self._write(state)
            self._file.lock.release()

    def _watch(self) -> None:
        clock, patience = self.bus.clock, self.stall_after or math.inf
        state, steps = "running", clock.steps
        active = written = time.monotonic()
        while not self._done.wait(_LOOK_SECONDS):
            before, now = state, time.monotonic()
            if self._has_heard or clock.steps != steps:  # a loop may move the clock by itself
                self._has_heard, steps = False, clock.steps
                state, active, self._active_at = "running", now, time.time()
            elif state == "running" and now - active >= patience:
                state = "stalled"
                report_stall(self.bus, f"no event for {number(patience)} s", now - active)
            if state != before or now - written >= _BEAT_SECONDS:
                written = now
                self._write(state)

    def _write(self, state: str) -> None:
        bus = self.bus
        if not self._file.lock.is_held:
            return
        # A full disk is for the trace and the checkpoint to report, and the next beat tries again.
        with self._writing, suppress(OSError):
            status = Status(
                run=bus.run_name and printable(bus.run_name),
                run_id=bus.run_id,
                state=state,
                step=bus.clock.steps,
                active_at=self._active_at,
                stall_after=self.stall_after,
                host=socket.gethostname(),
                pid=os.getpid(),
                launch=self._launch,
                saves=bool(self._checkpoints()),
            )
            self._file.write(status)

    def _checkpoints(self) -> list[Checkpoint]:
        return [one for one in self.bus.handlers if isinstance(one, Checkpoint)]
