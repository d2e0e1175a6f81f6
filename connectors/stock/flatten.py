"""Turning any observation into float32 vectors."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rlbus.connectors.errors import ConnectorError, name_row
from rlbus.connectors.pure.batches import checked_leaves
from rlbus.connectors.pure.form import PureCall, PureForm
from rlbus.connectors.registry import stock
from rlbus.connectors.spaces.derived import check_size, unbounded
from rlbus.connectors.spaces.layout import Layout, bounds
from rlbus.connectors.state.verdicts import refuse_where
from rlbus.connectors.stock.base import Stock, constant_like
from rlbus.events import EnvStep
from rlbus.utils import arrays
from rlbus.utils.checks import check_flag, check_list
from rlbus.utils.types import Array, Flags, Space, Tree


class Encoder:
    """Writes a space's values as rows: categories one-hot, arrays row-major, Dict keys sorted."""

    def __init__(self, space: Space, what: str) -> None:
        self.layout = Layout(space, what).require_arrays()
        # For a leaf of categories: the lowest of each of its entries, and how many there are.
        self.categories: dict[int, tuple[NDArray[np.int64], NDArray[np.int64]]] = {}
        self.width = 0
        for index, leaf in enumerate(self.layout.leaves):
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                low, high = (bound.astype(np.int64).ravel() for bound in bounds(leaf))
                self.categories[index] = low, high - low + 1
                self.width += sum((high - low + 1).tolist())
            else:
                self.width += math.prod(leaf.shape)
        check_size(what, self.width, 16 if self.categories else 4)
        # For each column of such a leaf: its entry, and the value that sets it.
        self.columns: dict[int, tuple[NDArray[np.int64], NDArray[np.int64]]] = {}
        for index, (low, counts) in self.categories.items():
            entries = np.repeat(np.arange(len(low)), counts)
            shifts = low + counts - np.cumsum(counts)
            self.columns[index] = entries, np.arange(len(entries)) + shifts[entries]

    def __call__(self, batch: Tree, event: EnvStep, skipped: Flags | None = None) -> Array:
        """Encode a batch that fits the space. The `skipped` rows come out all zero."""
        parts, rows = [], len(event.first)
        for index, leaf in enumerate(self.layout.split(batch)):
            values = arrays.reshape(leaf, (rows, math.prod(leaf.shape[1:])))
            if index in self.categories:
                values = self._one_hot(index, arrays.astype(values, np.int64), event, skipped)
            parts.append(arrays.astype(values, np.float32))
        encoded = arrays.concat(parts, axis=1)
        if skipped is None or not skipped.any():
            return encoded
        return arrays.where_rows(skipped, arrays.namespace(encoded).zeros_like(encoded), encoded)

    def _one_hot(self, index: int, values: Array, event: EnvStep, skipped: Flags | None) -> Array:
        low, counts = (constant_like(part, values) for part in self.categories[index])
        outside = (values < low) | (values - low >= counts)
        if skipped is not None and skipped.any():
            outside = outside & ~arrays.flags_like(skipped, values)[:, None]

        def explain(row: int, entry: int) -> str:
            space = self.layout.leaves[index]
            found = arrays.to_host(values)[row].reshape(space.shape)
            return (
                f"{self.layout.name(index)}: expected a value of {space}, "
                f"found {found} in {name_row(event, row)}"
            )

        refuse_where(outside, explain)
        entries, codes = (constant_like(part, values) for part in self.columns[index])
        return arrays.namespace(values).take(values, entries, axis=1) == codes


class PureEncoder:
    """An `Encoder` for a pure form, which declares its `constants`.

    A category that is out of range cannot be refused there, so its columns are NaN.
    """

    def __init__(self, encoder: Encoder, name: str) -> None:
        self._layout, self._name = encoder.layout, name
        self.constants: dict[str, NDArray[Any]] = {}
        for index, (entries, codes) in encoder.columns.items():
            low, counts = (part[entries] for part in encoder.categories[index])
            self.constants[f"{name} {index}"] = np.stack([entries, codes, low, low + counts - 1])

    def __call__(self, call: PureCall, batch: Tree) -> Array:
        xp, parts = call.xp, []
        for index, leaf in enumerate(checked_leaves(self._layout, batch)):
            values = xp.reshape(leaf, (leaf.shape[0], math.prod(leaf.shape[1:])))
            if (table := call.constants.get(f"{self._name} {index}")) is not None:
                entries, codes, low, high = (table[row, :] for row in range(4))
                values = xp.take(call.cast(values, "int64"), entries, axis=1)
                is_known = (values >= low) & (values <= high)
                values = xp.where(is_known, call.cast(values == codes, "float32"), math.nan)
            parts.append(call.cast(values, "float32"))
        return xp.concat(parts, axis=1)


@stock
class Flatten(Stock):
    """Makes each observation one float32 vector, with categories one-hot and Dict keys sorted.

    Args:
        per_key: For a Dict, whether to give a dict with a vector for each entry.
        drop: The keys of a Dict to leave out.
        keep_arrays: Whether an observation that is one Box or MultiBinary passes unchanged, as it
            does through RLlib's preprocessor.

    Raises:
        ConnectorError: A setting does not fit the observations, or a category is out of range.
    """

    binding_settings: ClassVar[tuple[str, ...]] = ("per_key", "drop", "keep_arrays")
    _fixed_by_setup: ClassVar[tuple[str, ...]] = binding_settings

    def __init__(
        self, per_key: bool = False, drop: Sequence[Any] = (), keep_arrays: bool = False
    ) -> None:
        self.per_key = check_flag("Flatten: per_key", per_key, error=ConnectorError)
        self.drop = check_list("Flatten: drop", drop, error=ConnectorError)
        self.keep_arrays = check_flag("Flatten: keep_arrays", keep_arrays, error=ConnectorError)

    def setup(self, observation_space: Space, action_space: Space) -> Self:
        super().setup(observation_space, action_space)
        space: Any = observation_space
        what = f"{self.name}: obs"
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

    def pure_form(self) -> PureForm:
        if self.per_key:
            return _PureFlattenEach(self._encoders)
        if self._passes:
            return PureForm()
        return _PureFlatten(self._encoder, self._kept if self.drop else None)


class _PureFlatten(PureForm):
    def __init__(self, encoder: Encoder, kept: list[Any] | None) -> None:
        self._encode, self._kept = PureEncoder(encoder, "obs"), kept
        self.constants = self._encode.constants

    def step(self, call: PureCall) -> None:
        obs = call.obs if self._kept is None else {key: call.obs[key] for key in self._kept}
        call.obs = self._encode(call, obs)


class _PureFlattenEach(PureForm):
    def __init__(self, encoders: dict[Any, Encoder]) -> None:
        self._encoders = {key: PureEncoder(one, repr(key)) for key, one in encoders.items()}
        self.constants = {
            name: table for one in self._encoders.values() for name, table in one.constants.items()
        }

    def step(self, call: PureCall) -> None:
        call.obs = {key: encode(call, call.obs[key]) for key, encode in self._encoders.items()}
