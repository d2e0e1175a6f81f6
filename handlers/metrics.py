"""The handler that adds episode figures and logged values to each result."""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from rlbus.events import (
    AlgorithmInit,
    Bus,
    CheckpointLoaded,
    EpisodeAborted,
    EpisodeEnd,
    EpisodesEnded,
    Event,
    Priority,
    TrainResult,
)
from rlbus.events.bus.hooks import local_only, passive
from rlbus.handlers.callback import Callback
from rlbus.handlers.episode_window import Ended, EpisodeWindow
from rlbus.handlers.results import Additions, refuse_twin
from rlbus.utils.checks import check_count
from rlbus.utils.metrics import Key, MetricsLogger, Snapshot
from rlbus.utils.reductions import Reduction
from rlbus.utils.trees import flat_items
from rlbus.utils.types import State

AFTER_USERS = -40
"""Where episodes are read: after the handlers that fill `custom_data`, before the stop rules."""


_MANY_ABORTS = 10  # a few come of any reset, and say nothing about the figures


class _Share(NamedTuple):
    """What one rank adds between two results. Each ending has how far it had come, and `more`."""

    endings: list[tuple[float, Ended, bool | None]]
    logged: Snapshot
    aborted: int


class Metrics(Callback):
    """Adds to each result of `source` the figures of its last `window` episodes, from raw rewards.

    Those are `episode_return_mean`, `_min` and `_max`, `episode_len_mean`, and the mean of each
    number in `episode.custom_data` as `custom/<key>`. It also adds `steps_per_second`, what was
    logged since the last result, and `episodes_aborted` once resets have cut ten episodes short.

    Args:
        window: How many episodes the figures cover. Episodes that ended on one step count all
            together or not at all, so there may be more.
        source: Whose episodes and results it reads.

    Attributes:
        window: As given.
        source: As given.
        logger: The `MetricsLogger` behind `log_value`.

    Raises:
        ValueError: From `bus.add`, if the source has a `Metrics` already.
    """

    def __init__(self, window: int = 100, *, source: str = "train") -> None:
        late = dict.fromkeys((EpisodeEnd, EpisodesEnded), AFTER_USERS)
        self.priority = {Event: Priority.METRICS, **late}
        self.window = check_count("window", window)
        self.source = self.state_key = source
        self.logger = MetricsLogger()
        self._reported = self.logger  # among ranks, another one, which takes every rank's values
        self._episodes = EpisodeWindow(self.window)
        self._unpooled: list[tuple[int, Ended, bool | None]] | None = None
        self._pooled_at = self._aborted = self._aborted_here = 0
        self._aborted_game: str | None = None
        self._additions = Additions()
        self._mark = (0, 0.0)
        self._lock = threading.RLock()  # a signal handler may save a checkpoint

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
        figures = self._figures()
        if key is None or (isinstance(key, str) and "/" in key):
            figures.update(flat_items(self._reported.peek()))
            figures.update(flat_items(self.logger.peek()))
        if key is None:
            return figures
        if isinstance(key, str) and key in figures:
            return figures[key]
        return (self.logger if key in self.logger else self._reported).peek(key, default)

    def reduce(self) -> Snapshot:
        """Hand over the logged values, for `aggregate` in another process."""
        return self.logger.reduce()

    def aggregate(self, snapshots: Iterable[Snapshot], key: Key | None = None) -> None:
        """Merge what `reduce` gave in other processes, each weighed by the values behind it."""
        self.logger.aggregate(snapshots, key)

    def attach(self, bus: Bus) -> None:
        """Begin to time the steps."""
        refuse_twin(self, bus, "source")
        super().attach(bus)
        self._start_timing()
        if bus.ranks is not None:
            self.begin_pooling()

    @local_only
    def on_algorithm_init(self, event: AlgorithmInit) -> None:
        """Leave the time before the run out of the rate."""
        self._start_timing()

    def on_checkpoint_loaded(self, event: CheckpointLoaded) -> None:
        """Leave the restored steps out of the rate."""
        self._start_timing()

    @passive
    def on_episode_end(self, event: EpisodeEnd) -> None:
        """Count an episode that has an event of its own, with its custom numbers."""
        self._add(event)

    def on_episodes_ended(self, event: EpisodesEnded) -> None:
        """Count the episodes that had no events of their own."""
        if not event.announced:
            self._add(event)

    @passive
    def on_episode_aborted(self, event: EpisodeAborted) -> None:
        """Count an episode, or a game, that a reset cut short."""
        game = event.episode.env_episode_id
        if event.source == self.source and not event.closing and len(event.episode):
            self._aborted_here += game is None or game != self._aborted_game
            self._aborted_game = game

    @local_only
    def on_train_result(self, event: TrainResult) -> None:
        """Add the figures to the result."""
        if event.source != self.source:
            return
        self._additions.withdraw(event.result)
        figures, before = self._figures(), self._mark
        self._start_timing()
        steps, seconds = self._mark[0] - before[0], self._mark[1] - before[1]
        # The clock counts "train" alone, and a replayed result has the rate that was measured.
        if self.source == "train" and "steps_per_second" not in event.result:
            figures["steps_per_second"] = steps / seconds if steps > 0 and seconds > 0 else 0.0
        figures.update(flat_items(self._reported.compile()))
        self._additions.add(event.result, figures)

    def state_dict(self) -> State:
        """Return the window, the logged values and the number of aborted episodes."""
        with self._lock:
            episodes, logged = self._episodes.state_dict(), self._reported.state_dict()
        return {
            "episodes": episodes,
            "logged": logged,
            "aborted": self._aborted + self._aborted_here,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""
        episodes = EpisodeWindow(self.window)
        episodes.load_state_dict(state["episodes"])
        self._reported.load_state_dict(state["logged"])
        self._episodes, self._aborted, self._aborted_here = episodes, state.get("aborted", 0), 0
        if self._unpooled is not None:
            self.take_share()
            self._pooled_at = self.bus.clock.steps

    def begin_pooling(self) -> None:
        """From now on, keep what is new for `take_share`. `Distributed` calls this."""
        if self._unpooled is None:
            self._unpooled, self._reported = [], MetricsLogger()
            self._pooled_at = self.bus.clock.steps

    def take_share(self) -> Any:
        """Hand over what this rank has added. `Distributed` calls this."""
        with self._lock:
            # Ranks may have different numbers of slots, so their steps do not compare.
            start, taken = self._pooled_at, max(self.bus.clock.steps - self._pooled_at, 1)
            endings = [((at - start) / taken, one, more) for at, one, more in self._unpooled or ()]
            share = _Share(endings, self.logger.reduce(), self._aborted_here)
            self._unpooled, self._aborted_here = [], 0
        return share

    def merge_shares(self, shares: Sequence[Any]) -> None:
        """Take every rank's episodes, in the order of their steps. `Distributed` calls this."""
        timed = []
        for share in shares:
            earlier = Counter[float]()  # a loop may not move the clock between its steps
            for steps, ended, more in share.endings:
                timed.append(((steps, earlier[steps]), ended))
                earlier[steps] += not more
        timed.sort(key=lambda pair: pair[0])
        with self._lock:
            for index, (time, ended) in enumerate(timed, 1):
                self._episodes.add(ended, index < len(timed) and timed[index][0] == time)
            self._pooled_at = self.bus.clock.steps
            self._aborted += sum(share.aborted for share in shares)
        self._reported.aggregate(share.logged for share in shares)

    def _add(self, event: EpisodeEnd | EpisodesEnded) -> None:
        if event.source == self.source:
            with self._lock:
                if self._unpooled is None:
                    self._episodes.add(Ended.of(event), event.more)
                else:
                    self._unpooled.append((self.bus.clock.steps, Ended.of(event), event.more))

    def _figures(self) -> dict[str, Any]:
        with self._lock:
            figures = self._episodes.figures()
        aborted = self._aborted + self._aborted_here
        return {**figures, "episodes_aborted": aborted} if aborted >= _MANY_ABORTS else figures

    def _start_timing(self) -> None:
        self._mark = (self.bus.clock.steps, self.bus.clock.seconds)
