"""The handler that records what started a run."""

import os
import platform
import shlex
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from rlbus.events import FILTERS, AlgorithmEnd, AlgorithmInit, Launched, Priority
from rlbus.handlers.callback import Callback
from rlbus.traces import without_secrets

_WAIT_SECONDS, _GIT_SECONDS = 0.3, 30


class Provenance(Callback):
    """Emits `Launched` when a run begins: the command, the commit, and the packages' versions.

    The commit is that of the script's folder, or of the working directory for a notebook or an
    installed program. It is `None` without git. If git is slow the run does not wait for it, and
    the event comes a little later, from another thread.
    """

    # Its line comes within the run's, and the last checkpoint does not wait for git.
    priority = {AlgorithmInit: Priority.LOG - 1, AlgorithmEnd: Priority.LOG + 1}
    hears_relayed = False
    rank_zero_only = True
    refuses_filters = FILTERS

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def on_algorithm_init(self, event: AlgorithmInit) -> None:
        """Find the facts, and emit them."""
        commit: Future[dict[str, Any]] = Future()
        self._thread = threading.Thread(
            target=lambda: commit.set_result(_commit()), name="rlbus git", daemon=True
        )
        self._thread.start()
        facts: dict[str, Any] = {
            "command": shlex.join(without_secrets(sys.orig_argv, event.config)),
            "python": platform.python_version(),
            "packages": _packages(),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "cwd": os.getcwd(),
            "slurm_job_id": os.environ.get("SLURM_JOB_ID"),
        }
        if wait([commit], _WAIT_SECONDS).done:
            self.bus.emit(Launched(**facts, **commit.result()))
        else:
            commit.add_done_callback(lambda _: self.bus.emit(Launched(**facts, **commit.result())))

    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        """As `close`."""
        self.close()

    def close(self) -> None:
        """Wait for git, if it is still at work."""
        if self._thread is not None:
            self._thread.join()


def script() -> Path | None:
    """Return the file that Python was started with. A notebook has none."""
    path = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    return path.resolve() if path.is_file() else None


def _commit() -> dict[str, Any]:
    path = script()
    is_own = path is not None and not any(
        path.is_relative_to(Path(prefix, part).resolve())
        for prefix in (sys.prefix, sys.base_prefix)
        for part in ("bin", "lib")
    )
    # Without its optional locks, git does not get in the way of the user's own commands.
    command = "git --no-optional-locks status --porcelain=v2 --branch --untracked-files=no"
    try:
        lines = subprocess.run(
            command.split(),
            cwd=path.parent if path and is_own else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return {}
    oids = [line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid ")]
    if oids in ([], ["(initial)"]):
        return {}
    return {"commit": oids[0], "dirty": any(not line.startswith(b"#") for line in lines)}


def _packages() -> dict[str, str]:
    from importlib import metadata  # slow to import

    versions = {}
    for name, module in sorted(sys.modules.copy().items()):
        if "." in name or name.startswith("_") or name in sys.stdlib_module_names:
            continue
        # Not `getattr`: lazy modules import, or warn, when they are asked for it.
        version = getattr(module, "__dict__", {}).get("__version__")
        if not isinstance(version, str):
            found = next(iter(metadata.distributions(name=name)), None)
            version = found and found.version
        if version:
            versions[name] = str(version)
    return versions
