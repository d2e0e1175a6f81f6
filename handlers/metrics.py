"""The handler that adds episode figures and logged values to each result."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from rlbus.events import (
    AlgorithmInit,
    Bus,
    CheckpointLoaded,
    EpisodeEnd,
    Event,
    Priority,
    TrainResult,
)
from rlbus.handlers.callback import Callback
from rlbus.handlers.episode_window import EpisodeWindow
from rlbus.handlers.results import Additions, flat_items, refuse_twin
from rlbus.utils.metrics import Key, MetricsLogger, Snapshot
from rlbus.utils.reductions import Reduction, check_count

AFTER_USERS = -40
"""Where episodes are read: after the handlers that fill `custom_data`, before the stop rules."""


class Metrics(Callback):
    """Adds to each result of `source` the figures of its last `window` episodes, from raw rewards.

    Those are `episode_return_mean`, `_min` and `_max`, `episode_len_mean`, and the mean of each
    number in `episode.custom_data` as `custom/<key>`. It also adds `steps_per_second`, and what
    was logged since the last result.
    """

    def __init__(self, window: int = 100, *, source: str = "train") -> None:
        self.priority = {Event: Priority.METRICS, EpisodeEnd: AFTER_USERS}
        self.window = check_count("window", window)
        self.source = self.state_key = source
        self.logger = MetricsLogger()
        self._episodes = EpisodeWindow(self.window)
        self._additions = Additions()
        self._mark = (0, 0.0)
        self._lock = threading.Lock()

    def log_value(
        self,
        key: Key,
        value: Any,
        reduce: Reduction = "mean",
        window: int | None = None,
        **settings: Any,
    ) -> None:
        """Log a value for the next result, where a tuple key appears as `"a/b"`."""
        self.logger.log_value(key, value, reduce, window, **settings)

    def log_dict(
        self,
        values: Mapping[Any, Any],
        key: Key | None = None,
        reduce: Reduction = "mean",
        window: int | None = None,
        **settings: Any,
    ) -> None:
        """Log each leaf of a nested dict, under `key` if given."""
        self.logger.log_dict(values, key, reduce, window, **settings)

    def log_time(
        self, key: Key, reduce: Reduction = "mean", window: int | None = None, **settings: Any
    ) -> AbstractContextManager[None]:
        """Log the seconds that a `with` block takes."""
        return self.logger.log_time(key, reduce, window, **settings)

    def peek(self, key: Key | None = None, default: Any = None) -> Any:
        """Read an episode figure, a logged key or everything, and clear nothing."""
        with self._lock:
            figures = self._episodes.figures()
        if key is None or (isinstance(key, str) and "/" in key):
            figures.update(flat_items(self.logger.peek()))
        if key is None:
            return figures
        if isinstance(key, str) and key in figures:
            return figures[key]
        return self.logger.peek(key, default)

    def reduce(self) -> Snapshot:
        """Hand over the logged values, for `aggregate` in another process."""
        return self.logger.reduce()

    def aggregate(self, snapshots: Iterable[Snapshot], key: Key | None = None) -> None:
        """Merge what `reduce` gave in other processes, each weighed by the values behind it."""
        self.logger.aggregate(snapshots, key)

    def attach(self, bus: Bus) -> None:
        refuse_twin(self, bus, "source")
        super().attach(bus)
        self._start_timing()

    def on_algorithm_init(self, event: AlgorithmInit) -> None:
        if event.runner is None:
            self._start_timing()

    def on_checkpoint_loaded(self, event: CheckpointLoaded) -> None:
        self._start_timing()

    def on_episode_end(self, event: EpisodeEnd) -> None:
        if event.source == self.source:
            with self._lock:
                self._episodes.add(event.episode, event.game_return, event.game_length)

    def on_train_result(self, event: TrainResult) -> None:
        if event.source != self.source or event.runner is not None:
            return
        self._additions.withdraw(event.result)
        with self._lock:
            figures: dict[str, Any] = self._episodes.figures()
        before = self._mark
        self._start_timing()
        steps, seconds = self._mark[0] - before[0], self._mark[1] - before[1]
        # The clock counts "train" alone, and a replayed result has the rate that was measured.
        if self.source == "train" and "steps_per_second" not in event.result:
            figures["steps_per_second"] = steps / seconds if steps > 0 and seconds > 0 else 0.0
        figures.update(flat_items(self.logger.compile()))
        self._additions.add(event.result, figures)

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            return {"episodes": self._episodes.state_dict(), "logged": self.logger.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        episodes = EpisodeWindow.from_state(self.window, state["episodes"])
        self.logger.load_state_dict(state["logged"])
        self._episodes = episodes

    def _start_timing(self) -> None:
        self._mark = (self.bus.clock.steps, self.bus.clock.seconds)
