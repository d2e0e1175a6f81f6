"""The rule that turns a signal into a stop."""

import os
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from types import FrameType
from typing import Any

from rlbus.events import FILTERS, AlgorithmInit, Bus, EnvironmentCreated, EpisodeTracker, Priority
from rlbus.handlers.callback import Callback
from rlbus.handlers.stalls import report_stall


class StopOnSignal(Callback):
    """Turns signals into a stop, for as long as it is on the bus.

    A job that hangs never obeys, so when a signal comes again it emits `Stalled`, with every
    thread's stack. It does not kill the job. Launchers often pass one signal on twice, so a
    repeat within a quarter of a second counts as the same signal.

    Terminals and schedulers signal a whole process group, so it moves the workers of a wrapped
    vector environment into groups of their own. If a signal kills them all the same, the run
    fails, and `Checkpoint` still saves it.

    Args:
        *signals: The signals to catch. By default, SIGTERM.

    Attributes:
        signals: The signals that it catches.
        received: The last signal that came, or `None`.

    Raises:
        ValueError: From `bus.add`, if a signal cannot be caught.
        RuntimeError: From `bus.add`, outside the main thread.
    """

    priority = Priority.STOP
    hears_relayed = {EnvironmentCreated: False}
    refuses_filters = FILTERS

    def __init__(self, *signals: int) -> None:
        self.signals = tuple(dict.fromkeys(map(signal.Signals, signals or (signal.SIGTERM,))))
        self.received: signal.Signals | None = None
        self._previous: dict[int, Any] = {}
        self._repeats: _Repeats | None = None
        self._pid = os.getpid()

    def attach(self, bus: Bus) -> None:
        """Install the signal handlers."""
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("add StopOnSignal in the main thread, which alone gets signals")
        super().attach(bus)
        self._pid, self.received = os.getpid(), None
        if sys.platform != "win32":
            self._repeats = _Repeats(bus, self.signals)
        try:
            for number in self.signals:
                self._previous[number] = signal.signal(number, self._receive)
        except OSError as error:
            self.detach(bus)
            raise ValueError(f"{number.name} cannot be caught") from error
        for handler in bus.handlers:
            if isinstance(handler, EpisodeTracker):
                _shelter_workers(handler.env)

    def detach(self, bus: Bus) -> None:
        """Put back the signal handlers that there were before."""
        while self._previous:
            number, previous = self._previous.popitem()
            if signal.getsignal(number) == self._receive:
                signal.signal(number, signal.SIG_DFL if previous is None else previous)
        repeats, self._repeats = self._repeats, None
        if repeats is not None and os.getpid() == self._pid:
            repeats.close()

    def on_algorithm_init(self, event: AlgorithmInit) -> None:
        """Stop for a signal that came during the set-up, since a new run clears the request."""
        self._request()

    def on_environment_created(self, event: EnvironmentCreated) -> None:
        """Take the environment's workers out of this process group."""
        _shelter_workers(event.env)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked worker inherits this, and must stay killable
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.received = signal.Signals(number)
        self._request()
        if self._repeats is not None:
            self._repeats.note(number)

    def _request(self) -> None:
        if self.received is not None:
            self.bus.request_stop(f"received {self.received.name}", "signal")


class _Repeats:
    """Counts signals in a thread, since Python's handlers wait while compiled code hangs.

    The interpreter writes each signal's number to the wake-up descriptor at once. An event loop
    may own that descriptor, so the handler reports the signal too, and the higher count holds.
    """

    _BY_HANDLER, _END = 128, 0
    _ECHO_SECONDS = 0.25

    def __init__(self, bus: Bus, signals: tuple[signal.Signals, ...]) -> None:
        self._bus, self._signals = bus, signals
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        if (other := signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(other)
        _WRITERS.add(self._writer)
        self._thread = threading.Thread(target=self._count, name="rlbus signals", daemon=True)
        self._thread.start()

    def note(self, number: int) -> None:
        with suppress(BlockingIOError):
            os.write(self._writer, bytes([self._BY_HANDLER + number]))

    def close(self) -> None:
        _stop_waking({self._writer})
        _WRITERS.discard(self._writer)
        os.write(self._writer, bytes([self._END]))  # a forked worker may keep the pipe open
        self._thread.join()
        os.close(self._writer)
        os.close(self._reader)

    def _count(self) -> None:
        counts = Counter[int]()
        first: dict[int, float] = {}
        while (byte := os.read(self._reader, 1)[0]) != self._END:
            counts[byte] += 1
            number, now = byte % self._BY_HANDLER, time.monotonic()
            again = counts[byte] > max(counts[byte ^ self._BY_HANDLER], 1)
            since = now - first.setdefault(number, now)
            if number in self._signals and again and since > self._ECHO_SECONDS:
                report_stall(self._bus, f"{signal.Signals(number).name} came again")


_WRITERS: set[int] = set()


def _stop_waking(writers: set[int]) -> None:
    if writers and (current := signal.set_wakeup_fd(-1)) not in writers:
        signal.set_wakeup_fd(current)


if sys.platform != "win32":  # or a worker's signals would count as the run's
    os.register_at_fork(after_in_child=lambda: _stop_waking(_WRITERS))


def _shelter_workers(env: Any) -> None:
    """They stay killable by their ids, and end by themselves once their pipes close."""
    # gymnasium's AsyncVectorEnv and Stable-Baselines3's SubprocVecEnv both list them so.
    env = getattr(env, "unwrapped", None)
    workers = getattr(env, "processes", None)
    if sys.platform == "win32" or not isinstance(workers, list):
        return
    try:
        for worker in workers:
            os.setpgid(worker.pid, worker.pid)
    except (OSError, AttributeError):  # only a forked child can be moved, so others move themselves
        if not getattr(env, "waiting", False):
            with suppress(Exception):  # a step under way or a dead worker is the loop's to meet
                env.set_attr("_rlbus_sheltered", _OwnGroup())


class _OwnGroup:
    """Moves the process that unpickles it into a group of its own."""

    def __reduce__(self) -> tuple[Any, ...]:
        return os.setpgid, (0, 0)
