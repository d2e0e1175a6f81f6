"""The running summary of one logged key."""

import math
from collections import deque
from collections.abc import Iterable
from typing import Any, Literal, get_args

import numpy as np

from rlbus.utils.checks import as_number, check_count

Reduction = Literal[
    "ema", "mean", "min", "max", "sum", "lifetime_sum", "item", "item_series", "percentiles"
]

MAX_SERIES = 100_000
"""The most values that `item_series` or `percentiles` holds between two reports."""

_SERIES = ("item_series", "percentiles")
_PERCENTILES = (0, 50, 75, 90, 95, 99, 100)


class Summary:
    """Holds the window's values, and folds all others into `value`, which stands for `weight`."""

    def __init__(
        self,
        reduce: Reduction,
        window: int | None = None,
        ema_coeff: float | None = None,
        percentiles: Iterable[float] | None = None,
    ) -> None:
        if reduce not in get_args(Reduction):
            raise ValueError(f"reduce must be one of {get_args(Reduction)}, found {reduce!r}")
        if window is not None:
            if reduce in ("ema", "lifetime_sum", "item"):
                raise ValueError(f"reduce={reduce!r} takes no window")
            window = check_count("window", window)
        if reduce == "ema":
            ema_coeff = 0.01 if ema_coeff is None else float(ema_coeff)
            if not 0 < ema_coeff <= 1:
                raise ValueError(f"ema_coeff must be above 0 and at most 1, found {ema_coeff}")
        elif ema_coeff is not None:
            raise ValueError(f"ema_coeff needs reduce='ema', found reduce={reduce!r}")
        if reduce == "percentiles":
            percentiles = list(_PERCENTILES if percentiles is None else percentiles)
            if not all(0 <= one <= 100 for one in percentiles):
                raise ValueError(f"percentiles must be from 0 to 100, found {percentiles}")
        elif percentiles is not None:
            raise ValueError(f"percentiles needs reduce='percentiles', found reduce={reduce!r}")
        self.reduce = reduce
        self.settings: dict[str, Any] = {
            "reduce": reduce,
            "window": window,
            "ema_coeff": ema_coeff,
            "percentiles": percentiles,
        }
        self.recent: deque[Any] = deque(maxlen=window or 0)
        self.value: Any = None
        self.weight = 0
        self.fresh = False
        """Whether anything, even a NaN, has come since it was last cleared."""
        self.has_nan = False
        """Whether a NaN has. It is not folded in, or it would spoil a lasting value for good."""

    @property
    def lasts(self) -> bool:
        return self.reduce in ("ema", "lifetime_sum")

    def push(self, value: Any) -> None:
        if self.reduce not in ("item", "item_series"):
            number = as_number(value)
            if number is None:
                raise TypeError(f"reduce={self.reduce!r} takes one number, found {value!r:.80}")
            value = number
            self.has_nan |= math.isnan(number)
        if self.recent.maxlen:
            self.recent.append(value)
        elif self.reduce == "ema":
            if self._counts(value):
                old, coeff = self.value, self.settings["ema_coeff"]
                self.value = value if old is None else coeff * value + (1 - coeff) * old
                self.weight += 1
        elif self._counts(value):
            self.merge([value] if self.reduce in _SERIES else value, 1)
        self.fresh = True

    def merge(self, value: Any, weight: int) -> None:
        """Fold in what another summary's `folded` gave."""
        if self.reduce in _SERIES and self.weight + weight > MAX_SERIES:
            raise ValueError(
                f"reduce={self.reduce!r} holds at most {MAX_SERIES:,} values between reports; "
                "give it a window"
            )
        self.fresh = True
        if not weight:
            return
        if self.reduce in _SERIES:
            self.value = self.value or []
            self.value += value
        elif self.value is None or self.reduce == "item":
            self.value = value
        elif self.reduce == "ema":
            mine = self.value * self.weight if self.weight else 0.0
            self.value = (mine + value * weight) / (self.weight + weight)
        elif self.reduce in ("min", "max"):
            self.value = (min if self.reduce == "min" else max)(self.value, value)
        else:
            self.value += value  # a mean is kept as a sum, and divided when it is read
        self.weight += weight

    def folded(self) -> tuple[Any, int]:
        """Return all that it holds as one value, and the number of logged values behind it."""
        values = [value for value in self.recent if self._counts(value)]
        weight = self.weight + len(values)
        if self.reduce in _SERIES:
            return (self.value or []) + values, weight
        if not values:
            return self.value, weight
        if self.value is not None:
            values.append(self.value)
        fold: Any = {"min": min, "max": max}.get(self.reduce, sum)
        return fold(values), weight

    def read(self) -> Any:
        value, weight = self.folded()
        if self.reduce in ("item", "item_series"):
            return value
        if self.reduce == "percentiles":
            ranks = self.settings["percentiles"]
            found = np.percentile(value, ranks).tolist() if value else [math.nan] * len(ranks)
            return dict(zip(ranks, found, strict=True))
        if value is None:
            return 0 if self.reduce == "lifetime_sum" else math.nan
        return value / weight if self.reduce == "mean" else value

    def report(self) -> Any:
        """As `read`, but NaN if one has come."""
        value = self.read()
        if not self.has_nan:
            return value
        return dict.fromkeys(value, math.nan) if self.reduce == "percentiles" else math.nan

    def clear(self) -> None:
        self.recent.clear()
        self.weight, self.fresh, self.has_nan = 0, False, False
        if not self.lasts:
            self.value = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "settings": dict(self.settings),
            "recent": list(self.recent),
            "value": list(self.value or ()) if self.reduce in _SERIES else self.value,
            "weight": self.weight,
            "fresh": self.fresh,
        } | ({"has_nan": True} if self.has_nan else {})

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Summary":
        summary = cls(**state["settings"])
        summary.recent.extend(state["recent"])
        summary.value = list(state["value"]) if summary.reduce in _SERIES else state["value"]
        summary.weight, summary.fresh = state["weight"], state["fresh"]
        summary.has_nan = "has_nan" in state
        return summary

    def _counts(self, value: Any) -> bool:
        return self.reduce in ("item", "item_series") or not math.isnan(value)
