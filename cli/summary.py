"""`rlbus summary`, whose rows the report shows too."""

from collections.abc import Iterable, Iterator
from typing import Any

import click

from rlbus.cli import shared
from rlbus.cli.problems import Problem, aborted_text, ending_text, problems_of
from rlbus.cli.text import NAMELESS, date, duration, setting_text, sparkline
from rlbus.traces.analysis.summary import result_figures, summarise
from rlbus.utils.text import number, printable

_LISTED = 5
_KEY_WIDTH = 48  # a longer key pushes its own row aside, and not the whole table

Summary = dict[str, Any]
Rows = Iterator[tuple[str, str]]


@click.command(epilog=shared.examples("summary runs/ppo.jsonl", "summary runs --json"))
@shared.traces_argument
@shared.json_option
@shared.skip_bad_option
def summary(traces: tuple[str, ...], as_json: bool, skip_bad: bool) -> None:
    """Tell what happened in each run."""
    summaries = [
        {"file": run.trace, "index": run.index, **summarise(run), "results": result_figures(run)}
        for run in shared.runs_of(traces, skip_bad, results=True)
    ]
    if as_json:
        shared.echo_json(summaries)
        return
    for position, one in enumerate(summaries):
        name = click.style(printable(one["run"] or NAMELESS), bold=True)
        click.echo("\n" * bool(position) + f"{name}  {printable(one['file'])}, run {one['index']}")
        for label, text in (*summary_rows(one), *_labelled("results", _table(one["results"]))):
            click.echo(f"  {click.style(f'{label:<13}', dim=True)}  {printable(text)}")


def summary_rows(summary: Summary) -> Rows:
    """Yield labels and texts, not yet `printable`."""
    yield "ended", ending_text(summary)
    yield "duration", f"{duration(summary['duration_s'])}, from {date(summary['started'])}"
    yield from _launch_rows(summary["provenance"] or {})
    progress = "{steps:,} steps, {episodes:,} episodes, {iterations:,} iterations"
    yield "progress", progress.format_map(summary)
    if summary["aborted_episodes"]:
        yield "aborted", aborted_text(summary)
    if rate := summary["steps_per_second"]:
        yield "rate", f"{number(rate)} steps/s"
    yield from _return_rows(summary)
    last = "{count:,}; the last at step {last_step:,}: {last_path}"
    saved = summary["checkpoints"]
    yield "checkpoints", last.format_map(saved).removesuffix(": ") if saved else "none"
    yield from _listed("resumes", [resume_text(resume) for resume in summary["resumes"]])
    if summary["undone_steps"]:
        yield "", f"{summary['undone_steps']:,} steps were undone, and count only in time and rate"
    yield from _labelled("config", map(change_text, summary["config_changes"]))
    yield from _problem_rows(summary)
    yield "time", _times(summary["time_s"], summary["duration_s"])


def resume_text(resume: dict[str, Any]) -> str:
    text = f"from step {resume['step']:,}"
    if resume["after"] is None:
        return f"{text}; the earlier part is not in this trace"
    verb = "had" if resume["after"] in ("failed", "completed") else "was"
    return f"{text}; it {verb} {resume['after']} at step {resume['after_step']:,}"


def change_text(change: dict[str, Any]) -> str:
    """Describe an entry of a summary's `config_changes`."""
    before, after = (
        setting_text(change[side]) if side in change else "(not set)"
        for side in ("before", "after")
    )
    return f"{change['key']} changed from {before} to {after} at step {change['step']:,}"


def _launch_rows(launch: dict[str, Any]) -> Rows:
    if launch.get("command"):
        yield "command", str(launch["command"])
    changed = " with changed files" * bool(launch.get("dirty"))
    parts = {
        "commit": "commit {:.12}" + changed,
        "python": "Python {}",
        "slurm_job_id": "Slurm job {}",
    }
    if known := [part.format(str(launch[key])) for key, part in parts.items() if launch.get(key)]:
        yield "launch", ", ".join(known)


def _return_rows(summary: Summary) -> Rows:
    if returns := summary["returns"]:
        yield "return", f"first {number(returns['first'])}, {_best_and_last(returns)}"
        mean = "no mean, since resets keep cutting the long episodes short"
        if returns["recent_mean"] is not None:
            mean = (
                f"mean of the last {summary['recent_episodes']:,}: {number(returns['recent_mean'])}"
            )
        yield "", f"{sparkline(returns['trend'])}  {mean}"
    else:
        yield "return", "no training episode is recorded"
    if not (evaluations := summary["evaluations"]):
        yield "evaluations", "none"
    elif evaluations["best"] is None:
        yield "evaluations", f"{evaluations['count']:,}"
    else:
        yield "evaluations", f"{evaluations['count']:,}; mean return {_best_and_last(evaluations)}"
    sources = [
        f"{source}: {played['episodes']:,} episodes, mean return {number(played['mean_return'])}"
        for source, played in summary["other_sources"].items()
    ]
    yield from _listed("other sources", sources)


def _problem_rows(summary: Summary) -> Rows:
    def of(kind: str) -> list[Problem]:
        return [problem for problem in problems if problem.kind == kind]

    problems = problems_of(summary)
    failure = "{handler} on {event}, {count:,}x from step {first_step:,}: {error}"
    failures = [failure.format_map(one) for one in summary["handler_failures"]]
    yield from _listed("signals", [problem.text for problem in of("interruption")])
    if stalls := of("stall"):  # the stacks of the last say where it hangs now
        earlier = [f"{len(stalls) - 1:,} earlier, from step {stalls[0].steps[0]:,}"]
        yield from _labelled("stalls", _with_detail(stalls[-1]) + earlier * (len(stalls) > 1))
    yield from _listed("failures", failures or ["none"])
    yield from _labelled("errors", (line for one in of("error") for line in _with_detail(one)))
    yield from _labelled("non-finite", [problem.text for problem in of("nan")] or ["none"])
    yield from _labelled("damage", (problem.text for problem in of("damage")))


def _with_detail(problem: Problem) -> list[str]:
    return [problem.text, *(f"  {line}" for line in problem.detail.split("\n") if line)]


def _table(results: dict[str, dict[str, Any]]) -> list[str]:
    def extreme(figures: dict[str, Any], name: str) -> str:
        value = figures[name]
        return "-" if value is None else f"{number(value)} ({figures[f'{name}_step']:,})"

    rows = [["", "first", "last", "lowest (step)", "highest (step)"]] if results else []
    for key, one in results.items():
        ends = number(one["first"]), number(one["last"])
        rows.append([printable(key), *ends, extreme(one, "min"), extreme(one, "max")])
    widths = [min(max(map(len, column)), _KEY_WIDTH) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _best_and_last(figures: dict[str, Any]) -> str:
    last = f"last {number(figures['last'])}"
    if figures["best"] is None:
        return last
    return f"best {number(figures['best'])} (step {figures['best_step']:,}), {last}"


def _labelled(label: str, texts: Iterable[str]) -> Rows:
    return (("" if place else label, text) for place, text in enumerate(texts))


def _listed(label: str, texts: list[str]) -> Rows:
    yield from _labelled(label, texts[:_LISTED])
    if len(texts) > _LISTED:
        yield "", f"and {len(texts) - _LISTED:,} more"


def _times(times: dict[str, float | None], total: float) -> str:
    known = {phase: seconds for phase, seconds in times.items() if seconds is not None}
    if len(known) == 1 or not total:
        return "no sampling, learning or evaluation was timed"
    return ", ".join(f"{phase} {duration(s)} ({s / total:.0%})" for phase, s in known.items())
