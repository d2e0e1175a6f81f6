"""`rlbus rollouts`."""

import heapq
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from rlbus.cli import shared
from rlbus.cli.conversation import as_text, facts_of, has_return, turns_of
from rlbus.traces.transcripts.cutting import cut_text
from rlbus.traces.transcripts.finding import find_transcripts
from rlbus.traces.transcripts.format import Record, spelt
from rlbus.utils.text import printable

_COUNT = click.IntRange(1, 10**9)


@click.command(
    epilog=shared.examples(
        "rollouts runs/grpo --best 3 --worst 3",
        "rollouts runs/grpo --task 17",
        "rollouts runs/grpo/rollouts.jsonl --failed --json",
    )
)
@click.argument("path", type=shared.PATH)
@click.option("--task", metavar="T", help="Only this task, or else those that contain this text.")
@click.option("--best", metavar="N", type=_COUNT, help="Only the N with the highest returns.")
@click.option("--worst", metavar="N", type=_COUNT, help="Only the N with the lowest returns.")
@click.option("--failed", is_flag=True, help="Only those that an exception ended.")
@click.option("--source", metavar="S", default="train", help="Another source, such as eval.")
@shared.json_option
@shared.skip_bad_option
def rollouts(
    path: Path,
    task: str | None,
    best: int | None,
    worst: int | None,
    failed: bool,
    source: str,
    as_json: bool,
    skip_bad: bool,
) -> None:
    """Print the rollouts in transcripts, or a trace's or folder's."""
    if failed and (best or worst):
        raise click.UsageError("a failed rollout has no return, so it is neither best nor worst")
    readers = find_transcripts(path, skip_bad=skip_bad)

    def read() -> Iterator[Record]:
        return (one for reader in readers for one in reader.rollouts(source))

    chosen = read() if task is None else _of_task(read, task)
    if failed:
        chosen = (one for one in chosen if one["reason"] is not None)
    if best or worst:
        chosen = _extremes(chosen, best or 0, worst or 0)
    if not (_echo_json if as_json else _echo_text)(chosen):
        shared.say(f"warning: no rollout of the source {source!r} matches")


def _of_task(read: Callable[[], Iterator[Record]], task: str) -> Iterator[Record]:
    """A task may be a whole prompt, which nobody types. But 1 must not find 10."""
    has_exact = False
    for one in read():
        if as_text(one["task"]) == task:
            has_exact = True
            yield one
    if not has_exact:
        yield from (one for one in read() if _is_text_with(one["task"], task))


def _is_text_with(task: Any, part: str) -> bool:
    return isinstance(task, str) and part in task


def _extremes(rollouts: Iterable[Record], best: int, worst: int) -> Iterator[Record]:
    """Yield the best and then the worst, each once. Of equals, the first come first."""
    heaps: tuple[list[tuple[float, int, Record]], ...] = [], []
    for place, one in enumerate(rollouts):
        if has_return(one):
            for heap, sign, size in zip(heaps, (1, -1), (best, worst), strict=True):
                push = heapq.heappush if len(heap) < size else heapq.heappushpop
                push(heap, (sign * one["return"], -place, one))
    found = {place: one for heap in heaps for _, place, one in sorted(heap, reverse=True)}
    yield from found.values()


def _echo_text(rollouts: Iterable[Record]) -> int:
    """A model's lines are all indented, so none can pass for a heading."""
    count = 0
    for count, one in enumerate(rollouts, 1):
        task = [] if one["task"] is None else [f"task {cut_text(as_text(one['task']), 80)}"]
        heading = printable(", ".join([*task, *facts_of(one)]))
        lines = [""] * (count > 1) + [click.style(heading, bold=True)]
        for role, text in turns_of(one):
            lines.append(click.style(f"  {printable(role)}:", fg="cyan"))
            lines += [f"    {printable(line.expandtabs())}".rstrip() for line in text.split("\n")]
        click.echo("\n".join(lines))
    return count


def _echo_json(rollouts: Iterable[Record]) -> int:
    """One array, a rollout on each line, with nothing but ASCII for a terminal to obey."""
    count = 0
    for count, one in enumerate(rollouts, 1):
        scores = {name: spelt(score) for name, score in one["scores"].items()}
        text = json.dumps(one | {"return": spelt(one["return"]), "scores": scores})
        click.echo(("[\n" if count == 1 else ",\n") + text, nl=False)
    click.echo("\n]" if count else "[]")
    return count
