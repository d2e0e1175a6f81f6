"""Normalising observations by their running mean and deviation."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from gymnasium import spaces

from rlbus import kernels
from rlbus.connectors.errors import ConnectorError, name_row
from rlbus.connectors.pure.form import PureCall, PureForm
from rlbus.connectors.registry import stock
from rlbus.connectors.spaces.derived import check_size
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.statistics import RunningStats
from rlbus.connectors.state.verdicts import refuse_where
from rlbus.connectors.stock.choosing import ChoosesLeaves, checked_keys
from rlbus.events import EnvStep
from rlbus.kernels import compensated
from rlbus.kernels.generic import Floats
from rlbus.utils import arrays
from rlbus.utils.checks import check_choice, check_flag, check_limit
from rlbus.utils.types import Array, Space, Tree

_NO_STATISTICS = (
    "it is frozen and has seen no observations, so it has no statistics; train it, or load them, "
    "first"
)


@stock
class MeanStdFilter(ChoosesLeaves):
    """Updates its statistics with the whole batch, then gives `(obs - mean) / (std + 1e-6)`.

    Each Box leaf is filtered into float32. Categories and action masks pass unchanged.

    Args:
        demean: Whether to subtract the mean.
        destd: Whether to divide by the deviation.
        clip: How far from 0 an output may be. `None` is no limit.
        non_finite: With `"raise"`, NaN or infinity is an error that changes nothing. With
            `"skip"`, such a row stays out of the statistics, and those values come out as 0.
        keys: The only entries of a Dict to filter. An `action_mask` is filtered only if named here.

    Attributes:
        stats: Its statistics, with all filtered leaves side by side.

    Raises:
        ConnectorError: A setting is not valid, or it is frozen before it has any statistics.
    """

    binding_settings: ClassVar[tuple[str, ...]] = ("keys",)
    _fixed_by_setup: ClassVar[tuple[str, ...]] = ("keys",)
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
        self.demean = check_flag(f"{self.name}: demean", demean, error=ConnectorError)
        self.destd = check_flag(f"{self.name}: destd", destd, error=ConnectorError)
        # RLlib's 0 is no clipping.
        self.clip = check_limit(f"{self.name}: clip", clip or None, error=ConnectorError)
        self.non_finite = check_choice(
            f"{self.name}: non_finite", non_finite, ("raise", "skip"), error=ConnectorError
        )
        self.keys = checked_keys(self.name, keys)
        self.stats = RunningStats(concurrent=self._is_concurrent)

    @property
    def count(self) -> int:
        """How many observations it has learnt from."""
        return self.stats.count

    @property
    def mean(self) -> Tree:
        """The mean, in the shape of an observation's filtered parts."""
        return self._shaped(self.stats.mean)

    @property
    def var(self) -> Tree:
        """The variance (ddof 1), in the shape of an observation's filtered parts."""
        return self._shaped(self.stats.var)

    def setup(self, observation_space: Space, action_space: Space) -> Self:
        super().setup(observation_space, action_space)
        layout = Layout(observation_space, f"{self.name}: obs")
        leaves, limit = list(layout.leaves), self.clip or math.inf
        columns: dict[int, slice] = {}  # all filtered leaves lie side by side in one row
        width = 0
        for index in self._choose(layout):
            leaf = leaves[index]
            check_size(self.name, leaf.low.size)
            columns[index] = slice(width, width + leaf.low.size)
            width += leaf.low.size
            leaves[index] = spaces.Box(-limit, limit, leaf.shape, np.float32)
        self._layout, self._columns, self._width = layout, columns, width
        self._is_vector = bool(width) and not layout.is_nested and len(leaves[0].shape) == 1
        self.observation_space = layout.join_spaces(leaves)
        return self

    def on_env_step(self, event: EnvStep) -> None:
        if self._is_vector:
            event.obs = self._filter(event.obs, event)
        elif self._layout is not None and self._width:
            leaves, rows = self._layout.split(event.obs), len(event.first)
            parts = [
                arrays.reshape(leaves[index], (rows, columns.stop - columns.start))
                for index, columns in self._columns.items()
            ]
            filtered = self._filter(_side_by_side(parts), event)
            for index, columns in self._columns.items():
                leaf = filtered if len(parts) == 1 else arrays.copy(filtered[:, columns])
                leaves[index] = arrays.reshape(leaf, leaves[index].shape)
            event.obs = self._layout.join(leaves)

    def statistics_width(self, stats: RunningStats) -> int | None:
        return self._width if stats is self.stats and self._layout is not None else None

    def pure_form(self) -> PureForm:
        assert self._layout is not None
        return _PureFilter(self, self._layout, self._columns) if self._width else PureForm()

    def _can_change(self, leaf: Any) -> bool:
        return isinstance(leaf, spaces.Box)

    def _filter(self, rows: Array, event: EnvStep) -> Array:
        if type(rows) is not np.ndarray:
            view = arrays.host_view(rows)
            if view is None:
                return self._filter_by_mask(rows, event)
            return arrays.like(self._filter(np.asarray(view), event), rows)
        if self._training:
            moments = self.stats.absorb(rows, event.repeated)
        else:
            moments = self.stats.moments if kernels.in_range(rows) else None
        if moments is None or not moments.samples:
            return self._filter_by_mask(rows, event)
        return kernels.normalize(moments, rows, self.demean, self.destd, self.clip or math.inf)

    def _filter_by_mask(self, rows: Array, event: EnvStep) -> Array:
        """Filter rows that are on a device, or not all finite, with no look at their values."""
        xp, stats, usable = arrays.namespace(rows), self.stats, compensated.usable(rows)
        kept = xp.all(usable, axis=1)
        if self.non_finite == "raise":
            refuse_where(~usable, lambda row, column: self._refusal(rows, row, column, event))
            kept = kept & xp.all(kept)  # a device reports later, and nothing must have changed
        if event.repeated is not None:
            kept = kept & ~arrays.flags_like(event.repeated, rows)
        clean = xp.where(usable, arrays.astype(rows, float), 0.0)
        if arrays.is_tensor(rows):
            if self._training:
                stats.absorb_on_device(clean, kept)
            is_empty = stats.beside(rows).high[0, 0] == 0
        else:
            if self._training:
                stats.absorb(clean, ~kept)
            is_empty = np.asarray(stats.count == 0)
        if not self._training:
            refuse_where(is_empty, lambda: f"{self.name}: {_NO_STATISTICS}")
        scaled = stats.normalize(clean, self.demean, self.destd, self.clip or None)
        return xp.where(usable & ~is_empty, scaled, xp.zeros_like(scaled))

    def _refusal(self, rows: Array, row: int, column: int, event: EnvStep) -> str:
        return (
            f"{self.name}: expected finite observations, found {arrays.to_host(rows)[row, column]} "
            f"in {name_row(event, row)}, at flat position {column}; non_finite='skip' lets such "
            "rows pass"
        )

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


class _PureFilter(PureForm):
    def __init__(self, owner: MeanStdFilter, layout: Layout, columns: dict[int, slice]) -> None:
        self.statistics = {"stats": owner.stats}
        self._layout, self._columns = layout, columns
        self._settings = owner.demean, owner.destd, owner.clip or None
        self._skips = owner.non_finite == "skip"

    def step(self, call: PureCall) -> None:
        xp, leaves = call.xp, self._layout.split(call.obs)
        floats = call.statistics["stats"].mean.high.dtype
        parts = [
            xp.reshape(xp.astype(leaves[index], floats), (-1, columns.stop - columns.start))
            for index, columns in self._columns.items()
        ]
        rows = xp.concat(parts, axis=1)
        call.update("stats", rows, call.repeated)
        filtered = call.normalize("stats", rows, *self._settings)
        if self._skips:
            is_empty = call.statistics["stats"].samples.high == 0
            filtered = xp.where(xp.isnan(filtered) | is_empty, 0.0, filtered)
        for index, columns in self._columns.items():
            leaves[index] = xp.reshape(filtered[:, columns], leaves[index].shape)
        call.obs = self._layout.join(leaves)


def _side_by_side(parts: list[Array]) -> Array:
    if any(arrays.dtype_of(part) != np.float32 for part in parts):
        parts = [arrays.astype(part, float) for part in parts]
    return parts[0] if len(parts) == 1 else arrays.concat(parts, axis=1)


def _without_none(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    return {key: _without_none(sub) for key, sub in tree.items() if sub is not None}
