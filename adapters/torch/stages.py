"""Each stock connector as a module of plain tensor operations, which `torch.export` can follow."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbus import connectors as stock
from rlbus.adapters.torch.memory import Cells, Memory, dtype_of, fits_float32
from rlbus.connectors import Connector, ConnectorError
from rlbus.connectors.spaces.derived import unbounded
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.stock.base import chosen_leaves
from rlbus.connectors.stock.flatten import Encoder
from rlbus.kernels.generic import EPSILON
from rlbus.utils.types import Tree


@dataclass
class Tick:
    """One call's values, which each stage replaces in turn."""

    obs: Tree
    reward: Any
    memory: Any
    action: Tree = None
    policy_action: Tree = None
    extras: Any = None


class Constant(nn.Module):
    """An array as a buffer, so that it follows the module to a device."""

    value: Tensor

    def __init__(self, array: Any, dtype: Any = None) -> None:
        super().__init__()
        self.register_buffer("value", torch.from_numpy(np.array(array, dtype)))


class Stage(nn.Module):
    def __init__(self, connector: Any, cells: Cells) -> None:
        super().__init__()
        self.obs_layout = Layout(connector.input_spaces[0], f"{connector.name}: obs")
        self.prepare(connector, cells)

    def prepare(self, connector: Any, cells: Cells) -> None:
        """Take what it needs of the connector, which may go on learning."""

    def observe(self, tick: Tick) -> None:
        """Replace `tick.obs` or `tick.reward`."""

    def act(self, tick: Tick) -> None:
        """Replace `tick.action`, or remember it."""


def _statistics(connector: Any) -> tuple[Any, Any]:
    if not connector.stats.count:
        raise ConnectorError(f"to_module: {connector.name} has no statistics; train or load it")
    return connector.stats.mean, 1 / (np.sqrt(connector.stats.var) + EPSILON)


class Filter(Stage):
    def prepare(self, connector: Any, cells: Cells) -> None:
        layout, self.limit = self.obs_layout, connector.clip
        self.filler = 0.0 if connector.non_finite == "skip" else math.nan
        chosen = chosen_leaves(connector.name, layout, connector.keys)
        self.places = [index for index in chosen if isinstance(layout.leaves[index], spaces.Box)]
        self.terms, start = nn.ModuleList(), 0
        for leaf in (layout.leaves[index] for index in self.places):
            columns, start = slice(start, start + leaf.low.size), start + leaf.low.size
            mean, factor = (one[columns].reshape(leaf.shape) for one in _statistics(connector))
            mean, factor = mean * connector.demean, factor if connector.destd else factor * 0 + 1
            # The mean in two parts, as float32 would lose a small deviation from a large one.
            dtype = np.float32 if fits_float32(leaf) else np.float64
            self.terms.append(
                Constant([mean.astype(dtype), mean - mean.astype(dtype), factor], dtype)
            )

    def observe(self, tick: Tick) -> None:
        leaves = self.obs_layout.split(tick.obs)
        for index, terms in zip(self.places, self.terms, strict=True):
            high, low, factor = terms.value.unbind()  # type: ignore[operator]
            values = leaves[index].to(high.dtype)
            scaled = ((values - high - low) * factor).float()
            scaled = scaled if self.limit is None else scaled.clamp(-self.limit, self.limit)
            leaves[index] = torch.where(torch.isfinite(values), scaled, self.filler)
        tick.obs = self.obs_layout.join(leaves)


class Encode(nn.Module):
    def __init__(self, space: Any) -> None:
        super().__init__()
        encoder = Encoder(space, "to_module")
        self.layout, self.width = encoder.layout, encoder.width
        self.columns = nn.ModuleDict({str(i): Constant(c) for i, c in encoder.columns.items()})

    def forward(self, batch: Tree) -> Tensor:
        parts = []
        for index, leaf in enumerate(self.layout.split(batch)):
            values = leaf.reshape(leaf.shape[0], math.prod(leaf.shape[1:]))
            if str(index) in self.columns:
                entries, codes = self.columns[str(index)].value.unbind()  # type: ignore[operator]
                values = values.long().index_select(1, entries) == codes
            parts.append(values.float())
        return torch.cat(parts, dim=1)


class Flatten(Stage):
    def prepare(self, connector: Any, cells: Cells) -> None:
        space: Any = self.obs_layout.space
        self.per_key, self.kept = connector.per_key, None
        if connector.per_key or connector.drop:
            self.kept = [key for key in space if key not in connector.drop]
            space = spaces.Dict([(key, space[key]) for key in self.kept])
        passes = connector.keep_arrays and isinstance(space, spaces.Box | spaces.MultiBinary)
        parts = space.values() if self.per_key else [space] * (not passes)
        self.encoders = nn.ModuleList(map(Encode, parts))

    def observe(self, tick: Tick) -> None:
        obs = tick.obs if self.kept is None else {key: tick.obs[key] for key in self.kept}
        if self.per_key:
            tick.obs = {key: one(obs[key]) for key, one in zip(obs, self.encoders, strict=True)}
        elif len(self.encoders):
            tick.obs = self.encoders[0](obs)


class Past:
    """The last `depth` values of an array space, as `(rows, depth, ...)`, oldest first."""

    def __init__(self, space: Any, depth: int, cells: Cells) -> None:
        self.cell = cells.reserve(space, depth) if depth else None

    def read(self, memory: Memory) -> Tensor:
        assert self.cell is not None
        return memory.read(self.cell)

    def push(self, memory: Memory, value: Tensor, repeat_first: bool = False) -> Tensor:
        """Remember a value. Return it after the `depth` values before it."""
        newest = value.unsqueeze(1)
        if self.cell is None:
            return newest
        before = memory.read(self.cell, newest if repeat_first else None)
        window = torch.cat([before, newest.to(before.dtype)], dim=1)
        memory.write(self.cell, window[:, 1:])
        return window


class FrameStack(Stage):
    def prepare(self, connector: Any, cells: Cells) -> None:
        layout, self.repeats = self.obs_layout, connector.pad == "first"
        self.axis = None if connector.new_axis else connector.axis
        chosen = chosen_leaves(connector.name, layout, connector.keys)
        self.pasts = {i: Past(layout.leaves[i], connector.num_frames - 1, cells) for i in chosen}

    def observe(self, tick: Tick) -> None:
        leaves = self.obs_layout.split(tick.obs)
        for index, past in self.pasts.items():
            rank = leaves[index].ndim - 1
            leaves[index] = window = past.push(tick.memory, leaves[index], self.repeats)
            if rank and self.axis is not None:
                leaves[index] = torch.cat(window.unbind(1), dim=1 + self.axis % rank)
        tick.obs = self.obs_layout.join(leaves)


class PrevActions(Stage):
    def prepare(self, connector: Any, cells: Cells) -> None:
        self.actions = self.rewards = None
        if connector.n_prev_actions:
            self.encode = Encode(connector.policy_action_space)
            self.actions = Past(unbounded((self.encode.width,)), connector.n_prev_actions, cells)
        if connector.n_prev_rewards:
            self.rewards = Past(unbounded(()), connector.n_prev_rewards - 1, cells)

    def observe(self, tick: Tick) -> None:
        tick.obs = {"obs": tick.obs}
        if self.actions is not None:
            tick.obs["prev_n_actions"] = self.actions.read(tick.memory)
        if self.rewards is not None:
            tick.obs["prev_n_rewards"] = self.rewards.push(tick.memory, tick.reward)

    def act(self, tick: Tick) -> None:
        if self.actions is not None:
            self.actions.push(tick.memory, self.encode(tick.policy_action))


class Views(Stage):
    def prepare(self, connector: Any, cells: Cells) -> None:
        self.views = connector.columns
        self.layouts = {"obs": self.obs_layout, "rewards": Layout(unbounded(()), "rewards")}
        self.pasts: dict[str, list[Past]] = {}
        for name, (column, _) in self.views.items():
            if column == "actions":  # in the dtypes that the view declares
                self.layouts[column] = Layout(connector.policy_action_space, "Views: action")
                leaves = Layout(connector.observation_space[name], "Views").leaves
                dtypes = [leaf.dtype for leaf in leaves]
            if column not in self.pasts:
                depth = -min(min(at) for other, at in self.views.values() if other == column)
                kept = self.layouts[column].leaves
                if column == "actions":
                    kept = [unbounded(leaf.shape, d) for leaf, d in zip(kept, dtypes, strict=True)]
                self.pasts[column] = [
                    Past(one, depth - (column == "rewards"), cells) for one in kept
                ]

    def observe(self, tick: Tick) -> None:
        windows = {}
        for column, pasts in self.pasts.items():
            if column == "actions":
                windows[column] = [past.read(tick.memory) for past in pasts]
                continue
            leaves = self.layouts[column].split(tick.obs if column == "obs" else tick.reward)
            pairs = zip(pasts, leaves, strict=True)
            windows[column] = [past.push(tick.memory, x, column == "obs") for past, x in pairs]
        tick.obs = {}
        for name, (column, offsets) in self.views.items():
            places = [offset - (column == "obs") for offset in offsets]
            picks = [[window[:, place] for place in places] for window in windows[column]]
            leaves = [torch.stack(pick, dim=1) if len(places) > 1 else pick[0] for pick in picks]
            tick.obs[name] = self.layouts[column].join(leaves)

    def act(self, tick: Tick) -> None:
        if "actions" in self.pasts:
            leaves = self.layouts["actions"].split(tick.policy_action)
            for past, leaf in zip(self.pasts["actions"], leaves, strict=True):
                past.push(tick.memory, leaf)


class StateBuffer(Stage):
    def prepare(self, connector: Any, cells: Cells) -> None:
        self.layout = Layout(connector.observation_space["state"], "StateBuffer: extras['state']")
        self.cells = [cells.reserve(leaf) for leaf in self.layout.leaves]
        self.initial = nn.ModuleList(map(Constant, self.layout.split(connector.initial_state)))

    def observe(self, tick: Tick) -> None:
        pairs = zip(self.cells, self.initial, strict=True)
        state = self.layout.join([tick.memory.read(cell, one.value) for cell, one in pairs])
        tick.obs = {"obs": tick.obs, "state": state}

    def act(self, tick: Tick) -> None:
        if tick.extras is None or "state" not in tick.extras:
            raise ConnectorError(
                "StateBuffer: expected the policy to return PolicyOutput(action, {'state': ...})"
            )
        for cell, leaf in zip(self.cells, self.layout.split(tick.extras["state"]), strict=True):
            tick.memory.write(cell, leaf)


class Rewards(Stage):
    def prepare(self, connector: Any, cells: Cells) -> None:
        self.sign, self.factor = getattr(connector, "sign", False), 1.0
        if isinstance(connector, stock.ClipReward):
            self.limit = connector.limit
        else:
            self.limit, self.factor = connector.clip, float(_statistics(connector)[1][0])

    def observe(self, tick: Tick) -> None:
        reward = torch.sign(tick.reward) if self.sign else tick.reward * self.factor
        tick.reward = reward if self.limit is None else reward.clamp(-self.limit, self.limit)


class Actions(Stage):
    def prepare(self, connector: Any, cells: Cells) -> None:
        self.layout = Layout(connector.input_spaces[1], f"{connector.name}: action")
        self.terms = nn.ModuleDict()
        for index, box in enumerate(self.layout.leaves):
            if isinstance(box, spaces.Box):
                terms = np.broadcast_arrays(
                    *(connector.mapping(index) or (1, 0)), box.low, box.high
                )
                self.terms[str(index)] = Constant(terms, np.float32 if fits_float32(box) else float)

    def act(self, tick: Tick) -> None:
        leaves = self.layout.split(tick.action)
        for place, terms in self.terms.items():
            factor, offset, low, high = terms.value.unbind()  # type: ignore[operator]
            index, box = int(place), self.layout.leaves[int(place)]
            values = leaves[index].to(factor.dtype) * factor + offset
            values = torch.maximum(torch.minimum(values, high), low)
            leaves[index] = (values if box.dtype.kind == "f" else values.round()).to(dtype_of(box))
        tick.action = self.layout.join(leaves)


STAGES: dict[type[Connector], type[Stage] | None] = {
    stock.ClipActions: Actions,
    stock.ClipReward: Rewards,
    stock.ConcurrentMeanStdFilter: Filter,
    stock.ConvertToNumpy: None,
    stock.Flatten: Flatten,
    stock.FrameStack: FrameStack,
    stock.GeneralAdvantageEstimation: None,
    stock.ImmutableActions: None,
    stock.MeanStdFilter: Filter,
    stock.NormalizeActions: Actions,
    stock.NormalizeReward: Rewards,
    stock.PrevActionsPrevRewards: PrevActions,
    stock.ReturnsToGo: None,
    stock.SplitSequences: None,
    stock.StateBuffer: StateBuffer,
    stock.Views: Views,
}
"""`None` marks those that change no value between an observation and its action."""
