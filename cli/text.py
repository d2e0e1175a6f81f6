"""Summaries, lines and plain data as text that is safe in a terminal."""

import json
import math
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import groupby
from typing import Any

from rlbus.traces.format.encoding import decoded_data, is_branch
from rlbus.traces.format.reading import Line
from rlbus.utils.text import number, printable
from rlbus.utils.trees import leaves_with_paths

NAMELESS = "(no name)"
_BARS = "▁▂▃▄▅▆▇█"
_LISTED = 5


def duration(seconds: float) -> str:
    """
    >>> duration(2.5), duration(3725)
    ('2.5 s', '1:02:05')
    """
    if seconds < 60:
        return f"{seconds:.3g} s"
    minutes, whole = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{whole:02}"


def date(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(unix_time).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def sparkline(values: list[float]) -> str:
    """
    >>> sparkline([0, 1, math.nan, 7])
    '▁▂?█'
    """
    halves = [value / 2 for value in values]  # so that their range cannot overflow
    finite = list(filter(math.isfinite, halves)) or [0.0]
    low, span = min(finite), max(finite) - min(finite) or 1
    return "".join(_BARS[round((v - low) / span * 7)] if math.isfinite(v) else "?" for v in halves)


def summary_rows(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield labels and texts, not yet `printable`."""
    if summary["status"] == "unfinished":
        yield "ended", "never: it was killed, or is still running"
    else:
        yield "ended", ": ".join(filter(None, (summary["status"], summary["reason"])))
    yield "duration", f"{duration(summary['duration_s'])}, from {date(summary['started'])}"
    progress = "{steps:,} steps, {episodes:,} episodes, {iterations:,} iterations"
    yield "progress", progress.format_map(summary)
    if aborted := summary["aborted_episodes"]:
        yield "aborted", f"{aborted:,} episodes were reset or closed midway, and have no return"
    if rate := summary["steps_per_second"]:
        yield "rate", f"{number(rate)} steps/s"
    if returns := summary["returns"]:
        yield "return", f"first {number(returns['first'])}, {_best_and_last(returns)}"
        recent = f"mean of the last {summary['recent_episodes']:,}"
        yield "", f"{sparkline(returns['trend'])}  {recent}: {number(returns['recent_mean'])}"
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
    last = "{count:,}; the last at step {last_step:,}: {last_path}"
    saved = summary["checkpoints"]
    yield "checkpoints", last.format_map(saved).removesuffix(": ") if saved else "none"
    yield from _listed("resumes", [resume_text(resume) for resume in summary["resumes"]])
    if summary["undone_steps"]:
        yield "", f"{summary['undone_steps']:,} steps were undone, and count only in time and rate"
    yield from _labelled("config", map(change_text, summary["config_changes"]))
    failure = "{handler} on {event}, {count:,}x from step {first_step:,}: {error}"
    yield from _listed(
        "failures", [*map(failure.format_map, summary["handler_failures"])] or ["none"]
    )
    yield from _labelled("errors", _error_lines(summary["errors"]))
    yield from _labelled("non-finite", [*_non_finite_lines(summary["non_finite"])] or ["none"])
    yield "time", _times(summary["time_s"], summary["duration_s"])


def resume_text(resume: dict[str, Any]) -> str:
    text = f"from step {resume['step']:,}"
    if resume["after"] is None:
        return f"{text}; the earlier part is not in this trace"
    return f"{text}; it was {resume['after']} at step {resume['after_step']:,}"


def error_text(error: dict[str, Any]) -> str:
    """Describe an entry of a summary's `errors`, without its traceback."""
    when = f"{error['count']:,}x from step" if error["count"] > 1 else "at step"
    text = f"{error['type']}: {error['message']}".removesuffix(": ")
    text += f"; {when} {error['step']:,}"
    if error["handlers"]:
        text += f", in {', '.join(error['handlers'])}"
    if error["fatal"]:
        text += "; it ended the run" + ", which was resumed" * error["resumed"]
    return text


def non_finite_text(entry: dict[str, Any]) -> str:
    """Describe an entry of a summary's `non_finite`."""
    source = "" if entry["source"] == "train" else f" of {entry['source']}"
    return (
        f"{entry['key']} = {entry['value']} in {entry['event']}{source} at step {entry['step']:,}"
    )


def change_text(change: dict[str, Any]) -> str:
    """Describe an entry of a summary's `config_changes`."""
    before, after = (
        setting_text(change[side]) if side in change else "(not set)"
        for side in ("before", "after")
    )
    return f"{change['key']} changed from {before} to {after} at step {change['step']:,}"


def setting_text(value: Any) -> str:
    """Write a config's value in full.

    >>> setting_text([0.5, None]), setting_text(-math.inf), setting_text("relu")
    ('[0.5, null]', '-inf', 'relu')
    """
    if isinstance(value, str | float):
        return str(value)
    return json.dumps(value, ensure_ascii=False)


def _error_lines(errors: list[dict[str, Any]]) -> Iterator[str]:
    for error in errors:
        yield error_text(error)
        yield from (f"  {line}" for line in error["traceback"].split("\n") if line)


def _non_finite_lines(entries: list[dict[str, Any]]) -> Iterator[str]:
    """One NaN soon spreads to every key, so those that turned together share a line."""
    for _, group in groupby(entries, lambda entry: non_finite_text({**entry, "key": ""})):
        together = list(group)
        yield non_finite_text({**together[0], "key": ", ".join(one["key"] for one in together)})


def _best_and_last(figures: dict[str, Any]) -> str:
    last = f"last {number(figures['last'])}"
    if figures["best"] is None:
        return last
    return f"best {number(figures['best'])} (step {figures['best_step']:,}), {last}"


def _labelled(label: str, texts: Iterable[str]) -> Iterator[tuple[str, str]]:
    return (("" if place else label, text) for place, text in enumerate(texts))


def _listed(label: str, texts: list[str]) -> Iterator[tuple[str, str]]:
    yield from _labelled(label, texts[:_LISTED])
    if len(texts) > _LISTED:
        yield "", f"and {len(texts) - _LISTED:,} more"


def _times(times: dict[str, float | None], total: float) -> str:
    known = {phase: seconds for phase, seconds in times.items() if seconds is not None}
    if len(known) == 1 or not total:
        return "no sampling, learning or evaluation was timed"
    return ", ".join(f"{phase} {duration(s)} ({s / total:.0%})" for phase, s in known.items())


def timeline_row(line: Line) -> tuple[str, str, str]:
    """Return when and where a line's event happened, its name, and what it holds."""
    data = dict(decoded_data(line))
    if line["event"].startswith("episode_"):
        data.pop("env", None)  # the same on every line
    episode = data.pop("episode") if isinstance(data.get("episode"), dict) else None
    if episode is not None:
        shown: tuple[str, ...] = ("agent_id",)
        if line["event"] not in ("episode_created", "episode_start"):
            shown += ("return", "length", "custom_data")
        data = {**{key: episode[key] for key in shown if key in episode}, **data}
    for field in ("result", "metrics", "evaluation_metrics"):
        if isinstance(data.get(field), dict) and len(data) == 1:
            data = data[field]
    for field, part in (("error", "{type}: {message}"), ("failed_event", "{event}")):
        if isinstance(data.get(field), dict):
            try:
                data = {**data, field: part.format_map(data[field])}
            except KeyError:  # a user's field of that name
                continue
    leaves = leaves_with_paths(data, is_branch)
    pairs = (f"{'/'.join(path)}={_value(leaf)}" for path, leaf in leaves if leaf is not None)
    where = line["source"] if line["runner"] is None else f"{line['source']}/{line['runner']}"
    clock = f"{datetime.fromtimestamp(line['time']):%H:%M:%S.%f}"[:-3]
    place = f"{clock} {line['step']:>10,}  {printable(where):<7}"
    return place, printable(line["event"]), printable(" ".join(pairs))


def _value(value: Any) -> str:
    if isinstance(value, dict) and not is_branch(value):
        return f"{value['dtype']}{value['shape']}".replace(" ", "")
    if isinstance(value, list):
        more = f", … {len(value)} in all" if len(value) > 8 else ""
        return f"[{', '.join(map(_value, value[:8]))}{more}]"
    return number(value).replace(",", "") if isinstance(value, float) else str(value)
