"""What a connector offers in order to run in compiled code, and what it is given there."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from gymnasium import Space
from numpy.typing import NDArray

from rlbus.connectors.pure.sums import Sums
from rlbus.connectors.state.statistics import RunningStats
from rlbus.kernels.compensated import TOO_LARGE_FOR_FLOAT32
from rlbus.kernels.generic import EPSILON, TOO_LARGE
from rlbus.utils.types import Array, Tree


@dataclass(eq=False)  # torch.compile cannot follow the constructors that attrs writes
class PureCall:
    """The values of one call to a `PureForm`. Every array has a row for each slot.

    Attributes:
        xp: The Array API functions of the library in use.
        obs: In `step`, the observations. Replace them.
        reward: In `step`, the float32 rewards that led to them, and 0 on `first` rows. Replace
            them. To show them to the policy, list `"rewards"` in the connector's `replay_needs`.
        first: In `step`, the rows that begin an episode.
        repeated: In `step`, the rows that hold no true observation, and so enter no statistic.
        action: In `act`, what the environment will get. Replace it.
        policy_action: In `act`, what the policy gave.
        extras: In `act`, the policy's other outputs, or `None`.
        training: Whether the connector may update its statistics.
        constants: The form's constants, as arrays of this library.
        memory: What the form remembers, which is all zeros on `first` rows. Assign new arrays.
        statistics: The form's statistics, for `update` and `normalize`.
        dtypes: The library's dtype for each NumPy name, for `cast`.
    """

    xp: Any
    dtypes: Mapping[str, Any]
    obs: Tree = None
    reward: Array = None
    first: Array = None
    repeated: Array = None
    action: Tree = None
    policy_action: Tree = None
    extras: Mapping[str, Tree] | None = None
    training: bool = False
    constants: Mapping[str, Array] = field(default_factory=dict)
    memory: dict[str, Array] = field(default_factory=dict)
    statistics: dict[str, Sums] = field(default_factory=dict)

    def cast(self, array: Array, dtype: str) -> Array:
        """Return the array in the dtype of this name, or in its 32-bit form where JAX lacks it."""
        return self.xp.astype(array, self.dtypes[dtype], copy=False)

    def where(self, rows: Array, chosen: Array, others: Array) -> Array:
        """Return `chosen` on the rows whose flag is set, and elsewhere `others`."""
        return self.xp.where(self.xp.reshape(rows, (-1, *[1] * (others.ndim - 1))), chosen, others)

    def clip(self, array: Array, limit: float | None) -> Array:
        """Keep floats within `limit` of 0. `None` is no limit, and NaN stays NaN."""
        if limit is None:
            return array
        # Not `xp.clip`, which for torch indexes by a mask in older array-api-compat.
        return self.xp.where(array > limit, limit, self.xp.where(array < -limit, -limit, array))

    def update(self, name: str, rows: Array, left_out: Array) -> None:
        """Do `RunningStats.update`, if the connector is training. Rows with NaN are left out."""
        if not self.training:
            return
        xp, sums = self.xp, self.statistics[name]
        rows = xp.astype(rows, sums.mean.high.dtype, copy=False)
        kept = xp.all(self._usable(rows), axis=1) & ~left_out
        self.statistics[name] = sums.plus(xp, rows, kept)

    def normalize(
        self,
        name: str,
        rows: Array,
        demean: bool = True,
        destd: bool = True,
        clip: float | None = None,
    ) -> Array:
        """Do `RunningStats.normalize`. A value that the statistics would refuse gives NaN."""
        xp, (samples, mean, squares) = self.xp, self.statistics[name]
        rows = scaled = xp.astype(rows, mean.high.dtype, copy=False)
        if demean:
            scaled = (scaled - mean.high) - mean.low
        if destd:
            variance = squares.high / xp.where(samples.high > 1, samples.high - 1, 1.0)
            scaled = scaled * (1 / (xp.sqrt(variance) + EPSILON))
        return self.cast(xp.where(self._usable(rows), self.clip(scaled, clip), math.nan), "float32")

    def _usable(self, rows: Array) -> Array:
        if rows.dtype == self.xp.float32:  # frozen statistics sum no squares that could overflow
            return self.xp.abs(rows) < (TOO_LARGE_FOR_FLOAT32 if self.training else math.inf)
        return self.xp.abs(rows) < self.xp.asarray(TOO_LARGE, dtype=rows.dtype)


class PureForm:
    """A connector's work on steps and actions, with no state of its own and no look at any value.

    Return one from `Connector.pure_form`, and the connector runs under `to_module` and
    `functional`. Use only `call.xp`, and let no shape or branch depend on a value.
    """

    constants: Mapping[str, NDArray[Any]] = MappingProxyType({})
    """NumPy arrays that it needs, which come back on the device as `call.constants`."""
    memory: Mapping[str, Space[Any]] = MappingProxyType({})
    """The array space of each value that it keeps for a slot, as `call.memory`."""
    statistics: Mapping[str, RunningStats] = MappingProxyType({})
    """The connector's statistics, by the names that `call.update` and `call.normalize` take."""
    changes_only_rewards = False
    """Whether an exported policy that is not shown rewards can do without it."""

    def step(self, call: PureCall) -> None:
        """Replace `call.obs` or `call.reward`."""

    def act(self, call: PureCall) -> None:
        """Replace `call.action`, or remember it."""
