"""`rlbus status`, `stop` and `save`."""

from pathlib import Path

import click

from rlbus.cli import shared
from rlbus.cli.text import NAMELESS, duration
from rlbus.traces.live import ALIVE, Request, Status, StatusFile, statuses
from rlbus.utils.text import as_utf8, printable

_COLOURS = {"running": "green", "stalled": "yellow", "dead": "red", "failed": "red"}
_EXISTING = click.Path(exists=True, path_type=Path)


@click.command(epilog=shared.examples("status runs", "status runs/ppo --json"))
@click.argument("paths", metavar="PATH...", type=_EXISTING, nargs=-1, required=True)
@shared.json_option
def status(paths: tuple[Path, ...], as_json: bool) -> None:
    """Tell which runs are running, stalled, dead or over."""
    found = list(statuses(paths))
    if as_json:
        shared.echo_json([_entry(path, one) for path, one in found])
        return
    rows = [["path", "run", "state", "step", "idle", "host", "pid"]]
    for path, one in found:
        cells = path, one.run or NAMELESS, one.state, f"{one.step:,}", duration(one.idle_seconds)
        rows.append([printable(str(cell)) for cell in (*cells, one.host or "", one.pid or "")])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        padded[2] = click.style(padded[2], fg=_COLOURS.get(row[2]))
        padded[3:5] = row[3].rjust(widths[3]), row[4].rjust(widths[4])
        click.echo("  ".join(padded).rstrip())


@click.command(epilog=shared.examples("stop runs/ppo"))
@click.argument("path", type=_EXISTING)
def stop(path: Path) -> None:
    """Ask a live run to save and stop, at its next result."""
    _ask(path, "stop")


@click.command(epilog=shared.examples("save runs/ppo"))
@click.argument("path", type=_EXISTING)
def save(path: Path) -> None:
    """Ask a live run to save a checkpoint, at its next result."""
    _ask(path, "save")


def _entry(path: Path, one: Status) -> dict[str, object]:
    return {
        "path": as_utf8(str(path)),
        "run": one.run,
        "state": one.state,
        "step": one.step,
        "idle_seconds": round(one.idle_seconds, 1),
        "host": one.host,
        "pid": one.pid,
    }


def _ask(given: Path, request: Request) -> None:
    (path, one), *others = statuses([given])
    if others and path != given:
        raise click.ClickException(f"{given} holds {len(others) + 1} runs; name one, as {path}")
    if one.state not in ALIVE:
        how = "is dead" if one.state == "dead" else f"has ended ({one.state})"
        raise click.ClickException(f"the run in {path} {how}, so it cannot {request}")
    if one.launch is None:
        raise click.ClickException(
            f"the run in {path} takes no requests; start it with rlbus.run, or add a Heartbeat"
        )
    if request == "save" and not one.saves:
        raise click.ClickException(f"the run in {path} has no Checkpoint, so it cannot save")
    StatusFile(path).ask(one.launch, request)
    stalled = "; it is stalled, so none may come" if one.state == "stalled" else ""
    click.echo(printable(f"asked {path} to {request} at its next result{stalled}"))
