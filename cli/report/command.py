"""`rlbus report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from rlbus.cli import shared
from rlbus.cli.compare import ranking_options
from rlbus.cli.ranking import Ranking
from rlbus.cli.report.page import render
from rlbus.traces.analysis.comparisons import compare
from rlbus.traces.analysis.runs import runs_in
from rlbus.traces.analysis.scores import Scoring
from rlbus.traces.format.finding import find_traces
from rlbus.utils.files import replacing
from rlbus.utils.text import printable

MAX_RUNS = 1000


@click.command(epilog=shared.examples("report runs/sweep -o report.html"))
@shared.traces_argument
@shared.output_option
@ranking_options
@shared.skip_bad_option
def report(traces: Sequence[Any], output: Path, scoring: Scoring, skip_bad: bool) -> None:
    """Draw the runs on one page that works offline."""
    shared.check_output(output)
    readers = find_traces(traces, skip_bad=skip_bad)
    _check_count(len(readers))  # before the long reading; a trace may still hold several runs
    with shared.progress_bar(readers):
        runs = runs_in(readers, results=True)
    _check_count(len(runs))
    page = render(Ranking(compare(runs, scoring)))
    with replacing(output) as file:
        file.write(page.encode())
    click.echo(printable(f"wrote {len(runs):,} run(s) to {output}"))


def _check_count(runs: int) -> None:
    if runs > MAX_RUNS:
        raise click.ClickException(
            f"a report draws up to {MAX_RUNS:,} runs, and these are at least {runs:,}; "
            "rlbus compare and rlbus plot take any number"
        )
