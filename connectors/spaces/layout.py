"""A space seen as a list of leaves, and the check that a batch fits it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.state.verdicts import refuse_where
from rlbus.events import EnvAction
from rlbus.utils import arrays
from rlbus.utils.trees import is_state, map_leaves, tensor_in

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def to_numpy(value: Any) -> NDArray[Any]:
    """Convert anything like an array. The result may share its memory."""
    array = np.asarray(arrays.to_host(value))
    is_bfloat16 = array.dtype.kind == "V" and array.dtype.name == "bfloat16"  # `name` is slow
    return array.astype(np.float32) if is_bfloat16 else array


def as_array(value: Any, keep_tensors: bool) -> Any:
    """Do `to_numpy`, or if tensors are kept, only take one out of its autograd graph."""
    return arrays.detach(value) if keep_tensors and arrays.is_tensor(value) else to_numpy(value)


def add_row_axis(value: Any, keep_tensors: bool = False) -> Any:
    """Make a batch of one from a value that has no space, such as a policy's extras."""
    return map_leaves(lambda leaf: as_array(leaf, keep_tensors)[None, ...], value, branch=is_state)


def action_rows(event: EnvAction) -> int | None:
    """Return how many rows the action must have, if the event says."""
    return None if event.slots is None else len(event.slots)


def sorted_keys(space: spaces.Dict) -> list[Any]:
    return sorted(space.spaces, key=lambda key: (type(key).__name__, key))


def _walk(space: Space[Any], path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(space, spaces.Dict):
        for key in sorted_keys(space):
            yield from _walk(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, sub in enumerate(space.spaces):
            yield from _walk(sub, (*path, index))
    else:
        yield path, space


class Layout:
    """The leaves of a space: Dict keys sorted, Tuples in order.

    `what` begins every error, as in `"FrameStack: obs"`. Tensors become NumPy arrays, unless a
    method is told to `keep` them.
    """

    def __init__(self, space: Space[Any], what: str) -> None:
        if not isinstance(space, Space):
            raise ConnectorError(f"{what}: expected a gymnasium space, found {space!r}")
        self.space = space
        self.what = what
        self.paths = [path for path, _ in _walk(space, ())]
        self.leaves: list[Any] = [leaf for _, leaf in _walk(space, ())]
        self.is_nested = self.paths != [()]
        self._shape = space.shape or ()
        self._dtype = space.dtype if isinstance(space, ARRAY_SPACES) else None

    def name(self, index: int) -> str:
        return self._at(self.paths[index])

    def require_arrays(self, places: Sequence[int] | None = None) -> "Layout":
        for index, leaf in enumerate(self.leaves):
            if not isinstance(leaf, ARRAY_SPACES) and (places is None or index in places):
                raise ConnectorError(
                    f"{self.name(index)}: expected Box, Discrete, MultiDiscrete or MultiBinary, "
                    f"found {leaf}"
                )
        return self

    def split(self, value: Any) -> list[Any]:
        """Return the value's leaves, after checking that it has the space's structure."""
        return list(self._split(self.space, value, ())) if self.is_nested else [value]

    def join(self, leaves: Sequence[Any]) -> Any:
        """Undo `split`."""
        return _join(self.space, iter(leaves), dict, tuple) if self.is_nested else leaves[0]

    def join_spaces(self, leaves: Sequence[Space[Any]]) -> Space[Any]:
        """Return a space of this structure with other leaves."""
        space: Space[Any] = _join(self.space, iter(leaves), spaces.Dict, spaces.Tuple)
        return space

    def fit(self, batch: Any, rows: int, keep: bool = False) -> Any:
        """Return the batch as arrays of the space's dtypes, or raise if that would change it."""
        if (
            type(batch) is np.ndarray
            and batch.dtype is self._dtype
            and batch.shape == (rows, *self._shape)
        ):
            return batch
        leaves = self.arrays(batch, rows, keep)
        return self.join([self._cast(index, leaf) for index, leaf in enumerate(leaves)])

    def arrays(self, batch: Any, rows: int | None, keep: bool = False) -> list[Any]:
        """Return the leaves as numeric arrays of the right shapes, in their own dtypes."""
        leaves = self.split(batch)
        for index, space in enumerate(self.leaves):
            if not isinstance(space, ARRAY_SPACES):
                continue
            leaves[index] = array = self._numbers(index, leaves[index], keep)
            if rows is None:
                rows = array.shape[0] if array.ndim else 1
            expected = (rows, *(space.shape or ()))
            if array.shape != expected:
                raise ConnectorError(
                    f"{self.name(index)}: expected shape {expected} "
                    f"({rows} rows of {space.shape}), found {tuple(array.shape)}"
                )
        if keep and self.is_nested:
            numbers = [leaf for leaf in leaves if arrays.is_array(leaf)]
            for leaf in numbers[1:]:
                arrays.require_alike(self.what, numbers[0], leaf, ConnectorError)
        return leaves

    def batch_of_one(self, value: Any, keep: bool = False) -> Any:
        """Give a bare value a row axis, in new arrays."""
        leaves = self.split(value)
        for index, space in enumerate(self.leaves):
            if not isinstance(space, ARRAY_SPACES):
                leaves[index] = [leaves[index]]
                continue
            array = self._numbers(index, leaves[index], keep)
            leaves[index] = arrays.copy(array[None, ...])
        if keep and (example := tensor_in(tuple(leaves))) is not None:  # beside a bare number
            leaves = [arrays.like(x, example) if type(x) is np.ndarray else x for x in leaves]
        return self.join(leaves)

    def strays(self, batch: Any) -> Any:
        """Tell whether a batch that fits has a value out of bounds: in a flag on its device."""
        found: Any = np.False_
        for space, leaf in zip(self.leaves, self.split(batch), strict=True):
            if isinstance(space, ARRAY_SPACES):
                low, high = bounds(space)
                if arrays.is_tensor(leaf):
                    leaf, low, high = (
                        arrays.like(x, leaf) for x in map(_floats, (leaf, low, high))
                    )
                stray = ~arrays.namespace(leaf).all((leaf >= low) & (leaf <= high))
                found = stray if found is np.False_ else found | stray
        return found

    def zeros(self) -> Any:
        return self.join([np.zeros(leaf.shape, leaf.dtype) for leaf in self.leaves])

    def _at(self, path: tuple[Any, ...]) -> str:
        return self.what + "".join(f"[{key!r}]" for key in path)

    def _numbers(self, index: int, value: Any, keep: bool) -> Any:
        if keep and arrays.is_tensor(value) and arrays.dtype_of(value).kind in "fiub":
            return arrays.detach(value)
        try:
            array = value if type(value) is np.ndarray else to_numpy(value)
        except ValueError as error:
            raise ConnectorError(f"{self.name(index)}: expected an array: {error}") from None
        if array.dtype.kind not in "fiub":
            found = type(value).__name__ if array.ndim == 0 else f"dtype {array.dtype}"
            raise ConnectorError(
                f"{self.name(index)}: expected an array of dtype {self.leaves[index].dtype}, "
                f"found {found}"
            )
        return array

    def _cast(self, index: int, array: Any) -> Any:
        space = self.leaves[index]
        if not isinstance(space, ARRAY_SPACES):
            return array
        dtype, found = np.dtype(space.dtype), arrays.dtype_of(array)
        cast = arrays.astype(array, dtype) if dtype.kind == "f" or found.kind != "f" else None
        if cast is not None and (dtype.kind == "f" or np.can_cast(found, arrays.dtype_of(cast))):
            return cast
        refusal = f"{self.name(index)}: expected dtype {dtype}, found {found}"
        if cast is None:
            raise ConnectorError(refusal)
        # A cast between signed and unsigned wraps, and casting back would hide that.
        wrapped = (_floats(cast) < 0) != (_floats(array) < 0)
        refuse_where((arrays.astype(cast, found) != array) | wrapped, lambda *place: refusal)
        return cast

    def _split(self, space: Space[Any], value: Any, path: tuple[Any, ...]) -> Iterator[Any]:
        if isinstance(space, spaces.Dict):
            if not isinstance(value, Mapping) or value.keys() != space.spaces.keys():
                found = (
                    f"keys {list(value)}" if isinstance(value, Mapping) else type(value).__name__
                )
                raise ConnectorError(
                    f"{self._at(path)}: expected a dict with keys {list(space.spaces)}, "
                    f"found {found}"
                )
            for key in sorted_keys(space):
                yield from self._split(space[key], value[key], (*path, key))
        elif isinstance(space, spaces.Tuple):
            if not isinstance(value, tuple | list) or len(value) != len(space):
                found = f"{len(value)}" if isinstance(value, tuple | list) else type(value).__name__
                raise ConnectorError(
                    f"{self._at(path)}: expected a tuple of {len(space)}, found {found}"
                )
            for index, sub in enumerate(space.spaces):
                yield from self._split(sub, value[index], (*path, index))
        else:
            yield value


def _floats(array: Any) -> Any:
    return arrays.astype(array, float)


def _join(space: Space[Any], leaves: Iterator[Any], as_dict: Any, as_tuple: Any) -> Any:
    if isinstance(space, spaces.Dict):
        parts = {key: _join(space[key], leaves, as_dict, as_tuple) for key in sorted_keys(space)}
        return as_dict([(key, parts[key]) for key in space.spaces])
    if isinstance(space, spaces.Tuple):
        return as_tuple([_join(sub, leaves, as_dict, as_tuple) for sub in space.spaces])
    return next(leaves)


def bounds(leaf: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the lowest and highest values of an array space, both included."""
    if isinstance(leaf, spaces.Box):
        return leaf.low, leaf.high
    if isinstance(leaf, spaces.MultiBinary):
        return np.zeros(leaf.shape, leaf.dtype), np.ones(leaf.shape, leaf.dtype)
    size = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
    return np.asarray(leaf.start), np.asarray(leaf.start + size - 1)
