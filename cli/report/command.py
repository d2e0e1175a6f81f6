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
from rlbus.utils.files import replacing
from rlbus.utils.text import printable

MAX_RUNS = 100


@click.command(epilog=shared.examples("report runs/sweep -o report.html"))
@shared.traces_argument
@shared.output_option
@ranking_options
@shared.skip_bad_option
def report(
    traces: Sequence[Any],
    output: Path,
    by: Sequence[str],
    metric: str | None,
    mode: str,
    skip_bad: bool,
) -> None:
    """Draw the runs on one page that works offline."""
    shared.check_output(output)
    runs = shared.runs_of(traces, skip_bad, results=True)
    if len(runs) > MAX_RUNS:
        raise click.ClickException(
            f"a report draws up to {MAX_RUNS} runs, and these are {len(runs)}; "
            "rlbus compare takes any number"
        )
    page = render(Ranking(compare(runs, by, metric, mode), metric, mode))
    with replacing(output) as file:
        file.write(page.encode())
    click.echo(printable(f"wrote {len(runs)} run(s) to {output}"))
