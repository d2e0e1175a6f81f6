"""What `Evaluate` needs of an environment that no adapter knows."""

from typing import Protocol, runtime_checkable

from rlbus.utils.types import Array, Info, Tree


@runtime_checkable
class Simulator(Protocol):
    """A batch of environments that resets a slot in the step that ends it. It needs no base class.

    These are used if it has them: `autoreset = "next_step"`, if it resets a step later;
    `single_observation_space` and `single_action_space`, as for `Stream`; `render()`, for a
    picture of its first slot; and `close()`.
    """

    num_envs: int
    """The number of slots, and so of rows in every batch."""

    def reset(self, *, seed: int | None = None) -> tuple[Tree, Info]:
        """Begin an episode in every slot, and return the observations and their infos."""

    def step(self, actions: Tree) -> tuple[Tree, Array, Array, Array, Info]:
        """Return the observations, the rewards, `terminated`, `truncated` and the infos."""
