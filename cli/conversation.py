"""A rollout in words, for the terminal and the report."""

import json
import math
from collections.abc import Iterator
from typing import Any

from rlbus.traces.transcripts.format import Record
from rlbus.utils.text import number


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def has_return(rollout: Record) -> bool:
    return rollout["return"] is not None and not math.isnan(rollout["return"])


def facts_of(rollout: Record) -> Iterator[str]:
    """Yield when it ended, how, and with what scores."""
    yield f"step {rollout['step']:,}"
    if rollout["group"] is not None:
        yield f"group {as_text(rollout['group']):.80}"
    yield f"{rollout['tokens']:,} token{'s' * (rollout['tokens'] != 1)}"
    if rollout["truncated"]:
        yield "truncated"
    if rollout["reason"] is not None:
        outcome = f"failed with {rollout['reason']}"
    else:
        outcome = "no score" if rollout["return"] is None else f"return {number(rollout['return'])}"
    scores = ", ".join(
        f"{name} {'none' if score is None else number(score)}"
        for name, score in rollout["scores"].items()
    )
    yield f"{outcome} ({scores})" if scores else outcome


def turns_of(rollout: Record) -> Iterator[tuple[str, str]]:
    """Yield who spoke, or else the message's number, and all that the message holds."""
    for place, message in enumerate(rollout["messages"], 1):
        if not isinstance(message, dict):
            yield f"message {place}", as_text(message)
            continue
        rest = {key: value for key, value in message.items() if value is not None}
        role, content = rest.pop("role", f"message {place}"), rest.pop("content", [])
        parts = list(map(_part_text, content if isinstance(content, list) else [content]))
        parts += [f"{key}: {as_text(value)}" for key, value in rest.items()]
        yield as_text(role), "\n".join(parts)
    if rollout["error"]:
        yield "error", rollout["error"]


def _part_text(part: Any) -> str:
    is_text = isinstance(part, dict) and part.keys() == {"type", "text"}
    return as_text(part["text"] if is_text else part)
