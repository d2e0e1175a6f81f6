"""The `rlbus` command."""

import io
import json
import sys
import time
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import orjson
from rich.console import Console
from rich.progress import Progress

from rlbus.cli.report.page import MAX_RUNS, render
from rlbus.cli.text import summary_rows, timeline_row
from rlbus.traces.analysis.export import TABLES, write_csv, write_perfetto
from rlbus.traces.analysis.runs import read_runs
from rlbus.traces.analysis.summary import summarise
from rlbus.traces.format.reading import Line, Reader, TraceError, TraceWarning
from rlbus.utils.files import replacing
from rlbus.utils.text import printable

_LONG_FILE = 2**22  # bytes; a shorter one is read before a bar could be seen
_COLOURS = {
    "algorithm_init": "magenta",
    "algorithm_end": "magenta",
    "checkpoint_loaded": "yellow",
    "checkpoint_saved": "green",
    "evaluate_end": "blue",
    "handler_failed": "red",
    "train_result": "cyan",
}

_PATH = click.Path(path_type=Path, readable=False)
_trace = click.argument("trace", type=_PATH)
_traces = click.argument("traces", metavar="TRACE...", type=_PATH, nargs=-1, required=True)
_skip_bad = click.option("--skip-bad", is_flag=True, help="Skip damaged lines, and count them.")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_output = click.option(
    "-o", "--output", metavar="FILE", type=_PATH, required=True, help="The file to write."
)


def _examples(*commands: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  rlbus {command}" for command in commands)


@click.group(
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=_examples(
        "summary runs/ppo.jsonl",
        "show runs/ppo.jsonl --event train_result --follow",
        "report runs/*.jsonl -o report.html",
    ),
)
@click.version_option(package_name="rlbus", message="rlbus %(version)s")
def rlbus() -> None:
    """Look into the traces, pipelines and checkpoints of reinforcement-learning runs."""


@rlbus.command(epilog=_examples("summary runs/ppo.jsonl", "summary runs/*.jsonl --json"))
@_traces
@_json
@_skip_bad
def summary(traces: tuple[Path, ...], as_json: bool, skip_bad: bool) -> None:
    """Tell what happened in each run."""
    summaries = []
    for path in traces:
        with _reading(path, skip_bad) as reader:
            for index, run in enumerate(read_runs(reader)):
                place = {"file": click.format_filename(path), "index": index}
                summaries.append({**place, **summarise(run), "skipped_lines": reader.skipped})
    if as_json:
        _echo_json(summaries)
        return
    for position, one in enumerate(summaries):
        name = click.style(printable(one["run"] or "(no name)"), bold=True)
        click.echo("\n" * bool(position) + f"{name}  {printable(one['file'])}, run {one['index']}")
        for label, text in summary_rows(one):
            click.echo(f"  {click.style(f'{label:<13}', dim=True)}  {printable(text)}")


@rlbus.command(
    epilog=_examples(
        "show runs/ppo.jsonl --event episode_end --source eval",
        "show runs/ppo.jsonl --last 20 --follow",
    )
)
@_trace
@click.option("--event", "events", metavar="NAME", multiple=True, help="Only these events.")
@click.option("--source", metavar="S", help="Only this source, such as train or eval.")
@click.option("--last", metavar="N", type=click.IntRange(0, 10**9), help="Only the last N.")
@click.option("-f", "--follow", is_flag=True, help="Wait for new lines, until Ctrl-C.")
@_skip_bad
def show(
    trace: Path,
    events: tuple[str, ...],
    source: str | None,
    last: int | None,
    follow: bool,
    skip_bad: bool,
) -> None:
    """Print a timeline: time, step, source, event and values."""
    held: deque[Line] | None = None if last is None else deque(maxlen=last)
    names: set[str] = set()
    sources: set[str] = set()

    def echo(line: Line) -> None:
        place, event, values = timeline_row(line)
        event = click.style(f"{event:<19}" if values else event, fg=_COLOURS.get(event))
        click.echo(f"{click.style(place, dim=True)} {event} {values}".rstrip())

    def catch_up() -> None:
        nonlocal held
        for line in held or ():
            echo(line)
        held = None

    def wait() -> None:
        catch_up()
        time.sleep(0.2)

    # A bar would be in the way of lines that are printed as they are read.
    with _reading(trace, skip_bad, bar=last is not None and not follow) as reader:
        for _, line in reader.lines(wait if follow else None):
            names.add(line["event"])
            sources.add(line["source"])
            if (not events or line["event"] in events) and source in (None, line["source"]):
                echo(line) if held is None else held.append(line)
    catch_up()
    for kind, asked, found in (("event", events, names), ("source", [source], sources)):
        for name in asked:
            if name is not None and name not in found:
                _say(f"warning: no {kind} {name!r}; the trace has {', '.join(sorted(found)[:40])}")


@rlbus.command(epilog=_examples("report runs/seed*.jsonl -o report.html"))
@_traces
@_output
@_skip_bad
def report(traces: tuple[Path, ...], output: Path, skip_bad: bool) -> None:
    """Draw the runs on one page that works offline."""
    if find_spec("plotly") is None:
        raise click.ClickException("a report needs plotly: in a clone, pip install '.[report]'")
    _check_output(output)
    runs = []
    for path in traces:
        with _reading(path, skip_bad) as reader:
            runs += [(click.format_filename(path), run) for run in read_runs(reader, results=True)]
        if len(runs) > MAX_RUNS:
            raise click.ClickException(f"a report draws up to {MAX_RUNS} runs; {path} passes that")
    page = render(runs)
    with replacing(output) as file:
        file.write(page.encode())
    click.echo(printable(f"wrote {len(runs)} run(s) to {output}"))


@rlbus.command(
    epilog=_examples(
        "export runs/ppo.jsonl --to csv -o episodes.csv",
        "export runs/ppo.jsonl --to csv --table results -o results.csv",
        "export runs/ppo.jsonl --to perfetto -o spans.json",
    )
)
@_trace
@click.option("--to", type=click.Choice(["csv", "perfetto"]), required=True, help="The format.")
@click.option("--table", type=click.Choice(TABLES), help="The rows of a CSV. [default: episodes]")
@click.option("--source", metavar="S", help="The source of those rows. [default: train]")
@_output
@_skip_bad
def export(
    trace: Path, to: str, table: str | None, source: str | None, output: Path, skip_bad: bool
) -> None:
    """Write a table for pandas, or spans for Perfetto."""
    if to != "csv" and (table or source):
        raise click.UsageError("--table and --source go with --to csv")
    _check_output(output)
    with _reading(trace, skip_bad) as reader:
        runs = read_runs(reader)
        with replacing(output) as file:
            if to == "csv":
                rows = write_csv(file, reader, runs, table or "episodes", source or "train")
                wrote = f"{rows:,} row(s)"
            else:
                wrote = f"{write_perfetto(file, reader, runs):,} span(s)"
    click.echo(printable(f"wrote {wrote} to {output}"))


@rlbus.command(epilog=_examples("inspect runs/pipeline.npz", "inspect runs/checkpoints"))
@click.argument("path", type=_PATH)
def inspect(path: Path) -> None:
    """Describe a saved pipeline, a checkpoint, or a folder's latest."""
    from rlbus.cli.inspecting import describe  # imports gymnasium, which takes a while

    try:
        lines = describe(path)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    for line in lines:
        click.echo(printable(line))


def _check_output(output: Path) -> None:
    """Refuse to replace a trace, as `-o runs/*.jsonl` would."""
    if output.exists() and not output.is_file():
        raise click.ClickException(f"{output} is a folder or a device; give -o a file's name")
    with warnings.catch_warnings(action="ignore", category=TraceWarning):
        try:
            next(Reader(output).lines())
        except TraceError:
            return
    raise click.ClickException(f"{output} is a trace, and would be overwritten; give -o another")


@contextmanager
def _reading(path: Path, skip_bad: bool, *, bar: bool = True) -> Iterator[Reader]:
    console = Console(stderr=True)
    size = path.stat().st_size if path.is_file() else 0
    if not (bar and console.is_terminal and size > _LONG_FILE):
        yield Reader(path, skip_bad=skip_bad)
        return
    with Progress(console=console, transient=True) as progress:
        task = progress.add_task("reading", total=size)
        yield Reader(path, skip_bad=skip_bad, progress=lambda n: progress.update(task, completed=n))


def _echo_json(data: Any) -> None:
    # orjson makes NaN null, and json leaves nothing but ASCII for a terminal to obey.
    click.echo(json.dumps(orjson.loads(orjson.dumps(data)), indent=2))


def _say(message: str) -> None:
    click.echo(f"rlbus: {printable(message)}", err=True)


def main(args: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. Bad input gets one line, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    with warnings.catch_warnings(action="always", category=TraceWarning):
        warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
        try:
            return int(rlbus.main(args, prog_name="rlbus", standalone_mode=False) or 0)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            return error.exit_code
        except click.ClickException as error:
            _say(f"error: {' '.join(error.format_message().split())}")
            return error.exit_code
        except click.Abort:
            return 130
        except (TraceError, OSError) as error:
            _say(f"error: {error}")
            return 1
