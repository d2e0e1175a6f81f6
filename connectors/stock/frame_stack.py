"""Giving the policy its last few observations at once."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pure.form import PureCall, PureForm
from rlbus.connectors.pure.window import Window, memory_of
from rlbus.connectors.registry import stock
from rlbus.connectors.spaces.derived import repeated, with_zero
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.history import History
from rlbus.connectors.stock.choosing import ChoosesLeaves, checked_keys
from rlbus.events import EnvStep
from rlbus.utils.checks import check_choice, check_count, check_flag
from rlbus.utils.types import Space, Tree


@stock
class FrameStack(ChoosesLeaves):
    """Joins the last `num_frames` observations on one of their axes, oldest first.

    `(84, 84, 1)` gives `(84, 84, 4)`, and `(17,)` gives `(68,)`.

    Args:
        num_frames: How many observations to join.
        axis: The axis of an observation on which to join them.
        new_axis: Whether they go on a new first axis, as scalars always do.
        pad: What stands before an episode's start: `"zeros"`, or its `"first"` frame.
        keys: The only entries of a Dict to stack. An `action_mask` is stacked only if named here.

    Raises:
        ConnectorError: A setting is not valid, or does not fit the observations.
    """

    binding_settings: ClassVar[tuple[str, ...]] = ("num_frames", "axis", "new_axis", "keys")
    _fixed_by_setup: ClassVar[tuple[str, ...]] = (*binding_settings, "pad")

    def __init__(
        self,
        num_frames: int,
        axis: int = -1,
        new_axis: bool = False,
        pad: Literal["zeros", "first"] = "zeros",
        keys: Sequence[Any] | None = None,
    ) -> None:
        self.num_frames = check_count("FrameStack: num_frames", num_frames, 1, error=ConnectorError)
        self.axis = check_count("FrameStack: axis", axis, -64, error=ConnectorError)
        self.new_axis = check_flag("FrameStack: new_axis", new_axis, error=ConnectorError)
        self.pad = check_choice("FrameStack: pad", pad, ("zeros", "first"), error=ConnectorError)
        self.keys = checked_keys("FrameStack", keys)
        if new_axis and axis not in (-1, 0):
            raise ConnectorError(f"FrameStack: a new axis is always the first, found axis={axis}")

    @property
    def lookback(self) -> int:
        return self.num_frames - 1

    def setup(self, observation_space: Space, action_space: Space) -> Self:
        super().setup(observation_space, action_space)
        layout = Layout(observation_space, f"{self.name}: obs")
        chosen = self._choose(layout)
        leaves = list(layout.require_arrays(chosen).leaves)
        for index in chosen:
            leaf = leaves[index]
            rank, axis = len(leaf.shape), None
            if rank and not self.new_axis:
                if not -rank <= self.axis < rank:
                    raise ConnectorError(
                        f"{layout.name(index)}: expected an axis {self.axis}, "
                        f"found shape {leaf.shape}"
                    )
                axis = self.axis % rank
            frame = with_zero(leaf) if self.pad == "zeros" and self.num_frames > 1 else leaf
            leaves[index] = repeated(self.name, frame, self.num_frames, axis)
        self.observation_space = layout.join_spaces(leaves)
        # An empty dict has no leaves, so the history holds nothing in its place.
        blanks: list[Tree] = [
            np.zeros(leaf.shape, leaf.dtype) if index in chosen else {}
            for index, leaf in enumerate(layout.leaves)
        ]
        self.frames = History(
            layout.join(blanks),
            self.num_frames,
            axis=None if self.new_axis else self.axis,
            repeat_first=self.pad == "first",
            owner=self.name,
        )
        return self

    def on_env_step(self, event: EnvStep) -> None:
        event.obs = _replaced(event.obs, self.frames.push(event.obs, event))

    def pure_form(self) -> PureForm:
        assert self.input_spaces is not None
        layout = Layout(self.input_spaces[0], f"{self.name}: obs")
        axis, repeats = None if self.new_axis else self.axis, self.pad == "first"
        windows = {
            index: Window(f"obs {index}", layout.leaves[index], self.num_frames, axis, repeats)
            for index in self._choose(layout)
        }
        return _PureStack(layout, windows)


class _PureStack(PureForm):
    def __init__(self, layout: Layout, windows: dict[int, Window]) -> None:
        self.memory = memory_of(windows.values())
        self._layout, self._windows = layout, windows

    def step(self, call: PureCall) -> None:
        leaves = self._layout.split(call.obs)
        for index, window in self._windows.items():
            leaves[index] = window.push(call, leaves[index])
        call.obs = self._layout.join(leaves)


def _replaced(obs: Tree, windows: Tree) -> Tree:
    """Return the observations with their windows in place of the leaves that have one."""
    if isinstance(windows, dict):
        if not windows:
            return obs
        return {**obs, **{key: _replaced(obs[key], part) for key, part in windows.items()}}
    if isinstance(windows, tuple):
        return tuple(map(_replaced, obs, windows))
    return windows
