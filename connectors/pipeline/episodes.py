"""Recorded values, as users hold them, turned into windows of arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.spaces.layout import ARRAY_SPACES, Layout, as_array
from rlbus.utils import arrays
from rlbus.utils.trees import is_state, leaves, map_leaves
from rlbus.utils.types import Array, Tree


class Episode(NamedTuple):
    """Each column is a sequence of bare values, or a nested batch of them."""

    observations: Tree
    actions: Tree
    rewards: Array
    extras: Tree


class Windows(NamedTuple):
    """Columns whose first two axes are the window and the time."""

    observations: Tree
    actions: Tree
    rewards: Array
    extras: Tree
    first: Array

    def rewards_before(self) -> Array:
        """Return the reward that led to each observation."""
        rewards = np.zeros(self.first.shape, float if self.rewards is None else self.rewards.dtype)
        if self.rewards is not None:
            rewards[:, 1:] = self.rewards
        return rewards


def one_window(episode: Episode, layouts: tuple[Layout, Layout], keep: bool, owner: str) -> Windows:
    """Make a window that begins at the episode's start."""
    observations, actions, rewards, extras = episode
    observations = _window(observations, layouts[0], keep)
    if not (count := _length(observations, owner)):
        raise ConnectorError(f"{owner}: expected an episode's observations, found none")
    columns = {
        "actions": None if actions is None or count == 1 else _window(actions, layouts[1], keep),
        "rewards": None if rewards is None else _stacked(rewards, keep)[None, ...],
        "extras": None if extras is None or count == 1 else _window_of_extras(extras, keep),
    }
    for name, column in columns.items():
        if column is not None:
            if (found := _length(column, owner)) not in (count - 1, count):
                raise ConnectorError(
                    f"{owner}: expected {count - 1} {name} between {count} observations, "
                    f"found {found}"
                )
            columns[name] = map_leaves(lambda leaf: leaf[:, : count - 1, ...], column)
    windows = Windows(observations, **columns, first=np.arange(count)[None] == 0)
    return checked(windows, keep, owner)


def as_batch(values: Any, layout: Layout, keep: bool) -> Tree:
    """Return a column as one batch of arrays."""
    if _is_nested_batch(values, layout) or not layout.is_nested:
        columns = layout.split(values)
    else:
        rows = list(map(layout.split, values))
        columns = [[row[index] for row in rows] for index in range(len(layout.leaves))]
    return layout.join(
        [
            _stacked(column, keep) if isinstance(space, ARRAY_SPACES) else _objects(column)
            for space, column in zip(layout.leaves, columns, strict=True)
        ]
    )


def is_one_episode(values: Any, layout: Layout) -> bool:
    """Tell one episode's observations from several episodes', by whether the first item is one."""
    if _is_nested_batch(values, layout):
        return True
    try:
        first = layout.split(values[0, ...] if arrays.is_tensor(values) else next(iter(values)))
        return all(
            np.ndim(leaf) == len(space.shape or ())
            for space, leaf in zip(layout.leaves, first, strict=True)
            if isinstance(space, (*ARRAY_SPACES, spaces.Text))
        )
    except ValueError:  # it has not the structure, or is ragged
        return False
    except StopIteration:
        return True


def checked(given: Windows, keep: bool, owner: str) -> Windows:
    """Return the columns as arrays, with rewards and `first` on the host."""
    obs, actions, extras = (
        None if column is None else map_leaves(lambda leaf: as_array(leaf, keep), column)
        for column in (given.observations, given.actions, given.extras)
    )
    shape = tuple(np.shape(next(leaves(obs)))[:2])
    if len(shape) != 2:
        raise ConnectorError(f"{owner}: expected observations of (B, T, ...), found {shape}")
    size, steps = shape
    rewards, first = arrays.to_host_together(given.rewards, given.first)
    rewards = None if rewards is None else np.asarray(rewards)
    first = np.zeros(shape, bool) if first is None else np.asarray(first, bool)
    windows = Windows(obs, actions, rewards, extras, first)
    for name, column in zip(Windows._fields, windows, strict=True):
        expected = shape if name in ("observations", "first") else (size, steps - 1)
        for leaf in () if column is None else leaves(column):
            if (leaf.shape if name in ("rewards", "first") else leaf.shape[:2]) != expected:
                raise ConnectorError(
                    f"{owner}: expected {name} for {size} windows of {steps} observations "
                    f"to have shape {expected} on the first two axes, found {tuple(leaf.shape)}"
                )
    return windows


def _is_nested_batch(values: Any, layout: Layout) -> bool:
    is_tuple = isinstance(values, tuple) and isinstance(layout.space, spaces.Tuple)
    return is_tuple or isinstance(values, Mapping)


def _window(values: Any, layout: Layout, keep: bool) -> Tree:
    window = layout.batch_of_one(as_batch(values, layout, keep), keep)
    return map_leaves(lambda leaf: as_array(leaf, keep), window)


def _objects(column: Any) -> Array:
    if isinstance(column, str):  # whose letters would pass for rows
        raise ConnectorError(f"expected a list of texts, found {column!r:.80}")
    return np.fromiter(column, object)


def _window_of_extras(extras: Any, keep: bool) -> Tree:
    if not isinstance(extras, Mapping):
        extras = map_leaves(lambda *rows: arrays.stack(rows), *extras, branch=is_state)
    return map_leaves(lambda leaf: _stacked(leaf, keep)[None, ...], extras)


def _stacked(column: Any, keep: bool) -> Array:
    try:
        return as_array(column if hasattr(column, "shape") else arrays.stack(column), keep)
    except ValueError as error:
        raise ConnectorError(f"expected an episode's values to have one shape: {error}") from None


def _length(window: Tree, owner: str) -> int:
    lengths = {leaf.shape[1] if leaf.ndim > 1 else 0 for leaf in leaves(window)}
    if len(lengths) != 1:
        raise ConnectorError(f"{owner}: expected leaves of one length, found {sorted(lengths)}")
    return int(lengths.pop())
