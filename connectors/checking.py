"""Testing a connector against the promises that every connector makes."""

import copy
import tempfile
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.composite import state_of
from rlbus.connectors.pipeline.pipeline import Pipeline
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.stock.state_buffer import StateBuffer
from rlbus.events import EnvAction, EnvStep, PostprocessTrajectory
from rlbus.utils import arrays
from rlbus.utils.archive import ArchiveError, read_archive, write_archive
from rlbus.utils.testing import difference
from rlbus.utils.trees import copy_arrays, leaves, map_leaves, stack_rows, take_rows
from rlbus.utils.types import Array

_SLOTS = 3
# One letter a step for each slot: S starts, . goes on, T terminates, U is truncated.
_SCRIPT = ("S...TS....U", "S.US......T", "S......TS..")

Step = dict[str, Any]


def check_connector(
    connector: Connector,
    observation_space: Space[Any],
    action_space: Space[Any],
    *,
    extras: Callable[[int], dict[str, Any]] | None = None,
    agent_ids: Sequence[Hashable] | None = None,
    like: Array = None,
) -> None:
    """Raise `ConnectorError` unless a copy of the connector keeps its promises on seeded samples.

    Outputs lie in the declared spaces and stay as they are, inputs are left unchanged, freezing
    stops all learning, a frozen batch agrees with single rows, history does not cross episodes,
    and state survives saving.

    >>> from gymnasium.spaces import Box, Discrete
    >>> from rlbus.connectors import FrameStack
    >>> check_connector(FrameStack(2), Box(1, 2, (3,)), Discrete(2))

    Args:
        connector: The connector or pipeline. It is left as it is.
        observation_space: The environment's, of one slot.
        action_space: The environment's, of one slot.
        extras: Takes a number of rows and makes the policy's other outputs, if it needs them.
        agent_ids: The names of three agents, if it needs them.
        like: Any tensor. The connector then also runs under `keep_tensors` on that library and
            device. Its outputs must stay there, hold no autograd graph and equal NumPy's.
    """
    check = _Check(connector, observation_space, action_space, extras, agent_ids)
    trained = check.spaces_and_inputs()
    check.frozen_rows(trained)
    check.episodes(trained)
    check.round_trip()
    check.trajectories()
    if like is not None:
        check.on_tensors(like)


class _Check:
    def __init__(self, connector: Connector, obs: Any, act: Any, extras: Any, agents: Any) -> None:
        self.connector, self.extras, self.agents = connector, extras, agents
        self.first_agent = agents[0] if agents else None
        self.spaces = copy.deepcopy((obs, act))
        model = self.fresh()
        self.given, self.taken = model.observation_space, copy.deepcopy(model.action_space)
        self.states = [n.initial_state for n in model.connectors() if isinstance(n, StateBuffer)]
        self.rng = np.random.default_rng(0)
        self.spaces[0].seed(0)
        self.taken.seed(0)

    def fresh(self) -> Pipeline:
        return Pipeline([copy.deepcopy(self.connector)]).setup(*self.spaces)

    def frozen(self, trained: Pipeline) -> Pipeline:
        pipeline = self.fresh()
        pipeline.load_state_dict(copy.deepcopy(trained.state_dict()), slots=False)
        pipeline.training = False
        return pipeline

    def require(self, holds: bool, broken: str) -> None:
        if not holds:
            raise ConnectorError(f"{self.connector.name}: {broken}")

    def script(self) -> list[Step]:
        steps = []
        for letters in map(np.array, zip(*_SCRIPT, strict=True)):
            first = letters == "S"
            extras = None
            if self.extras is not None:
                extras = self.extras(_SLOTS)
            elif self.states:
                extras = {"state": map_leaves(self.like, self.states[0])}
            steps.append(
                {
                    "action": stack_rows([self.taken.sample() for _ in letters]),
                    "extras": extras,
                    "obs": stack_rows([self.spaces[0].sample() for _ in letters]),
                    "reward": self.rng.normal(0, 3, _SLOTS) * ~first,
                    "terminated": letters == "T",
                    "truncated": letters == "U",
                    "first": first,
                }
            )
        return steps

    def like(self, leaf: Any) -> Any:
        return self.rng.uniform(0, 9, (_SLOTS, *leaf.shape)).astype(leaf.dtype)

    def play(self, pipeline: Pipeline, step: Step, slot: int | None = None) -> Step:
        """Put one step through, for all slots or one, and return the outputs."""
        address: dict[str, Any] = {"agent_ids": self.agents}
        if slot is not None:
            step = take_rows(step, [slot])
            address = {"slots": [slot], "agent_ids": self.agents and [self.agents[slot]]}
        chosen = step["action"]
        sent = pipeline(EnvAction(action=chosen, extras=step["extras"], **address)).action
        fields = {key: part for key, part in step.items() if key not in ("action", "extras")}
        event = pipeline(EnvStep(**fields, action=sent, policy_action=chosen, **address))
        return {"obs": event.obs, "reward": event.reward, "action": sent}

    def spaces_and_inputs(self) -> Pipeline:
        pipeline, outputs = self.fresh(), []
        for step in self.script():
            before = copy_arrays(step)
            output = self.play(pipeline, step)
            self.require(_same(step, before), "it wrote into an input array; make a new one")
            for key, space in (("obs", self.given), ("action", self.spaces[1])):
                layout = Layout(space, f"{self.connector.name}: {key}")
                self.require(
                    not layout.strays(layout.fit(output[key], _SLOTS)),
                    f"expected each {key} within the declared space {space}, found {output[key]}",
                )
            outputs.append((output, copy_arrays(output)))
        self.require(
            all(_same(*pair) for pair in outputs),
            "a later call changed an earlier output; return a copy of the buffer",
        )
        return pipeline

    def frozen_rows(self, trained: Pipeline) -> None:
        whole, single = self.frozen(trained), self.frozen(trained)
        learnt = copy.deepcopy(state_of(whole, slots=False))
        for step in self.script():
            batch = self.play(whole, step)
            for slot in range(_SLOTS):
                row = self.play(single, step, slot)
                self.require(
                    _same(take_rows(batch, [slot]), row, 1e-5),
                    f"frozen, slot {slot} gave {take_rows(batch, [slot])} in a batch and {row} "
                    "alone; keep rows apart, and key per-slot state by event.slots",
                )
        self.require(
            _same(state_of(whole, slots=False), learnt),
            "its state changed while it was frozen; learn only while self.training, and keep "
            "per-slot state under the key 'slots'",
        )

    def episodes(self, trained: Pipeline) -> None:
        used, new, script = self.frozen(trained), self.frozen(trained), self.script()
        for step in self.script():
            self.play(used, step)
        for step in script:
            self.require(
                _same(self.play(used, step), self.play(new, step), 1e-5),
                "an earlier episode changed its output; clear a slot's history on `first` rows",
            )

    def round_trip(self) -> None:
        original, resumed, script = self.fresh(), self.fresh(), self.script()
        for step in script[:6]:
            self.play(original, step)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "state.npz")
            try:
                write_archive(path, original.state_dict(), kind="state", version=1)
            except ArchiveError as error:
                self.require(False, f"its state cannot be saved: {error}")
            if "_registered_as" in vars(type(self.connector)):
                original.save(Path(folder, "pipeline.npz"))
                resumed = Pipeline.load(Path(folder, "pipeline.npz"), training=original.training)
            resumed.load_state_dict(read_archive(path, kind="state", version=1))
        for step in script[6:]:
            self.require(
                _same(self.play(original, step), self.play(resumed, step)),
                "after saving and loading it gave other outputs; state_dict, load_state_dict or "
                "config leaves something out",
            )

    def on_tensors(self, example: Array) -> None:
        if not arrays.is_tensor(example):
            raise TypeError(f"check_connector: like must be a tensor, found {example!r:.80}")
        plain, pipeline, outputs = self.fresh(), self.fresh(), []
        pipeline.keep_tensors = True
        for step in self.script():
            tensors = {key: _as_tensors(step[key], example) for key in ("obs", "action", "extras")}
            output = self.play(pipeline, step | tensors)
            self.require(_same(step | tensors, step, 1e-6), "it wrote into an input tensor")
            self.require_kind(output["obs"], example)
            expected = self.play(plain, step)
            self.require(
                _same(output, expected, 1e-4),
                f"it gave {output} on tensors and {expected} on NumPy arrays",
            )
            outputs.append((output, copy_arrays(output)))
        self.require(
            all(_same(*pair) for pair in outputs), "a later call changed an earlier tensor"
        )
        batch = self.batch()
        columns = [batch.copy(), _as_tensors(batch, example)]
        for one, column in zip((plain, pipeline), columns, strict=True):
            one(PostprocessTrajectory(postprocessed_batch=column, agent_id=self.first_agent))
        self.require_kind(columns[1], example)
        self.require(
            _same(columns[0], columns[1], 1e-4),
            "its columns differ between tensors and NumPy arrays",
        )

    def require_kind(self, tree: Any, example: Array) -> None:
        for leaf in filter(arrays.is_array, leaves(tree)):
            self.require(
                arrays.alike(leaf, example),
                f"given {arrays.describe(example)}, it gave {arrays.describe(leaf)}",
            )
            self.require(arrays.detach(leaf) is leaf, "its output holds on to an autograd graph")

    def batch(self) -> Step:
        steps = [{k: v for k, v in step.items() if k != "extras"} for step in self.script()]
        batch = stack_rows(steps)
        batch["actions"], batch["rewards"] = batch.pop("action"), batch.pop("reward")
        batch["values"], batch["next_values"] = self.rng.normal(size=(2, len(steps), _SLOTS))
        return dict(batch)

    def trajectories(self) -> None:
        batch = self.batch()
        before, agent = copy_arrays(batch), self.first_agent
        self.fresh()(PostprocessTrajectory(postprocessed_batch=dict(batch), agent_id=agent))
        self.require(_same(batch, before), "it wrote into a column of the batch; make a new one")


def _as_tensors(tree: Any, example: Array) -> Any:
    def convert(leaf: Any) -> Any:
        is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiub"
        return arrays.like(leaf.copy(), example) if is_numeric else leaf

    return map_leaves(convert, tree)


def _same(one: Any, other: Any, tolerance: float = 0.0) -> bool:
    return difference(one, other, tolerance, tolerance) is None
