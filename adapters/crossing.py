"""Arrays that cross between an environment, the bus and the caller: of what kind, and whose."""

from typing import Any

import numpy as np

from rlbus import kernels
from rlbus.events.types.step import together_on_host
from rlbus.utils import arrays
from rlbus.utils.trees import copy_arrays, count_rows, is_batch, leaves, map_leaves, tensor_in
from rlbus.utils.types import Array, Flags, Tree

_ON_HOST = {np.ndarray, list}
_ONE_REWARD = "; each reward must be one number, so sum its parts and put them in info"


def outcome(
    reward: Array, terminated: Array, truncated: Array, shape: tuple[int, ...]
) -> tuple[Array, Flags, Flags]:
    """Return copies of the rewards and flags on the host, after one transfer at most."""
    if not {type(reward), type(terminated), type(truncated)} <= _ON_HOST:
        reward, terminated, truncated = together_on_host([reward], [terminated, truncated])
    reward, terminated, truncated = np.array(reward), np.array(terminated), np.array(truncated)
    if not (kernels.are_columns("nbb", reward, terminated, truncated) and reward.shape == shape):
        _check_outcome(shape, reward=reward, terminated=terminated, truncated=truncated)
        terminated, truncated = terminated.astype(bool), truncated.astype(bool)
    return reward, terminated, truncated


def _check_outcome(shape: tuple[int, ...], **columns: Array) -> None:
    for name, array in columns.items():
        if array.shape != shape or array.dtype.kind not in "fiub":
            has_parts = name == "reward" and array.ndim > len(shape)
            raise ValueError(
                f"{name} must be numbers of shape {shape}, found {array.dtype} of shape "
                f"{array.shape}{_ONE_REWARD * has_parts}"
            )


def checked_rows(name: str, batch: Tree, rows: int) -> Tree:
    """Return the batch, if each of its leaves has this many rows."""
    if type(batch) is not np.ndarray or batch.shape[:1] != (rows,):
        for found in map(count_rows, leaves(batch, is_batch)):
            if found != rows:
                raise ValueError(f"{name} must have a row for each of {rows} slots, found {found}")
    return batch


def is_all_tensors(batch: Tree) -> bool:
    """Say whether every leaf is a tensor, of one library and on one device."""
    example = tensor_in(batch)
    return example is not None and all(arrays.alike(example, leaf) for leaf in leaves(batch))


def in_kind(tree: Tree, example: Array | None) -> Tree:
    """Return the numbers in the example's library and on its device, or on the host for `None`."""
    if example is None and type(tree) is np.ndarray:
        return tree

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
    if type(obs) is type(raw) is np.ndarray:
        return obs if obs.base is raw.base is None else obs.copy()
    kept = [view for view in map(arrays.host_view, leaves(raw)) if view is not None]

    def own(leaf: Any) -> Any:
        view = arrays.host_view(leaf)
        is_new = view is not None and not any(np.may_share_memory(view, old) for old in kept)
        return leaf if is_new else copy_arrays(leaf)

    return in_kind_of(raw, map_leaves(own, obs))


def rewards_for_caller(reward: Array, on_host: Array, given: Array) -> Array:
    """Return a step's rewards in the kind that was given. Unchanged ones need no way back."""
    if type(given) is np.ndarray or not arrays.is_tensor(given):
        return reward
    return arrays.copy(given) if reward is on_host else arrays.like(reward, given)


def merged(batch: Tree, others: Tree, mask: Array, name: str) -> Tree:
    """Return a copy of the batch, with the rows of a second whole batch where the mask is set."""
    is_plain = type(batch) is type(others) is np.ndarray and batch.dtype.kind in "fiub"
    if is_plain and batch.shape == others.shape:
        return arrays.with_rows(batch, mask, others[mask])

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
