"""JAX: a pipeline under `jit`, a pytree in a checkpoint, and seeds under `vmap`."""

from rlbus.utils.extras import needs_extra

with needs_extra("jax"):
    from rlbus.adapters.jax.pure import Functional, functional
    from rlbus.adapters.jax.pytree import PyTree
    from rlbus.adapters.jax.seeds import Seeds

__all__ = ["Functional", "PyTree", "Seeds", "functional"]
