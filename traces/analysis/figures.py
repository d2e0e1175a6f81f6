"""The figures that a line holds: an episode's return, a result's numbers, a span of work."""

import re
from typing import Any

from rlbus.traces.format.encoding import decoded_data
from rlbus.traces.format.reading import Line
from rlbus.utils.trees import is_container, map_leaves

PHASES = ("sampling", "learning", "evaluating")

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=[>;,])")
_PHASE_OF = {
    "sample_start": "sampling",
    "sample_end": "sampling",
    "learn_on_batch": "learning",
    "learn_end": "learning",
    "evaluate_start": "evaluating",
    "evaluate_end": "evaluating",
    "evaluate_offline_start": "evaluating",
    "evaluate_offline_end": "evaluating",
}


def episode_return(line: Line) -> float | None:
    """Return the return of an `episode_end`: with several agents the game's, which one carries."""
    data = decoded_data(line) if "non_finite" in line else line["data"]
    episode = data.get("episode")
    if type(episode) is not dict:
        return None
    value: float | None = data.get("game_return")
    return episode["return"] if value is None and "agent_id" not in episode else value


def flat_field(line: Line, field: str) -> dict[str, Any]:
    """Return one of a line's fields, flattened, or nothing if it is not an object."""
    return flatten(decoded_data(line).get(field))


def flatten(value: Any) -> dict[str, Any]:
    """Join nested keys with `/`. A name that is taken gets a `'`.

    >>> flatten({"a": {"b": 1}, "a/b": 2})
    {'a/b': 1, "a/b'": 2}
    """
    flat: dict[str, Any] = {}
    if isinstance(value, dict):
        _add_leaves(flat, value, "")
    return flat


def _add_leaves(flat: dict[str, Any], branch: dict[Any, Any], prefix: str) -> None:
    """Parsed data has only dicts to open, and the general walker would double a reading's time."""
    for key, value in branch.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict):
            _add_leaves(flat, value, f"{name}/")
            continue
        while name in flat:
            name += "'"
        flat[name] = value


def settings_of(config: Any) -> dict[str, Any]:
    """Flatten a config. Objects' addresses are left out, or no two processes would agree."""
    config = map_leaves(
        lambda leaf: _ADDRESS.sub("", leaf) if isinstance(leaf, str) else leaf,
        config,
        branch=is_container,
    )
    return flatten(config if isinstance(config, dict) else {"config": config})


class Spans:
    """Pairs the lines that begin and end a phase, for each source and runner."""

    EVENTS = frozenset(_PHASE_OF)

    def __init__(self) -> None:
        self._open: dict[tuple[str, str, int | None], float] = {}

    def see(self, line: Line) -> tuple[str, float, float] | None:
        """Take a line of `EVENTS`, and return the phase, start and end of a span that it closes."""
        event, now = line["event"], line["time"]
        phase = _PHASE_OF[event]
        key = phase, line["source"], line["runner"]
        if event == "learn_on_batch":  # one update may take many batches
            self._open.setdefault(key, now)
        elif event.endswith("_start"):
            self._open[key] = now
        elif (start := self._open.pop(key, None)) is not None:
            return phase, start, max(start, now)
        return None
