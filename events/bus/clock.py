"""The run's counters, and the filter that fires as they advance."""

import math
import operator
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from attrs import asdict, frozen
from numpy import count_nonzero

from rlbus.events.types.base import Event
from rlbus.events.types.step import EnvStep

_COUNTS = ("steps", "agent_steps", "episodes", "iterations")


def _checked_count(name: str, value: Any) -> int:
    count = operator.index(value)
    if count < 0:
        raise ValueError(f"the clock's {name} cannot be negative, found {count}")
    return count


class Clock:
    """Counts the transitions, ended episodes and results of the `"train"` source.

    A multi-agent environment counts its own steps and games; `agent_steps` counts every row.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.agent_steps = 0
        self.episodes = 0
        self.iterations = 0
        self._lock = threading.Lock()
        self._zero = time.monotonic()
        self._held_seconds: float | None = None
        self._restored: dict[str, float] | None = None

    @property
    def seconds(self) -> float:
        """Time since the bus was made, plus that of the runs which it resumes."""
        held = self._held_seconds
        return time.monotonic() - self._zero if held is None else held

    @property
    def restored(self) -> dict[str, float] | None:
        """The counts that were last loaded, in a new dict for each load, or `None`."""
        return self._restored

    def advance(self, steps: int = 0, episodes: int = 0, *, agent_steps: int | None = None) -> None:
        """Count work for which no `EnvStep` is emitted. `agent_steps` defaults to `steps`."""
        steps = _checked_count("steps", steps)
        episodes = _checked_count("episodes", episodes)
        agent_steps = steps if agent_steps is None else _checked_count("agent_steps", agent_steps)
        with self._lock:
            self.steps += steps
            self.episodes += episodes
            self.agent_steps += agent_steps

    def hold(self, seconds: float | None) -> None:
        """Hold `seconds` at a recorded value, as a replay does. `None` lets time run on from it."""
        if seconds is None:
            self._zero = time.monotonic() - self.seconds
        self._held_seconds = seconds

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            return {name: getattr(self, name) for name in (*_COUNTS, "seconds")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        counts = {name: _checked_count(name, state[name]) for name in _COUNTS}
        seconds = float(state["seconds"])
        with self._lock:
            vars(self).update(counts)
            self._zero = time.monotonic() - seconds
            self._held_seconds = None
            self._restored = {**counts, "seconds": seconds}

    def __repr__(self) -> str:
        return f"Clock({', '.join(f'{name}={getattr(self, name)}' for name in _COUNTS)})"

    def _tick_step(self, event: EnvStep) -> None:
        if event.runner is not None:  # whoever relays it advances the clock
            return
        first = event.first.tobytes()
        steps = rows = first.count(0) if 1 in first else len(first)
        ended = 0
        if event.agent_ids is not None:
            steps, ended = event.env_steps or 0, int(bool(event.game_over))
        elif 1 in event.terminated.tobytes() or 1 in event.truncated.tobytes():
            ended = int(count_nonzero((event.terminated | event.truncated) > event.first))
        with self._lock:
            self.steps += steps
            self.agent_steps += rows
            self.episodes += ended

    def _tick_result(self, event: Event) -> None:
        if event.runner is None:
            with self._lock:
                self.iterations += 1


@frozen(kw_only=True)
class Every:
    """Lets an event pass once whenever the clock has crossed another multiple. Give one unit.

    >>> clock = Clock()
    >>> due = Every(steps=100).gate(clock)
    >>> clock.advance(steps=250)
    >>> due(), due()
    (True, False)
    """

    steps: int | None = None
    episodes: int | None = None
    iterations: int | None = None
    seconds: float | None = None

    def __attrs_post_init__(self) -> None:
        given = self._given()
        if len(given) != 1:
            raise ValueError(
                f"Every takes one of steps, episodes, iterations and seconds, found {len(given)}"
            )
        for unit, period in given.items():
            if isinstance(period, bool) or not 0 < period < math.inf:
                raise ValueError(f"Every({unit}=...) must be a positive number, found {period!r}")

    def _given(self) -> dict[str, Any]:
        return {unit: period for unit, period in asdict(self).items() if period is not None}

    def gate(self, clock: Clock) -> Callable[[], bool]:
        """Return a function that tells whether a multiple was crossed since it last said so."""
        ((unit, period),) = self._given().items()
        last = getattr(clock, unit) // period
        restored = clock._restored
        lock = threading.Lock()

        def due() -> bool:
            nonlocal last, restored
            with lock:
                if clock._restored is not None and clock._restored is not restored:
                    restored = clock._restored  # a restore is a jump, not progress
                    last = restored[unit] // period
                before, last = last, getattr(clock, unit) // period
                return bool(last > before)

        return due

    def __repr__(self) -> str:
        ((unit, period),) = self._given().items()
        return f"Every({unit}={period})"
