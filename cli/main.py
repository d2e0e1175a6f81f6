"""The `rlbus` command."""

import io
import sys
import time
import warnings
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import click

from rlbus import __version__, kernels
from rlbus.cli.compare import compare
from rlbus.cli.importing import import_command
from rlbus.cli.jobs import save, status, stop
from rlbus.cli.plot import plot
from rlbus.cli.report.command import report
from rlbus.cli.rollouts import rollouts
from rlbus.cli.shared import (
    PATH,
    check_output,
    examples,
    output_option,
    progress_bar,
    say,
    skip_bad_option,
    traces_argument,
)
from rlbus.cli.summary import summary
from rlbus.cli.text import timeline_row
from rlbus.traces.analysis.export import write_csv, write_perfetto
from rlbus.traces.analysis.runs import runs_in
from rlbus.traces.analysis.scores import Scoring
from rlbus.traces.analysis.tables import TABLES, Table, run_rows
from rlbus.traces.format.finding import find_traces
from rlbus.traces.format.reading import Line, Reader, TraceError, TraceWarning
from rlbus.utils.files import replacing
from rlbus.utils.text import printable

_COLOURS = {
    "algorithm_init": "magenta",
    "algorithm_end": "magenta",
    "checkpoint_loaded": "yellow",
    "checkpoint_saved": "green",
    "evaluate_end": "blue",
    "handler_failed": "red",
    "train_result": "cyan",
}


@click.group(
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples(
        "status runs",
        "summary runs/ppo.jsonl",
        "show runs/ppo.jsonl --event train_result --follow",
        "compare runs",
        "report runs -o report.html",
    ),
)
@click.version_option(__version__, message=f"rlbus %(version)s\nkernels: {kernels.describe()}")
def rlbus() -> None:
    """Look into the traces, pipelines and checkpoints of reinforcement-learning runs.

    A trace is given as a file, a folder to search, or - for standard input.
    """


@rlbus.command(
    epilog=examples(
        "show runs/ppo.jsonl --event episode_end --source eval",
        "show runs/ppo.jsonl --last 20 --follow",
    )
)
@traces_argument
@click.option("--event", "events", metavar="NAME", multiple=True, help="Only these events.")
@click.option("--source", metavar="S", help="Only this source, such as train or eval.")
@click.option("--last", metavar="N", type=click.IntRange(0, 10**9), help="Only the last N.")
@click.option("-f", "--follow", is_flag=True, help="Wait for new lines, until Ctrl-C.")
@skip_bad_option
def show(
    traces: tuple[str, ...],
    events: tuple[str, ...],
    source: str | None,
    last: int | None,
    follow: bool,
    skip_bad: bool,
) -> None:
    """Print a timeline: time, step, source, event and values."""
    readers = find_traces(traces, skip_bad=skip_bad)
    if follow and len(readers) > 1:
        raise click.UsageError(f"--follow takes one trace, and found {len(readers)}")
    for reader in readers:
        if len(readers) > 1:
            click.secho("\n" * (reader is not readers[0]) + printable(reader.name), bold=True)
        _show(reader, events, source, last, follow)


def _show(
    reader: Reader, events: tuple[str, ...], source: str | None, last: int | None, follow: bool
) -> None:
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
    with progress_bar([] if last is None or follow else [reader]):
        for _, line in reader.lines(wait if follow else None):
            names.add(line["event"])
            sources.add(line["source"])
            if (not events or line["event"] in events) and source in (None, line["source"]):
                echo(line) if held is None else held.append(line)
    catch_up()
    for kind, asked, found in (("event", events, names), ("source", [source], sources)):
        for name in asked:
            if name is not None and name not in found:
                say(f"warning: no {kind} {name!r}; the trace has {', '.join(sorted(found)[:40])}")


rlbus.add_command(status)
rlbus.add_command(stop)
rlbus.add_command(save)
rlbus.add_command(summary)
rlbus.add_command(compare)
rlbus.add_command(plot)
rlbus.add_command(report)
rlbus.add_command(rollouts)
rlbus.add_command(import_command)


@rlbus.command(
    epilog=examples(
        "export runs/ppo.jsonl --to csv -o episodes.csv",
        "export runs --to csv --table results -o results.csv",
        "export runs/ppo.jsonl --to perfetto -o spans.json",
    )
)
@traces_argument
@click.option("--to", type=click.Choice(["csv", "perfetto"]), required=True, help="The format.")
@click.option("--table", type=click.Choice(TABLES), help="The rows of a CSV. [default: episodes]")
@click.option("--source", metavar="S", help="The source of those rows. [default: train]")
@output_option
@skip_bad_option
def export(
    traces: tuple[str, ...],
    to: str,
    table: str | None,
    source: str | None,
    output: Path,
    skip_bad: bool,
) -> None:
    """Write a table for pandas, or spans for Perfetto."""
    if to != "csv" and (table or source):
        raise click.UsageError("--table and --source go with --to csv")
    if table == "runs" and source:
        raise click.UsageError("--source does not go with --table runs")
    check_output(output)
    readers = find_traces(traces, skip_bad=skip_bad)
    for reader in readers:
        reader.keep()
    with progress_bar(readers):
        runs = runs_in(readers, results=table == "runs" and Scoring().keys)
        with replacing(output) as file:
            if table == "runs":
                wrote = f"{write_csv(file, run_rows(runs, Scoring())):,} row(s)"
            elif to == "csv":
                rows = write_csv(file, Table(runs, table or "episodes", source or "train"))
                wrote = f"{rows:,} row(s)"
            else:
                wrote = f"{write_perfetto(file, runs):,} span(s)"
    click.echo(printable(f"wrote {wrote} to {output}"))


@rlbus.command(epilog=examples("inspect runs/pipeline.npz", "inspect runs/checkpoints"))
@click.argument("path", type=PATH)
def inspect(path: Path) -> None:
    """Describe a saved pipeline, a checkpoint, or a folder's latest."""
    from rlbus.cli.inspecting import describe  # imports gymnasium, which takes a while

    try:
        lines = describe(path)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    for line in lines:
        click.echo(printable(line))


def main(args: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. Bad input gets one line, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    with warnings.catch_warnings(action="always", category=TraceWarning):
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        try:
            return int(rlbus.main(args, prog_name="rlbus", standalone_mode=False) or 0)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            return error.exit_code
        except click.ClickException as error:
            say(f"error: {' '.join(error.format_message().split())}")
            return error.exit_code
        except click.Abort:
            return 130
        except (TraceError, OSError, ModuleNotFoundError) as error:
            say(f"error: {error}")
            return 1
