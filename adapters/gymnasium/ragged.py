"""Batches of the spaces that have no array form: Sequence, Graph, OneOf and a user's own.

gymnasium gives such a batch as a tuple with an item a slot. To rlbus a tuple is a Tuple space, and
rows lie in a list. Only Text stays a tuple, since strings cannot be taken for anything else.
"""

from collections.abc import Callable
from typing import Any

from gymnasium import spaces

from rlbus.connectors.spaces.layout import ARRAY_SPACES, Layout
from rlbus.utils.types import Space, Tree


class Ragged:
    """Converts the batches of one space. Those of most spaces need nothing."""

    def __init__(self, space: Space, what: str) -> None:
        self._layout = Layout(space, what)
        plain = (*ARRAY_SPACES, spaces.Text)
        self._places = [
            i for i, one in enumerate(self._layout.leaves) if not isinstance(one, plain)
        ]

    def for_bus(self, batch: Tree) -> Tree:
        return self._convert(batch, tuple, list) if self._places else batch

    def for_gymnasium(self, batch: Tree) -> Tree:
        return self._convert(batch, list, tuple) if self._places else batch

    def _convert(self, batch: Tree, old: type, new: Callable[[Any], Any]) -> Tree:
        leaves = self._layout.split(batch)
        for place in self._places:
            if isinstance(leaves[place], old):
                leaves[place] = new(leaves[place])
        return self._layout.join(leaves)
