"""The stock connectors under `keep_tensors`, against themselves on NumPy."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlbus import connectors as c
from rlbus.adapters import Stream
from rlbus.connectors import Connector, ConnectorError, Pipeline, check_connector
from rlbus.events import Bus, EnvAction, EnvStep, PostprocessTrajectory
from rlbus.utils import arrays
from support.libraries import JAX, STRICT, STRICT32, TORCH, on, tensor_libraries, transfers, uploads
from support.pipelines import ACT, MEMBERS, OBS, build, draw, play
from support.steps import assert_same, box

all_tensors = on(TORCH, JAX, STRICT, STRICT32)
SLOW = (TORCH, JAX)


@pytest.mark.parametrize(
    ("library", "name"),
    [
        pytest.param(each, name, id=f"{name}-{each}", marks=[pytest.mark.slow] * (each in SLOW))
        for each in (TORCH, JAX, STRICT, STRICT32)
        for name in MEMBERS
        # JAX compiles each operation for each shape. STRICT32 is its stand-in for the rest.
        if each is not JAX or name in ("previous", "nested")
    ],
)
def test_outputs_stay_on_the_device_and_equal_numpys(library, name):
    plain, kept = build(name), build(name, keep_tensors=True)
    for (obs, reward, sent), expected in zip(play(kept, library), play(plain), strict=True):
        assert type(reward) is np.ndarray
        assert_same((library.read(obs), reward, library.read(sent)), expected, 2e-5)
    assert_same(kept.get_statistics(), plain.get_statistics(), 1e-5)


@on(TORCH, JAX)
def test_without_the_setting_a_pipeline_gives_numpy(library):
    (obs, _, sent), *_ = play(build("flat"), library)
    assert type(obs) is type(sent) is np.ndarray


@on(TORCH, STRICT, STRICT32)
@pytest.mark.parametrize("name", ["frames", "previous", "state"])
def test_state_and_files_do_not_depend_on_the_library(library, name, tmp_path):
    plain, kept = build(name), build(name, keep_tensors=True)
    play(plain), play(kept, library)
    assert_same(kept.state_dict(), plain.state_dict(), 2e-5)
    kept.save(tmp_path / "p.npz")
    loaded, (obs, *_) = Pipeline.load(tmp_path / "p.npz"), draw(np.random.default_rng(1))
    expected = plain.frozen().start(obs)
    assert_same(loaded.start(obs), expected, 2e-5)
    assert_same(library.read(loaded.start(library(obs))), expected, 2e-5)


@all_tensors
def test_trajectory_columns_stay_on_the_device(library):
    rng = np.random.default_rng(0)
    batch = {
        key: rng.normal(size=(7, 3)).astype("f") for key in ("rewards", "values", "next_values")
    }
    batch |= {key: rng.random((7, 3)) < 0.2 for key in ("terminated", "truncated", "first")}
    columns = []
    for given in (dict(batch), library(batch)):
        members = [c.GeneralAdvantageEstimation(0.9, 0.8), c.ReturnsToGo(0.9), c.SplitSequences(3)]
        Pipeline(members, keep_tensors=True)(PostprocessTrajectory(postprocessed_batch=given))
        columns.append(given)
    assert_same(library.read(columns[1]), columns[0], 1e-5)


@on(JAX, STRICT32)
def test_a_large_mean_costs_no_precision_without_float64(library):
    pipeline = Pipeline([c.MeanStdFilter()], keep_tensors=True).setup(box(2), Discrete(2))
    rows = np.random.default_rng(0).normal(1e5, 1, (200, 64, 2)).astype(np.float32)
    for batch in rows:
        obs = pipeline(EnvStep.start(library(batch))).obs
    exact = rows.reshape(-1, 2).astype(float)
    np.testing.assert_allclose(pipeline[0].var, exact.var(axis=0, ddof=1), rtol=1e-4)
    expected = (rows[-1] - exact.mean(axis=0)) / exact.std(axis=0, ddof=1)
    np.testing.assert_allclose(library.read(obs), expected, atol=1e-3)


@pytest.mark.parametrize("name", MEMBERS)
def test_a_step_makes_at_most_two_transfers_and_none_of_an_observation(name):
    pipeline = build(name, keep_tensors=True)
    play(pipeline, STRICT, steps=1)
    obs, action, reward, extras = STRICT(draw(np.random.default_rng(1), 4))
    pipeline(EnvAction(action=action, extras=extras))
    with transfers() as shapes:
        pipeline(EnvStep(obs=obs, reward=reward, terminated=STRICT(np.zeros(4, bool))))
    assert shapes[0] == (8,) and len(shapes) <= 2
    assert all(np.prod(shape) <= 8 for shape in shapes)


@pytest.mark.parametrize("has_final_obs", [False, True])
@pytest.mark.parametrize("name", MEMBERS)
def test_a_step_that_ends_episodes_uploads_only_their_rows_and_the_rewards(name, has_final_obs):
    rng = np.random.default_rng(0)
    with Bus() as bus, Stream(bus, build(name, keep_tensors=True), num_envs=4) as stream:
        stream.reset(STRICT(draw(rng, 4)[0]))
        for ending in ([0], [1, 3], [2]):  # constants go up in the first step
            obs, action, reward, extras = STRICT(draw(rng, 4))
            ends, no = STRICT(np.isin(range(4), ending)), STRICT(np.zeros(4, bool))
            with uploads() as shapes:
                stream.act(action, extras)
                stream.step(obs, reward, ends, no, obs if has_final_obs else None)
            assert ending == [0] or len(shapes) <= 2, shapes


@tensor_libraries
def test_a_nan_on_the_device_is_refused_and_changes_nothing(library):
    pipeline = Pipeline([c.MeanStdFilter(), c.FrameStack(2)], True).setup(box(1), Discrete(2))
    pipeline(EnvStep.start(library([[1.0], [3.0]], "f")))
    with pytest.raises(ConnectorError, match="found nan in slot 1"):
        pipeline(EnvStep(obs=library([[5.0], [np.nan]], "f"), reward=[0, 0]))
    assert (pipeline[0].count, pipeline[0].mean[0]) == (2, 2.0)
    obs = pipeline(EnvStep(obs=library([[2.0], [2.0]], "f"), reward=[0, 0])).obs
    assert_same(library.read(obs), [[-(0.5**0.5), 0], [0.5**0.5, 0]], 1e-5)


def test_mixed_libraries_are_refused_by_name():
    pipeline = build("frames", keep_tensors=True)
    play(pipeline, STRICT, steps=1)
    obs, *_ = draw(np.random.default_rng(0), 4)
    with pytest.raises(ConnectorError, match=r"array_api_strict on .*device1.* and a NumPy array"):
        pipeline(EnvStep(obs=obs, reward=np.zeros(4)))
    with pytest.raises(ConnectorError, match=r"device1.* and .*no_x64"):
        pipeline(EnvStep.start({**STRICT(obs), "pos": STRICT32(obs["pos"])}))


@pytest.mark.slow
def test_nothing_holds_on_to_an_autograd_graph():
    torch = pytest.importorskip("torch")
    weight = torch.ones((), requires_grad=True)

    def with_graph(tree):
        if isinstance(tree, dict | tuple):
            items = tree.items() if isinstance(tree, dict) else enumerate(tree)
            made = {key: with_graph(value) for key, value in items}
            return made if isinstance(tree, dict) else tuple(made.values())
        return TORCH(tree) * weight if tree.dtype.kind == "f" else TORCH(tree)

    for name in ("frames", "previous", "views", "state"):
        obs, _, _ = play(build(name, keep_tensors=True), with_graph)[-1]
        assert not any(leaf.requires_grad for leaf in torch.utils._pytree.tree_leaves(obs))


class Doubles(Connector):
    def __init__(self, on_host=False):
        self.on_host = on_host

    def on_env_step(self, event):
        event.obs = (arrays.to_host(event.obs) if self.on_host else event.obs) * 2


@tensor_libraries
def test_check_connector_runs_a_connector_on_tensors(library):
    example = library([0.0], "f")
    check_connector(Doubles(), box(2), Box(0, 1, (1,)), like=example)
    check_connector(Pipeline(MEMBERS["previous"]()), OBS, ACT, like=example)
    with pytest.raises(ConnectorError, match=r"given a tensor of .* it gave a NumPy array"):
        check_connector(Doubles(on_host=True), box(2), Discrete(2), like=example)
