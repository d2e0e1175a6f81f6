"""What went wrong in a run, in the same words for the terminal and the report."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from rlbus.cli.text import duration

_KEYS = 4  # that are named, of those that turned together
_ABORTED = 0.05  # the share of episodes from which their loss may bend the mean return
_UNENDED = {
    "running": "not yet: it is running",
    "stalled": "not yet: it is stalled, with no event for {idle}",
    "dead": "never: its process is dead",
    "unfinished": "never: it was killed, or is still running",
}

Entry = dict[str, Any]


class Problem(NamedTuple):
    """`steps` are those of its first and last time, and `detail` is a traceback or the like."""

    kind: str
    text: str
    steps: tuple[int, ...] = ()
    detail: str = ""
    fatal: bool = False


def ending_text(summary: Entry) -> str:
    """Say how a run ended, with each kind of stop that was asked for."""
    if summary["status"] == "unfinished":
        return _UNENDED[summary["state"]].format(idle=duration(summary["idle_seconds"] or 0))
    firsts = {stop["kind"]: stop["reason"] for stop in reversed(summary["stops"])}
    reasons = dict.fromkeys(filter(None, [summary["reason"], *reversed(firsts.values())]))
    return f"{summary['status']}: {'; '.join(reasons)}".removesuffix(": ")


def problems_of(summary: Entry) -> list[Problem]:
    """Return a summary's problems in the order of their steps, and then those that have none."""
    timed = [
        *map(_error, summary["errors"]),
        *_non_finite(summary["non_finite"]),
        *map(_stall, summary["stalls"]),
        *(_kill(kill, summary["state"]) for kill in summary["kills"]),
        *map(_interruption, summary["interruptions"]),
    ]
    return [*sorted(timed, key=lambda problem: problem.steps[0]), *_losses(summary)]


def _error(error: Entry) -> Problem:
    parts = [f"{error['type']}: {error['message']}".removesuffix(": "), _when(error)]
    if error["handlers"]:
        parts[1] += f", in {', '.join(error['handlers'])}"
    if error["last_message"] != error["message"]:
        parts.append(f"the last said: {error['last_message']}")
    text = "; ".join([*parts, *_fate(error, "it")])
    return Problem("error", text, _steps(error), error["traceback"], error["fatal"])


def _non_finite(entries: list[Entry]) -> Iterator[Problem]:
    """One NaN soon spreads to every key, so those that turned together are one problem."""
    together = defaultdict(list)
    for entry in entries:
        source = "" if entry["source"] == "train" else f" of {entry['source']}"
        story = [f"in {entry['event']}{source} {_when(entry)}", *_fate(entry, "NaN")]
        together["; ".join(story)].append(entry)
    for told, group in together.items():
        keys = [entry["key"] for entry in group]
        more = f" and {len(keys) - _KEYS:,} more keys" if len(keys) > _KEYS + 1 else ""
        values = " or ".join(dict.fromkeys(entry["value"] for entry in group))
        text = f"{', '.join(keys[:_KEYS] if more else keys)}{more} = {values} {told}"
        detail = "\n".join(keys) if more else ""
        yield Problem("nan", text, _steps(group[0]), detail, group[0]["fatal"])


def _steps(entry: Entry) -> tuple[int, ...]:
    return tuple(dict.fromkeys([entry["step"], entry["last_step"]]))


def _when(entry: Entry) -> str:
    if entry["count"] == 1:
        return f"at step {entry['step']:,}"
    if entry["step"] == entry["last_step"]:
        return f"{entry['count']:,} times at step {entry['step']:,}"
    return "{count:,} times, first at step {step:,} and last at {last_step:,}".format_map(entry)


def _fate(entry: Entry, subject: str) -> Iterator[str]:
    if entry["count"] == entry["undone"] == 1 and entry["fatal"]:
        yield f"{subject} ended the run, and a resume undid it"
        return
    if entry["undone"] == entry["count"]:
        yield f"a resume undid {'it' if entry['count'] == 1 else 'them all'}"
    elif entry["undone"]:
        which = "the one" if entry["undone"] == 1 else f"{entry['undone']:,}, the last"
        yield f"a resume undid {which} at step {entry['undone_step']:,}"
    if entry["fatal"]:
        when = f" at step {entry['fatal_step']:,}" * (entry["count"] > 1)
        yield f"{subject} ended the run{when}" + ", which was resumed" * entry["resumed"]


def _stall(stall: Entry) -> Problem:
    stacks = "\n".join(f"{name}:\n{stack.rstrip()}" for name, stack in stall["stacks"].items())
    text = f"stalled at step {stall['step']:,}: {stall['reason']}"
    return Problem("stall", text, (stall["step"],), stacks)


def _kill(kill: Entry, state: str) -> Problem:
    fate = ", and later resumed," if kill["resumed"] else ", or still running," * (state != "dead")
    return Problem("kill", f"killed{fate} at step {kill['step']:,}", (kill["step"],))


def _interruption(one: Entry) -> Problem:
    text = f"interrupted{', and later resumed,' * one['resumed']} at step {one['step']:,}"
    return Problem("interruption", ": ".join(filter(None, (text, one["reason"]))), (one["step"],))


def _losses(summary: Entry) -> Iterator[Problem]:
    """Yield what is missing from the figures."""
    aborted = summary["aborted_episodes"]
    if summary["biased_by_resets"]:
        yield Problem("aborted", f"{aborted_text(summary)}, so only the short ones are drawn")
    elif aborted and aborted >= _ABORTED * (aborted + summary["episodes"]):
        yield Problem("aborted", aborted_text(summary))
    if skipped := summary["skipped_lines"]:
        yield Problem("damage", f"{skipped:,} damaged line(s) of the trace were skipped")
    if line := summary["disordered_line"]:
        cause = "lines are repeated or two processes wrote at once, so the figures may be wrong"
        yield Problem("damage", f"from line {line:,} of the trace, {cause}")


def aborted_text(summary: Entry) -> str:
    aborted = summary["aborted_episodes"]
    total = aborted + summary["episodes"]
    return f"{aborted:,} of {total:,} episodes were aborted midway, and have no return"
