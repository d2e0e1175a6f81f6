"""Checkpoints that versions 0.1 and 0.2.0 wrote.

Run against 0.2.0, this file as a script wrote those in `formats/v2`. They are never written again.
"""

import json
import math
import random
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from rlbus.adapters import Stream
from rlbus.adapters.rllib import RLlibCallbacks
from rlbus.connectors import FrameStack, MeanStdFilter, Pipeline
from rlbus.events import Bus, EpisodeEnd
from rlbus.handlers import Checkpoint, Metrics, StopOnNaN
from rlbus.utils import check
from support.released_job import job
from support.runs import Holder, result

FORMATS = Path(__file__).parents[1] / "formats"
V2 = FORMATS / "v2" / "checkpoints"


@pytest.mark.parametrize("recorded", [FORMATS / "checkpoints-0.1", V2], ids=["0.1", "0.2.0"])
def test_a_run_with_every_stateful_handler_goes_on_as_it_did_then(tmp_path, recorded):
    found = job(tmp_path, 6, recorded / "every-handler")
    expected = json.loads((recorded / "continued.json").read_text())
    for iteration, then in zip(found, expected, strict=True):
        for name in ("result", "games"):  # a later version may report more
            iteration[name] = {key: iteration[name][key] for key in then[name]}
    check(found, expected, atol=1e-6, rtol=1e-6)


class Moments(NamedTuple):
    mean: np.ndarray
    count: int


class CountResults:
    def on_train_result(self, *, metrics_logger, **kwargs):
        metrics_logger.log_value("results", 1, reduce="lifetime_sum")


def walk(stream, steps):
    """Two slots observe 1, 2, ... and are paid 1 and 10 a step. The first ends at 2."""
    for t in steps:
        stream.step(np.float32([[t], [t]]), [1.0, 10.0], [t == 2, t == 5], [False, False])


def record_a_lineage(directory):
    """Scores 1, 9 and 2, and then a NaN. It is the source's second pipeline that trains."""
    random.seed(1), np.random.seed(2)
    model = Holder()
    with Bus() as bus:
        checkpoint = Checkpoint(directory, best="x", objects={"a/b": model}, random_state=True)
        twins = Holder("actor"), Holder("critic")
        for handler in (checkpoint, *twins, Metrics(), RLlibCallbacks(CountResults), StopOnNaN()):
            bus.add(handler)
        with bus.run("job"):
            Stream(bus, Pipeline([FrameStack(3)]), num_envs=2).close()
            with Stream(bus, Pipeline([MeanStdFilter()]), num_envs=2) as stream:
                stream.reset(np.zeros((2, 1), np.float32))
                for t, score in enumerate((1, 9, 2, math.nan), 1):
                    walk(stream, [t])
                    model.state["value"] = Moments(np.full(2, score), t)
                    result(bus, x=score)


def test_a_lineage_keeps_its_best_and_resumes_from_its_last_good_one(bus, tmp_path):
    directory = shutil.copytree(V2 / "lineage", tmp_path / "lineage")
    model, twins, ends = Holder(Moments(np.zeros(2), 0)), (Holder(), Holder()), []
    twins[0].state_key, twins[1].state_key = "actor", "critic"
    checkpoint = Checkpoint(directory, best="x", objects={"a/b": model})
    for handler in (checkpoint, *twins, Metrics(), RLlibCallbacks(CountResults)):
        bus.add(handler)
    bus.subscribe(EpisodeEnd, lambda event: ends.append(event.episode.get_return()))
    assert checkpoint.restore(slots=True).name == "checkpoint-000003"
    assert (checkpoint.best.name, checkpoint.best_score) == ("checkpoint-000002", 9)
    assert (model.state["value"].mean.tolist(), model.state["value"].count) == ([2, 2], 3)
    assert [twin.state["value"] for twin in twins] == ["actor", "critic"]
    assert random.random() == random.Random(1).random()
    assert np.random.random() == np.random.RandomState(2).random()
    Stream(bus, Pipeline([FrameStack(3)]), num_envs=2).close()
    with Stream(bus, pipeline := Pipeline([MeanStdFilter()]), num_envs=2) as stream:
        assert pipeline[0].count == Pipeline.load(checkpoint.latest)[0].count == 8
        walk(stream, [4, 5])
        figures = result(bus, x=0)
    assert (ends, figures["episode_return_mean"], figures["results"]) == ([50], 26, 4)
    assert (checkpoint.latest.name, checkpoint.best_score) == ("checkpoint-000005", 9)


def torch_learner(torch):
    model = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.BatchNorm1d(1)).to(torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def torch_update(torch, objects):
    """With a gradient of 1, the updates are 0.5 * 1, 0.25 * 1.5 and so on."""
    for parameter in objects["model"].parameters():
        parameter.grad = torch.ones_like(parameter)
    objects["optimizer"].step(), objects["scheduler"].step()


def record_torch(directory):
    import torch

    objects = torch_learner(torch)
    torch.nn.init.constant_(objects["model"][0].weight, 3)
    torch_update(torch, objects), torch.manual_seed(3)
    with Bus() as bus:
        bus.add(Checkpoint(directory, objects=objects, random_state=True))
        result(bus)


@pytest.mark.slow
def test_a_torch_learner_goes_on(bus, tmp_path):
    torch = pytest.importorskip("torch")
    objects = torch_learner(torch)
    bus.add(checkpoint := Checkpoint(tmp_path, objects=objects))
    checkpoint.restore(V2 / "torch")
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(3))
    torch_update(torch, objects)
    assert objects["model"][0].weight.tolist() == [[3 - 0.5 - 0.375] * 2]
    assert objects["scheduler"].get_last_lr() == [0.125]


if __name__ == "__main__":
    job(V2 / "scratch", 3)
    (V2 / "scratch" / "checkpoint-000003").rename(V2 / "every-handler")
    (V2 / "continued.json").write_text(json.dumps(job(V2 / "scratch", 6, V2 / "every-handler")))
    shutil.rmtree(V2 / "scratch")
    record_a_lineage(V2 / "lineage")
    record_torch(V2 / "torch")
