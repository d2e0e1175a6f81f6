"""Normalising observations by their running mean and deviation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import (
    ConnectorError,
    checked_flag,
    checked_keys,
    checked_limit,
    name_row,
)
from rlbus.connectors.registry import stock
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.statistics import Floats, Moments, RunningStats
from rlbus.events import EnvStep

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
        self.demean = checked_flag(f"{self.name}: demean", demean)
        self.destd = checked_flag(f"{self.name}: destd", destd)
        self.clip = checked_limit(f"{self.name}: clip", clip or None)  # RLlib's 0 is no clipping
        self.non_finite = non_finite
        self.keys = None if keys is None else checked_keys(f"{self.name}: keys", keys)
        self.stats = RunningStats()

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
        self.stats._check_width(width, self.name)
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

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        moments = Moments.from_data(state["statistics"]["stats"], self.name)
        if moments.samples:
            self._check_features(self.stats, len(moments.mean))
        super().load_state_dict(state)

    def _check_features(self, stats: RunningStats, features: int) -> None:
        if self._layout is not None and features != self._width:
            raise ConnectorError(
                f"{self.name}: expected statistics of {self._width} values, found {features}"
            )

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
        return self.stats._absorb(rows)

    def _apply(self, rows: Floats) -> NDArray[np.float32]:
        moments = self.stats.moments
        if not moments.samples and not self._training:
            raise ConnectorError(
                f"{self.name}: it is frozen and has seen no observations, so it has no "
                "statistics; train it, or load them, first"
            )
        self.stats._check_width(self._width, self.name)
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
            return self.stats._absorb(rows)

    def _configure(self, obs: Any, act: Any, policy_act: Any) -> None:
        with self.stats.lock:
            super()._configure(obs, act, policy_act)


def _without_none(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    return {key: _without_none(sub) for key, sub in tree.items() if sub is not None}
