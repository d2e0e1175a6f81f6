"""The checkpoint that RLlib wrote with each release: PPO on CartPole, 2 iterations of 50 steps.

It pickles `as_connector(Pipeline([MeanStdFilter(), FrameStack(2)]))`, and a `bus_callback` whose
bus has `Metrics`, `StopAfter(steps=150)`, `Trace("trace.jsonl")` and a `Callback` of the user's
that puts the clock's steps into each result.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("ray.rllib")

from ray.rllib.algorithms.algorithm import Algorithm

from rlbus.adapters.rllib import bus_of, pipeline_of
from rlbus.traces import read_trace

CHECKPOINTS = sorted((Path(__file__).parents[2] / "formats").glob("v*/rllib"))

pytestmark = pytest.mark.slow


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="it holds Python 3.11's bytecode")
@pytest.mark.parametrize("checkpoint", CHECKPOINTS, ids=lambda path: path.parent.name)
def test_it_loads_and_goes_on_training(checkpoint, rllib_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = checkpoint / "env_runner/env_to_module_connector/PipelineConnector/state.pkl"
    (saved,) = pickle.loads(state.read_bytes())["own"].values()  # plain data, with no class of ours
    algo = Algorithm.from_checkpoint(str(checkpoint))
    bus, (normaliser, frames) = bus_of(algo), pipeline_of(algo)
    assert (normaliser.count, frames.num_frames) == (107, 2)
    np.testing.assert_array_equal(normaliser.mean, saved["mean"])
    np.testing.assert_allclose(normaliser.var, saved["squares"] / 106, rtol=1e-12)
    assert (bus.clock.steps, bus.clock.episodes, bus.clock.iterations) == (100, 6, 2)

    result = algo.train()
    assert result["marked_at"] == result["env_runners"]["num_env_steps_sampled_lifetime"] == 150
    assert result["done"] and result["training_iteration"] == 3
    assert 107 + 50 < pipeline_of(algo)[0].count <= 107 + 51 + bus.clock.episodes - 6
    trained = pipeline_of(algo)[0].mean
    algo.save_to_path(tmp_path / "again")
    algo.stop()
    lines = list(read_trace("trace.jsonl"))
    assert [line["step"] for line in lines if line["event"] == "train_result"] == [150]

    algo = Algorithm.from_checkpoint(str(tmp_path / "again"))
    np.testing.assert_array_equal(pipeline_of(algo)[0].mean, trained)
    algo.stop()
