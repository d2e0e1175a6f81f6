"""How a run is doing now, from the files in its folder, and asking it to stop or to save."""

import os
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import orjson
from attrs import asdict, evolve, field, frozen
from attrs.validators import instance_of, matches_re, optional

from rlbus.traces.format.finding import first_line, is_excerpt, traces_among
from rlbus.traces.format.reading import Line, TraceError, last_lines
from rlbus.traces.format.writing import lock_of
from rlbus.utils.lock import WriterLock, is_locked
from rlbus.utils.types import StrPath

Request = Literal["stop", "save"]

ALIVE = ("running", "stalled")
DEAD_AFTER = 60.0
"""The seconds of silence after which a run on another host is dead."""

_FORMAT = 1
_NAME = "rlbus-status.json"
_LATE_AFTER = 5.0  # several beats


@frozen(kw_only=True)
class Status:
    """What a run says of itself.

    Attributes:
        run: Its name.
        run_id: Its identity.
        state: `"running"`, `"stalled"`, `"dead"`, or the status of its `AlgorithmEnd`.
        step: Its clock's steps.
        active_at: The Unix time of its last event.
        stall_after: The seconds without an event after which it is stalled.
        host: The machine's name.
        pid: The process's id.
        launch: Tells this launch from the run's others, so that it alone gets its requests.
        saves: Whether it has a `Checkpoint`.
    """

    run: str | None = field(validator=optional(instance_of(str)))
    run_id: str | None = None
    state: str = field(validator=instance_of(str))
    step: int = field(validator=instance_of(int))
    active_at: float = field(converter=float)
    stall_after: float | None = field(default=None, validator=optional(instance_of((int, float))))
    host: str | None = None
    pid: int | None = None
    launch: str | None = field(default=None, validator=optional(matches_re("[0-9a-f]+")))
    saves: bool = False

    @property
    def idle_seconds(self) -> float:
        """The time since its last event."""
        return max(time.time() - self.active_at, 0.0)


class StatusFile:
    """The files in a run's folder through which other processes see it and reach it.

    Args:
        folder: The run's folder.

    Attributes:
        folder: As given, as a `Path`.
        lock: Held for as long as the run is alive, so that its own host sees a kill at once.
    """

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder)
        self._path, self._lock_path = self.folder / _NAME, self.folder / f".{_NAME}.lock"
        self.lock = WriterLock(self._lock_path, temporary=True)

    def write(self, status: Status) -> None:
        """Replace the status. It is not flushed to the disk: the next one comes in a second."""
        draft = self._path.with_name(f".{_NAME}.tmp")
        draft.write_bytes(orjson.dumps({"format": _FORMAT, **asdict(status)}))
        draft.replace(self._path)

    def remove(self) -> None:
        """Say nothing, so that readers go by the trace."""
        self._path.unlink(missing_ok=True)

    def read(self) -> Status | None:
        """Return the status as it is now, or `None` if there is none or a power cut spoilt it.

        Raises:
            TraceError: A newer rlbus wrote it.
        """
        # The lock comes first: a run that ends meanwhile lets go only after it has said so.
        is_held = is_locked(self._lock_path)
        try:
            with self._path.open("rb") as file:
                silence = time.time() - os.fstat(file.fileno()).st_mtime
                fields = orjson.loads(file.read(2**16))
            version = fields.pop("format")
            status = None if version > _FORMAT else Status(**fields)
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return None
        if status is None:
            raise TraceError(f"{self._path} has format {version}, which needs a newer rlbus")
        if status.state not in ALIVE:
            return status
        if status.host != socket.gethostname() or is_held is None:
            return evolve(status, state="dead") if silence > DEAD_AFTER else status
        if not is_held and not is_locked(self._lock_path):  # it may have begun meanwhile
            return evolve(status, state="dead")
        # Compiled code that keeps the interpreter to itself stops the beat too.
        is_frozen = silence > _LATE_AFTER and status.idle_seconds > (status.stall_after or 1e99)
        return evolve(status, state="stalled") if is_frozen else status

    def ask(self, launch: str, request: Request) -> None:
        """Leave a request for that launch."""
        self._request_path(launch, request).touch()

    def take_requests(self, launch: str) -> list[Request]:
        """Return the requests for that launch, and remove them."""
        taken: list[Request] = []
        for request in ("stop", "save"):
            if os.access(path := self._request_path(launch, request), os.F_OK):
                path.unlink(missing_ok=True)
                taken.append(request)
        return taken

    def drop_requests(self) -> None:
        """Remove the requests for every launch."""
        for path in self.folder.glob(".rlbus-request-*"):
            path.unlink(missing_ok=True)

    def _request_path(self, launch: str, request: Request) -> Path:
        return self.folder / f".rlbus-request-{launch}-{request}"


def live_state(trace: StrPath, run_id: str | None) -> Status | None:
    """Return the state of a trace's last run, which has no ending, or `None` if none is known."""
    path = Path(trace)
    if path.suffix == ".gz" or not path.is_file():
        return None
    status = StatusFile(path.parent).read()
    if status is not None and status.run_id == run_id:
        return status if status.state in (*ALIVE, "dead") else None
    return _by_trace(path) if is_locked(lock_of(path)) else None


def statuses(paths: Iterable[StrPath]) -> Iterator[tuple[Path, Status]]:
    """Yield each run's folder, or else its trace, and its status. No trace is read whole.

    Raises:
        TraceError: A path holds no run.
    """
    seen = set()
    for given in map(Path, paths):
        if not (found := list(_in_folder(given) if given.is_dir() else _of_file(given))):
            raise TraceError(f"the folder {given} holds no run")
        for path, status in found:
            if (real := path.resolve()) not in seen:
                seen.add(real)
                yield path, status


def _of_file(trace: Path) -> Iterator[tuple[Path, Status]]:
    run_id, status = first_line(trace).get("run_id"), StatusFile(trace.parent).read()
    is_its = status is not None and (trace.name == "trace.jsonl" or run_id == status.run_id)
    yield (trace.parent, status) if status is not None and is_its else (trace, _by_trace(trace))


def _in_folder(top: Path) -> Iterator[tuple[Path, Status]]:
    for folder, folders, names in os.walk(top):
        folders.sort()
        if _NAME in names and (status := StatusFile(folder).read()) is not None:
            folders[:] = [name for name in folders if name != "checkpoints"]
            yield Path(folder), status
            continue
        for trace in traces_among(Path(folder, name) for name in sorted(names)):
            with suppress(TraceError):  # another program's lines
                if not is_excerpt(first_line(trace)):
                    yield trace, _by_trace(trace)


def _by_trace(trace: Path) -> Status:
    """Without a `Heartbeat`, a run is alive if its trace has a writer and no ending."""
    state = "running" if is_locked(lock_of(trace)) else "dead"
    last: Line | None = None
    for line in last_lines(trace):
        last = last or line
        if (line["step"], line["iteration"]) != (last["step"], last["iteration"]):
            break
        if line["event"] == "algorithm_end" and line["runner"] is None:
            state = str(line["data"].get("status"))
            break
        if line["event"] == "algorithm_init" or "format" in line:
            break
    if last is None:
        raise TraceError(f"{trace} has no whole line near its end")
    return Status(run=last["run"], state=state, step=last["step"], active_at=last["time"])
