"""The stock handlers and the report, on the bus of a runner group."""

import json
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("ray")

import ray

from rlbus.adapters.ray import RunnerGroup
from rlbus.events import Bus, TrainResult
from rlbus.handlers import (
    ApplySchedule,
    Checkpoint,
    EarlyStop,
    Evaluate,
    Metrics,
    StopAfter,
    Trace,
)
from rlbus.traces import read_trace
from support import ray_parts as parts
from support.ray_parts import Annotate, Policy, Walk, make_pipeline, walks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def local_ray():
    ray.init(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False)
    yield
    ray.shutdown()


def returns_in(rounds):
    """Add up the batches' rewards, in the order in which the episodes ended."""
    totals, returns = 0.0, []
    for batches in rounds:
        rewards = np.hstack([batch["rewards"] for batch in batches])
        done = np.hstack([batch["terminated"] | batch["truncated"] for batch in batches])
        for reward, ended in zip(rewards, done, strict=True):
            totals = totals + reward
            returns += totals[ended].tolist()
            totals[ended] = 0
    return returns


def test_a_run_with_the_stock_handlers_and_its_report(bus, tmp_path):
    pipeline, trace, weights, rounds = make_pipeline(), tmp_path / "trace.jsonl", [None], []

    class Scheduled(Policy):
        def set_weights(self, weights):
            (self.weights,) = weights

    def set_weight(value):
        weights[0] = int(value)

    bus.add(Trace(trace))
    bus.add(Metrics(window=10))
    bus.add(StopAfter(steps=10**6))
    bus.add(EarlyStop("round", at_least=3))
    bus.add(Evaluate(Walk, lambda obs: 0, pipeline, episodes=2, seed=0))
    bus.add(ApplySchedule(lambda steps: steps % 3, set_weight, name="weight"))
    bus.add(Checkpoint(tmp_path / "checkpoints"))
    with (
        bus.run("scaled"),
        RunnerGroup(
            bus, walks, Scheduled, pipeline, num_runners=2, make_handlers=Annotate, seed=0
        ) as group,
    ):
        while not bus.stop_requested:
            scheduled = bus.clock.steps % 3
            rounds.append(group.sample(20, weights))
            assert group.foreach(lambda runner: runner.policy.weights) == [scheduled] * 2
            result = bus.emit(TrainResult(result={"round": len(rounds)})).result
            expected = np.mean(returns_in(rounds)[-10:])
            assert result["episode_return_mean"] == pytest.approx(expected)
            assert result["custom/nested/total"] == pytest.approx(expected)
            assert result["evaluation/episode_return_mean"] > 0
    batches = [batch for batches in rounds for batch in batches]
    assert len(rounds) == 3
    parts.check_pooled(pipeline, batches)

    lines = [line for line in read_trace(trace) if line["source"] == "train"]
    ends = [line for line in lines if line["event"] == "episode_end"]
    assert [line["data"]["episode"]["return"] for line in ends] == returns_in(rounds)
    assert {line["runner"] for line in ends} == {0, 1}
    assert [line["step"] for line in lines] == sorted(line["step"] for line in lines)

    def rlbus(*arguments):
        code = "import sys; from rlbus.cli.main import main; sys.exit(main())"
        return subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)

    (summary,) = json.loads(rlbus("summary", "--json", trace))
    assert (summary["steps"], summary["episodes"]) == (parts.count_steps(batches), len(ends))
    rlbus("report", trace, "-o", tmp_path / "report.html")
    assert "scaled" in (tmp_path / "report.html").read_text()


def test_a_checkpoint_reaches_the_runners_whenever_it_is_restored(tmp_path):
    def run(restore):
        with Bus() as bus:
            pipeline, checkpoint = make_pipeline(), Checkpoint(tmp_path)
            bus.add(Metrics())
            bus.add(checkpoint)
            if restore == "before":
                checkpoint.restore()
            with RunnerGroup(bus, walks, Policy, pipeline, num_runners=1) as group:
                if restore == "after":
                    group.sample(5)  # which the restore undoes
                    checkpoint.restore()
                (count,) = group.foreach(lambda runner: runner.pipeline[0].count)
                new = group.sample(10)
            if restore is None:
                checkpoint.save()
            return count, new, pipeline, bus.clock.steps

    _, saved, _, _ = run(None)
    count, new, pipeline, steps = run("before")
    assert (count, steps) == (33, parts.count_steps(saved + new))
    parts.check_pooled(pipeline, saved + new)
    count, new, pipeline, steps = run("after")
    assert (count, pipeline[0].count, steps) == (33, 63, parts.count_steps(saved + new))
