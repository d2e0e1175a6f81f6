"""The handler that says how rollouts went, and how many of their groups can teach anything."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlbus.events import (
    FILTERS,
    AlgorithmEvent,
    Bus,
    CheckpointLoaded,
    Priority,
    RolloutEnd,
    RolloutStart,
    TrainResult,
)
from rlbus.handlers.callback import Callback
from rlbus.handlers.results import Additions, OnLiveRun


class _Outcome(NamedTuple):
    """A rollout without its text."""

    group: Hashable
    total: float | None
    scores: dict[str, float | None]
    tokens: int
    truncated: bool
    lag: float | None
    failed: bool


class Groups(Callback, OnLiveRun):
    """Adds to each result the figures of the training rollouts since the last, of every rank.

    The shares are `rollouts/failed` (of all), `rollouts/truncated` and `rollouts/unscored` (of
    those that ended), `groups/flat` (of the groups, those whose returns are all equal) and
    `groups/flat/<score>`. `rollouts/lag` is the mean number of versions that they were behind at
    their end, and `groups/length_correlation` that of tokens and returns, each less its group's
    mean.

    A group counts at the first result at which none of its rollouts is open, if it has two values
    to compare. A figure that has no value is left out.
    """

    priority = Priority.METRICS
    hears_source = "train"
    hears_relayed = {AlgorithmEvent: False}
    refuses_filters = FILTERS

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open = Counter[Hashable]()
        self._new: list[_Outcome] = []
        self._merged: list[_Outcome] = []
        self._open_anywhere: set[Hashable] = set()
        self._members: defaultdict[Hashable, list[_Outcome]] = defaultdict(list)
        self._additions = Additions()
        self._has_reported = False

    def attach(self, bus: Bus) -> None:
        """Raise `ValueError` if the bus has one already."""
        if any(isinstance(other, Groups) and other is not self for other in bus.handlers):
            raise ValueError("the bus has a Groups already")
        super().attach(bus)

    def on_rollout_start(self, event: RolloutStart) -> None:
        """Hold its group open."""
        with self._lock:
            self._open[event.group] += 1

    def on_rollout_end(self, event: RolloutEnd) -> None:
        """Note how it went."""
        values = event.total, dict(event.scores), event.tokens, event.truncated, event.lag
        with self._lock:
            self._new.append(_Outcome(event.group, *values, failed=event.reason is not None))
            self._open[event.group] -= 1
            if self._open[event.group] <= 0:
                del self._open[event.group]

    def on_checkpoint_loaded(self, event: CheckpointLoaded) -> None:
        """Forget the rollouts that the restore has undone."""
        with self._lock:
            self._new, self._merged = [], []
            self._members.clear()

    def on_train_result(self, event: TrainResult) -> None:
        """Add the figures to the result."""
        with self._lock:
            if self.bus.ranks is None:
                self.merge_shares([self.take_share()])
            outcomes, self._merged = self._merged, []
            for one in outcomes:
                if one.group is not None and not one.failed:
                    self._members[one.group].append(one)
            closed = [group for group in self._members if group not in self._open_anywhere]
            groups = [self._members.pop(group) for group in closed]
        self._has_reported |= bool(groups)
        self._additions.withdraw(event.result)
        self._additions.add(event.result, _of_rollouts(outcomes) | _of_groups(groups))

    def will_report(self, key: str) -> bool:
        """Tell whether a key may be one of these figures, while no group has counted yet."""
        return key.startswith(("rollouts/", "groups/")) and not self._has_reported

    def begin_pooling(self) -> None:
        """Do nothing, since what is new is always kept apart. `Distributed` calls this."""

    def take_share(self) -> Any:
        """Hand over this rank's new rollouts and open groups. `Distributed` calls this."""
        with self._lock:
            new, self._new = self._new, []
            return new, set(self._open)

    def merge_shares(self, shares: Sequence[Any]) -> None:
        """Take every rank's. `Distributed` calls this."""
        with self._lock:
            self._merged += [one for new, _ in shares for one in new]
            self._open_anywhere = {group for _, groups in shares for group in groups}


def _of_rollouts(outcomes: list[_Outcome]) -> dict[str, float]:
    ended = [one for one in outcomes if not one.failed]
    lags = [one.lag for one in ended if one.lag is not None]
    return _means(
        {
            "rollouts/failed": [one.failed for one in outcomes],
            "rollouts/truncated": [one.truncated for one in ended],
            "rollouts/unscored": [one.total is None for one in ended],
            # Versions that are ahead of the clock count something else, and give no lag.
            "rollouts/lag": lags if all(lag >= 0 for lag in lags) else [],
        }
    )


def _of_groups(groups: list[list[_Outcome]]) -> dict[str, float]:
    flat = defaultdict(list)
    for group in groups:
        columns = {"groups/flat": [one.total for one in group]}
        for name in dict.fromkeys(name for one in group for name in one.scores):
            columns[f"groups/flat/{name}"] = [one.scores.get(name) for one in group]
        for key, column in columns.items():
            if len(values := [value for value in column if value is not None]) > 1:
                flat[key].append(_are_equal(values))
    return _means(flat) | _length_correlation(groups)


def _length_correlation(groups: list[list[_Outcome]]) -> dict[str, float]:
    """Within groups, or it would tell which tasks are both long and hard."""
    centred = [np.zeros((0, 2))]
    for group in groups:
        pairs = [(one.tokens, one.total) for one in group if one.total is not None]
        if len(pairs) > 1 and all(math.isfinite(total) for _, total in pairs):
            centred.append(pairs - np.mean(pairs, axis=0))
            if _are_equal([total for _, total in pairs]):  # or rounding would pass for a spread
                centred[-1][:, 1] = 0
    tokens, totals = np.concatenate(centred).T
    spread = math.hypot(*tokens) * math.hypot(*totals)
    return {"groups/length_correlation": float(tokens @ totals) / spread} if spread else {}


def _are_equal(values: Iterable[float]) -> bool:
    """The sums 0.1 + 0.2 and 0.3 + 0 are."""
    first, *others = values
    return all(math.isclose(first, other, rel_tol=1e-12) for other in others)


def _means(columns: dict[str, Any]) -> dict[str, float]:
    return {key: sum(column) / len(column) for key, column in columns.items() if column}
