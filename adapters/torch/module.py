"""A pipeline and a policy as one frozen module, for deployment."""

import math
from collections.abc import Callable
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch
from torch import Tensor, nn

from rlbus.adapters.torch.freezing import frozen_copy
from rlbus.adapters.torch.memory import Columns
from rlbus.connectors import Pipeline, PolicyOutput, PureCall
from rlbus.connectors.pure.chain import DTYPES, Chain, Kept
from rlbus.utils.checks import check_function
from rlbus.utils.trees import map_leaves
from rlbus.utils.types import Tree

_DTYPES = {name: getattr(torch, name) for name in DTYPES}


def to_module(pipeline: Pipeline, policy: Callable[[Any], Any]) -> "Deployed":
    """Return one frozen module from a batch of raw observations to the environment's actions.

    It holds copies of the statistics and of the policy, and goes through `torch.export` and ONNX.
    Without history, call it as `module(obs)`. With history it is `module(obs, state)`, which gives
    `(action, state)`; begin with `module.initial_state(batch_size)`. If the policy is shown
    rewards, pass the one that led to `obs` as a third argument.

    Args:
        pipeline: One that is set up, of stock connectors and others that have a `pure_form`.
        policy: A module, a method or a function, from the pipeline's batch of observations to
            actions. The modules and arrays that it refers to are copied too, in evaluation mode.
            Behind a `StateBuffer` it returns `PolicyOutput(action, {"state": ...})`.

    Raises:
        ConnectorError: A connector has no pure form, or no spaces or statistics yet.
    """
    chain = Chain(pipeline, "to_module", to_deploy=True)
    return Deployed(chain, check_function("policy", policy), pipeline.lookback > 0)


class Deployed(nn.Module):
    """What `to_module` returns."""

    blank: Tensor

    def __init__(self, chain: Chain, policy: Callable[[Any], Any], looks_back: bool) -> None:
        super().__init__()
        self.chain, self.columns = chain, Columns(chain.declared("memory"))
        self.has_history = looks_back or self.columns.width > 1
        self.needs_reward = bool(chain.needing("rewards"))
        self.constants = _Buffers(chain.declared("constants"))
        self.statistics = _Buffers(chain.statistics(has_float64=True))
        self.register_buffer("blank", torch.zeros(self.columns.width, dtype=self.columns.dtype))
        self.policy, self.used_by_policy = frozen_copy(policy)
        self.eval().requires_grad_(False)

    def initial_state(self, batch_size: int) -> Tensor:
        """Return the state before any episode: zeros. Clear a row again when its episode ends."""
        return self.blank.repeat(batch_size, 1)

    def forward(self, obs: Tree, state: Tensor | None = None, reward: Tensor | None = None) -> Any:
        """Return the environment's actions, and with history the next state too."""
        if self.has_history and state is None:
            raise TypeError("this pipeline has history: pass state, at first initial_state(rows)")
        if self.needs_reward and reward is None:
            raise TypeError("this policy is shown rewards: pass the one that led to obs")
        call, chain = PureCall(xp, _DTYPES), self.chain
        leaves = chain.fit(call, obs)
        call.obs = chain.fit.layout.join(leaves)
        call.repeated = leaves[0].new_zeros(leaves[0].shape[0], dtype=torch.bool)
        call.first = call.repeated if state is None else state[:, 0] == 0
        # A reward that was not given is unknown, and must not pass for 0.
        call.reward = torch.where(call.first, 0.0, math.nan if reward is None else reward.float())
        constants = self.constants.tree()
        kept = Kept(self.statistics.tree(), {} if state is None else self.columns.read(state))
        kept = chain.run("step", call, constants, kept)
        output = self.policy(call.obs)
        if isinstance(output, PolicyOutput):
            output, call.extras = output.action, output.extras
        call.action = call.policy_action = output
        memory = chain.run("act", call, constants, kept).memory
        return call.action if state is None else (call.action, self.columns.written(memory, state))


class _Buffers(nn.Module):
    """A tree of arrays as buffers, so that they follow the module to a device."""

    def __init__(self, arrays: Tree) -> None:
        super().__init__()
        self.names = map_leaves(self._register, arrays)

    def tree(self) -> Tree:
        return map_leaves(lambda name: getattr(self, name), self.names)

    def _register(self, array: Any) -> str:
        name = f"array{len(list(self.buffers()))}"
        self.register_buffer(name, torch.from_numpy(np.array(array)))
        return name
