"""A thread that does jobs in order, and keeps their errors for whoever gave them."""

import atexit
import inspect
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

Job = Callable[[], Any]


class Worker:
    """Starts with its first job. What a job returns is awaited, if it can be, on one event loop."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.start_afresh()
        _WORKERS.add(self)

    def start_afresh(self) -> None:
        """Forget the thread and its jobs, as a forked child must: they are the parent's."""
        self._jobs: deque[Job] = deque()  # the first one is being done
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._errors = 0

    def offer(self, job: Job, room: int, wait: bool) -> bool:
        """Add a job once at most `room` wait, or else return `False` if told not to `wait`."""
        with self._changed:
            if threading.current_thread() is not self._thread:  # it would wait for itself
                if not wait and len(self._jobs) > room:
                    return False
                self._changed.wait_for(lambda: len(self._jobs) <= room)
            self._put(job)
        return True

    def drain(self) -> None:
        if threading.current_thread() is not self._thread:
            with self._changed:
                self._changed.notify_all()  # a signal handler may have cut in before `_put` did
                self._changed.wait_for(lambda: not self._jobs)
        self.raise_error()

    def finish(self, last: Job = lambda: None) -> None:
        """Do every job and then `last`, and end the thread."""
        with self._changed:
            self._put(last)
            thread = self._put(_end_thread)
        atexit.unregister(self.finish)
        if thread is not threading.current_thread():
            thread.join()
        self.raise_error()

    def raise_error(self) -> None:
        with self._changed:
            if self._error is None or threading.current_thread() is self._thread:
                return
            error, self._error, more, self._errors = self._error, None, self._errors - 1, 0
        after = f", and {more} more error(s) followed" if more else ""
        error.add_note(f"{self._name} raised this in the background{after}")
        raise error

    def _put(self, job: Job) -> threading.Thread:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="rlbus", daemon=True)
            self._thread.start()
            atexit.register(self.finish)  # for a bus that is never closed
        self._jobs.append(job)
        self._changed.notify_all()
        return self._thread

    def _work(self) -> None:
        runner = None
        while True:
            with self._changed:
                job = self._changed.wait_for(lambda: self._jobs)[0]
            try:
                if inspect.isawaitable(outcome := job()):
                    import asyncio  # slow to import

                    runner = runner or asyncio.Runner()
                    runner.run(asyncio.wait_for(outcome, None))
            except BaseException as error:
                with self._changed:
                    self._error, self._errors = self._error or error, self._errors + 1
            with self._changed:
                self._jobs.popleft()
                self._changed.notify_all()
                if job is _end_thread and not self._jobs:
                    self._thread = None
                    break
        if runner is not None:
            runner.close()


def _end_thread() -> None:
    """The job after which the thread ends."""


def _after_fork() -> None:
    for worker in _WORKERS:
        worker.start_afresh()


_WORKERS: "weakref.WeakSet[Worker]" = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
