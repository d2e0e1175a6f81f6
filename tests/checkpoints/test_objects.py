"""Models, optimisers and generators in a checkpoint."""

import random
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from rlbus.events import Bus
from rlbus.handlers import Checkpoint, CheckpointError
from rlbus.utils import archive
from support.runs import Holder, result

FORMAT_1 = Path(__file__).parents[1] / "formats" / "v1" / "checkpoint"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def learner(torch, dtype):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).to(dtype)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4]),
        "scaler": torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2),
    }


def update(torch, objects):
    model, optimizer, scheduler, scaler = objects.values()
    optimizer.zero_grad()
    loss = (model(torch.randn(4, 3, dtype=model[0].weight.dtype)) - 1).pow(4).mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer), scaler.update(), scheduler.step()


def assert_same(torch, found, expected):
    assert isinstance(expected, type(found))
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)  # dtype and device too
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        for key in expected:
            assert_same(torch, found[key], expected[key])
    else:
        assert found == expected


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_a_learner_comes_back_exactly_and_goes_on_alike(torch, tmp_path, dtype):
    states = []
    for _ in range(2):
        objects = learner(torch, getattr(torch, dtype))
        with Bus() as bus:
            bus.add(checkpoint := Checkpoint(tmp_path, objects=objects, random_state=True))
            if not checkpoint.restore():
                for _ in range(3):
                    update(torch, objects), result(bus)
            for _ in range(2):
                update(torch, objects)
        states.append({name: one.state_dict() for name, one in objects.items()})
    assert_same(torch, *states)
    assert states[1]["scaler"]["scale"] == 16
    for file in tmp_path.rglob("*.npz"):
        with np.load(file, allow_pickle=False) as members:
            assert not any(array.dtype.hasobject for array in members.values())


JOB = """
import os, random, sys, numpy as np, torch
from rlbus.events import Bus, TrainResult
from rlbus.handlers import Checkpoint

def job(folder, seed, die_at=None):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    objects = {"model": model, "optimizer": optimizer}
    with Bus() as bus:
        bus.add(checkpoint := Checkpoint(folder, every=2, objects=objects, random_state=True))
        checkpoint.restore()
        with bus.run("job"):
            while bus.clock.iterations < 6:
                optimizer.zero_grad()
                target = random.gauss(0, 1) + np.random.normal()
                (model(torch.randn(5, 3)) - target).pow(2).mean().backward()
                optimizer.step()
                bus.emit(TrainResult())
                if bus.clock.iterations == die_at:
                    os.kill(os.getpid(), 9)
    print(model[0].weight.detach().numpy().tobytes().hex(), flush=True)

job(sys.argv[1] + "/whole", 0)
if not (child := os.fork()):
    job(sys.argv[1] + "/killed", 0, die_at=3)
assert os.waitpid(child, 0)[1] == 9
job(sys.argv[1] + "/killed", 1)
"""


@pytest.mark.slow
def test_a_killed_run_goes_on_bit_for_bit(torch, tmp_path):
    output = subprocess.check_output([sys.executable, "-c", JOB, tmp_path], text=True, timeout=200)
    whole, resumed = output.split()
    assert whole == resumed


@pytest.mark.slow
def test_tensors_made_in_inference_mode_are_saved_and_loaded_into(torch, bus, tmp_path):
    with torch.inference_mode():
        norm, holder = torch.nn.BatchNorm1d(1), Holder(torch.tensor([1.5], dtype=torch.bfloat16))
        norm.running_mean = torch.tensor([7.0])
    bus.add(holder)
    bus.add(checkpoint := Checkpoint(tmp_path, objects={"norm": norm}))
    checkpoint.save()
    with torch.inference_mode():
        norm.running_mean += 1
        holder.state["value"] = None
    checkpoint.restore()
    assert norm.running_mean.item() == 7
    assert_same(torch, holder.state["value"], torch.tensor([1.5], dtype=torch.bfloat16))


@pytest.mark.slow
def test_a_model_that_does_not_fit_changes_nothing(torch, bus, tmp_path):
    def two_layers(width):
        return torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, width))

    with Bus() as first:
        first.add(Checkpoint(tmp_path, objects={"model": two_layers(1)}))
        result(first)
    model = two_layers(2)
    before = model[0].weight.item()
    bus.add(checkpoint := Checkpoint(tmp_path, objects={"model": model}))
    with pytest.raises(CheckpointError, match=r"(?s)objects\['model'\] refused.*size mismatch"):
        checkpoint.restore()
    assert (model[0].weight.item(), bus.clock.iterations) == (before, 0)


def test_objects_and_states_have_no_size_limit(bus, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 20_000)
    model, handler = Holder(np.arange(9000)), Holder(np.arange(8000))
    bus.add(handler)
    bus.add(checkpoint := Checkpoint(tmp_path, objects={"a/../b": model}))
    path = checkpoint.save()
    model.state["value"] = handler.state["value"] = None
    checkpoint.restore()
    assert (model.state["value"][-1], handler.state["value"][-1]) == (8999, 7999)
    assert [zipfile.is_zipfile(file) for file in (path / "objects").iterdir()] == [True]


def test_the_generators_come_back_only_if_asked(bus, tmp_path):
    bus.add(checkpoint := Checkpoint(tmp_path, random_state=True))
    random.gauss(0, 1), np.random.normal()  # each now holds a second value back
    checkpoint.save()
    expected = [random.gauss(0, 1), np.random.normal()]
    checkpoint.restore()
    assert [random.gauss(0, 1), np.random.normal()] == expected
    with Bus() as other:
        other.add(plain := Checkpoint(tmp_path))
        plain.restore()
        assert random.gauss(0, 1) != expected[0]
        plain.save()
    with pytest.warns(UserWarning, match="without random_state=True"):
        checkpoint.restore()


@pytest.mark.parametrize("as_object", [False, True])
def test_what_cannot_be_stored_is_refused_when_the_run_starts(bus, tmp_path, as_object):
    odd = Holder({"fn": len})
    bus.add(Checkpoint(tmp_path, every=1000, objects={"odd": odd} if as_object else None))
    if not as_object:
        bus.add(odd)
    with pytest.raises(CheckpointError, match=r"\.value\.fn has type builtin"), bus.run("run"):
        pytest.fail("the run began")


def test_mistakes(tmp_path):
    for options, cause in [
        ({"objects": [Holder()]}, "must be a dict"),
        ({"objects": {"weights": np.ones(2)}}, "needs state_dict"),
        ({"objects": {1: Holder()}}, "name of an object"),
        ({"random_state": 42}, "True or False"),
    ]:
        with pytest.raises(TypeError, match=cause):
            Checkpoint(tmp_path, **options)


@pytest.fixture
def trained(tmp_path):
    """A run whose best result was its second of three."""
    with Bus() as bus:
        model = Holder()
        bus.add(Holder())
        bus.add(Checkpoint(tmp_path, best="x", objects={"model": model, "optimizer": Holder()}))
        for model.state["value"] in (1, 9, 2):
            result(bus, x=model.state["value"])
    return tmp_path


@pytest.mark.parametrize("metric", ["x", None])
def test_on_no_bus_it_gives_the_weights_alone(trained, metric):
    checkpoint = Checkpoint(trained, best=metric, objects={"model": (model := Holder())})
    assert checkpoint.restore(checkpoint.best).name == "checkpoint-000002"
    assert model.state == {"value": 9}


@pytest.mark.parametrize("rule", [{"best": "y"}, {"best": "x", "mode": "min"}])
def test_a_best_that_was_not_kept_does_not_give_the_latest(trained, rule):
    checkpoint = Checkpoint(trained, objects={"model": Holder()}, **rule)
    with pytest.raises(CheckpointError, match="it has one for: best='x', mode='max'"):
        checkpoint.restore(checkpoint.best)


def test_what_a_checkpoint_lacks_is_named_with_the_remedy(trained, tmp_path):
    for checkpoint, cause in [
        (Checkpoint(trained, objects={"critic": Holder()}), r"it has \['model', 'optimizer'\]"),
        (Checkpoint(FORMAT_1, objects={"model": Holder()}), r"without objects=.*load=\.\.\."),
        (Checkpoint(trained), "pass it to bus.add"),
        (Checkpoint(tmp_path / "typo", objects={"model": Holder()}), "no such folder"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            checkpoint.restore()
