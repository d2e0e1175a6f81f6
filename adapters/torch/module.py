"""A pipeline and a policy as one frozen module, for deployment."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlbus.adapters.torch.memory import Cells, Memory, dtype_of
from rlbus.adapters.torch.stages import STAGES, Constant, Rewards, Tick
from rlbus.connectors import ConnectorError, PerAgent, Pipeline, PolicyOutput
from rlbus.connectors.base import HOOKS
from rlbus.connectors.pipeline.node import walk
from rlbus.connectors.spaces.layout import Layout
from rlbus.utils.types import Tree


def to_module(pipeline: Pipeline, policy: Callable[[Any], Any]) -> "Deployed":
    """Return one frozen module from a batch of raw observations to the environment's actions.

    It holds copies of the statistics and of the policy, and goes through `torch.export` and ONNX.
    Without history, call it as `module(obs)`. With history it is `module(obs, state)`, which gives
    `(action, state)`; begin with `module.initial_state(batch_size)`. If the policy is shown
    rewards, pass the one that led to `obs` as a third argument.

    Args:
        pipeline: One that is set up, of stock connectors only.
        policy: A module, or a function, from the pipeline's batch of observations to actions.
            Behind a `StateBuffer` it returns `PolicyOutput(action, {"state": ...})`.

    Raises:
        ConnectorError: A connector is not a stock one, or has no spaces or statistics yet.
    """
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"to_module: expected a Pipeline, found {pipeline!r:.80}")
    for one in walk(pipeline):
        if isinstance(one, PerAgent):
            raise ConnectorError("to_module: PerAgent has no one module; pass per_agent[policy]")
        is_plain = all(getattr(type(one), hook) is getattr(Pipeline, hook) for hook in HOOKS)
        if type(one) not in STAGES and not is_plain:
            raise ConnectorError(
                f"to_module: {one.name} is not a stock connector; take it out of the pipeline, "
                "and do its work in the policy"
            )
    if pipeline.input_spaces is None:
        raise ConnectorError("to_module: the pipeline does not know its spaces; call setup first")
    return Deployed(pipeline, policy)


class Deployed(nn.Module):
    """What `to_module` returns."""

    def __init__(self, pipeline: Pipeline, policy: Callable[[Any], Any]) -> None:
        super().__init__()
        assert pipeline.input_spaces is not None
        self.layout = Layout(pipeline.input_spaces[0], "to_module: obs").require_arrays()
        self.dtypes = [dtype_of(leaf) for leaf in self.layout.leaves]
        connectors, cells = pipeline.connectors(), Cells()
        readers = [i for i, one in enumerate(connectors) if "rewards" in one.replay_needs]
        self.needs_reward, self.has_history = bool(readers), pipeline.lookback > 0
        self.stages: Any = nn.ModuleList()
        for index, connector in enumerate(connectors):
            stage = STAGES[type(connector)]
            if stage is not None and (stage is not Rewards or index < max(readers, default=0)):
                self.stages.append(stage(connector, cells))
        self.blank = Constant(torch.zeros(cells.width, dtype=cells.dtype).numpy())
        self.policy = copy.deepcopy(policy)
        self.eval().requires_grad_(False)

    def initial_state(self, batch_size: int) -> Tensor:
        """Return the state before any episode: zeros. Clear a row again when its episode ends."""
        return self.blank.value.repeat(batch_size, 1)

    def forward(self, obs: Tree, state: Tensor | None = None, reward: Tensor | None = None) -> Any:
        """Return the environment's actions, and with history the next state too."""
        if self.has_history and state is None:
            raise TypeError("this pipeline has history: pass state, at first initial_state(rows)")
        if self.needs_reward and reward is None:
            raise TypeError("this policy is shown rewards: pass the one that led to obs")
        memory = None if state is None else Memory(state)
        if memory is not None and reward is not None:
            reward = torch.where(memory.begun(reward), reward.float(), 0.0)
        tick = Tick(self._fitted(obs), reward, memory)
        for stage in self.stages:
            stage.observe(tick)
        output = self.policy(tick.obs)
        if isinstance(output, PolicyOutput):
            output, tick.extras = output.action, output.extras
        tick.action = tick.policy_action = output
        for stage in self.stages:
            stage.act(tick)
        return tick.action if memory is None else (tick.action, memory.state())

    def _fitted(self, obs: Tree) -> Tree:
        leaves = self.layout.split(obs)
        for index, (leaf, space) in enumerate(zip(leaves, self.layout.leaves, strict=True)):
            if leaf.ndim == 0 or tuple(leaf.shape[1:]) != space.shape:
                raise ConnectorError(
                    f"{self.layout.name(index)}: expected rows of {space.shape}, "
                    f"found shape {tuple(leaf.shape)}"
                )
        return self.layout.join([x.to(dtype) for x, dtype in zip(leaves, self.dtypes, strict=True)])
