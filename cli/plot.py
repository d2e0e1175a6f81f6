"""`rlbus plot`."""

from collections.abc import Sequence
from pathlib import Path

import click

from rlbus.cli import shared
from rlbus.cli.compare import ranking_options
from rlbus.cli.ranking import Ranking
from rlbus.traces.analysis.comparisons import compare
from rlbus.traces.analysis.scores import Scoring
from rlbus.utils.files import replacing
from rlbus.utils.text import printable

MAX_TASKS = 120


@click.command(epilog=shared.examples("plot runs/sweep -o curves.pdf"))
@shared.traces_argument
@shared.output_option
@ranking_options
@shared.skip_bad_option
def plot(traces: Sequence[str], output: Path, scoring: Scoring, skip_bad: bool) -> None:
    """Draw a paper's figure, as PDF, SVG or PNG."""
    if (form := output.suffix.lower()[1:]) not in ("pdf", "svg", "png"):
        raise click.UsageError(f"-o must end in .pdf, .svg or .png, and is {output}")
    shared.check_output(output)
    from rlbus.cli import figure  # imports matplotlib

    ranking = Ranking(compare(shared.runs_of(traces, skip_bad, results=scoring.keys), scoring))
    if not ranking.groups[0].tasks:
        raise click.ClickException(" ".join((ranking.verdict(), *ranking.gaps())))
    if (count := len(ranking.comparison.tasks)) > MAX_TASKS:
        raise click.ClickException(f"a figure has up to {MAX_TASKS} tasks, and these are {count}")
    with replacing(output) as file:
        figure.save(ranking, file, form)
    for line in ranking.warnings():
        shared.say(f"warning: {line}")
    click.echo(printable(f"wrote {output}. {ranking.score_note()}"))
