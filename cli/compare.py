"""`rlbus compare`, and the options that it shares with `report` and `plot`."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from rlbus.cli import shared
from rlbus.cli.formats import FORMATS, figures
from rlbus.cli.ranking import Ranking
from rlbus.traces.analysis import comparisons
from rlbus.traces.analysis.configurations import TASK_KEYS, seeds_of
from rlbus.traces.analysis.scores import SCORES, Scoring
from rlbus.traces.importing.sheets import read_ranges


def _step(context: click.Context, option: click.Parameter, text: str | None) -> int | str | None:
    if text in (None, "end"):
        return text
    try:
        step = float(str(text))
    except ValueError:
        step = math.nan
    if not (step > 0 and step.is_integer()):
        raise click.BadParameter(f"{text!r} is neither 'end' nor a step, such as 50000 or 1e6")
    return int(step)


def _ranges(context: click.Context, option: click.Parameter, path: Path | None) -> Any:
    return None if path is None else read_ranges(path)


_OPTIONS = (
    click.option(
        "--by",
        metavar="KEY",
        multiple=True,
        help="Group by this config key alone, or by 'run' for the name. It may be repeated.",
    ),
    click.option("--metric", metavar="KEY", help="Score by this result. [default: the returns]"),
    click.option(
        "--mode",
        type=click.Choice(["max", "min"]),
        default="max",
        help="Whether a high or a low score is the better. [default: max]",
    ),
    click.option(
        "--at",
        metavar="STEP|end",
        callback=_step,
        help="Where to score. [default: the last step that all runs of a task reached]",
    ),
    click.option(
        "--score",
        type=click.Choice(SCORES),
        default="final",
        help="The last 100 episodes or the last value, the best that was, or the mean of all. "
        "[default: final]",
    ),
    click.option(
        "--task",
        metavar="KEY",
        help=f"The config key that names the task. [default: {', '.join(TASK_KEYS)}]",
    ),
    click.option(
        "--normalize",
        metavar="FILE",
        type=shared.PATH,
        callback=_ranges,
        help="A table of task, low and high. [default: each task's lowest and highest score]",
    ),
)


def ranking_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that say how runs are grouped and scored. They arrive as one `scoring`."""

    @functools.wraps(command)
    def with_scoring(**options: Any) -> None:
        scoring = Scoring(**{name: options.pop(name) for name in attrs.fields_dict(Scoring)})
        command(scoring=scoring, **options)

    decorated: Callable[..., None] = with_scoring
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


@click.command(
    epilog=shared.examples(
        "compare runs/sweep",
        "compare runs/sweep --by learning_rate --metric evaluation/episode_return_mean",
        "compare runs/atari --at 1e7 --normalize human.csv --format latex",
    )
)
@shared.traces_argument
@ranking_options
@click.option("--format", "form", type=click.Choice(list(FORMATS)), help="[default: text]")
@shared.json_option
@shared.skip_bad_option
def compare(
    traces: Sequence[str], scoring: Scoring, form: str | None, as_json: bool, skip_bad: bool
) -> None:
    """Tell which configuration is better, and how surely."""
    if as_json and form:
        raise click.UsageError("give either --json or --format")
    runs = shared.runs_of(traces, skip_bad, results=scoring.keys)
    ranking = Ranking(comparisons.compare(runs, scoring))
    if as_json:
        shared.echo_json([figures(ranking, group) for group in ranking.groups])
    else:
        click.echo(FORMATS[form or "text"](ranking), nl=False)
    if as_json or form not in (None, "text"):
        ignored = ranking.comparison.ignored
        if len(ignored) > len(seeds_of(dict.fromkeys(ignored))):
            shared.say(ranking.ignored_note())
        for line in (*ranking.warnings(), *ranking.left_out()):
            shared.say(f"warning: {line}")
