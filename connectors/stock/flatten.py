"""Turning any observation into float32 vectors."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError, name_row
from rlbus.connectors.registry import stock
from rlbus.connectors.spaces.derived import check_size, unbounded
from rlbus.connectors.spaces.layout import Layout, bounds
from rlbus.events import EnvStep
from rlbus.utils.checks import check_flag, check_list


class Encoder:
    """Writes a space's values as rows: categories one-hot, arrays row-major, Dict keys sorted."""

    def __init__(self, space: Any, what: str) -> None:
        self.layout = Layout(space, what).require_arrays()
        self.width = 0
        # Per leaf: its columns and, for categories, their bounds and the column of each lowest.
        self._parts: list[tuple[slice, tuple[Any, Any, Any] | None]] = []
        for leaf in self.layout.leaves:
            size, categories = math.prod(leaf.shape), None
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                low, high = (bound.astype(np.int64).ravel() for bound in bounds(leaf))
                counts = high - low + 1
                size = sum(counts.tolist())
                categories = low, high, self.width + np.cumsum(counts) - counts
            self._parts.append((slice(self.width, self.width + size), categories))
            self.width += size
        check_size(what, self.width)

    def __call__(self, batch: Any, event: EnvStep, skipped: Any = None) -> NDArray[np.float32]:
        """Encode a batch that fits the space. The `skipped` rows come out all zero."""
        rows = np.arange(len(event.first))
        encoded = np.zeros((len(rows), self.width), np.float32)
        picked: Any = slice(None)
        if skipped is not None:
            rows = picked = rows[~skipped]
        for index, leaf in enumerate(self.layout.split(batch)):
            columns, categories = self._parts[index]
            values = leaf[picked].reshape(len(rows), math.prod(leaf.shape[1:]))
            if categories is None:
                encoded[picked, columns] = values
                continue
            low, high, origin = categories
            values = values.astype(np.int64)
            outside = (values < low) | (values > high)
            if outside.any():
                row = rows[outside.any(axis=1)][0]
                raise ConnectorError(
                    f"{self.layout.name(index)}: expected a value of {self.layout.leaves[index]}, "
                    f"found {leaf[row]} in {name_row(event, row)}"
                )
            encoded[rows[:, None], values - low + origin] = 1.0
        return encoded


@stock
class Flatten(Connector):
    """Makes each observation one float32 vector, with categories one-hot and Dict keys sorted.

    For a Dict, `drop` leaves keys out, and `per_key` gives a dict with a vector for each entry.
    With `keep_arrays`, an observation that is one Box or MultiBinary passes unchanged, as it does
    through RLlib's preprocessor.
    """

    def __init__(
        self, per_key: bool = False, drop: Sequence[Any] = (), keep_arrays: bool = False
    ) -> None:
        self.per_key = check_flag("Flatten: per_key", per_key, error=ConnectorError)
        self.drop = check_list("Flatten: drop", drop, error=ConnectorError)
        self.keep_arrays = check_flag("Flatten: keep_arrays", keep_arrays, error=ConnectorError)

    def setup(self, observation_space: Any, action_space: Any) -> Self:
        super().setup(observation_space, action_space)
        space, what = observation_space, f"{self.name}: obs"
        if self.per_key or self.drop:
            if not isinstance(space, spaces.Dict):
                raise ConnectorError(f"{self.name}: per_key and drop need a Dict, found {space}")
            self._kept = [key for key in space if key not in self.drop]
            if not self._kept or any(key not in space.spaces for key in self.drop):
                raise ConnectorError(
                    f"{self.name}: expected to drop some of {list(space)}, found {self.drop}"
                )
            space = spaces.Dict([(key, space[key]) for key in self._kept])
        self._passes = self.keep_arrays and isinstance(space, spaces.Box | spaces.MultiBinary)
        if self.per_key:
            self._encoders = {key: Encoder(space[key], f"{what}[{key!r}]") for key in space}
            self.observation_space = spaces.Dict(
                [(key, unbounded((encoder.width,))) for key, encoder in self._encoders.items()]
            )
        elif not self._passes:
            self._encoder = Encoder(space, what)
            self.observation_space = unbounded((self._encoder.width,))
        return self

    def on_env_step(self, event: EnvStep) -> None:
        obs = event.obs
        if self.per_key:
            event.obs = {key: encode(obs[key], event) for key, encode in self._encoders.items()}
        elif not self._passes:
            kept = {key: obs[key] for key in self._kept} if self.drop else obs
            event.obs = self._encoder(kept, event)
