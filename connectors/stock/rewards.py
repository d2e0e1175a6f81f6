"""Clipping and scaling rewards. Episodes and metrics keep the raw ones."""

from typing import Any, ClassVar

import numpy as np

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError, name_row
from rlbus.connectors.registry import stock
from rlbus.connectors.state.history import History
from rlbus.connectors.state.statistics import RunningStats
from rlbus.events import EnvStep
from rlbus.utils.checks import check_flag, check_limit, check_number


def _as_floats(event: EnvStep) -> Any:
    """Return the rewards in a new float array, with 0 on first rows."""
    reward = event.reward.astype(event.reward.dtype if event.reward.dtype.kind == "f" else float)
    reward[event.first] = 0
    return reward


@stock
class ClipReward(Connector):
    """Replaces each reward by its sign, or clamps it to `[-limit, limit]`. Give one of the two."""

    needs_spaces: ClassVar[bool] = False

    def __init__(self, sign: bool = False, limit: float | None = None) -> None:
        self.sign = check_flag(
            "ClipReward: sign (a number goes in limit=)", sign, error=ConnectorError
        )
        self.limit = check_limit(
            "ClipReward: limit (positive, or None)", limit, error=ConnectorError
        )
        if sign and limit is not None:
            raise ConnectorError(f"ClipReward: expected sign or limit, found both (limit={limit})")

    def on_env_step(self, event: EnvStep) -> None:
        if self.sign:
            event.reward = np.sign(_as_floats(event))
        elif self.limit is not None:
            event.reward = np.maximum(np.minimum(_as_floats(event), self.limit), -self.limit)


@stock
class NormalizeReward(Connector):
    """Divides rewards by the running deviation (plus 1e-6) of each slot's discounted return.

    The return starts again with each episode. The statistics take the whole batch first, and
    freeze, save and synchronise as those of `MeanStdFilter` do.
    """

    needs_spaces: ClassVar[bool] = False

    def __init__(self, gamma: float = 0.99, clip: float | None = 10.0) -> None:
        self.gamma = check_number(
            "NormalizeReward: gamma", gamma, at_least=0, at_most=1, error=ConnectorError
        )
        self.clip = check_limit("NormalizeReward: clip", clip or None, error=ConnectorError)
        self.stats = RunningStats()
        # Two deep, so that the return from before a failed step can be put back.
        self.returns = History(np.float64(0), 2, owner=self.name)

    @property
    def lookback(self) -> int:
        return 0  # no output depends on an earlier step, given the statistics

    @property
    def count(self) -> int:
        return self.stats.count

    @property
    def mean(self) -> float:
        return float(self.stats.mean[0])

    @property
    def var(self) -> float:
        return float(self.stats.var[0])

    def on_env_step(self, event: EnvStep) -> None:
        reward, moved = _as_floats(event), ~event.first
        if not np.isfinite(reward).all():
            row = int(np.argmin(np.isfinite(reward)))
            raise ConnectorError(
                f"{self.name}: expected finite rewards, found {reward[row]} in "
                f"{name_row(event, row)}"
            )
        if not self.training and not self.count and moved.any():
            raise ConnectorError(
                f"{self.name}: it is frozen and has seen no rewards, so it has no statistics; "
                "train it, or load them, first"
            )
        returns = self.returns.latest(event) * self.gamma + reward
        self.returns.push(returns, event)
        if self.training:
            self.stats.update(returns[moved, None])
        scaled = reward / self.stats.moments.divisor()
        if self.clip is not None:
            scaled = np.maximum(np.minimum(scaled, self.clip), -self.clip)
        event.reward = scaled.astype(reward.dtype, copy=False)

    def statistics_width(self, stats: RunningStats) -> int | None:
        return 1 if stats is self.stats else None
