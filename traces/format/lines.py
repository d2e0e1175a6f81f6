"""What a trace line says about an event."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import orjson

from rlbus.events import AlgorithmEnd, AlgorithmInit, Bus, EpisodesEnded, Event, Stop, event_name
from rlbus.traces.format import batches
from rlbus.traces.format.configs import by_value
from rlbus.traces.format.encoding import MAX_LINE_BYTES, encode, type_name
from rlbus.traces.format.hiding import Secrets

FORMAT = 2
"""The version of the line format."""

COLUMNS = {"slots": int, "returns": float, "lengths": int, "terminated": bool, "truncated": bool}
"""The arrays of a batch of ended episodes."""

_FRAMEWORK = frozenset(
    {
        "algorithm",
        "env",
        "env_context",
        "env_runner",
        "env_runner_group",
        "metrics_logger",
        "offline_eval_runner_group",
        "original_batches",
        "policies",
        "policy",
        "rl_module",
        "samples",
        "sub_environment",
        "worker",
        "worker_set",
    }
)
_OPTIONAL = frozenset(
    {
        "closing",
        "episode",
        "failed_event",
        "game_length",
        "game_return",
        "repeated",
        "video",
    }
)
_UNWRITTEN = frozenset({"source", "runner", "events"})
_MAX_STOPS = 8  # a longer list may be shortened to fit its line, and readers need each kind
_OF_AN_EPISODE = frozenset({"episode", "env_index", "env", "more", "tick"})


class Fields(NamedTuple):
    """An event class's fields, by how they are written."""

    plain: tuple[str, ...]
    optional: tuple[str, ...]  # left out when None
    framework: tuple[str, ...]  # likewise, and otherwise only the type is named


def _fields_of(cls: type) -> Fields:
    # A user's own field may be called `policy` or `episode` and hold plain data.
    ours = {
        field.name
        for base in cls.__mro__
        if base.__module__.startswith("rlbus.events.")
        for field in attrs.fields(base)
    }
    names = [f.name for f in attrs.fields(cls) if f.name not in ours & _UNWRITTEN]
    optional = tuple(name for name in names if name in ours & _OPTIONAL)
    framework = tuple(name for name in names if name in ours & _FRAMEWORK)
    plain = tuple(name for name in names if name not in optional + framework)
    return Fields(plain, optional, framework)


fields_of: Callable[[type], Fields] = functools.lru_cache(maxsize=512)(_fields_of)

Stamp = dict[str, Any]
"""All of a line but its `data`."""

Identity = tuple[str, str | None]
"""A run's id, and what it was restored from: a `"checkpoint"`, a bare `"clock"`, or nothing."""


class Lines:
    """Makes the lines of one bus's events, numbered in turn, and encodes them without secrets."""

    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self._run: str | None = None
        self._seq = -1
        self._restored = bus.clock.restored
        self._secrets = Secrets()

    def of(self, event: Event) -> list[dict[str, Any]]:
        """Return an event's line. A batch of episodes may take several, or none."""
        if isinstance(event, EpisodesEnded):
            return [self.stamp(event) | fields for fields in batches.split(event, COLUMNS)]
        return [line_of(self.stamp(event), data_of(event))]

    def of_each(self, batch: EpisodesEnded) -> list[dict[str, Any]]:
        """Return a line for each episode of a batch."""
        ends = batch.singly()
        return [
            line_of(self.stamp(end), data_of(end) | batches.ties(batch, end is ends[-1]))
            for end in ends
        ]

    def encode(self, line: dict[str, Any]) -> bytes:
        """Return a line as it is written."""
        try:
            is_plain = _is_plain(line["data"])
            raw = orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE) if is_plain else b""
        except orjson.JSONEncodeError:
            raw = b""
        if not 0 < len(raw) <= MAX_LINE_BYTES:
            raw = encode(line)
        if self._secrets.may_be_in(line["event"], raw):
            self._secrets.hide_in(line := orjson.loads(raw))
            return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)
        return raw

    def identity(self) -> Identity:
        bus = self.bus
        if bus.resumed:
            return bus.run_id, "checkpoint"
        return bus.run_id, None if self._restored is None else "clock"

    def stamp(self, event: Event) -> Stamp:
        """Number the event, and note the time and the clock."""
        bus, clock = self.bus, self.bus.clock
        if bus.run_name is not None:
            self._run = bus.run_name
        elif isinstance(event, AlgorithmInit):
            self._run = str(event.name)
        self._seq += 1
        stamp: Stamp = {
            "event": event_name(type(event)),
            "time": time.time(),
            "seq": self._seq,
            "run": self._run,
            "source": event.source,
            "runner": event.runner,
            "step": clock.steps,
            "episodes": clock.episodes,
            "iteration": clock.iterations,
            "seconds": clock.seconds,
        }
        if clock.agent_steps != clock.steps:
            stamp["agent_steps"] = clock.agent_steps
        # Not every restore emits an event, and a jump of the clock must not pass for training.
        if (restored := clock.restored) is not None and restored is not self._restored:
            self._restored = restored
            stamp["restored"] = [restored["steps"], restored["episodes"], restored["iterations"]]
        return stamp


def line_of(stamp: Stamp, data: dict[str, Any]) -> dict[str, Any]:
    return {**stamp, "data": data}


def data_of(event: Event) -> dict[str, Any]:
    """Return the event's own fields. Their values are neither copied nor encoded."""
    fields = fields_of(type(event))
    data = {}
    for name in fields.optional:
        if (value := getattr(event, name, None)) is not None:
            if name == "episode":
                value = _summary(value)
            elif isinstance(value, Event):
                value = {"event": event_name(type(value)), "data": data_of(value)}
            data[name] = value
    for name in fields.plain:
        data[name] = getattr(event, name, None)
    for name in fields.framework:
        if (value := getattr(event, name, None)) is not None:
            data[name] = type_name(value)
    if isinstance(event, AlgorithmInit):
        data["config"] = by_value(event.config)
    elif isinstance(event, AlgorithmEnd) and len(event.stops) > _MAX_STOPS:
        firsts: dict[tuple[str, bool], Stop] = {}
        for stop in event.stops:
            firsts.setdefault((stop.kind, stop.undone), stop)
        data["stops"] = list(firsts.values())
    return data


def _is_plain(data: Any) -> bool:
    """Tell whether orjson writes this as `encode` would. Most lines of most runs are such."""
    if type(data) is orjson.Fragment:
        return True
    episode = data.get("episode")
    return (
        type(episode) is dict
        and data.keys() <= _OF_AN_EPISODE
        and not episode["custom_data"]
        and "agent_id" not in episode
        and math.isfinite(episode["return"])
    )


def _summary(episode: Any) -> Any:
    try:
        summary = {
            "id": episode.id_,
            "return": episode.get_return(),
            "length": len(episode),
            "terminated": episode.is_terminated,
            "truncated": episode.is_truncated,
            "duration_s": episode.get_duration_s(),
            "custom_data": episode.custom_data,
        }
    except Exception:  # a framework's own kind of episode
        return type_name(episode)
    if getattr(episode, "agent_id", None) is not None:
        for name in ("agent_id", "policy_id", "env_episode_id"):
            summary[name] = getattr(episode, name, None)
    return summary
