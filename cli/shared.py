"""What the commands share: their options, reading traces, and printing."""

import functools
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import orjson
from rich.console import Console
from rich.progress import Progress

from rlbus.traces.analysis.legs import Wanted
from rlbus.traces.analysis.runs import Run, runs_in
from rlbus.traces.format.finding import find_traces, first_line
from rlbus.traces.format.reading import Reader, TraceError
from rlbus.traces.transcripts.format import is_transcripts
from rlbus.utils.text import printable
from rlbus.utils.trees import is_container, map_leaves

LONG_READ = 2**22
"""Fewer bytes are read before a bar could be seen."""

PATH = click.Path(path_type=Path, readable=False)

_SETTINGS = ("config", "config_changes")

traces_argument = click.argument(
    "traces",
    metavar="TRACE_OR_FOLDER...",
    type=click.Path(readable=False, allow_dash=True),
    nargs=-1,
    required=True,
)
skip_bad_option = click.option(
    "--skip-bad", is_flag=True, help="Skip damaged lines, and count them."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
output_option = click.option(
    "-o", "--output", metavar="FILE", type=PATH, required=True, help="The file to write."
)


def examples(*commands: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  rlbus {command}" for command in commands)


def runs_of(paths: Iterable[str], skip_bad: bool, *, results: Wanted = False) -> list[Run]:
    """Read the runs of files, folders, patterns and `-`."""
    readers = find_traces(paths, skip_bad=skip_bad)
    with progress_bar(readers):
        return runs_in(readers, results=results)


@contextmanager
def progress_bar(readers: list[Reader]) -> Iterator[None]:
    """Show in a terminal how far a long reading of these, in turn, has come."""
    console = Console(stderr=True)
    sizes = {one: one.path.stat().st_size for one in readers if one.path and one.path.is_file()}
    if not console.is_terminal or sum(sizes.values()) <= LONG_READ:
        yield
        return
    with Progress(console=console, transient=True) as progress:
        task, before = progress.add_task("reading", total=sum(sizes.values())), 0

        def show(before: int, read: int) -> None:
            progress.update(task, completed=before + read)

        for reader, size in sizes.items():
            reader.progress = functools.partial(show, before)
            before += size
        yield


def check_output(output: Path) -> None:
    """Refuse to replace a trace, as `-o runs/*.jsonl` would."""
    if output.exists() and not output.is_file():
        raise click.ClickException(f"{output} is a folder or a device; give -o a file's name")
    if is_transcripts(output):
        raise click.ClickException(f"{output} holds rollouts, and would be overwritten")
    try:
        first_line(output)
    except TraceError:
        return
    raise click.ClickException(f"{output} is a trace, and would be overwritten; give -o another")


def echo_json(entries: list[dict[str, Any]]) -> None:
    """Print strict JSON. A number that is not finite is `null`, but in a config it is spelt out."""
    entries = [
        {**entry, **{key: spelt(entry[key]) for key in _SETTINGS if key in entry}}
        for entry in entries
    ]
    # orjson makes NaN null, and json leaves nothing but ASCII for a terminal to obey.
    click.echo(json.dumps(orjson.loads(orjson.dumps(entries)), indent=2))


def spelt(tree: Any) -> Any:
    """Put `"nan"`, `"inf"` and `"-inf"` in place of those numbers."""
    return map_leaves(
        lambda leaf: repr(leaf) if isinstance(leaf, float) and not math.isfinite(leaf) else leaf,
        tree,
        branch=is_container,
    )


def say(message: str) -> None:
    """Print one line on standard error."""
    click.echo(f"rlbus: {printable(message)}", err=True)
