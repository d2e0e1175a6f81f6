import functools
import gc
import os
import pickle
import threading
from types import SimpleNamespace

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
from support.pipelines import ACT, MEMBERS, OBS, draw, play, trained
from support.pure import Momentum
from support.steps import box, ready

pytestmark = pytest.mark.slow

HALF = torch.tensor(0.5)


class Policy(torch.nn.Module):
    """Every value that it is shown moves its action."""

    def forward(self, obs):
        values = torch.cat([leaf.reshape(leaf.shape[0], -1).float() for leaf in ordered(obs)], 1)
        weights = torch.arange(2.0 * values.shape[1]).reshape(-1, 2).cos()
        action = (values / (1 + values.abs())) @ weights * HALF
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


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", MEMBERS)
def test_the_module_its_export_and_onnxruntime_give_the_served_actions(name, tmp_path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = pytest.importorskip("onnxruntime")
    onnxruntime.disable_telemetry_events()
    pipeline = trained(name)
    module = to_module(pipeline, Policy())
    check(module, module, pipeline, 2)
    check((program := exported(module)).module(), module, pipeline, 5)
    torch.onnx.export(program, f=tmp_path / "policy.onnx", verbose=False)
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


class Agent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout(0.5))

    def forward(self, obs):
        self.last = torch.distributions.Normal(self.actor(obs), 1.0)  # which keeps the graph
        return self.last.mean

    def act(self, obs):
        return self.actor(obs)


class Trainer:
    """It is no module, and holds what must be neither copied nor closed."""

    def __init__(self, agent):
        self.nets, self.lock, self.closed = {"agent": agent}, threading.Lock(), []
        self.replay, self.shift = torch.zeros(3), SimpleNamespace(by=np.zeros(1, np.float32))

    def act(self, obs):
        with self.lock:
            return self.net(obs + torch.from_numpy(self.shift.by))

    @property
    def net(self):
        return self.nets["agent"]

    def __del__(self):
        self.closed.append(True)


def with_global(agent, source):
    scope = {"agent": agent, "torch": torch, "__name__": "__main__"}
    exec(source, scope)
    return scope["policy"]


POLICIES = {
    "module": lambda agent: agent,
    "scripted": lambda agent: torch.jit.script(agent.actor),
    "method": lambda agent: agent.act,
    "closure": lambda agent: lambda obs: agent.act(obs),
    "default": lambda agent: lambda obs, net=agent: net(obs),
    "partial": lambda agent: functools.partial(lambda net, obs: net(obs), agent),
    "decorated": lambda agent: torch.no_grad()(lambda obs: agent(obs)),
    "trainer": lambda agent: Trainer(agent).act,
    "parameters": lambda agent: (lambda w, b: lambda obs: obs @ w + b)(*agent.parameters()),
    "global": lambda agent: with_global(
        agent, "def f(x): return agent(x)\npolicy = lambda x: f(x)"
    ),
    "global in a class": lambda agent: with_global(
        agent, "class P:\n def __call__(self, x): return agent(x)\npolicy = P()"
    ),
    "global in a module": lambda agent: with_global(
        agent, "class P(torch.nn.Module):\n def forward(self, x): return agent(x)\npolicy = P()"
    ),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("kind", POLICIES)
def test_a_policy_of_any_kind_is_frozen_just_after_training(kind):
    agent, obs = Agent(), torch.arange(20.0)[:, None]
    agent(obs).sum().backward()
    weight, bias = (one.item() for one in agent.parameters())
    module = to_module(ready(), POLICIES[kind](agent))
    for parameter in agent.parameters():
        parameter.data += 10
    torch.testing.assert_close(module(obs), obs * weight + bias)
    held = [one.item() for one in module.parameters()]
    # Under torch 2.8 a scripted module keeps its original, which is then copied too.
    assert sorted(set(held) if kind == "scripted" else held) == sorted([weight, bias])
    assert not module(obs).requires_grad
    assert agent.actor.training and agent.actor[0].weight.grad is not None


def test_a_method_is_exported_and_its_object_left_as_it_is():
    trainer, obs = Trainer(Agent()), torch.ones(2, 1)
    module = to_module(ready(), trainer.act)
    expected = trainer.net.eval().act(obs)
    trainer.shift.by += 5
    torch.testing.assert_close(module(obs), expected)
    assert module.policy.__self__.replay is trainer.replay
    program = torch.export.export(to_module(ready(), lambda x: trainer.net.act(x)), (obs,))
    torch.testing.assert_close(program.module()(obs), expected)
    del module
    gc.collect()
    assert trainer.closed == []


def test_it_pickles_and_compiles_whole():
    pipeline = trained("previous")
    module = pickle.loads(pickle.dumps(to_module(pipeline, Policy())))
    check(torch.compile(module, backend="eager", fullgraph=True), module, pipeline, 2)


def test_a_users_connector_runs_by_its_pure_form():
    pipeline = Pipeline([c.Flatten(), Momentum(0.5)]).setup(OBS, ACT)
    play(pipeline)
    module = to_module(pipeline, Policy())
    check(exported(module).module(), module, pipeline, 2)


def test_a_category_out_of_range_gives_nan():
    module = to_module(ready(c.Flatten(), obs=Discrete(2)), torch.nn.Identity())
    np.testing.assert_equal(module(torch.tensor([1, 2])).numpy(), [[0, 1], [np.nan, np.nan]])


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
