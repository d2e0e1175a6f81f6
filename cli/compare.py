"""`rlbus compare`."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from rlbus.cli import shared
from rlbus.cli.ranking import COLUMNS, Ranking
from rlbus.traces.analysis import comparisons
from rlbus.utils.text import number, printable

_FIGURES = ("mean", "low", "high", "iqm", "p_value")


def ranking_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that say how runs are grouped and scored."""
    by = "Group by this config key alone, or by 'run' for the name. It may be repeated."
    metric = "Score a run by this result's last value. [default: its last 100 returns]"
    mode = "Whether a high or a low score is the better. [default: max]"
    for option in (
        click.option("--mode", type=click.Choice(["max", "min"]), default="max", help=mode),
        click.option("--metric", metavar="KEY", help=metric),
        click.option("--by", metavar="KEY", multiple=True, help=by),
    ):
        command = option(command)
    return command


@click.command(
    epilog=shared.examples(
        "compare runs/sweep",
        "compare runs/sweep --by learning_rate --metric evaluation/episode_return_mean",
    )
)
@shared.traces_argument
@ranking_options
@shared.json_option
@shared.skip_bad_option
def compare(
    traces: Sequence[Any],
    by: Sequence[str],
    metric: str | None,
    mode: str,
    as_json: bool,
    skip_bad: bool,
) -> None:
    """Tell which configuration is better, and how surely."""
    runs = shared.runs_of(traces, skip_bad, results=metric is not None)
    ranking = Ranking(comparisons.compare(runs, by, metric, mode), metric, mode)
    if as_json:
        shared.echo_json(
            [
                {"config": group.config, "n": len(group.scores)}
                | {name: getattr(group, name) for name in _FIGURES}
                for group in ranking.groups
            ]
        )
        for line in (*ranking.warnings(), *_left_out(ranking)):
            shared.say(f"warning: {line.strip()}")
        return
    head, *rows = _table(ranking)
    click.echo("\n".join([click.style(head, dim=True), *rows, ""]))
    click.echo(click.style(printable(ranking.verdict()), bold=True))
    for line in (*ranking.notes(), *_left_out(ranking)):
        click.echo(printable(line))


def _table(ranking: Ranking) -> list[str]:
    rows = [list(COLUMNS)]
    for label, group in zip(ranking.labels, ranking.groups, strict=True):
        rows.append([printable(label), *ranking.cells(group)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _left_out(ranking: Ranking) -> list[str]:
    lines = []
    for member, label in ranking.run_labels.items():
        if member.left_out:
            summary, score = member.summary, member.score
            reason = f": {summary['reason']}" if summary["reason"] else ""
            so_far = "" if score is None else f", scoring {number(score)}"
            lines.append(
                f"  {label} ({member.run.trace}): {member.left_out} "
                f"at step {summary['steps']:,}{so_far}{reason}"
            )
    return lines
