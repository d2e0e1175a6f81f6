"""Nested values: dicts and tuples whose leaves are arrays."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np


def map_leaves(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `fn` to the matching leaves of trees of one structure.

    >>> map_leaves(max, {"a": (1, 5)}, {"a": (3, 2)})
    {'a': (3, 5)}
    """
    if isinstance(tree, dict):
        return {key: map_leaves(fn, sub, *(o[key] for o in others)) for key, sub in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_leaves(fn, *subs) for subs in zip(tree, *others, strict=True))
    return fn(tree, *others)


def leaves(tree: Any) -> Iterator[Any]:
    """Yield the leaves in the tree's own order."""
    if isinstance(tree, dict | tuple):
        for sub in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(sub)
    else:
        yield tree


def copy_arrays(tree: Any) -> Any:
    """Copy the containers and arrays, so that whoever reuses a buffer cannot change the result."""
    if isinstance(tree, np.ndarray):
        return tree.copy()
    if isinstance(tree, dict):
        return {key: copy_arrays(sub) for key, sub in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)(map(copy_arrays, tree))
    return tree


def take_rows(batch: Any, rows: Any) -> Any:
    """Index the first axis of every leaf, by one row or an array of rows. `None` stays `None`."""
    if isinstance(batch, np.ndarray):
        return batch[rows]
    if batch is None:
        return None
    if isinstance(batch, dict):
        return {key: take_rows(sub, rows) for key, sub in batch.items()}
    if isinstance(batch, tuple) and not (batch and isinstance(batch[0], str)):
        return tuple(take_rows(sub, rows) for sub in batch)
    # A list, a tensor, or the tuple of strings that gymnasium makes of a batch of Text.
    return batch[rows] if np.ndim(rows) == 0 else [batch[row] for row in rows]


def stack_rows(rows: Sequence[Any]) -> Any:
    """Join single values into a batch, in new arrays."""
    return map_leaves(lambda *values: np.array(values), *rows)


def with_rows(batch: Any, rows: Any, values: Any) -> Any:
    """Return a copy of the batch in which these rows hold `values`."""
    if isinstance(batch, dict):
        return {key: with_rows(sub, rows, values[key]) for key, sub in batch.items()}
    if isinstance(batch, np.ndarray):
        batch = batch.copy()
        batch[rows] = values
        return batch
    if isinstance(batch, tuple) and not isinstance(batch[0], str):
        return tuple(with_rows(sub, rows, part) for sub, part in zip(batch, values, strict=True))
    replaced = dict(zip(rows, values, strict=True))
    return type(batch)(replaced.get(row, old) for row, old in enumerate(batch))
