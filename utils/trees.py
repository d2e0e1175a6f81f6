"""Nested values. A `branch` rule says which nodes are opened; all others are leaves.

In a batch, every leaf has a row for each slot. A list, or an array of objects, is a leaf whose
items are the rows.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rlbus.utils import arrays
from rlbus.utils.types import Array, Tree

Rule = Callable[[Any], bool]
Path = tuple[Any, ...]


def is_mapping(node: Any) -> bool:
    """Open mappings alone, as in a result."""
    return isinstance(node, Mapping)


def is_nest(node: Any) -> bool:
    """Open mappings and tuples, as in an observation."""
    return isinstance(node, (dict, tuple, Mapping))


def is_container(node: Any) -> bool:
    """Open lists too."""
    return isinstance(node, (dict, tuple, list, Mapping))


def is_batch(node: Any) -> bool:
    """As `is_nest`, but gymnasium batches Text as a tuple of strings, and that is a leaf."""
    if isinstance(node, tuple):
        return not (node and isinstance(node[0], str))
    return is_mapping(node)


def is_state(node: Any) -> bool:
    """As `is_nest`, and a list of arrays stands for a tuple, as in many recurrent states."""
    if isinstance(node, list):
        return any(getattr(item, "shape", ()) for item in node)
    return is_nest(node)


def map_leaves(fn: Callable[..., Any], tree: Tree, *others: Tree, branch: Rule = is_nest) -> Tree:
    """Apply `fn` to the matching leaves of trees of one structure. Mappings come out as dicts.

    >>> map_leaves(max, {"a": (1, 5)}, {"a": (3, 2)})
    {'a': (3, 5)}
    """
    if isinstance(tree, np.ndarray) or not branch(tree):
        return fn(tree, *others)
    if not isinstance(tree, (tuple, list)):  # torch 2.8 compiles neither `|` nor `_make`
        return {
            key: map_leaves(fn, sub, *(other[key] for other in others), branch=branch)
            for key, sub in tree.items()
        }
    items = [map_leaves(fn, *subs, branch=branch) for subs in zip(tree, *others, strict=True)]
    if isinstance(tree, list) and branch is not is_state:
        return items
    return type(tree)(*items) if hasattr(tree, "_make") else tuple(items)


def rebuild(tree: Tree, leaf: Callable[[Any], Any], as_dict: Any, as_tuple: Any = tuple) -> Any:
    """Do `map_leaves`, but make each dict and tuple anew, from its pairs or its items."""
    if is_mapping(tree):
        return as_dict([(key, rebuild(sub, leaf, as_dict, as_tuple)) for key, sub in tree.items()])
    if isinstance(tree, tuple):
        return as_tuple([rebuild(sub, leaf, as_dict, as_tuple) for sub in tree])
    return leaf(tree)


def as_tuples(value: Any) -> Any:
    """Give back the tuples of an id that has been through JSON, which has only lists."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


def leaves_with_paths(tree: Tree, branch: Rule = is_nest) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf with the keys that lead to it. A branch inside itself is passed over."""
    return _walk(tree, branch, (), ())


def _walk(tree: Tree, branch: Rule, path: Path, above: Path) -> Iterator[tuple[Path, Any]]:
    if not branch(tree):
        yield path, tree
    elif id(tree) not in above:
        items: Iterable[Any] = enumerate(tree) if isinstance(tree, (tuple, list)) else tree.items()
        for key, sub in items:
            yield from _walk(sub, branch, (*path, key), (*above, id(tree)))


def leaves(tree: Tree, branch: Rule = is_nest) -> Iterator[Any]:
    """Yield the leaves in the tree's own order."""
    if isinstance(tree, np.ndarray):
        return iter((tree,))
    return (leaf for _, leaf in leaves_with_paths(tree, branch))


def flat_items(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of a nested dict, under names such as `"a/b"`."""
    for path, leaf in leaves_with_paths(values, is_mapping):
        yield prefix + "/".join(map(format, path)), leaf


def copy_arrays(tree: Tree) -> Tree:
    """Copy the containers and arrays, so that whoever reuses a buffer cannot change the result.

    Tensors stay on their device, and leave their autograd graph.
    """
    if type(tree) is np.ndarray and not tree.dtype.hasobject:
        return tree.copy("K")
    return map_leaves(_copied, tree, branch=is_container)


def deep_copy(value: Any) -> Any:
    """Do `copy.deepcopy`, but let tensors leave their autograd graph, which it would refuse."""
    tensors = filter(arrays.is_tensor, leaves(value, is_container))
    return copy.deepcopy(value, {id(tensor): arrays.copy(tensor) for tensor in tensors})


def _copied(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray):
        return arrays.copy(leaf) if arrays.is_tensor(leaf) else leaf
    twin = leaf.copy("K")
    if leaf.dtype.kind == "O":
        for index, item in enumerate(leaf.flat):
            if item is not None:
                twin[np.unravel_index(index, leaf.shape)] = copy_arrays(item)
    return twin


def tensor_in(tree: Tree) -> Array:
    """Return the first tensor, which tells a batch's library and device, or `None`."""
    if isinstance(tree, np.ndarray):
        return None
    if arrays.is_tensor(tree):
        return tree
    return next(filter(arrays.is_tensor, leaves(tree)), None)


def count_rows(batch: Tree) -> int:
    """Return the length of a batch's first axis."""
    if isinstance(batch, np.ndarray) and batch.ndim:
        return len(batch)
    leaf = batch if arrays.is_array(batch) else next(leaves(batch, is_batch), batch)
    _refuse_bare_text(leaf)
    try:
        return int(leaf.shape[0]) if arrays.is_array(leaf) else len(leaf)
    except (TypeError, IndexError):
        raise ValueError(f"expected a batch with a row per slot, found {leaf!r}") from None


def take_rows(batch: Tree, rows: Any) -> Tree:
    """Index the first axis of every leaf, by one row or an array of rows. `None` stays `None`."""
    if type(batch) is np.ndarray:
        return arrays.take(batch, rows)

    def take(leaf: Any) -> Any:
        if leaf is None:
            return None
        if arrays.is_array(leaf):
            return arrays.take(leaf, rows)
        _refuse_bare_text(leaf)
        return leaf[rows] if np.ndim(rows) == 0 else [leaf[row] for row in rows]

    return map_leaves(take, batch, branch=is_batch)


def stack_rows(rows: Sequence[Tree]) -> Tree:
    """Join single values into a batch, in new arrays."""
    return map_leaves(lambda *values: arrays.stack(values), *rows)


def with_rows(batch: Tree, rows: Any, values: Tree) -> Tree:
    """Return a copy of the batch in which these rows hold `values`."""
    if type(batch) is np.ndarray:
        return arrays.with_rows(batch, rows, values)

    def put(leaf: Any, new: Any) -> Any:
        if arrays.is_array(leaf):
            return arrays.with_rows(leaf, rows, new)
        _refuse_bare_text(leaf)
        _refuse_bare_text(new)
        replaced = dict(zip(rows, new, strict=True))
        return type(leaf)(replaced.get(row, old) for row, old in enumerate(leaf))

    return map_leaves(put, batch, values, branch=is_batch)


def _refuse_bare_text(leaf: Any) -> None:
    """Its letters would pass for rows."""
    if isinstance(leaf, str | bytes):
        raise ValueError(
            f"expected a batch with a row per slot, found the text {leaf!r:.80}; put it in a list"
        )
