"""`functional`, against `Stream` on NumPy arrays."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

pytest.importorskip("jax")

import jax

from rlbus import connectors as c
from rlbus.adapters import Stream
from rlbus.adapters.jax import functional
from rlbus.connectors import Connector, ConnectorError, PerAgent, Pipeline
from rlbus.events import Bus
from support.pipelines import ACT, MEMBERS, OBS, draw, trained
from support.pure import Momentum
from support.steps import assert_same, box, ready

pytestmark = pytest.mark.slow

ALL = {**MEMBERS, "own": lambda: [c.Flatten(), Momentum(0.5)]}


def quickly(function):
    """Compile it without LLVM's optimisations, which take longer than these tests run."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def script(seed, steps=12, slots=4):
    """First observations, and the columns of the steps that follow."""
    rng = np.random.default_rng(seed)
    obs, action, reward, extras = draw(rng, steps, slots)
    done, final = rng.random((steps, slots)) < 0.3, draw(rng, steps, slots)[0]
    return draw(rng, slots)[0], (action, extras, obs, reward, done, final)


def at(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def streamed(pipeline, first, columns):
    outputs = []
    with Bus() as bus, Stream(bus, pipeline, num_envs=columns[3].shape[1]) as stream:
        start = stream.reset(first)
        for t in range(len(columns[3])):
            action, extras, obs, reward, done, final = at(columns, t)
            sent = stream.act(action, extras)
            step = stream.step(obs, reward, done, np.zeros_like(done), final)
            outputs.append((sent, step.obs, step.reward, None if final is None else step.next_obs))
    return start, jax.tree.map(lambda *rows: np.stack(rows), *outputs)


def scanned(fn, first, columns):
    def step(state, row):
        action, extras, *outcome = row
        state, sent = fn.act(state, action, extras)
        last = None if outcome[-1] is None else fn.next_obs(state, *outcome)
        state, obs, reward = fn.step(state, *outcome)
        return state, (sent, obs, reward, last)

    state, start = fn.reset(first)
    state, outputs = jax.lax.scan(step, state, columns)
    return state, (start, outputs)


def run(fn, first, columns):
    return jax.device_get(quickly(lambda *given: scanned(fn, *given))(first, columns))


@pytest.mark.parametrize(
    ("name", "has_final_obs"), [*((name, True) for name in ALL), ("frames", False)]
)
def test_outputs_and_statistics_are_those_of_a_stream(name, has_final_obs):
    plain, pure = (Pipeline(ALL[name]()).setup(OBS, ACT) for _ in range(2))
    first, columns = script(0)
    columns = columns if has_final_obs else (*columns[:-1], None)
    fn = functional(pure)
    state, outputs = run(fn, first, columns)
    expected = streamed(plain, first, columns)
    assert_same(outputs, expected, 2e-5)
    dtypes = jax.tree.map(lambda leaf: jax.dtypes.canonicalize_dtype(leaf.dtype), expected[1][:2])
    assert jax.tree.map(lambda leaf: leaf.dtype, outputs[1][:2]) == dtypes
    assert not any(stats["count"] for stats in pure.get_statistics().values())
    fn.write_back(state)
    assert_same(pure.get_statistics(), plain.get_statistics(), 1e-5)


def test_seeds_under_vmap_keep_apart_and_a_large_mean_costs_no_precision():
    rng, shape = np.random.default_rng(0), (2, 300, 16)
    obs = rng.normal([1000, 1000, 7], [1, 0, 1e-3], (*shape, 3)).astype(np.float32)
    obs[1] += 50
    reward, done = rng.normal(size=shape).astype(np.float32), rng.random(shape) < 0.1
    columns = np.zeros(shape, np.int32), None, obs, reward, done, None

    def build():
        return ready(c.MeanStdFilter(), c.FrameStack(2), c.NormalizeReward(), obs=box(3))

    fn = functional(pure := build())
    for_seeds = jax.jit(jax.vmap(lambda *given: scanned(fn, *given)))
    states, outputs = jax.device_get(for_seeds(obs[:, 0], columns))
    assert {leaf.dtype for leaf in jax.tree.leaves(states)} == {np.dtype("float32")}
    with pytest.raises(ConnectorError, match=r"several seeds.*leaf\[0\]"):
        fn.write_back(states)
    for seed in range(2):
        assert_same(
            at(outputs, seed), streamed(plain := build(), obs[seed, 0], at(columns, seed)), 1e-5
        )
        fn.write_back(at(states, seed))
        assert pure[0].count == plain[0].count == 301 * 16
        np.testing.assert_allclose(pure[0].mean, plain[0].mean, rtol=1e-9)
        np.testing.assert_allclose(pure[0].var, plain[0].var, rtol=1e-5, atol=1e-15)


def test_a_frozen_pipeline_does_not_update_and_takes_anothers_statistics():
    pipeline, (first, columns) = trained("filter"), script(1)
    before, frozen = pipeline.get_statistics(), functional(pipeline.frozen())
    state, outputs = run(frozen, first, columns)
    assert_same(outputs, streamed(pipeline.frozen(), first, columns), 2e-5)
    assert_same(state.statistics, quickly(frozen.reset)(first)[0].statistics)
    learnt, _ = run(fn := functional(pipeline), first, columns)
    frozen.write_back(learnt)
    assert_same(pipeline.get_statistics(), before)
    obs = jax.device_get(quickly(frozen.reset)(first, learnt.statistics)[1])
    fn.write_back(learnt)
    assert_same(at(obs, 0), pipeline.frozen().start(at(first, 0)), 2e-5)
    assert_same(quickly(lambda raw: frozen.reset(raw))(first)[1], obs, 1e-6)


def test_after_write_back_the_pipeline_saves_serves_numpy_and_exports(tmp_path):
    fn = functional(pipeline := ready(c.MeanStdFilter()))
    fn.write_back(quickly(fn.reset)(np.float32([[1], [3], [8]]))[0])
    pipeline.save(tmp_path / "p.npz")
    seen = Pipeline.load(tmp_path / "p.npz").start([5.0])
    assert type(seen) is np.ndarray and seen == pytest.approx([1 / 13**0.5], abs=1e-6)
    torch = pytest.importorskip("torch")
    from rlbus.adapters.torch import to_module

    exported = to_module(pipeline, torch.nn.Identity())(torch.tensor([[5.0]]))
    assert exported.item() == pytest.approx(1 / 13**0.5, abs=1e-6)


def test_gymnaxs_spaces_are_taken_by_a_pipeline_and_a_stream():
    theirs = pytest.importorskip("gymnax.environments.spaces")
    obs, act = (
        theirs.Dict({"gear": theirs.Discrete(3), "pos": theirs.Box(0, 1, (2,))}),
        theirs.Box(-2, 2, (1,)),
    )
    pipeline = Pipeline([c.Flatten(), c.NormalizeActions()]).setup(obs, act)
    assert pipeline.observation_space.shape == (5,) and pipeline.act([0.5]) == [1]
    with Bus() as bus, Stream(bus, observation_space=obs, action_space=act, num_envs=1) as stream:
        assert stream.action_space == Box(-2, 2, (1,))


@pytest.mark.parametrize(("non_finite", "filler"), [("raise", np.nan), ("skip", 0)])
def test_what_is_not_finite_enters_no_statistic(non_finite, filler):
    fn = functional(pipeline := ready(c.MeanStdFilter(non_finite=non_finite), obs=box(2)))
    state, obs = quickly(fn.reset)(np.float32([[1, 1], [np.inf, 2], [3, 3]]))
    assert_same(obs, [[-(0.5**0.5)] * 2, [filler, 0], [0.5**0.5] * 2], 1e-5)
    fn.write_back(state)
    assert (pipeline[0].count, pipeline[0].mean.tolist()) == (2, [2, 2])


def test_a_gradient_passes_with_the_statistics_as_constants():
    fn = functional(ready(c.MeanStdFilter()))
    slope = quickly(jax.grad(lambda raw: fn.reset(raw)[1][0, 0]))(np.float32([[0], [2], [4]]))
    assert_same(slope, [[0.5], [0], [0]], 1e-5)


def test_integer_actions_are_exact_and_rounded_into_their_box():
    fn = functional(ready(c.NormalizeActions(), act=Box(2**24, 2**24 + 5, (1,), np.int64)))
    state = jax.eval_shape(fn.reset, np.zeros((2, 1)))[0]
    assert jax.jit(fn.act)(state, np.int32([[1], [9]]))[1].tolist() == [[2**24 + 1], [2**24 + 5]]
    fn = functional(ready(c.NormalizeActions(), act=Box(2, 5, (1,), np.int64)))
    assert jax.jit(fn.act)(state, np.float32([[0.6], [9]]))[1].tolist() == [[3], [5]]


def test_what_it_cannot_run_is_refused_by_name_before_any_tracing():
    class Plain(Connector):
        def on_env_step(self, event):
            event.obs = event.obs + 1

    class Changed(Momentum):
        def on_env_step(self, event):
            pass

    for pipeline, message in [
        (ready(Pipeline([Plain()])), "Plain .* no pure form"),
        (ready(Changed(1)), "Changed .* no pure form"),
        (PerAgent({"p": Pipeline()}, {}).setup(box(1), Discrete(2)), r"per_agent\[policy\]"),
        (ready(c.NormalizeReward()).frozen(), "NormalizeReward has no statistics"),
        (Pipeline(), "does not know its spaces"),
    ]:
        with pytest.raises(ConnectorError, match=message):
            functional(pipeline)


def test_mistakes_in_a_call_are_named_while_it_is_traced():
    fn = functional(ready(c.FrameStack(2), c.PrevActionsPrevRewards(), obs=Discrete(3)))
    obs, flags = np.zeros(2, np.int32), np.zeros(2)
    state = jax.eval_shape(fn.reset, obs)[0]
    acted = jax.eval_shape(fn.act, state, obs)[0]
    for function, arguments, message in [
        (fn.reset, (obs[:, None],), r"expected rows of \(\), found shape \(2, 1\)"),
        (fn.reset, (flags,), "expected dtype int64, found float32"),
        (fn.act, (state, obs[:, None]), r"action: expected rows of \(\)"),
        (fn.step, (state, obs, flags, flags), r"PrevActionsPrevRewards .* fn\.act"),
        (fn.step, (acted, obs, flags[:, None], flags), r"reward of shape \(2,\)"),
        (fn.step, (acted, obs[:1], flags, flags), "the state's 2 rows, found 1"),
        (fn.next_obs, (acted, obs, flags, flags, None), "needs final_obs"),
    ]:
        with pytest.raises(ConnectorError, match=message):
            jax.eval_shape(function, *arguments)
    fn = functional(ready(c.MeanStdFilter()))
    with pytest.raises(ConnectorError, match="outside jit"):
        jax.eval_shape(lambda raw: fn.write_back(fn.reset(raw)[0]), flags[:, None])
