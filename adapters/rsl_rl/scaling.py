"""A pipeline that only scales and clips, as modules for rsl_rl's exports and its symmetry."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import Tensor, nn

from rlbus.connectors import (
    ClipActions,
    ClipReward,
    ConcurrentMeanStdFilter,
    Connector,
    ConnectorError,
    ConvertToNumpy,
    ImmutableActions,
    MeanStdFilter,
    NormalizeActions,
    NormalizeReward,
    Pipeline,
)
from rlbus.kernels.generic import EPSILON
from rlbus.utils.trees import leaves, leaves_with_paths

_FILTERS = (MeanStdFilter, ConcurrentMeanStdFilter)
_CLAMPS = (ClipActions, NormalizeActions)
_NEUTRAL = (ClipReward, NormalizeReward, ImmutableActions, ConvertToNumpy, Pipeline)

Group = tuple[str, ...]


class Scaling(nn.Module):
    """Gives `(x - shift) / scale`, held between `low` and `high`.

    Where `skips` is set, a value that is not finite gives 0.
    """

    shift: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    skips: Tensor

    def __init__(self, shift: Any, scale: Any, low: Any, high: Any, skips: Any = False) -> None:
        super().__init__()
        arrays = np.broadcast_arrays(shift, scale, low, high, skips)
        for name, array in zip(("shift", "scale", "low", "high", "skips"), arrays, strict=True):
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        y = torch.minimum(torch.maximum((x - self.shift) / self.scale, self.low), self.high)
        return torch.where((self.skips > 0) & ~torch.isfinite(x), torch.zeros_like(y), y)

    def undo(self, y: Tensor) -> Tensor:
        return y * self.scale + self.shift

    @classmethod
    def side_by_side(cls, parts: "list[Scaling]") -> "Scaling":
        columns = zip(*(part.buffers() for part in parts), strict=True)
        return cls(*(torch.cat(column).numpy() for column in columns))


def obstacle_in(pipeline: Pipeline) -> Connector | None:
    """Return the first connector that does more to observations or actions than scale them."""
    filtered: set[Group] = set()
    for one in pipeline.walk():
        if type(one) in _FILTERS:
            assert isinstance(one, MeanStdFilter)
            groups = {group for group, _ in leaves_with_paths(one.mean)}
            if groups & filtered:
                return one
            filtered |= groups
        elif type(one) in _CLAMPS:
            if not np.issubdtype(_bounds(pipeline).dtype, np.floating):
                return one
        elif type(one) not in _NEUTRAL and (one.hears("on_env_step") or one.hears("on_env_action")):
            return one
    return None


def of_observations(pipeline: Pipeline) -> dict[Group, Scaling]:
    """Return what the filters now do to each group that they change."""
    scalings = {}
    for one in pipeline.connectors():
        if isinstance(one, MeanStdFilter):
            limit = np.inf if one.clip is None else one.clip
            skips = one.non_finite == "skip"
            pairs = zip(leaves_with_paths(one.mean), leaves(one.var), strict=True)
            for (group, mean), var in pairs:
                scale = np.sqrt(var) + EPSILON if one.destd else 1
                scalings[group] = Scaling(mean * one.demean, scale, -limit, limit, skips)
    return scalings


def of_actions(pipeline: Pipeline) -> Scaling | None:
    """Return what turns the policy's actions into the environment's, if anything does."""
    kinds = {type(one) for one in pipeline.connectors()}
    if kinds.isdisjoint(_CLAMPS):
        return None
    box = _bounds(pipeline)
    is_moved = box.bounded_below & box.bounded_above & (box.low < box.high)
    is_moved &= NormalizeActions in kinds
    low, high = np.where(is_moved, box.low, -1.0), np.where(is_moved, box.high, 1.0)
    return Scaling((low + high) / (low - high), 2 / (high - low), box.low, box.high)


def _bounds(pipeline: Pipeline) -> spaces.Box:
    assert pipeline.input_spaces is not None
    box = pipeline.input_spaces[1]
    if not isinstance(box, spaces.Box):
        raise ConnectorError(f"rsl_rl's actions are a Box, and the pipeline's are {box}")
    return box


class RawMirror:
    """Calls a symmetry function on the simulator's values, and scales what it gives again.

    It undoes the filters with their present statistics, behind which the policy is to be symmetric.
    """

    def __init__(self, mirror: Callable[..., Any], pipeline: Pipeline, device: str) -> None:
        if (obstacle := obstacle_in(pipeline)) is not None:
            raise ConnectorError(
                "the symmetry function is written for the simulator's observations and actions, "
                f"and what {obstacle.name} does to them cannot be undone; take that out of the "
                "pipeline, and do its work in the environment"
            )
        self._mirror, self._pipeline, self._device = mirror, pipeline, device
        actions = of_actions(pipeline)
        self._actions = None if actions is None else actions.to(device)
        self._groups: dict[Group, Scaling] = {}
        self._counts: list[int] | None = None

    def __call__(
        self, env: Any, obs: TensorDict | None, actions: Tensor | None
    ) -> tuple[TensorDict | None, Tensor | None]:
        groups, bounds = self._scalings(), self._actions
        raw = None if obs is None else _changed(obs, groups, Scaling.undo)
        if actions is not None and bounds is not None:  # unclipped, or they could not come back
            actions = (actions - bounds.shift) / bounds.scale
        mirrored, actions = self._mirror(env=env, obs=raw, actions=actions)
        if obs is not None:
            mirrored = _changed(mirrored, groups, Scaling.forward)
            mirrored[: len(obs)] = obs  # the originals come first, and must not be rounded
        if actions is not None and bounds is not None:
            actions = bounds.undo(actions)
        return mirrored, actions

    def _scalings(self) -> dict[Group, Scaling]:
        """An update has many batches, and the statistics stand still throughout."""
        filters = (one for one in self._pipeline.connectors() if isinstance(one, MeanStdFilter))
        if (counts := [one.count for one in filters]) != self._counts:
            scalings = of_observations(self._pipeline)
            self._groups = {group: one.to(self._device) for group, one in scalings.items()}
            self._counts = counts
        return self._groups


def _changed(
    obs: TensorDict, groups: dict[Group, Scaling], change: Callable[[Scaling, Tensor], Tensor]
) -> TensorDict:
    changed: TensorDict = obs.clone(recurse=False)
    for group, scaling in groups.items():
        if (values := obs.get(group, None)) is not None:  # a buffer may keep only some groups
            changed[group] = change(scaling, values)
    return changed
