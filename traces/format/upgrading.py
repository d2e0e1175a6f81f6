"""Bringing a line of an older format up to today's."""

import re
from typing import Any

# Format 1 recorded only the words of the first request to stop. These are the stock rules' words.
_KINDS = {
    "nan": re.compile(r".* is (nan|-?inf)", re.DOTALL),
    "signal": re.compile(r"received SIG\w+"),
    "pruned": re.compile(r"pruned by Optuna .*", re.DOTALL),
    "limit": re.compile(
        r"reached \S+ (steps|episodes|iterations|seconds)|.* is \S+, at (least|most) \S+"
        r"|.* has not improved in \d+ result\(s\)"
    ),
}


def upgrade(line: dict[str, Any], version: int) -> None:
    """Give a line that was written in format `version` the fields that today's has."""
    event, data = line["event"], line["data"]
    if version < 2 and event == "algorithm_end":
        stops = [_stop(str(data.get("reason") or ""))] if data.get("status") == "stopped" else []
        data.setdefault("stops", stops)  # a file whose start was cut off has no version
    elif version < 2 and event == "episodes_ended":
        data.setdefault("custom", {})


def _stop(reason: str) -> dict[str, Any]:
    kind = next((kind for kind, words in _KINDS.items() if words.fullmatch(reason)), "user")
    return {"kind": kind, "reason": reason, "undone": False}
