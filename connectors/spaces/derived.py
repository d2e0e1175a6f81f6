"""Deriving one space from another, and writing spaces as plain data."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.spaces.layout import ARRAY_SPACES, Layout, bounds

MAX_VALUES = 2**26
"""The most values that a connector makes of one observation."""


MAX_BYTES, MAX_GROWTH = 2**27, 32
"""A pipeline makes at most this many bytes of an observation, plus this many times its size."""

_ROOM: ContextVar[list[int] | None] = ContextVar("rlbus_room", default=None)  # the limit, and used


@contextmanager
def sized_together(space: Any) -> Iterator[None]:
    """Hold all that the block makes of this observation space to one limit."""
    given = space.values() if isinstance(space, dict) else [space]
    leaves = [leaf for one in given for leaf in Layout(one, "Pipeline: obs").leaves]
    size = sum(bounds(leaf)[0].nbytes for leaf in leaves if isinstance(leaf, ARRAY_SPACES))
    token = _ROOM.set([MAX_BYTES + MAX_GROWTH * size, 0])
    try:
        yield
    finally:
        _ROOM.reset(token)


def check_size(who: str, values: int, itemsize: int = 4) -> None:
    """Call this before making a space, so that a small file cannot take gigabytes."""
    if values > MAX_VALUES:
        raise ConnectorError(
            f"{who}: one observation would hold {values:,} values, past the limit of {MAX_VALUES:,}"
        )
    if (room := _ROOM.get()) is not None:
        room[1] += values * itemsize
        if room[1] > room[0]:
            raise ConnectorError(
                f"{who}: the pipeline would make {room[1]:,} bytes of one observation, past the "
                f"limit of {room[0]:,}"
            )


def one_space(space: Any, who: str) -> Any:
    """Return the space that all agents share, given one space or a dict of them."""
    if not isinstance(space, dict):
        return space
    (first, shared), *others = space.items()
    for other, different in others:
        if different != shared:
            raise ConnectorError(
                f"{who}: expected one space for all, found {shared} for {first!r} and {different} "
                f"for {other!r}; give each policy its own pipeline with PerAgent"
            )
    return shared


def unbounded(shape: tuple[int, ...], dtype: Any = np.float32) -> spaces.Box:
    """Return the Box of all values of this dtype."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, dtype.type)
    if dtype.kind == "b":
        return spaces.Box(0, 1, shape, dtype.type)
    return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype.type)


def _with_bounds(leaf: Any, low: Any, high: Any) -> Space[Any]:
    low, high = np.asarray(low, leaf.dtype), np.asarray(high, leaf.dtype)
    if isinstance(leaf, spaces.Box):
        return spaces.Box(low, high, dtype=low.dtype.type)
    if isinstance(leaf, spaces.MultiBinary):
        return spaces.MultiBinary(low.shape)
    if low.ndim == 0:
        return _discrete(int(high - low + 1), int(low), leaf.dtype)
    return spaces.MultiDiscrete(high - low + 1, dtype=leaf.dtype, start=low)


def _discrete(n: int, start: int, dtype: Any) -> Space[Any]:
    if np.dtype(dtype) == np.int64:  # the only one before gymnasium 1.2.2, which added `dtype`
        return spaces.Discrete(n, start=start)
    return spaces.Discrete(n, start=start, dtype=dtype)


def with_zero(leaf: Any) -> Space[Any]:
    """Widen an array space so that it holds zero padding."""
    low, high = bounds(leaf)
    return _with_bounds(leaf, np.minimum(low, 0), np.maximum(high, 0))


def repeated(who: str, leaf: Any, count: int, axis: int | None) -> Space[Any]:
    """Return the space of `count` values joined on `axis`, or on a new first axis for `None`."""
    check_size(who, count * max(math.prod(leaf.shape), 1), leaf.dtype.itemsize)

    def repeat(bound: Any) -> Any:
        if axis is None:
            return np.repeat(bound[None], count, axis=0)
        return np.tile(bound, [count if i == axis else 1 for i in range(bound.ndim)])

    return _with_bounds(leaf, *map(repeat, bounds(leaf)))


def space_to_data(space: Any) -> Any:
    """Describe a space, or a dict of spaces by agent, in numbers, text and arrays."""
    if space is None:
        return None
    if isinstance(space, spaces.Dict | dict):
        kind = "Dict" if isinstance(space, spaces.Dict) else "by agent"
        return {"type": kind, "spaces": [[key, space_to_data(sub)] for key, sub in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [space_to_data(sub) for sub in space.spaces]}
    if isinstance(space, spaces.Box):
        data = {"type": "Box", "low": space.low.copy(), "high": space.high.copy()}
        if space.low.dtype.kind in "iu":  # an integer cannot say that its bound is infinite
            data["bounded"] = [np.array(space.bounded_below), np.array(space.bounded_above)]
        return data
    if isinstance(space, spaces.Discrete):
        dtype = np.dtype(space.dtype).name
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.copy(), "start": space.start.copy()}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": space.n}
    if isinstance(space, spaces.Text):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "Text", **lengths, "charset": space.characters}
    raise ConnectorError(
        "a pipeline can store Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict and Tuple "
        f"spaces, found {space}"
    )


def space_from_data(data: Mapping[str, Any] | None) -> Any:
    """Undo `space_to_data`."""
    if data is None:
        return None
    match data["type"]:
        case "by agent":
            return {key: space_from_data(sub) for key, sub in data["spaces"]}
        case "Dict":
            return spaces.Dict([(key, space_from_data(sub)) for key, sub in data["spaces"]])
        case "Tuple":
            return spaces.Tuple([space_from_data(sub) for sub in data["spaces"]])
        case "Box":
            return _box_from_data(data)
        case "Discrete":
            return _discrete(data["n"], data["start"], data["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], data["nvec"].dtype, start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Text":
            least, charset = data["min_length"], data["charset"]
            return spaces.Text(data["max_length"], min_length=least, charset=charset)
        case unknown:
            raise ConnectorError(f"expected a known type of space, found {unknown!r}")


def _box_from_data(data: Mapping[str, Any]) -> spaces.Box:
    box = spaces.Box(data["low"], data["high"], dtype=data["low"].dtype)
    if box.low.dtype.kind in "iu":
        below, above = (np.broadcast_to(flags, box.shape) for flags in data["bounded"])
        box.bounded_below, box.bounded_above = below.astype(bool), above.astype(bool)
    return box


def brief(space: Any) -> str:
    """Describe a space on one line, however many bounds it has."""
    if isinstance(space, spaces.Dict | dict):
        inner = ", ".join(f"{key!r}: {brief(sub)}" for key, sub in space.items())
        return f"Dict({inner})" if isinstance(space, spaces.Dict) else f"{{{inner}}}"
    if isinstance(space, spaces.Tuple):
        return f"Tuple({', '.join(map(brief, space.spaces))})"
    if isinstance(space, spaces.Box) and space.low.size:
        low, high = float(space.low.min()), float(space.high.max())
        return f"Box({low:g}, {high:g}, {space.shape}, {space.dtype})"
    return " ".join(str(space).split())
