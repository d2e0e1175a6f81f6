"""What a trace line says about an event."""

import functools
import time
from typing import Any, NamedTuple

import attrs

from rlbus.events import AlgorithmInit, Bus, Event, event_name
from rlbus.traces.format.encoding import type_name

FORMAT = 1
"""The version of the line format."""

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
_OPTIONAL = frozenset({"episode", "failed_event", "game_length", "game_return"})


class Fields(NamedTuple):
    """An event class's fields, by how they are written."""

    plain: tuple[str, ...]
    optional: tuple[str, ...]  # left out when None
    framework: tuple[str, ...]  # likewise, and otherwise only the type is named


@functools.lru_cache(maxsize=512)
def fields_of(cls: type) -> Fields:
    # A user's own field may be called `policy` or `episode` and hold plain data.
    ours = {
        field.name
        for base in cls.__mro__
        if base.__module__.startswith("rlbus.events.")
        for field in attrs.fields(base)
    }
    names = [f.name for f in attrs.fields(cls) if f.name not in ("source", "runner")]
    optional = tuple(name for name in names if name in ours & _OPTIONAL)
    framework = tuple(name for name in names if name in ours & _FRAMEWORK)
    plain = tuple(name for name in names if name not in optional + framework)
    return Fields(plain, optional, framework)


Stamp = dict[str, Any]
"""All of a line but its `data`."""


class Lines:
    """Makes the lines of one bus's events, numbered in turn. Their values are not yet encoded."""

    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self._run: str | None = None
        self._seq = -1
        self._restored = bus.clock.restored

    def line(self, event: Event) -> dict[str, Any]:
        return line_of(self.stamp(event), data_of(event))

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
    return data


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
