"""Putting all the steps of many windows through stock connectors as one batch."""

from typing import Any

import numpy as np

from rlbus.connectors.base import Connector
from rlbus.connectors.pipeline.composite import Composite
from rlbus.connectors.pipeline.episodes import Windows
from rlbus.connectors.pipeline.plan import Plan, step_calls
from rlbus.connectors.registry import is_stock
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.stock.frame_stack import FrameStack
from rlbus.events import EnvStep
from rlbus.utils import arrays
from rlbus.utils.trees import leaves, map_leaves
from rlbus.utils.types import Array, Tree


class AtOnce:
    """For connectors that look at no earlier step, and at most one `FrameStack` among them.

    The steps that are history only go as far as the stack, which gathers the others' frames.
    """

    def __init__(self, view: Composite, connectors: list[Connector]) -> None:
        self._stack: Any = next((one for one in connectors if one.lookback), None)
        steps = step_calls(tuple(connectors), {})
        if self._stack is not None:
            hook = self._stack.on_env_step
            self._layout = Layout(self._stack.observation_space, f"{self._stack.name}: obs")
            steps = [(layout, self._gather if call == hook else call) for layout, call in steps]
        self._plan = Plan(view, steps, [], connectors)

    @staticmethod
    def suits(view: Composite, connectors: list[Connector]) -> bool:
        looking = [one for one in connectors if one.lookback]
        is_plain = all(is_stock(c) and c.keep_tensors == view.keep_tensors for c in view.walk())
        are_stacks = all(isinstance(one, FrameStack) and one.input_spaces for one in looking)
        return is_plain and are_stacks and len(looking) < 2

    def run(self, windows: Windows, skip: int) -> tuple[Tree, Array]:
        """Return the observations from `skip` on, and the rewards between them."""
        start = skip if self._stack is None else 0
        first, rewards = windows.first[:, start:], windows.rewards_before()[:, start:]
        obs = map_leaves(
            lambda leaf: arrays.reshape(leaf[:, start:, ...], (first.size, *leaf.shape[2:])),
            windows.observations,
        )
        event = EnvStep(obs=obs, reward=rewards.ravel(), first=first.ravel())
        event.slots = np.arange(first.size)  # so that their number may change between batches
        self._wanted = wanted = event.slots.reshape(first.shape)[:, skip - start :]
        self._plan.run_step(event)
        obs = map_leaves(arrays.copy, event.obs) if _shares(event.obs, obs) else event.obs
        obs = map_leaves(lambda leaf: arrays.reshape(leaf, (*wanted.shape, *leaf.shape[1:])), obs)
        return obs, event.reward.reshape(wanted.shape)[:, 1:].copy()

    def _gather(self, event: EnvStep) -> None:
        """Stand in for the stack, and leave only the wanted rows in the event."""
        rows, layout = self._wanted.ravel(), self._layout
        windows = layout.split(self._stack.frames.windows_in(event.obs, event.first, rows))
        event.obs = layout.join(
            [
                window if arrays.is_array(window) else arrays.take(leaf, rows)
                for window, leaf in zip(windows, layout.split(event.obs), strict=True)
            ]
        )
        event.reward, event.first, event.slots = event.reward[rows], event.first[rows], rows
        event.terminated = event.truncated = np.zeros(len(rows), bool)


def _shares(result: Tree, given: Tree) -> bool:
    """Say whether a leaf came through as it was, and so may be a view of the user's buffer."""
    return any(one is other for one in leaves(result) for other in leaves(given))
