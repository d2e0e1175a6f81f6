import sys
import threading

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from rlbus import connectors as c
from rlbus.connectors import ConnectorError
from rlbus.events import EnvStep
from support.steps import assert_same, box, ready, start, step


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_large_mean_does_not_inflate_the_deviation(rows, dtype):
    data = np.random.default_rng(0).normal(1e6, 1, (2000, 1)).astype(dtype)
    pipeline = ready(c.MeanStdFilter(), obs=box(1, dtype=dtype))
    for batch in data.reshape(-1, rows, 1):
        pipeline(EnvStep.start(batch))
    assert_same(pipeline[0].var, data.astype(float).var(0, ddof=1), 1e-8)
    assert pipeline[0].var == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_bad_value_names_its_slot_and_poisons_nothing(bad):
    def run(with_bad):
        pipeline = ready(c.NormalizeReward(), c.FrameStack(3), c.MeanStdFilter(), c.FrameStack(2))
        pipeline(start(1, 2, slots=[4, 7]))
        pipeline(step(2, 9, reward=[1, 5], slots=[4, 7]))
        if with_bad:
            with pytest.raises(ConnectorError, match=r"MeanStdFilter.*slot 7"):
                pipeline(step(3, bad, slots=[4, 7]))
        event = pipeline(step(5, 6, slots=[4, 7]))
        return event.obs, event.reward, pipeline.get_statistics()

    assert_same(run(True), run(False))


def test_a_start_on_a_failed_step_still_parts_the_episodes():
    pipeline = ready(c.MeanStdFilter(demean=False, destd=False), c.FrameStack(2))
    pipeline(start(1, 2))
    with pytest.raises(ConnectorError):
        pipeline(step(3, np.nan, first=[True, False]))
    assert_same(pipeline(step(4, 5)).obs, [[0, 4], [2, 5]])


def test_skip_keeps_bad_rows_out_of_the_statistics():
    pipeline = ready(c.MeanStdFilter(non_finite="skip"), obs=box(2))
    assert_same(pipeline(EnvStep.start(np.array([[np.nan, 5.0]]))).obs, [[0, 0]])
    obs = pipeline(EnvStep.start(np.array([[1, 10], [np.inf, 30], [3, 30]]))).obs
    assert_same(obs, [[-0.70711, -0.70711], [0, 0.70711], [0.70711, 0.70711]], 1e-4)
    assert_same((pipeline[0].count, pipeline[0].mean), (2, [2, 20]))


def test_bytes_come_out_as_floats():
    pipeline = ready(c.MeanStdFilter(), obs=Box(0, 255, (1,), np.uint8))
    seen = np.array([pipeline.observe([value]) for value in (200, 100, 0)])
    assert seen.dtype == np.float32
    assert_same(seen, [[0], [-0.70711], [-1]], 1e-4)


def test_nested_spaces_are_filtered_leaf_by_leaf_without_a_clip():
    space = Dict({"a": Tuple([box(), Discrete(3)]), "b": box(1, 1), "c": box(1)})
    pipeline = ready(c.MeanStdFilter(clip=None, keys=["a", "b"]), obs=space)
    pair = np.array([1.0, 3.0])
    obs = {"a": (pair, np.array([2, 0])), "b": -10 * pair[:, None, None], "c": pair[:, None]}
    half = np.array([-0.70711, 0.70711])
    expected = {"a": (half, [2, 0]), "b": -half[:, None, None], "c": obs["c"]}
    assert_same(pipeline(EnvStep.start(obs)).obs, expected, 1e-4)
    assert_same(pipeline[0].mean, {"a": (2, None), "b": [[-20]]})
    assert pipeline.frozen().start({"a": (1002, 0), "b": [[0]], "c": [0]})["a"][0] > 700
    with pytest.raises(ConnectorError, match="'d'"):
        ready(c.MeanStdFilter(keys=["d"]), obs=space)


def test_categories_pass_unchanged():
    assert ready(c.MeanStdFilter(), obs=Discrete(4)).start(3) == 3


@pytest.mark.parametrize("connector", [c.MeanStdFilter, c.NormalizeReward])
def test_frozen_with_no_samples_raises(connector):
    with pytest.raises(ConnectorError, match="frozen and has seen no"):
        ready(connector()).frozen()(step(1))


def test_a_reward_that_is_not_finite_names_its_slot():
    pipeline = ready(c.NormalizeReward())
    with pytest.raises(ConnectorError, match="nan in slot 1"):
        pipeline(step(0, 0, reward=[1, np.nan]))
    assert pipeline[0].count == 0


def test_the_concurrent_filter_is_exact_across_threads():
    shared = c.ConcurrentMeanStdFilter(clip=None)
    data = np.random.default_rng(0).normal(5, 2, (4, 300, 3, 8)).astype(np.float32)
    pipelines = [ready(shared, c.FrameStack(2), obs=box(8)) for _ in data]
    threads = [
        threading.Thread(target=lambda p, rows: [p(EnvStep.start(b)) for b in rows], args=pair)
        for pair in zip(pipelines, data, strict=True)
    ]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    pooled = data.reshape(-1, 8).astype(float)
    expected = len(pooled), pooled.mean(0), pooled.var(0, ddof=1)
    assert_same((shared.count, shared.mean, shared.var), expected, 1e-10)


def test_the_concurrent_filter_keeps_its_name_and_options(tmp_path):
    pipeline = c.pipeline_from_config({"observation_filter": "ConcurrentMeanStdFilter"})
    pipeline.setup(box(1), Discrete(2))(start(0, 1))
    pipeline.save(tmp_path / "p.npz")
    loaded = c.Pipeline.load(tmp_path / "p.npz")
    assert loaded["ConcurrentMeanStdFilter"].clip is None
    assert loaded.start([100.0]) > 100
