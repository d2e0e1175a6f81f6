"""Several seeds of one program under `vmap`, recorded as that many runs."""

import operator
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlbus.events import (
    Bus,
    CheckpointSaved,
    EpisodeEvent,
    EpisodeTracker,
    Event,
    Priority,
    TrainResult,
)
from rlbus.traces import TraceWriter, as_recorded
from rlbus.utils import arrays
from rlbus.utils.trees import flat_items, is_mapping, map_leaves
from rlbus.utils.types import Array, State, StrPath

_FORMAT = 1


class Seeds:
    """Writes a trace for each seed of a `vmap`, which the commands read as that many runs.

    The `with` block is the runs. To resume them, add this to the bus that has the `Checkpoint`,
    or give it as one of the `objects`. Their open episodes go on, so the checkpoint must hold the
    environments' states too. Added to a bus, it also ends each run for that bus's reasons.

    Args:
        path: The folder for the traces, which are named as `seed0.jsonl`.
        config: The settings that the seeds share. Each trace gets its own `seed` among them.
        seeds: The seeds, in the order of the first axis. A number stands for `range` of it.
        name: What traces and reports call the runs. By default, the folder's name.

    Attributes:
        seeds: The seeds, as a list.
        buses: Within the block, each seed's bus, for loggers. Their handlers are not saved.

    Raises:
        TypeError: `config` has no keys, or a seed is no integer.
        ValueError: There is no seed, or one comes twice.
    """

    def __init__(
        self, path: StrPath, config: Any, seeds: Iterable[int] | int, *, name: str | None = None
    ) -> None:
        self.path, self.seeds = Path(path), _checked_seeds(seeds)
        self._files = [self.path / f"seed{seed}.jsonl" for seed in self.seeds]
        self.buses: list[Bus] = []
        self._config = config if type(config) is dict else as_recorded(config or {})
        if not isinstance(self._config, Mapping):
            raise TypeError(f"Seeds: config must have keys, as a dict does, found {config!r:.80}")
        self._name = name or self.path.resolve().name
        self._trackers: list[EpisodeTracker] = []
        self._runs: list[State] | None = None  # their state, outside the block
        self._loop: Bus | None = None
        self._leaving = ExitStack()
        self._has_begun = self._is_saved = False

    def __enter__(self) -> Self:
        if self.buses:
            raise RuntimeError("these Seeds are running already")
        for _ in self.seeds:
            self.buses.append(bus := self._leaving.enter_context(Bus()))
            self._trackers.append(tracker := EpisodeTracker())
            bus.add(tracker)
        if self._runs is not None:
            self._resume(self._runs)
        return self

    def __exit__(self, *exc_info: Any) -> None:
        try:
            if not self._would_mix():
                self._begin()
            if self._has_begun:
                self._runs = self._present()  # a checkpoint may come after the block
            self._pass_on_stops()
        finally:
            self.buses, self._trackers, self._has_begun = [], [], False
            self._leaving.__exit__(*exc_info)

    def record(self, rewards: Array, terminated: Array, truncated: Array) -> None:
        """Take every seed's rollout: move the clocks, and end the episodes, which may span calls.

        Args:
            rewards: `(seeds, T, slots)` raw rewards.
            terminated: `(seeds, T, slots)` flags.
            truncated: `(seeds, T, slots)` flags.

        Raises:
            ValueError: An argument has another shape. Nothing changes.
            FileExistsError: The folder has traces of these seeds, and this is in no checkpoint.
        """
        columns = [np.asarray(arrays.to_host(one)) for one in (rewards, terminated, truncated)]
        shapes = [column.shape for column in columns]
        if len(set(shapes)) > 1 or len(shapes[0]) != 3 or shapes[0][0] != len(self.seeds):
            raise ValueError(
                "Seeds: rewards, terminated and truncated must each have the shape "
                f"({len(self.seeds)} seeds, T, slots), found {shapes}"
            )
        self._begin()
        for tracker, *rollout in zip(self._trackers, *columns, strict=True):
            tracker.record(*rollout)

    def log(self, result: Mapping[str, Any]) -> None:
        """Give each seed a result. One with NaN or infinity counts as having diverged.

        Args:
            result: Values of `(seeds, ...)`, perhaps in nested dicts. A scalar is every seed's.

        Raises:
            ValueError: A value does not have a row for each seed. Nothing changes.
            FileExistsError: As for `record`.
        """
        columns = map_leaves(lambda x: np.asarray(arrays.to_host(x)), result, branch=is_mapping)
        for key, column in flat_items(columns):
            if column.shape[:1] not in ((), (len(self.seeds),)):
                raise ValueError(
                    f"Seeds: {key} must have a value for each of {len(self.seeds)} seeds, "
                    f"found shape {column.shape}"
                )
        self._begin()
        for index, bus in enumerate(self.buses):
            own = _row(columns, index)
            for key, value in flat_items(own):
                if not (bus.current_run.diverged or arrays.all_finite(np.asarray(value))):
                    bus.request_stop(f"{key} is not finite", "nan")
            bus.emit(TrainResult(result=own))

    def attach(self, bus: Bus) -> None:
        """Follow the bus of the loop."""
        self._loop, self._is_saved = bus, True

    def on_checkpoint_saved(self, event: CheckpointSaved) -> None:
        """Note it in each trace."""
        for bus in self.buses:
            bus.emit(CheckpointSaved(path=event.path))

    def state_dict(self) -> State:
        """Return each run's id, clock and open episodes."""
        self._is_saved = True
        return {"version": _FORMAT, "seeds": list(self.seeds), "runs": self._present()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the runs that `state_dict` gave, before the block or within it.

        Raises:
            ValueError: It is the state of other seeds, or of a newer rlbus.
        """
        if state["version"] != _FORMAT:
            raise ValueError(f"this state of Seeds has format {state['version']}; upgrade rlbus")
        if list(state["seeds"]) != self.seeds:
            raise ValueError(f"it was saved with the seeds {state['seeds']}, and has {self.seeds}")
        self._runs = state["runs"]
        if self.buses and self._runs is not None:
            self._resume(self._runs)

    def _begin(self) -> None:
        """Write nothing before the first rollout, as a restore or a logger may come until then."""
        if not self.buses:
            raise RuntimeError("Seeds records only within its block: with Seeds(...) as seeds:")
        if self._has_begun:
            return
        if self._would_mix():
            raise FileExistsError(
                f"{self.path} has traces of these seeds, which cannot go on, as this Seeds is in "
                "no checkpoint. For new runs, choose another folder; and so that those can resume, "
                "add the Seeds to the bus that has the Checkpoint"
            )
        self._has_begun = True
        for seed, bus, file in zip(self.seeds, self.buses, self._files, strict=True):
            self._leaving.callback((writer := TraceWriter(bus, file)).close)
            bus.subscribe(Event, writer.write, Priority.LOG, exclude=(EpisodeEvent,))
            self._leaving.enter_context(bus.run(self._name, {**self._config, "seed": seed}))

    def _would_mix(self) -> bool:
        """Tell whether a restored carry's episodes might be counted from their middle."""
        is_known = self._is_saved or self._runs is not None
        return not is_known and any(file.exists() for file in self._files)

    def _present(self) -> list[State] | None:
        runs = [
            {"id": bus.run_id, "clock": bus.clock.state_dict(), "episodes": tracker.state_dict()}
            for bus, tracker in zip(self.buses, self._trackers, strict=True)
        ]
        return runs or self._runs

    def _resume(self, runs: list[State]) -> None:
        for bus, tracker, run in zip(self.buses, self._trackers, runs, strict=True):
            bus.current_run.resume(run["id"])
            bus.clock.load_state_dict(run["clock"])
            tracker.load_state_dict(run["episodes"])

    def _pass_on_stops(self) -> None:
        # If the NaN is known to be one seed's, the others were only cut short.
        is_placed = any(bus.current_run.diverged for bus in self.buses)
        for stop in () if self._loop is None else self._loop.current_run.stops:
            kind = "user" if stop.kind == "nan" and is_placed else stop.kind
            for bus in () if stop.undone else self.buses:
                bus.request_stop(stop.reason, kind)


def _checked_seeds(seeds: Any) -> list[int]:
    given = range(seeds) if isinstance(seeds, int) else seeds
    try:
        numbers = [operator.index(seed) for seed in given]
    except TypeError:
        raise TypeError(f"Seeds: seeds must be integers, not keys, found {seeds!r:.80}") from None
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError(f"Seeds: expected seeds that all differ, found {numbers}")
    return numbers


def _row(columns: Any, index: int) -> Any:
    def pick(column: Array) -> Any:
        value = column[index, ...] if column.ndim else column
        return value if value.ndim else value.item()

    return map_leaves(pick, columns, branch=is_mapping)
