"""Normalising observations by their running mean and deviation."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError, name_row
from rlbus.connectors.registry import stock
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.statistics import Floats, Moments, RunningStats
from rlbus.events import EnvStep
from rlbus.utils.checks import check_flag, check_limit, check_list

_TOO_LARGE = 1e140  # the squares of larger values would overflow in their sum


@stock
class MeanStdFilter(Connector):
    """Updates its statistics with the whole batch, then gives `(obs - mean) / (std + 1e-6)`.

    Each Box leaf is filtered into float32, and categories pass unchanged. `keys` limits it to
    those entries of a Dict. NaN or infinity raises and changes nothing; with `non_finite="skip"`
    such a row stays out of the statistics, and those values come out as 0.
    """

    _is_concurrent: ClassVar[bool] = False
    _layout: Layout | None = None

    def __init__(
        self,
        demean: bool = True,
        destd: bool = True,
        clip: float | None = 10.0,
        non_finite: Literal["raise", "skip"] = "raise",
        keys: Sequence[Any] | None = None,
    ) -> None:
        if non_finite not in ("raise", "skip"):
            raise ConnectorError(
                f"{self.name}: non_finite must be 'raise' or 'skip', found {non_finite!r}"
            )
        self.demean = check_flag(f"{self.name}: demean", demean, error=ConnectorError)
        self.destd = check_flag(f"{self.name}: destd", destd, error=ConnectorError)
        # RLlib's 0 is no clipping.
        self.clip = check_limit(f"{self.name}: clip", clip or None, error=ConnectorError)
        self.non_finite = non_finite
        self.keys = (
            None if keys is None else check_list(f"{self.name}: keys", keys, error=ConnectorError)
        )
        self.stats = RunningStats(concurrent=self._is_concurrent)

    @property
    def count(self) -> int:
        return self.stats.count

    @property
    def mean(self) -> Any:
        """The mean, in the shape of an observation's filtered parts."""
        return self._shaped(self.stats.mean)

    @property
    def var(self) -> Any:
        """The variance (ddof 1), in the shape of an observation's filtered parts."""
        return self._shaped(self.stats.var)

    def setup(self, observation_space: Any, action_space: Any) -> Self:
        super().setup(observation_space, action_space)
        layout = Layout(observation_space, f"{self.name}: obs")
        known = list(observation_space) if isinstance(observation_space, spaces.Dict) else []
        if self.keys is not None and (not self.keys or any(key not in known for key in self.keys)):
            raise ConnectorError(f"{self.name}: expected keys among {known}, found {self.keys}")
        limit = math.inf if self.clip is None else self.clip
        leaves = list(layout.leaves)
        columns: dict[int, slice] = {}  # all filtered leaves lie side by side in one row
        width = 0
        for index, (path, leaf) in enumerate(zip(layout.paths, layout.leaves, strict=True)):
            if isinstance(leaf, spaces.Box) and (self.keys is None or path[0] in self.keys):
                columns[index] = slice(width, width + leaf.low.size)
                width += leaf.low.size
                leaves[index] = spaces.Box(-limit, limit, leaf.shape, np.float32)
        self._layout, self._columns, self._width = layout, columns, width
        self._is_vector = bool(width) and not layout.is_nested and len(layout.leaves[0].shape) == 1
        self._low, self._high = np.array(-limit, np.float32), np.array(limit, np.float32)
        self.observation_space = layout.join_spaces(leaves)
        return self

    def on_env_step(self, event: EnvStep) -> None:
        if self._is_vector:
            event.obs = self._filter(event.obs.astype(np.float64), event)
        elif self._layout is not None and self._width:
            leaves, rows = self._layout.split(event.obs), len(event.first)
            flat = np.empty((rows, self._width))
            for index, columns in self._columns.items():
                flat[:, columns] = leaves[index].reshape(rows, columns.stop - columns.start)
            filtered = self._filter(flat, event)
            for index, columns in self._columns.items():
                leaf = np.ascontiguousarray(filtered[:, columns])
                leaves[index] = leaf.reshape(leaves[index].shape)
            event.obs = self._layout.join(leaves)

    def statistics_width(self, stats: RunningStats) -> int | None:
        return self._width if stats is self.stats and self._layout is not None else None

    def _filter(self, rows: Floats, event: EnvStep) -> NDArray[np.float32]:
        """Filter a private float64 copy of the rows, working in it."""
        flat = rows.ravel("K")
        if not flat.dot(flat) < 1e280:  # one cheap test for NaN, infinity and overflow
            return self._filter_damaged(rows, event)
        if self._training and self.demean and flat.size:
            return self._scale(rows, self._absorb(rows))
        if self._training and flat.size:
            return self._scale(rows, self._absorb(rows.copy()))
        return self._apply(rows)

    def _absorb(self, rows: Floats) -> Moments:
        return self.stats.absorb(rows)

    def _apply(self, rows: Floats) -> NDArray[np.float32]:
        moments = self.stats.moments
        if not moments.samples and not self._training:
            raise ConnectorError(
                f"{self.name}: it is frozen and has seen no observations, so it has no "
                "statistics; train it, or load them, first"
            )
        self.stats.check_width(self._width, self.name)
        if self.demean:
            rows -= moments.mean
        return self._scale(rows, moments)

    def _scale(self, rows: Floats, moments: Moments) -> NDArray[np.float32]:
        if self.destd:
            rows /= moments.divisor()
        scaled = rows.astype(np.float32)
        if self.clip is not None:
            scaled.clip(self._low, self._high, scaled)
        return scaled

    def _filter_damaged(self, rows: Floats, event: EnvStep) -> NDArray[np.float32]:
        bad = ~(np.abs(rows) < _TOO_LARGE)
        if self.non_finite == "raise" and bad.any():
            row, column = np.argwhere(bad)[0]
            raise ConnectorError(
                f"{self.name}: expected finite observations, found {rows[row, column]} in "
                f"{name_row(event, row)}, at flat position {column}; non_finite='skip' lets "
                "such rows pass"
            )
        good = rows[~bad.any(axis=1)]
        if self._training and len(good):
            self._absorb(good)
        rows[bad] = 0.0
        scaled = self._apply(rows)
        scaled[bad | (self.count == 0)] = 0.0
        return scaled

    def _shaped(self, flat: Floats) -> Any:
        if self._layout is None:
            return flat
        if not self.count:
            flat = np.zeros(self._width)
        leaves: list[Any] = [None] * len(self._layout.leaves)
        for index, columns in self._columns.items():
            leaves[index] = flat[columns].reshape(self._layout.leaves[index].shape)
        return _without_none(self._layout.join(leaves))


@stock
class ConcurrentMeanStdFilter(MeanStdFilter):
    """A `MeanStdFilter` that stays exact when pipelines on several threads hold the one object."""

    _is_concurrent: ClassVar[bool] = True

    def _absorb(self, rows: Floats) -> Moments:
        with self.stats.lock:
            return self.stats.absorb(rows)


def _without_none(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    return {key: _without_none(sub) for key, sub in tree.items() if sub is not None}
