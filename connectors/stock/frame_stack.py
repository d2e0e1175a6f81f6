"""Giving the policy its last few observations at once."""

from typing import Any, Literal, Self

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.registry import stock
from rlbus.connectors.spaces.derived import repeated, with_zero
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.history import History
from rlbus.events import EnvStep
from rlbus.utils.checks import check_count, check_flag


@stock
class FrameStack(Connector):
    """Joins the last `num_frames` observations on one of their axes, oldest first.

    `(84, 84, 1)` gives `(84, 84, 4)`, and `(17,)` gives `(68,)`. With `new_axis`, and for scalars,
    they go on a new first axis. Before an episode's start the frames are zeros, or with
    `pad="first"` its first frame.
    """

    def __init__(
        self,
        num_frames: int,
        axis: int = -1,
        new_axis: bool = False,
        pad: Literal["zeros", "first"] = "zeros",
    ) -> None:
        if pad not in ("zeros", "first"):
            raise ConnectorError(f"FrameStack: pad must be 'zeros' or 'first', found {pad!r}")
        self.num_frames = check_count("FrameStack: num_frames", num_frames, 1, error=ConnectorError)
        self.axis = check_count("FrameStack: axis", axis, -64, error=ConnectorError)
        self.new_axis = check_flag("FrameStack: new_axis", new_axis, error=ConnectorError)
        self.pad = pad
        if new_axis and axis not in (-1, 0):
            raise ConnectorError(f"FrameStack: a new axis is always the first, found axis={axis}")

    @property
    def lookback(self) -> int:
        return self.num_frames - 1

    def setup(self, observation_space: Any, action_space: Any) -> Self:
        super().setup(observation_space, action_space)
        layout = Layout(observation_space, f"{self.name}: obs").require_arrays()
        leaves = []
        for index, leaf in enumerate(layout.leaves):
            rank, axis = len(leaf.shape), None
            if rank and not self.new_axis:
                if not -rank <= self.axis < rank:
                    raise ConnectorError(
                        f"{layout.name(index)}: expected an axis {self.axis}, "
                        f"found shape {leaf.shape}"
                    )
                axis = self.axis % rank
            frame = with_zero(leaf) if self.pad == "zeros" and self.num_frames > 1 else leaf
            leaves.append(repeated(self.name, frame, self.num_frames, axis))
        self.observation_space = layout.join_spaces(leaves)
        self.frames = History(
            layout.zeros(),
            self.num_frames,
            axis=None if self.new_axis else self.axis,
            repeat_first=self.pad == "first",
            owner=self.name,
        )
        return self

    def on_env_step(self, event: EnvStep) -> None:
        event.obs = self.frames.push(event.obs, event)
