"""What a trace line says about an event."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple, cast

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


class Layout(NamedTuple):
    """An event class's name in traces, and its fields by how they are written."""

    name: str
    plain: tuple[str, ...]
    optional: tuple[str, ...]  # left out when None
    framework: tuple[str, ...]  # likewise, and otherwise only the type is named


def _layout(cls: type[Event]) -> Layout:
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
    return Layout(event_name(cls), plain, optional, framework)


# The cast is for mypy, which takes an event class to be unhashable.
layout_of = cast(Callable[[type[Event]], Layout], functools.lru_cache(maxsize=512)(_layout))


Stamp = tuple[Any, ...]
"""All of a line but its `data`, as `line_of` takes it: quicker to make than the dict."""


class Lines:
    """Makes the lines of one bus's events, numbered in turn. Their values are not yet encoded."""

    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self._run: str | None = None
        self._seq = -1
        self._restored = bus.clock._restored

    def line(self, event: Event) -> dict[str, Any]:
        return line_of(self.stamp(event), data_of(event))

    def stamp(self, event: Event) -> Stamp:
        """Number the event, and note the time and the clock."""
        bus, clock, restored = self.bus, self.bus.clock, None
        if bus.run_name is not None:
            self._run = bus.run_name
        elif isinstance(event, AlgorithmInit):
            self._run = str(event.name)
        # Not every restore emits an event, and a jump of the clock must not pass for training.
        if clock._restored is not self._restored:
            self._restored = restored = clock._restored
        self._seq += 1
        return (
            type(event),
            time.time(),
            self._seq,
            self._run,
            event.source,
            event.runner,
            clock.steps,
            clock.episodes,
            clock.iterations,
            clock.seconds,
            clock.agent_steps,
            restored,
        )


def line_of(stamp: Stamp, data: dict[str, Any]) -> dict[str, Any]:
    cls, now, seq, run, source, runner, steps, episodes, iterations, seconds, rows, restored = stamp
    line = {
        "event": layout_of(cls).name,
        "time": now,
        "seq": seq,
        "run": run,
        "source": source,
        "runner": runner,
        "step": steps,
        "episodes": episodes,
        "iteration": iterations,
        "seconds": seconds,
    }
    if rows != steps:
        line["agent_steps"] = rows
    if restored is not None:
        line["restored"] = [restored["steps"], restored["episodes"], restored["iterations"]]
    line["data"] = data
    return line


def data_of(event: Event) -> dict[str, Any]:
    """Return the event's own fields. Their values are neither copied nor encoded."""
    layout = layout_of(type(event))
    data = {}
    for name in layout.optional:
        if (value := getattr(event, name, None)) is not None:
            if name == "episode":
                value = _summary(value)
            elif isinstance(value, Event):
                value = {"event": layout_of(type(value)).name, "data": data_of(value)}
            data[name] = value
    for name in layout.plain:
        data[name] = getattr(event, name, None)
    for name in layout.framework:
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
