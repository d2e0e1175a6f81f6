import os

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

pytest.importorskip("torch")

import torch
from torch.utils._pytree import tree_leaves, tree_map

from rlbus import connectors as c
from rlbus.adapters.torch import to_module
from rlbus.connectors import ConnectorError, PerAgent, Pipeline, PolicyOutput
from rlbus.events import EnvStep
from rlbus.utils.trees import take_rows
from support.libraries import TORCH
from support.pipelines import MEMBERS, draw, trained
from support.steps import box, ready

pytestmark = pytest.mark.slow


class Policy(torch.nn.Module):
    """Every value that it is shown moves its action."""

    def forward(self, obs):
        values = torch.cat([leaf.reshape(leaf.shape[0], -1).float() for leaf in ordered(obs)], 1)
        weights = torch.arange(2.0 * values.shape[1]).reshape(-1, 2).cos()
        action = (values / (1 + values.abs())) @ weights / 2
        is_recurrent = isinstance(obs, dict) and "state" in obs
        return PolicyOutput(action, {"state": (action * 2,)}) if is_recurrent else action


def ordered(tree):
    if isinstance(tree, dict):
        return [leaf for key in sorted(tree) for leaf in ordered(tree[key])]
    return tree_leaves(tree)


def served(pipeline, obs, rewards):
    """One episode's actions, by `start`, `observe` and `act`."""
    view, actions = pipeline.frozen(), []
    for t, reward in enumerate(rewards):
        seen = view.observe(take_rows(obs, t), reward) if t else view.start(take_rows(obs, t))
        output = Policy()(tree_map(lambda leaf: TORCH(leaf)[None], seen))
        output = output if isinstance(output, PolicyOutput) else PolicyOutput(output)
        actions.append(view.act(output.action[0], take_rows(output.extras, 0) or None))
    return np.array(actions)


def check(run, module, pipeline, size):
    obs, _, rewards, _ = draw(np.random.default_rng(size), size, 5)
    state, actions = module.initial_state(size), []
    for t in range(5):
        inputs = [TORCH(tree_map(lambda leaf, t=t: leaf[:, t], obs)), state, TORCH(rewards[:, t])]
        output = run(*inputs[: 1 + module.has_history + module.needs_reward])
        action, state = output if module.has_history else (output, None)
        actions.append(action.numpy())
    expected = [served(pipeline, take_rows(obs, row), rewards[row]) for row in range(size)]
    np.testing.assert_allclose(np.stack(actions, axis=1), expected, atol=1e-5)


def exported(module):
    obs, _, reward, _ = TORCH(draw(np.random.default_rng(0), 3))
    inputs = (obs, module.initial_state(3), reward)[: 1 + module.has_history + module.needs_reward]
    rows = torch.export.Dim("rows")
    return torch.export.export(module, inputs, dynamic_shapes=tree_map(lambda _: {0: rows}, inputs))


@pytest.mark.parametrize("name", MEMBERS)
def test_the_module_and_its_export_give_the_served_actions(name):
    pipeline = trained(name)
    module = to_module(pipeline, Policy())
    check(module, module, pipeline, 2)
    check(exported(module).module(), module, pipeline, 5)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", MEMBERS)
def test_onnxruntime_gives_the_served_actions(name, tmp_path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = pytest.importorskip("onnxruntime")
    onnxruntime.disable_telemetry_events()
    pipeline = trained(name)
    module = to_module(pipeline, Policy())
    torch.onnx.export(exported(module), f=tmp_path / "policy.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    def run(*inputs):
        pairs = zip(session.get_inputs(), tree_leaves(inputs), strict=True)
        outputs = [TORCH(x) for x in session.run(None, {i.name: x.numpy() for i, x in pairs})]
        return outputs if module.has_history else outputs[0]

    for size in (1, 5):
        check(run, module, pipeline, size)


def test_it_is_a_frozen_copy():
    pipeline, policy = ready(c.MeanStdFilter()), torch.nn.Linear(1, 1)
    pipeline(EnvStep.start(np.float32([[1e5], [1e5 + 2]])))
    module, obs = to_module(pipeline, policy), torch.tensor([[1e5 + 3]])
    expected = policy(torch.tensor([[2 / 2**0.5]])).item()
    pipeline(EnvStep.start(np.float32([[7.0]])))
    torch.nn.init.zeros_(policy.weight)
    assert module(obs).item() == pytest.approx(expected, abs=1e-5)
    assert not module(obs).requires_grad and policy.weight.requires_grad and policy.training
    assert module(torch.tensor([[np.inf]])).isnan()


def test_a_cleared_row_of_the_state_begins_an_episode():
    module = to_module(ready(c.FrameStack(2, pad="first")), torch.nn.Identity())
    _, state = module(torch.tensor([[1.0], [2.0]]), module.initial_state(2))
    state[1] = 0
    assert module(torch.tensor([[3.0], [4.0]]), state)[0].tolist() == [[1, 3], [4, 4]]


def test_integer_actions_are_rounded_into_their_box():
    pipeline = ready(c.NormalizeActions(), act=Box(2, 5, (1,), np.int32))
    action = to_module(pipeline, torch.nn.Identity())(torch.tensor([[0.6], [9.0]]))
    assert action.tolist() == [[3], [5]] and action.dtype == torch.int32


def test_what_it_cannot_do_is_refused_by_name():
    class Mine(c.FrameStack):
        pass

    agents = PerAgent({"p": Pipeline()}, {}).setup(box(1), Discrete(2))
    for pipeline, message in [
        (ready(Pipeline([Mine(2)])), "Mine is not a stock connector"),
        (ready(c.lambda_connector("Same", lambda x: x)()), "Same is not a stock connector"),
        (agents, r"per_agent\[policy\]"),
        (ready(c.MeanStdFilter()), "MeanStdFilter has no statistics"),
        (Pipeline(), "does not know its spaces"),
    ]:
        with pytest.raises(ConnectorError, match=message):
            to_module(pipeline, Policy())
    with pytest.raises(TypeError, match="shown rewards"):
        module = to_module(ready(c.PrevActionsPrevRewards(0, 1)), Policy())
        module(torch.ones(1, 1), module.initial_state(1))
