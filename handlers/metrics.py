"""The handler that adds episode figures and logged values to each result."""

import threading
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from rlbus.events import (
    FILTERS,
    AlgorithmEvent,
    AlgorithmInit,
    Bus,
    CheckpointLoaded,
    EpisodesAborted,
    EpisodesEnded,
    Event,
    Priority,
    TrainResult,
)
from rlbus.handlers.callback import Callback
from rlbus.handlers.episode_window import MAX_POLICIES, Ended, EpisodeWindow
from rlbus.handlers.results import Additions, refuse_twin
from rlbus.utils.checks import check_count, check_instance
from rlbus.utils.metrics import Key, MetricsLogger, Snapshot
from rlbus.utils.reductions import Reduction
from rlbus.utils.text import misspelt, nearest
from rlbus.utils.trees import flat_items
from rlbus.utils.types import State
from rlbus.utils.windows import Time, times_of

AFTER_USERS = -40
"""Where episodes are read: after the handlers that fill `custom_data`, before the stop rules."""

_MANY_ABORTS = 10  # a few come of any reset, and say nothing about the figures
_BLIND_RESULTS = 10  # with no figures and new aborts; a burst of resets passes before that


class _Share(NamedTuple):
    """What one rank adds between two results."""

    endings: list[tuple[Time, Ended]]
    logged: Snapshot
    aborted: int
    cuts: list[int]


class Metrics(Callback):
    """Adds to each result of `source` the figures of its last `window` episodes, from raw rewards.

    Those are `episode_return_mean`, `_min` and `_max`, `episode_len_mean`, and the mean of each
    number in `episode.custom_data` as `custom/<key>`. It also adds `steps_per_second`, what was
    logged since the last result, and `episodes_aborted` once resets have cut ten episodes short.
    While resets do that routinely it gives no episode figures, as only the short ones would count.

    Args:
        window: How many episodes the figures cover. Episodes that ended on one step count all
            together or not at all, so there may be more.
        source: Whose episodes and results it reads.
        by: A custom key, such as `"task"`. Each of its values, up to the 1,000 most recent, then
            has figures and a window of its own too, as `task/<value>/episode_return_mean`.

    Attributes:
        window: As given.
        source: As given.
        logger: The `MetricsLogger` behind `log_value`.

    Raises:
        ValueError: From `bus.add`, if the source has a `Metrics` already. From a result, if `by`
            looks like a misspelling of the episodes' key.
    """

    priority = {Event: Priority.METRICS, EpisodesEnded: AFTER_USERS}
    hears_relayed = {AlgorithmEvent: False}
    refuses_filters = FILTERS

    def __init__(self, window: int = 100, *, source: str = "train", by: str | None = None) -> None:
        self.hears_source = dict.fromkeys((EpisodesEnded, EpisodesAborted, TrainResult), source)
        self.window = check_count("window", window)
        self.source = self.state_key = source
        self.by = None if by is None else check_instance("by", by, str)
        self.logger = MetricsLogger()
        self._reported = self.logger  # among ranks, another one, which takes every rank's values
        self._episodes = EpisodeWindow(self.window)
        self._unpooled: list[tuple[int, Ended, int | None]] | None = None
        self._pooled_at = self._aborted = self._aborted_here = 0
        self._groups: dict[str, EpisodeWindow] = {}
        self._unpooled_cuts: list[int] = []
        self._blind: set[int] = set()  # the count of aborts at each result that has no figures
        self._has_warned = False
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

    def mean_return(self) -> Any:
        """Return the `episode_return_mean` of `peek()` or `None`, at no cost for `by`'s groups."""
        figures = self._ungrouped()
        for logger in (self._reported, self.logger):
            figures.update(flat_items(logger.peek()))
        return figures.get("episode_return_mean")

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

    def on_algorithm_init(self, event: AlgorithmInit) -> None:
        """Leave the time before the run out of the rate."""
        self._start_timing()

    def on_checkpoint_loaded(self, event: CheckpointLoaded) -> None:
        """Leave the restored steps out of the rate."""
        self._start_timing()

    def on_episodes_ended(self, event: EpisodesEnded) -> None:
        """Count the episodes, with their custom numbers."""
        with self._lock:
            if self._unpooled is None:
                self._add(Ended.of(event), event.tick)
            else:
                self._unpooled.append((self.bus.clock.steps, Ended.of(event), event.tick))

    def on_episodes_aborted(self, event: EpisodesAborted) -> None:
        """Count the episodes, or the game, that a reset cut short."""
        with self._lock:
            count = self._episodes.count_cut(event)
            self._aborted_here += count
            if count and event.reason is None:  # a failure is no sign of a long episode
                is_pooled = self._unpooled is not None
                (self._unpooled_cuts.append if is_pooled else self._episodes.add_cut)(count)

    def on_train_result(self, event: TrainResult) -> None:
        """Add the figures to the result."""
        self._additions.withdraw(event.result)
        figures, before = self._figures(), self._mark
        self._start_timing()
        steps, seconds = self._mark[0] - before[0], self._mark[1] - before[1]
        # The clock counts "train" alone, and a replayed result has the rate that was measured.
        if self.source == "train" and "steps_per_second" not in event.result:
            figures["steps_per_second"] = steps / seconds if steps > 0 and seconds > 0 else 0.0
        figures.update(flat_items(self._reported.compile()))
        self._additions.add(event.result, figures)
        if not self._episodes.is_biased:
            self._blind.clear()
        elif len(self._blind) < _BLIND_RESULTS:
            self._blind.add(figures["episodes_aborted"])
        if self._blind and not self._has_warned:
            self._has_warned = True
            warnings.warn(self._why_none(), stacklevel=2)
        if self.by is not None and not self._groups:
            self._refuse_misspelt(self.by)

    def will_report(self, key: str) -> bool:
        """Tell whether a key may be one of the episode figures, of which there are none yet."""
        return self._is_figure(key) and "episode_return_mean" not in self._ungrouped()

    def why_withheld(self, key: str) -> str | None:
        """Say why an episode figure has stopped coming for good, for a rule that waits for it."""
        is_withheld = len(self._blind) >= _BLIND_RESULTS and self._is_figure(key)
        return self._why_none() if is_withheld else None

    def state_dict(self) -> State:
        """Return the window, the logged values and the number of aborted episodes."""
        with self._lock:
            episodes, logged = self._episodes.state_dict(), self._reported.state_dict()
            groups = {name: one.state_dict() for name, one in self._groups.items()}
        return {
            "episodes": episodes,
            "logged": logged,
            "aborted": self._aborted + self._aborted_here,
        } | ({"by": {self.by: groups}} if groups else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""
        episodes = EpisodeWindow(self.window)
        episodes.load_state_dict(state["episodes"])
        groups = {}
        for name, saved in state.get("by", {}).get(self.by, {}).items():
            groups[name] = EpisodeWindow(self.window)
            groups[name].load_state_dict(saved)
        self._reported.load_state_dict(state["logged"])
        self._groups = groups
        self._episodes, self._aborted, self._aborted_here = episodes, state["aborted"], 0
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
            heard = self._unpooled or ()
            ticks = [(at, tick) for at, _, tick in heard]
            times = times_of(ticks, self._pooled_at, self.bus.clock.steps)
            endings = [(time, one) for time, (_, one, _) in zip(times, heard, strict=True)]
            share = _Share(endings, self.logger.reduce(), self._aborted_here, self._unpooled_cuts)
            self._unpooled, self._aborted_here, self._unpooled_cuts = [], 0, []
        return share

    def merge_shares(self, shares: Sequence[Any]) -> None:
        """Take every rank's episodes, in the order of their steps. `Distributed` calls this."""
        timed = sorted((one for share in shares for one in share.endings), key=lambda one: one[0])
        with self._lock:
            merging = object()  # the times of one merge say nothing of the next one's
            for time, ended in timed:
                self._add(ended, (merging, time))
            for count in (count for share in shares for count in share.cuts):
                self._episodes.add_cut(count)
            self._pooled_at = self.bus.clock.steps
            self._aborted += sum(share.aborted for share in shares)
        self._reported.aggregate(share.logged for share in shares)

    def _add(self, ended: Ended, tick: Hashable) -> None:
        self._episodes.add(ended, tick)
        for name, own in () if self.by is None else ended.by_value(self.by):
            known = self._groups.pop(name, None)
            self._groups[name] = known or EpisodeWindow(self.window)
            self._groups[name].add(own, tick)
            if len(self._groups) > MAX_POLICIES:
                del self._groups[next(iter(self._groups))]

    def _ungrouped(self) -> dict[str, Any]:
        with self._lock:
            return self._episodes.figures()

    def _figures(self) -> dict[str, Any]:
        aborted = self._aborted + self._aborted_here
        with self._lock:
            if self._episodes.is_biased:
                return {"episodes_aborted": aborted}
            figures = self._episodes.figures()
            figures.pop(f"custom/{self.by}", None)  # the mean of ids means nothing
            for name, group in sorted(self._groups.items()):
                figures.update(flat_items(group.figures(), f"{self.by}/{name}/"))
        return {**figures, "episodes_aborted": aborted} if aborted >= _MANY_ABORTS else figures

    def _is_figure(self, key: str) -> bool:
        return key.startswith(("episode_", "custom/", "policy/", f"{self.by}/"))

    def _why_none(self) -> str:
        return (
            f"Metrics gives no episode figures while resets of source {self.source!r} keep "
            "cutting episodes short, since only the short ones would count. If that is a time "
            "limit, apply it before rlbus sees the step, so that it sets `truncated`"
        )

    def _refuse_misspelt(self, by: str) -> None:
        with self._lock:
            keys = self._episodes.custom_keys()
        if by not in keys and misspelt(by, keys):
            raise ValueError(
                f"Metrics: no episode so far has had {by!r}; the nearest key is "
                f"{nearest(by, keys)!r}"
            )

    def _start_timing(self) -> None:
        self._mark = (self.bus.clock.steps, self.bus.clock.seconds)
