"""Events about the process that carries out a run."""

from attrs import Factory, define

from rlbus.events.types.base import Event


@define(kw_only=True, eq=False)
class Launched(Event):
    """What started this launch of a run. `Provenance` emits it after `AlgorithmInit`.

    Attributes:
        command: The command line, quoted for a shell, with its secrets hidden.
        commit: The git commit of the script, or `None` if that is unknown.
        dirty: Whether tracked files differed from that commit, or `None`.
        python: Python's version.
        packages: The version of each package that had been imported, by its name in imports.
        host: The machine's name.
        pid: The process's id.
        cwd: The working directory.
        slurm_job_id: The id of the Slurm job, or `None`.
    """

    command: str = ""
    commit: str | None = None
    dirty: bool | None = None
    python: str = ""
    packages: dict[str, str] = Factory(dict)
    host: str = ""
    pid: int = 0
    cwd: str = ""
    slurm_job_id: str | None = None


@define(kw_only=True, eq=False)
class Stalled(Event):
    """The run seems to hang. It is emitted from a thread of its own.

    Attributes:
        reason: Words for people.
        idle_seconds: How long there has been no event, or `None` if a signal brought this.
        stacks: Each thread's stack as in a traceback, by the thread's name.
    """

    reason: str = ""
    idle_seconds: float | None = None
    stacks: dict[str, str] = Factory(dict)
