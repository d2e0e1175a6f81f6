"""Lines, times and plain data as text that is safe in a terminal."""

import json
import math
from datetime import datetime
from typing import Any

from rlbus.traces.format.encoding import decoded_data, is_branch
from rlbus.traces.format.reading import Line
from rlbus.utils.text import number, printable
from rlbus.utils.trees import leaves_with_paths

NAMELESS = "(no name)"
_BARS = "▁▂▃▄▅▆▇█"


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


def setting_text(value: Any) -> str:
    """Write a config's value in full.

    >>> setting_text([0.5, None]), setting_text(-math.inf), setting_text("relu")
    ('[0.5, null]', '-inf', 'relu')
    """
    if isinstance(value, str | float):
        return str(value)
    return json.dumps(value, ensure_ascii=False)


def timeline_row(line: Line) -> tuple[str, str, str]:
    """Return when and where a line's event happened, its name, and what it holds."""
    data = dict(decoded_data(line))
    if line["event"].startswith("episode_"):
        data.pop("env", None)  # the same on every line
    if line["event"] == "algorithm_end":
        kinds = dict.fromkeys(str(one["kind"]) for one in data.get("stops", ()))
        data["stops"] = ",".join(kinds) or None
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
