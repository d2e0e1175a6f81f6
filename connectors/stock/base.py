"""What the stock connectors share: how they pickle, place arrays, and pick a Dict's entries."""

import warnings
from collections.abc import Sequence
from typing import Any, SupportsIndex

from gymnasium import spaces

from rlbus.connectors import pickling
from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.registry import is_stock
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.history import History
from rlbus.events import EnvStep
from rlbus.utils import arrays
from rlbus.utils.checks import check_list
from rlbus.utils.trees import map_leaves, tensor_in
from rlbus.utils.types import Tree

_MASKS = ("action_mask", "action_masks")


class Stock(Connector):
    """Pickles as its settings and its state. What `setup` works out is worked out again."""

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
        if pickling.format_of(state) == 1:  # plain attributes, with those of `__slots__` apart
            kept = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state
        else:
            kept = state["attributes"]
            type(self).__init__(self, **state["settings"])
            if kept.get("input_spaces"):
                self.policy_action_space = kept["policy_action_space"]
                self.setup(*kept["input_spaces"])
        for name, value in kept.items():
            setattr(self, name, value)


def beside_obs(owner: str, values: Tree, event: EnvStep) -> Tree:
    """Return arrays in the library, and on the device, of the event's observations."""
    example = tensor_in(event.obs)
    return map_leaves(lambda leaf: arrays.beside(owner, leaf, example, ConnectorError), values)


def checked_keys(owner: str, keys: Sequence[Any] | None) -> list[Any] | None:
    return None if keys is None else check_list(f"{owner}: keys", keys, error=ConnectorError)


def chosen_leaves(owner: str, layout: Layout, keys: Sequence[Any] | None) -> list[int]:
    """Return the places of the leaves under these keys of a Dict. `None` chooses every leaf."""
    known = list(layout.space) if isinstance(layout.space, spaces.Dict) else []
    if keys is not None and (not keys or any(key not in known for key in keys)):
        raise ConnectorError(f"{owner}: expected keys among {known}, found {keys}")
    return [index for index, path in enumerate(layout.paths) if keys is None or path[0] in keys]


def warn_of_masks(layout: Layout, changed: Sequence[int], doing: str) -> None:
    """Warn if one of these leaves is an action mask, which a policy must get as it is."""
    for index in changed:
        if any(key in _MASKS for key in layout.paths[index]):
            others = [key for key in getattr(layout.space, "spaces", ()) if key not in _MASKS]
            warnings.warn(
                f"{layout.name(index)} will be {doing}, and then no longer says which actions are "
                f"allowed; name the entries to change, as in keys={others}",
                stacklevel=2,
            )
            return
