"""From the file, trace or folder that a user names to its rollouts."""

from collections.abc import Iterator
from pathlib import Path

from rlbus.traces.analysis.runs import Run, runs_in
from rlbus.traces.format.finding import find_traces, traces_among
from rlbus.traces.format.reading import TraceError
from rlbus.traces.transcripts.format import Record, is_transcripts
from rlbus.traces.transcripts.reading import TranscriptReader
from rlbus.utils.types import StrPath


def read_rollouts(
    path: StrPath, *, source: str = "train", skip_bad: bool = False
) -> Iterator[Record]:
    """Yield what `Transcripts` wrote, in constant memory and without the work that a resume undid.

    A line that a kill cut short is skipped with a `TraceWarning`.

    Args:
        path: The file (plain or `.gz`), a trace that names it, or a folder to search.
        source: Whose rollouts to give, such as `"eval"`.
        skip_bad: Skip damaged lines, and count them in one `TraceWarning`.

    Returns:
        An iterator of dicts, with `step`, `task`, `group`, `version`, `return`, `scores`, `tokens`,
        `messages` and `truncated`. One that failed has a `reason` and the text of its `error`. Its
        `return` is `None`, as it is with no score. `cut` tells whether it was too large to keep.

    Raises:
        TraceError: While iterating, if there are no transcripts there, or they are damaged.
    """
    for reader in find_transcripts(path, skip_bad=skip_bad):
        yield from reader.rollouts(source)


def find_transcripts(path: StrPath, *, skip_bad: bool = False) -> list[TranscriptReader]:
    """Return a reader for each file. Raises `TraceError` if there is none."""
    given = Path(path)
    files = traces_among(sorted(given.rglob("*.jsonl*"))) if given.is_dir() else [given]
    readers = [TranscriptReader(one, skip_bad=skip_bad) for one in files if is_transcripts(one)]
    if not readers:
        runs = runs_in(find_traces(path, skip_bad=skip_bad))
        readers = transcripts_of(*runs, skip_bad=skip_bad)
    if not readers:
        raise TraceError(f"{path} has no transcripts; rlbus.handlers.Transcripts writes them")
    return readers


def transcripts_of(*runs: Run, skip_bad: bool = False) -> list[TranscriptReader]:
    """Return a reader for each file that the runs' traces name, or raise `TraceError`."""
    found = dict.fromkeys(  # a fine-tuning has the id of the run that it starts from
        (_located(Path(name), run), run_id)
        for run in runs
        for leg in run.legs
        for name, run_id in leg.transcripts
    )
    return [TranscriptReader(path, run_id, skip_bad=skip_bad) for path, run_id in found]


def _located(named: Path, run: Run) -> Path:
    """Look beside the trace first, since the run's folder may have been moved, copied or packed."""
    folder = Path() if run.reader.path is None else run.reader.path.parent
    near = [folder / named.parent.name / named.name, folder / named.name]
    for place in (*near, named):
        for path in (place, Path(f"{place}.gz")):
            if is_transcripts(path):
                return path.resolve()
    raise TraceError(f"{run.trace} names the transcripts {named}, which are not there or beside it")
