"""Names for the kinds of value that public signatures take.

The core imports no framework, so a type checker sees an array, and a tree of them, as anything.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import gymnasium

Array: TypeAlias = Any
"""An array of NumPy, or of any library that follows the Array API standard."""

Tree: TypeAlias = Any
"""An `Array`, or dicts and tuples of them, nested to any depth."""

Info: TypeAlias = Any
"""A batch's infos: one dict of arrays, as gymnasium gives, a list with a dict a row, or `None`."""

if TYPE_CHECKING:
    Space: TypeAlias = gymnasium.Space[Any]
    """A gymnasium space, of one slot."""
else:
    Space = Any  # gymnasium is slow to import, and the bus does not need it

Spaces: TypeAlias = Space | Mapping[Any, Space]
"""One `Space`, or a plain dict of them by agent."""

State: TypeAlias = dict[str, Any]
"""What `state_dict` gives: numbers, text, bytes, arrays, and containers of those."""

Flags: TypeAlias = NDArray[np.bool_]
"""One boolean a row, on the host."""

Slots: TypeAlias = NDArray[np.intp]
"""The slot of each row, on the host."""

StrPath: TypeAlias = str | os.PathLike[str]
"""A path on the disk."""
