"""Finding or starting Ray, checking that it has room, and waiting on it."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from rlbus.adapters.ray.messages import RunnerError

_POLL = 0.25  # seconds; how soon one runner's exception is seen while others are still busy
_lock = threading.Lock()
_own_users = 0  # the open groups on a Ray that one of them started


@contextmanager
def connected() -> Iterator[None]:
    """Use the Ray that is there. Otherwise start one, which the last group to close stops."""
    global _own_users
    with _lock:
        is_own = _own_users > 0 or not ray.is_initialized()
        if not ray.is_initialized():
            _start()
        _own_users += is_own
    try:
        yield
    finally:
        with _lock:
            _own_users -= is_own
            if is_own and not _own_users:
                ray.shutdown()


def _start() -> None:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        # Without an address, Ray would join whichever cluster was last started on this machine.
        ray.init(address=os.environ.get("RAY_ADDRESS") or "local", include_dashboard=False)
    except BaseException:
        ray.shutdown()
        raise
    finally:
        # Ray installs a handler that exits, in place of one that may stop the run cleanly.
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def needs_of(options: Mapping[str, Any]) -> dict[str, float]:
    """Return the resources that an actor with these options reserves."""
    named = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
    needs = {name: options.get(key) for name, key in named.items()}
    needs.update(options.get("resources") or {})
    return {name: amount for name, amount in needs.items() if amount}


def check_room(count: int, options: Mapping[str, Any]) -> None:
    """Raise if the live nodes could not hold so many actors even when empty."""
    needs = needs_of(options)
    if not needs:
        return
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = sum(
        min(int(has.get(name, 0) / amount + 1e-6) for name, amount in needs.items())
        for has in nodes
    )
    if room < count:
        raise RunnerError(
            f"the cluster has room for {room} runners that need {needs} each, and {count} were "
            "asked for; lower num_runners or runner_options, or give start_timeout to wait for "
            "the cluster to grow"
        )


def free_resources(options: Mapping[str, Any]) -> dict[str, float]:
    free = ray.available_resources()
    return {name: free.get(name, 0.0) for name in needs_of(options)}


def outcomes(calls: Mapping[int, Any], timeout: float | None) -> Iterator[tuple[int, Any]]:
    """Yield each call's result as it comes, or the `RayError` or `TimeoutError` in its place."""
    pending = {ref: index for index, ref in calls.items()}
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while pending:
        left = max(deadline - time.monotonic(), 0.0)
        ready, _ = ray.wait(list(pending), num_returns=len(pending), timeout=min(left, _POLL))
        for ref in ready:
            try:
                result = ray.get(ref)
            except RayTaskError as error:  # the runner lives, and its reply could not be pickled
                index = pending[ref]
                raise RunnerError(f"runner {index} raised:\n\n{error}", index) from error
            except RayError as error:
                result = error
            yield pending.pop(ref), result
        if not left:
            break
    for index in pending.values():
        yield index, TimeoutError(f"no reply within {timeout:g} s")
