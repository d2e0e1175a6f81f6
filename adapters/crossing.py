"""Arrays that cross between an environment, the bus and the caller: of what kind, and whose."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlbus.events.types.step import together_on_host
from rlbus.utils import arrays
from rlbus.utils.trees import copy_arrays, is_batch, leaves, map_leaves, tensor_in
from rlbus.utils.types import Array, Tree


def outcome_on_host(reward: Array, terminated: Array, truncated: Array) -> Sequence[Any]:
    """Bring rewards and flags to the host, in one transfer at most."""
    outcome = reward, terminated, truncated
    if any(map(arrays.is_tensor, outcome)):
        return together_on_host([reward], [terminated, truncated])
    return outcome


def in_kind(tree: Tree, example: Array | None) -> Tree:
    """Return the numbers in the example's library and on its device, or on the host for `None`."""

    def convert(leaf: Any) -> Any:
        if arrays.is_array(leaf) and arrays.dtype_of(leaf).kind in "fiub":
            return arrays.like(leaf, example)
        return leaf

    return map_leaves(convert, tree)


def in_kind_of(raw: Tree, obs: Tree) -> Tree:
    """Return a pipeline's observations as tensors, if the environment's are."""
    example = tensor_in(raw)
    return obs if example is None else in_kind(obs, example)


def for_caller(obs: Tree, raw: Tree) -> Tree:
    """Return observations in the kind of `raw`, which is kept, and sharing no memory with it."""
    if obs is raw:
        return copy_arrays(raw)
    kept = [view for view in map(arrays.host_view, leaves(raw)) if view is not None]

    def own(leaf: Any) -> Any:
        view = arrays.host_view(leaf)
        is_new = view is not None and not any(np.may_share_memory(view, old) for old in kept)
        return leaf if is_new else copy_arrays(leaf)

    return in_kind_of(raw, map_leaves(own, obs))


def rewards_for_caller(reward: Array, on_host: Array, given: Array) -> Array:
    """Return a step's rewards in the kind that was given. Unchanged ones need no way back."""
    if not arrays.is_tensor(given):
        return reward
    return arrays.copy(given) if reward is on_host else arrays.like(reward, given)


def merged(batch: Tree, others: Tree, mask: Array, name: str) -> Tree:
    """Return a copy of the batch, with the rows of a second whole batch where the mask is set."""

    def merge(leaf: Any, other: Any) -> Any:
        if not arrays.is_array(leaf):
            rows = zip(leaf, other, mask, strict=True)
            return type(leaf)(copy_arrays(new if is_set else old) for old, new, is_set in rows)
        if getattr(other, "shape", None) != leaf.shape:
            found = getattr(other, "shape", type(other).__name__)
            raise ValueError(f"expected shape {tuple(leaf.shape)}, found {found}")
        arrays.require_alike(name, leaf, other)
        if arrays.is_on_device(leaf):
            return arrays.where_rows(mask, arrays.astype(other, arrays.dtype_of(leaf)), leaf)
        return arrays.with_rows(leaf, mask, arrays.take(other, mask))

    try:
        return map_leaves(merge, batch, others, branch=is_batch)
    except (KeyError, IndexError, ValueError) as error:
        raise ValueError(
            f"{name} must be a whole batch in the form of the observations: {error!r}"
        ) from error
