"""`rlbus import`."""

import warnings
from pathlib import Path
from typing import Any

import click

from rlbus.cli import shared
from rlbus.traces.format.reading import TraceWarning
from rlbus.traces.importing.converting import import_logs
from rlbus.traces.importing.logs import setting
from rlbus.utils.text import printable

_LISTED = 20


def _settings(context: click.Context, option: click.Parameter, pairs: list[str]) -> dict[str, Any]:
    if wrong := [pair for pair in pairs if pair.find("=") < 1]:
        raise click.BadParameter(f"expected KEY=VALUE, found {wrong[0]!r}")
    return {key: setting(value) for key, _, value in (pair.partition("=") for pair in pairs)}


def _columns(context: click.Context, option: click.Parameter, text: str | None) -> list[str]:
    names = [] if text is None else [name.strip() for name in text.split(",")]
    if names and "step" not in map(str.lower, names):
        raise click.BadParameter("one of the columns must be 'step'")
    return names


@click.command(
    "import",
    epilog=shared.examples(
        "import ~/ray_results -o runs/rllib",
        "import logs -o runs/baselines --pattern '{algo}_{task}_{seed}_{}'",
        "import curve.txt -o runs/paper --columns step,episode_return_mean --config algo=dqn",
    ),
)
@click.argument("paths", metavar="PATH...", type=shared.PATH, nargs=-1, required=True)
@click.option(
    "-o", "--output", metavar="FOLDER", type=shared.PATH, required=True, help="Where traces go."
)
@click.option("--pattern", metavar="P", help="Take config values from each run's folder's name.")
@click.option(
    "--config",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_settings,
    help="Add this to each run's config. It may be repeated.",
)
@click.option(
    "--columns", metavar="A,B,C", callback=_columns, help="Those of a table that has no header."
)
def import_command(
    paths: tuple[Path, ...],
    output: Path,
    pattern: str | None,
    config: dict[str, Any],
    columns: list[str],
) -> None:
    """Make traces of other tools' logs.

    It reads those of Stable-Baselines3 and RLlib, TensorBoard's event files, and any table with a
    column 'step'.
    """
    if output.exists() and not output.is_dir():
        raise click.ClickException(f"{output} is a file; give -o a folder")
    with warnings.catch_warnings(action="default", category=TraceWarning):  # each text once
        written = import_logs(paths, output, pattern, config, columns)
    for path, holds in [*written.items()][:_LISTED]:
        click.echo(printable(f"{path.name}: {holds}"))
    click.echo(printable(f"wrote {len(written):,} trace(s) to {output}"))
