"""The run's counters, and the filter that fires as they advance."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from attrs import asdict, frozen

from rlbus import kernels
from rlbus.events.types.run import TrainResult
from rlbus.events.types.step import EnvStep
from rlbus.utils.checks import as_number, check_number
from rlbus.utils.types import State

_COUNTS = ("steps", "agent_steps", "episodes", "iterations")


def _checked_count(name: str, value: Any) -> int:
    count = as_number(value)  # a sum of flags is often a tensor
    if not isinstance(count, int):
        raise TypeError(f"the clock's {name} must be an integer, found {value!r}")
    if count < 0:
        raise ValueError(f"the clock's {name} cannot be negative, found {count}")
    return count


class Clock:
    """Counts the transitions, ended episodes and results of the `"train"` source.

    Attributes:
        steps: Transitions, summed over the slots. A multi-agent environment counts its own steps.
        agent_steps: Transitions, with one for each agent that stepped.
        episodes: Episodes that terminated or were truncated, or whole multi-agent games.
        iterations: `TrainResult` events.
        restored: The counts that were last loaded, in a new dict for each load, or `None`.
        has_environment: Whether a `"train"` environment has been on the bus, so steps may come.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.agent_steps = 0
        self.episodes = 0
        self.iterations = 0
        self._lock = threading.RLock()  # a signal handler may save a checkpoint
        self._zero = time.monotonic()
        self._held_seconds: float | None = None
        self.restored: dict[str, float] | None = None
        self.has_environment = False

    @property
    def seconds(self) -> float:
        """Time since the bus was made, plus that of the runs which it resumes."""
        held = self._held_seconds
        return time.monotonic() - self._zero if held is None else held

    def advance(self, steps: int = 0, episodes: int = 0, *, agent_steps: int | None = None) -> None:
        """Count work for which no `EnvStep` is emitted. `agent_steps` defaults to `steps`.

        Raises:
            TypeError: A count is not an integer.
            ValueError: A count is negative.
        """
        steps = _checked_count("steps", steps)
        episodes = _checked_count("episodes", episodes)
        agent_steps = steps if agent_steps is None else _checked_count("agent_steps", agent_steps)
        with self._lock:
            self.steps += steps
            self.episodes += episodes
            self.agent_steps += agent_steps

    def count_step(self, event: EnvStep) -> None:
        """Count a step. `bus.emit` does so before any handler runs."""
        rows, ended = kernels.count_transitions(event.terminated, event.truncated, event.first)
        steps = rows
        if event.agent_ids is not None:
            steps, ended = event.env_steps or 0, int(bool(event.game_over))
        with self._lock:
            self.steps += steps
            self.agent_steps += rows
            self.episodes += ended

    def count_result(self, event: TrainResult) -> None:
        """Count a result. `bus.emit` does so before any handler runs."""
        with self._lock:
            self.iterations += 1

    def require_steps(self, rule: str, *, is_late: bool = False) -> None:
        """Raise `RuntimeError` for a rule on steps or episodes, in a loop that counts neither.

        One result may come before the first step, unless the caller knows that it `is_late`.
        """
        is_counting = self.steps or self.episodes or self.has_environment
        if not is_counting and (is_late or self.iterations > 1):
            raise RuntimeError(
                f"{rule} can never fire, since the clock counts no steps; wrap the environment "
                "first, or call bus.clock.advance(steps=..., episodes=...)"
            )

    def hold(self, seconds: float | None) -> None:
        """Hold `seconds` at a recorded value, as a replay does. `None` lets time run on from it."""
        if seconds is None:
            self._zero = time.monotonic() - self.seconds
        self._held_seconds = seconds

    def state_dict(self) -> State:
        """Return the four counts and `seconds`."""
        with self._lock:
            return {name: getattr(self, name) for name in (*_COUNTS, "seconds")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Jump to what `state_dict` gave. No `Every` fires for the jump."""
        counts = {name: _checked_count(name, state[name]) for name in _COUNTS}
        seconds = float(state["seconds"])
        with self._lock:
            vars(self).update(counts)
            self._zero = time.monotonic() - seconds
            self._held_seconds = None
            self.restored = {**counts, "seconds": seconds}

    def __repr__(self) -> str:
        return f"Clock({', '.join(f'{name}={getattr(self, name)}' for name in _COUNTS)})"


@frozen(kw_only=True)
class Every:
    """Lets an event pass once whenever the clock has crossed another multiple. Give one unit.

    >>> clock = Clock()
    >>> due = Every(steps=100).gate(clock)
    >>> clock.advance(steps=250)
    >>> due(), due()
    (True, False)

    Attributes:
        steps: The period in `clock.steps`.
        episodes: The period in `clock.episodes`.
        iterations: The period in results.
        seconds: The period in `clock.seconds`.

    Raises:
        TypeError: The period is not a number.
        ValueError: There is not exactly one unit, or its period is not positive.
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
            check_number(f"Every({unit}=...)", period, above=0, finite=True)

    def _given(self) -> dict[str, Any]:
        return {unit: period for unit, period in asdict(self).items() if period is not None}

    def gate(self, clock: Clock) -> Callable[[], bool]:
        """Return a function that tells whether a multiple was crossed since it last said so."""
        ((unit, period),) = self._given().items()
        last = getattr(clock, unit) // period
        restored = clock.restored
        lock = threading.RLock()

        def due() -> bool:
            nonlocal last, restored
            with lock:
                if clock.restored is not None and clock.restored is not restored:
                    restored = clock.restored  # a restore is a jump, not progress
                    last = restored[unit] // period
                before, last = last, getattr(clock, unit) // period
                return bool(last > before)

        return due

    def __repr__(self) -> str:
        ((unit, period),) = self._given().items()
        return f"Every({unit}={period})"
