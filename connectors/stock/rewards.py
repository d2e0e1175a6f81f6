"""Clipping and scaling rewards. Episodes and metrics keep the raw ones."""

import math
from typing import Any, ClassVar

import numpy as np

from rlbus import kernels
from rlbus.connectors.errors import ConnectorError, name_row
from rlbus.connectors.pure.form import PureCall, PureForm
from rlbus.connectors.registry import stock
from rlbus.connectors.spaces.derived import unbounded
from rlbus.connectors.state.history import History
from rlbus.connectors.state.statistics import RunningStats
from rlbus.connectors.stock.base import Stock
from rlbus.events import EnvStep
from rlbus.utils.checks import check_flag, check_limit, check_number


def _as_floats(event: EnvStep) -> Any:
    """Return the rewards as floats, with 0 on first rows."""
    reward = event.reward if event.reward.dtype.kind == "f" else event.reward.astype(float)
    return kernels.clear_rows(reward, event.first)


@stock
class ClipReward(Stock):
    """Replaces each reward by its sign, or clamps it to `[-limit, limit]`. Give one of the two.

    Args:
        sign: Whether to give -1, 0 or 1.
        limit: How far from 0 a reward may be.

    Raises:
        ConnectorError: Both are given, or `limit` is not positive.
    """

    binding_settings: ClassVar[tuple[str, ...]] = ("sign", "limit")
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

    def pure_form(self) -> PureForm:
        return _PureClip(self)


class _PureClip(PureForm):
    changes_only_rewards = True

    def __init__(self, owner: ClipReward) -> None:
        self._sign, self._limit = owner.sign, owner.limit

    def step(self, call: PureCall) -> None:
        xp, reward = call.xp, call.reward
        if self._sign:
            call.reward = xp.where(reward > 0, 1.0, xp.where(reward < 0, -1.0, reward))
        else:
            call.reward = call.clip(reward, self._limit)


@stock
class NormalizeReward(Stock):
    """Divides rewards by the running deviation (plus 1e-6) of each slot's discounted return.

    The return starts again with each episode. The statistics take the whole batch first, and
    freeze, save and synchronise as those of `MeanStdFilter` do.

    Args:
        gamma: The discount of that return.
        clip: How far from 0 an output may be. `None` is no limit.

    Attributes:
        stats: The statistics of the returns.

    Raises:
        ConnectorError: A reward is not finite, or it is frozen before it has any statistics.
    """

    binding_settings: ClassVar[tuple[str, ...]] = ("gamma",)
    learns_from_rewards: ClassVar[bool] = True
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
        """How many returns it has learnt from."""
        return self.stats.count

    @property
    def mean(self) -> float:
        """Their mean."""
        return float(self.stats.mean[0])

    @property
    def var(self) -> float:
        """Their variance (ddof 1)."""
        return float(self.stats.var[0])

    def on_env_step(self, event: EnvStep) -> None:
        reward, stats, learns = _as_floats(event), self.stats, self.training
        if not learns and not stats.count and not kernels.all_set(event.first):
            raise ConnectorError(
                f"{self.name}: it is frozen and has seen no rewards, so it has no statistics; "
                "train it, or load them, first"
            )
        before, limit = self.returns.latest(event), self.clip or math.inf
        with stats.lock:
            outcome = kernels.scale_rewards(
                stats.moments, before, reward, event.first, self.gamma, limit, learns
            )
            if outcome is None:
                row = int(np.argmax(np.nan_to_num(np.abs(reward), nan=np.inf)))
                raise ConnectorError(
                    f"{self.name}: expected finite rewards, found {reward[row]} in "
                    f"{name_row(event, row)}"
                )
            stats.moments, returns, event.reward = outcome
        self.returns.push(returns, event)

    def statistics_width(self, stats: RunningStats) -> int | None:
        return 1 if stats is self.stats else None

    def pure_form(self) -> PureForm:
        return _PureScale(self)


class _PureScale(PureForm):
    changes_only_rewards = True

    def __init__(self, owner: NormalizeReward) -> None:
        self.statistics = {"stats": owner.stats}
        self.memory = {"returns": unbounded(())} if owner.training else {}
        self._gamma, self._clip = owner.gamma, owner.clip or None

    def step(self, call: PureCall) -> None:
        if call.training:
            returns = call.memory["returns"] = call.memory["returns"] * self._gamma + call.reward
            call.update("stats", returns[:, None], call.first)
        scaled = call.normalize("stats", call.reward[:, None], demean=False, clip=self._clip)
        call.reward = scaled[:, 0]
