"""ale-py's ways of stepping: `send` and `recv`, and batches of whichever slots are ready."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from rlbus.utils.trees import map_leaves, take_rows, with_rows
from rlbus.utils.types import Info, Slots, Tree


class Traffic:
    """Knows which slots a call returned, and which are under way. Elsewhere, all and none."""

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self._env: Any = env
        self._count = env.num_envs
        self.rows: int = getattr(env.unwrapped, "batch_size", None) or env.num_envs
        self.is_partial = self.rows < env.num_envs
        self.slots: Slots | None = None  # of the last call's rows, if those are not all in order
        self.is_waiting = False  # between `send` and `recv`
        self._actions: Tree = None

    def check_idle(self) -> None:
        if self.is_waiting:
            raise RuntimeError("the last actions are still under way: call recv first")

    def hold(self, actions: Tree) -> None:
        """Keep each slot's actions until its own row comes back."""
        if self.is_partial:
            actions = map_leaves(np.asarray, actions)
            kept = self._actions or map_leaves(
                lambda leaf: np.zeros((self._count, *leaf.shape[1:]), leaf.dtype), actions
            )
            actions = with_rows(kept, self.slots, actions)
        self._actions = actions

    def arrive(self, info: Info) -> Tree:
        """Note which slots a result is for, and return the actions that led to it."""
        self.is_waiting = False
        if not self.is_partial:
            return self._actions
        self.slots = np.array(info["env_id"])
        return take_rows(self._actions, self.slots)

    def drain(self) -> None:
        """Drop the steps under way, which ale-py's reset would return as first observations."""
        under_way = 0 if self.slots is None else self._count - self.rows
        if under_way % self.rows:
            raise RuntimeError(
                "steps are under way that would be taken for first observations; a second reset "
                "works only if batch_size divides num_envs"
            )
        for _ in range(under_way // self.rows + self.is_waiting):
            self._env.recv()
        self.slots, self.is_waiting = None, False
