"""What the stock connectors share: how they pickle, guard their settings and place arrays."""

from typing import Any, ClassVar, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from rlbus.connectors import pickling
from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.registry import is_stock
from rlbus.connectors.state.history import History
from rlbus.events import EnvStep
from rlbus.utils import arrays
from rlbus.utils.trees import map_leaves, tensor_in
from rlbus.utils.types import Array, Tree

_MAX_PLACED = 1024
_PLACED: dict[Any, Array] = {}


class Stock(Connector):
    """Pickles as its settings and its state. What `setup` works out is worked out again."""

    _fixed_by_setup: ClassVar[tuple[str, ...]] = ()  # the settings that only `setup` reads

    def __setattr__(self, name: str, value: Any) -> None:
        is_fixed = name in self._fixed_by_setup and self.input_spaces is not None
        if is_fixed and name in vars(self) and repr(vars(self)[name]) != repr(value):
            raise ConnectorError(
                f"{self.name}: {name} cannot change once it is set up, as its spaces and state "
                f"depend on it; put a new {self.name} in the pipeline"
            )
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if not is_stock(self):  # a subclass has attributes that only it knows
            return super().__reduce_ex__(protocol)
        settings = self.config()
        kept = {
            name: value
            for name, value in vars(self).items()
            if name not in settings and (not name.startswith("_") or isinstance(value, History))
        }
        kept |= {"training": self.training, "keep_tensors": self.keep_tensors}
        return pickling.reduced(self, pickling.stamped({"settings": settings, "attributes": kept}))

    def __setstate__(self, state: Any) -> None:
        found = pickling.format_of(state)
        if found == 1:  # plain attributes, with those of `__slots__` apart
            kept = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state
        else:
            kept = state["attributes"]
            type(self).__init__(self, **state["settings"])
            if found == 2:  # for format 1, `upgrades` does this
                self.upgrade()
            if kept.get("input_spaces"):
                self.policy_action_space = kept["policy_action_space"]
                self.setup(*kept["input_spaces"])
        for name, value in kept.items():
            object.__setattr__(self, name, value)

    def upgrade(self) -> None:
        """Make settings that 0.1 or 0.2.0 stored mean what they meant. Call it before `setup`."""


def beside_obs(owner: str, values: Tree, event: EnvStep) -> Tree:
    """Return arrays in the library, and on the device, of the event's observations."""
    example = tensor_in(event.obs)
    return map_leaves(lambda leaf: arrays.beside(owner, leaf, example, ConnectorError), values)


def shown_rewards(event: EnvStep) -> Array:
    """Return the rewards beside the observations, with 0 on first rows."""
    example = tensor_in(event.obs)
    if arrays.is_on_device(example) and event.first.all():  # no need to wait for an upload
        xp = arrays.namespace(example)
        return xp.zeros(event.first.shape, dtype=xp.float32, device=arrays.device(example))
    return arrays.like(np.where(event.first, 0, event.reward), example)


def constant_like(constant: NDArray[Any], reference: Array) -> Array:
    """Do `arrays.like`, but upload equal values to a device only once. Never edit the result."""
    if not arrays.is_tensor(reference):
        return constant
    held = arrays.held_dtype(constant.dtype, reference)
    place = type(reference), str(arrays.device(reference)), held
    key = place, constant.dtype, constant.shape, constant.tobytes()
    if (placed := _PLACED.get(key)) is None:
        if len(_PLACED) >= _MAX_PLACED:
            _PLACED.clear()
        placed = _PLACED[key] = arrays.like(constant.copy(), reference)
    return placed
