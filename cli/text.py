"""Summaries, lines and plain data as text that is safe in a terminal."""

import math
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from rlbus.traces.analysis.summary import RECENT
from rlbus.traces.format.encoding import decoded_data, is_branch
from rlbus.traces.format.reading import Line
from rlbus.utils.text import number, printable
from rlbus.utils.trees import leaves_with_paths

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


def summary_rows(summary: dict[str, Any], *, charted: bool = False) -> Iterator[tuple[str, str]]:
    """Yield labels and texts, not yet `printable`. `charted` omits what a page draws."""
    if summary["status"] == "unfinished":
        yield "ended", "never: it was killed, or is still running"
    else:
        yield "ended", ": ".join(filter(None, (summary["status"], summary["reason"])))
    yield "duration", f"{duration(summary['duration_s'])}, from {date(summary['started'])}"
    progress = "{steps:,} steps, {episodes:,} episodes, {iterations:,} iterations"
    yield "progress", progress.format_map(summary)
    if rate := summary["steps_per_second"]:
        yield "rate", f"{number(rate)} steps/s"
    if returns := summary["returns"]:
        yield "return", f"first {number(returns['first'])}, {_best_and_last(returns)}"
        recent = f"mean of the last {min(returns['count'], RECENT)}"
        line = "" if charted else f"{sparkline(returns['trend'])}  "
        yield "", f"{line}{recent}: {number(returns['recent_mean'])}"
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
    failure = "{handler} on {event}, {count:,}x from step {first_step:,}: {error}"
    yield from _listed(
        "failures", [*map(failure.format_map, summary["handler_failures"])] or ["none"]
    )
    odd = summary["first_non_finite"]
    where = "{path} = {value} in {event} at step {step:,} (line {line})"
    yield "non-finite", where.format_map(odd) if odd else "none"
    if not charted:
        yield "time", _times(summary["time_s"], summary["duration_s"])


def resume_text(resume: dict[str, Any]) -> str:
    text = f"from step {resume['step']:,}"
    if resume["after"] is None:
        return f"{text}; the earlier part is not in this trace"
    return f"{text}; it was {resume['after']} at step {resume['after_step']:,}"


def _best_and_last(figures: dict[str, Any]) -> str:
    last = f"last {number(figures['last'])}"
    if figures["best"] is None:
        return last
    return f"best {number(figures['best'])} (step {figures['best_step']:,}), {last}"


def _listed(label: str, texts: list[str]) -> Iterator[tuple[str, str]]:
    for place, text in enumerate(texts[:_LISTED]):
        yield "" if place else label, text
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
