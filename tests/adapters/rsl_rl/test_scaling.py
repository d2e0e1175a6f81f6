"""The pipeline in a runner's symmetry function and in its exports."""

import numpy as np
import pytest

pytest.importorskip("rsl_rl")

import torch
from gymnasium.spaces import Box
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from rlbus.adapters.rsl_rl import RunnerState, learn, wrap
from rlbus.adapters.torch import to_module
from rlbus.connectors import (
    ClipActions,
    ClipReward,
    ConnectorError,
    FrameStack,
    MeanStdFilter,
    NormalizeActions,
    Pipeline,
)
from support.rsl_rl import IS_VERSION_5, Toll, ppo

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),  # torch's
]


def symmetric(env, seen):
    def mirror(env, obs, actions):
        seen.append((obs, actions))
        obs = None if obs is None else torch.cat([obs, obs.apply(torch.neg)])
        return obs, None if actions is None else torch.cat([actions, -actions])

    symmetry = {"use_data_augmentation": True, "data_augmentation_func": mirror}
    return ppo(env, algorithm={"class_name": "PPO", "symmetry_cfg": symmetry})


def test_the_symmetry_function_mirrors_the_simulators_values(bus):
    torch.manual_seed(0)
    pipeline, seen = (
        Pipeline([MeanStdFilter(keys=["policy"]), ClipReward(), NormalizeActions()]),
        [],
    )
    runner = symmetric(wrap(Toll(), bus, pipeline, action_space=Box(0, 4, (1,))), seen)
    symmetry, batches = runner.alg.symmetry, []
    augment, own = symmetry.augment_batch, symmetry.data_augmentation_func

    def noted(batch, size):
        augment(batch, size)
        batches.append((batch.observations, batch.actions, *seen[-1]))

    symmetry.augment_batch = noted
    learn(runner, bus, 2)
    mean, std = pipeline[0].mean["policy"], np.sqrt(pipeline[0].var["policy"])
    obs, actions, raw, torques = batches[-1]
    rows = len(raw)
    np.testing.assert_allclose(raw["policy"], obs["policy"][:rows] * std + mean, atol=1e-4)
    np.testing.assert_allclose(obs["policy"][rows:], (-raw["policy"].numpy() - mean) / std, 1e-4)
    assert obs["critic"][rows:].tolist() == (-obs["critic"][:rows]).tolist()
    np.testing.assert_allclose(torques, 2 + 2 * actions[:rows], atol=1e-5)
    np.testing.assert_allclose(2 + 2 * actions[rows:], -torques, atol=1e-5)
    assert symmetry.data_augmentation_func is own


def test_a_pipeline_that_cannot_be_undone_is_refused_a_symmetry_function(bus):
    runner = symmetric(wrap(Toll(), bus, Pipeline([FrameStack(2)])), [])
    with pytest.raises(ConnectorError, match="what FrameStack does to them cannot be undone"):
        learn(runner, bus, 1)


class OwnExport(OnPolicyRunner):
    def export_policy_to_onnx(self, path, filename="policy.onnx"):
        """As mjlab's, it leaves the base class out."""
        model = self.alg.get_policy().as_onnx(*[False] * IS_VERSION_5)
        torch.onnx.export(model, model.get_dummy_inputs(), f"{path}/{filename}", dynamo=False)


@pytest.mark.filterwarnings("ignore:Exporting a model to ONNX", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("actor", "clamp", "non_finite"),
    [
        ("MLPModel", NormalizeActions, "raise"),
        ("RNNModel", ClipActions, "raise"),
        ("MLPModel", NormalizeActions, "skip"),
    ],
)
def test_the_runners_exports_act_on_raw_observations(bus, tmp_path, actor, clamp, non_finite):
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.manual_seed(0)
    pipeline = Pipeline([MeanStdFilter(clip=1.5, non_finite=non_finite, keys=["policy"]), clamp()])
    env = wrap(Toll(), bus, pipeline, action_space=Box(-0.25, 4, (1,)))
    groups = {"actor": ["critic", "policy"], "critic": ["critic"]}
    runner = ppo(env, actor=actor, runner=OwnExport, obs_groups=groups)
    RunnerState(runner)
    learn(runner, bus, 1)
    runner.export_policy_to_jit(str(tmp_path))
    runner.export_policy_to_onnx(str(tmp_path))
    script = torch.jit.load(tmp_path / "policy.pt")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    policy, served, actions = runner.get_inference_policy(), pipeline.frozen(), set()
    rows = 3 + 5 * torch.randn(20, 1, 3)
    if non_finite == "skip":
        rows[:3, 0, 1] = torch.tensor([np.nan, np.inf, -np.inf])
    for raw in rows:
        policy.reset()
        script.reset()
        seen = served.start({"critic": raw[0, :1].numpy(), "policy": raw[0, 1:].numpy()})
        batch = TensorDict({key: torch.as_tensor(seen[key])[None] for key in seen}, 1)
        expected = served.act(policy(batch)[0].detach().numpy())
        inputs = {one.name: np.zeros(one.shape, np.float32) for one in session.get_inputs()}
        inputs[next(iter(inputs))] = raw.numpy()
        for action in (script(raw).detach(), session.run(None, inputs)[0]):
            np.testing.assert_allclose(action[0], expected, atol=1e-5)
        actions.add(float(expected[0]))
    assert len(actions) > 3


def test_an_export_that_would_leave_a_connector_out_is_refused_with_advice(bus, tmp_path):
    pipeline = Pipeline([FrameStack(2)])
    runner = ppo(env := wrap(Toll(), bus, pipeline))
    learn(runner, bus, 1)
    for export in (runner.export_policy_to_jit, runner.export_policy_to_onnx):
        with pytest.raises(ConnectorError, match=r"no place for FrameStack.*to_module\(pipeline"):
            export(str(tmp_path))
    assert not list(tmp_path.iterdir())
    module = to_module(pipeline, policy := runner.get_inference_policy())
    raw = env.env.get_observations().to_dict()
    stacked = {"policy": torch.cat([torch.zeros(16, 2), raw["policy"]], 1)}
    torch.testing.assert_close(module(raw, module.initial_state(16))[0], policy(stacked))
