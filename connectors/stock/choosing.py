"""Which parts of an observation a filter or a stack changes."""

from collections.abc import Sequence
from typing import Any

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.stock.base import Stock
from rlbus.utils.checks import check_list
from rlbus.utils.types import Space

MASKS = ("action_mask", "action_masks")

Keys = list[Any] | None


class ChoosesLeaves(Stock):
    """Changes the entries in `keys`, or all. An action mask, at any depth, only if it is named."""

    keys: Keys = None
    """As given."""
    _is_to_name_masks = False

    def upgrade(self) -> None:
        """Up to 0.2.0 masks were changed too, so the next `setup` adds them to `keys`."""
        self._is_to_name_masks = True

    def keys_with_masks(self, keys: Keys, space: Space) -> Keys:
        """Return the `keys` that choose today what these chose of this space up to 0.2.0."""
        layout = Layout(space, self.name)
        paths = [layout.paths[index] for index in self._under(keys, layout)]
        masks = [mask for mask in MASKS if any(mask in path for path in paths)]
        if not masks:
            return keys
        return list(dict.fromkeys([*(keys or [path[0] for path in layout.paths]), *masks]))

    def _can_change(self, leaf: Any) -> bool:
        return True

    def _choose(self, layout: Layout) -> list[int]:
        """Return the places of the leaves to change."""
        if self._is_to_name_masks:
            # Past `__setattr__`, as the setting keeps its meaning.
            vars(self)["keys"] = self.keys_with_masks(self.keys, layout.space)
            self._is_to_name_masks = False
        keys, paths = self.keys, layout.paths
        known = list(dict.fromkeys(key for p in paths for key in p if key in (p[0], *MASKS)))
        if keys is not None and (not keys or any(key not in known for key in keys)):
            raise ConnectorError(f"{self.name}: expected keys among {known}, found {keys}")
        spared = {mask for mask in MASKS if mask not in (keys or ())}
        return [index for index in self._under(keys, layout) if spared.isdisjoint(paths[index])]

    def _under(self, keys: Keys, layout: Layout) -> list[int]:
        return [
            index
            for index, (path, leaf) in enumerate(zip(layout.paths, layout.leaves, strict=True))
            if self._can_change(leaf) and (keys is None or any(key in keys for key in path[:1]))
        ]


def checked_keys(owner: str, keys: Sequence[Any] | None) -> Keys:
    return None if keys is None else check_list(f"{owner}: keys", keys, error=ConnectorError)
