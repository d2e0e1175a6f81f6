"""Any pytree as an object that a checkpoint can hold."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlbus.utils.types import State

_FORMAT = 1
_NUMBERS = (jax.Array, np.ndarray, np.generic, int, float, complex)


class PyTree:
    """Lets `Checkpoint`'s `objects` hold a pytree: flax and optax states, keys, an environment's.

    JAX makes new arrays and never edits the old, so assign the latest to `tree` after each update.
    Only the leaves are stored. The classes and functions around them are those of the present tree.

    Args:
        tree: The pytree as a new run begins with it.

    Attributes:
        tree: The pytree. A restore replaces it with one of the same structure.
    """

    def __init__(self, tree: Any) -> None:
        self.tree = tree

    def state_dict(self) -> State:
        """Return the leaves by their paths."""
        leaves = _by_path(self.tree)
        weak = [path for path, leaf in leaves.items() if getattr(leaf, "weak_type", False)]
        return {"version": _FORMAT, "leaves": leaves, "weakly typed": weak}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave, each array on the devices of the present one.

        Raises:
            ValueError: The structure, a shape or a dtype has changed. Nothing changes.
        """
        if state["version"] != _FORMAT:
            raise ValueError(f"this state of a PyTree has format {state['version']}; upgrade rlbus")
        present, saved, weak = _by_path(self.tree), state["leaves"], set(state["weakly typed"])
        changes = [f"{path} was not saved" for path in present if path not in saved]
        changes += [f"{path} was saved, and is gone" for path in saved if path not in present]
        if changes:
            more = f"; and {len(changes) - 5} more" if len(changes) > 5 else ""
            raise ValueError(f"the structure has changed: {'; '.join(changes[:5])}{more}")
        leaves = [_loaded(path, saved[path], leaf, path in weak) for path, leaf in present.items()]
        self.tree = jax.tree.unflatten(jax.tree.structure(self.tree), leaves)


def _by_path(tree: Any) -> dict[str, Any]:
    pairs = jax.tree_util.tree_leaves_with_path(tree)
    return {f"tree{jax.tree_util.keystr(path)}": leaf for path, leaf in pairs}


def _loaded(path: str, saved: Any, present: Any, is_weak: bool) -> Any:
    if isinstance(saved, jax.Array) and saved.committed:
        saved = _uncommitted(saved)
    if is_weak:  # how it is promoted is part of a bit-exact resume; `at` keeps the weak type
        saved = jnp.full(saved.shape, saved.dtype.type(0).item()).at[...].set(saved)
    if isinstance(saved, _NUMBERS) or isinstance(present, _NUMBERS):
        found, expected = _describe(saved), _describe(present)
        # A count that begins as a plain 0 is an array after the first update.
        is_loose = np.shape(saved) == np.shape(present) and (_is_weak(saved) or _is_weak(present))
        if found != expected and not is_loose:
            raise ValueError(f"{path} was saved as {found}, and is now {expected}")
    if isinstance(saved, jax.Array) and isinstance(present, jax.Array) and present.committed:
        return jax.device_put(saved, present.sharding)
    return saved


def _uncommitted(array: jax.Array) -> Any:
    """`jit` would compile again for an array that is tied to a device, and could not shard it."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        bits = _uncommitted(jax.random.key_data(array))
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(array))
    return jax.device_put(np.asarray(array))


def _describe(leaf: Any) -> str:
    if not isinstance(leaf, _NUMBERS):
        return f"a {type(leaf).__name__}"
    return f"{jax.typeof(leaf).dtype} of shape {np.shape(leaf)}"


def _is_weak(leaf: Any) -> bool:
    return isinstance(leaf, _NUMBERS) and bool(jax.typeof(leaf).weak_type)
