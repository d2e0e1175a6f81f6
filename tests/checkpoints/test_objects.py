"""Models, optimisers and generators in a checkpoint."""

import random
import subprocess
import sys
import threading
import zipfile
from collections import OrderedDict, defaultdict, deque
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pytest

from rlbus.connectors import MeanStdFilter, Pipeline
from rlbus.events import Bus
from rlbus.handlers import Checkpoint, CheckpointError
from rlbus.utils import archive
from support.runs import Corridor, Holder, result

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


@pytest.mark.slow
def test_a_model_that_fits_is_undone_if_a_later_object_does_not(torch, tmp_path):
    with Bus() as first:
        objects = {"actor": torch.nn.Linear(1, 1), "critic": torch.nn.Linear(1, 1)}
        first.add(Checkpoint(tmp_path, objects=objects))
        result(first)
    objects = {"actor": torch.nn.Linear(1, 1), "critic": torch.nn.Linear(1, 2)}
    before = objects["actor"].weight.item()
    with pytest.raises(CheckpointError, match="critic"):
        Checkpoint(tmp_path, objects=objects).restore()
    assert objects["actor"].weight.item() == before


def test_large_arrays_of_any_layout_come_back(tmp_path):
    grid = np.arange(6000.0).reshape(20, 300)
    given = [grid, grid.T, grid[::2, ::-1], grid.astype(">i4"), np.array(["text"]), np.str_("")]
    given += [np.zeros(3, [("a", "i1"), ("b", "f8", 2)]), np.zeros((0, 2), "M8[s]")]
    found = round_trip(tmp_path, Holder(given), Holder()).state["value"]
    for one, expected in zip(found, given, strict=True):
        np.testing.assert_array_equal(one, expected, strict=True)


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


def test_the_generators_come_back_unless_they_are_not_wanted(bus, tmp_path):
    bus.add(checkpoint := Checkpoint(tmp_path))
    random.gauss(0, 1), np.random.normal()  # each now holds a second value back
    checkpoint.save()
    expected = [random.gauss(0, 1), np.random.normal()]
    checkpoint.restore()
    assert [random.gauss(0, 1), np.random.normal()] == expected
    with Bus() as other:
        other.add(plain := Checkpoint(tmp_path, random_state=False))
        plain.restore()
        assert random.gauss(0, 1) != expected[0]
        plain.save()
    before = random.getstate()
    checkpoint.restore()
    assert random.getstate() == before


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
    with pytest.raises(ValueError, match=r"names \['bufer'\], and objects has \['buffer'\]"):
        Checkpoint(tmp_path, objects={"buffer": Holder()}, allow_nonfinite="bufer")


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
@pytest.mark.parametrize("is_on_a_bus", [False, True])
def test_a_best_that_was_not_kept_does_not_give_the_latest(bus, trained, rule, is_on_a_bus):
    checkpoint = Checkpoint(trained, objects={"model": Holder()}, **rule)
    if is_on_a_bus:
        bus.add(checkpoint)
    with pytest.raises(CheckpointError, match="it has one for: best='x', mode='max'"):
        checkpoint.restore(checkpoint.best)
    assert checkpoint.restore().name == "checkpoint-000003"


def test_what_a_checkpoint_lacks_is_named_with_the_remedy(trained, tmp_path):
    for checkpoint, cause in [
        (Checkpoint(trained, objects={"critic": Holder()}), r"it has \['model', 'optimizer'\]"),
        (Checkpoint(FORMAT_1, objects={"model": Holder()}), r"without objects=.*load=\.\.\."),
        (Checkpoint(trained), "pass it to bus.add"),
        (Checkpoint(tmp_path / "typo", objects={"model": Holder()}), "no such folder"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            checkpoint.restore()


def test_a_run_that_saved_files_can_move_to_objects(bus, tmp_path):
    def load(folder):
        model.state["value"] = (folder / "w.txt").read_text()

    bus.add(checkpoint := Checkpoint(tmp_path, objects={"model": (model := Holder())}, load=load))
    checkpoint.restore(FORMAT_1)
    path = checkpoint.save()
    Checkpoint(tmp_path, objects={"model": (served := Holder())}).restore(path)
    assert served.state == {"value": "weights"}


def round_trip(directory, saved, live):
    with Bus() as bus:
        bus.add(Checkpoint(directory, objects={"one": saved}))
        result(bus)
    Checkpoint(directory, objects={"one": live}).restore()
    return live


class Moments(NamedTuple):
    mean: object
    count: int


class Transition(NamedTuple):
    obs: int
    reward: float


def test_a_state_comes_back_in_the_containers_that_it_had(tmp_path):
    def state(number, rows):
        return {
            "chain": (Moments(Moments(np.full(2, number), 1), number), ()),
            "frozen": MappingProxyType({"inner": OrderedDict(b=number, a=2)}),
            "counts": defaultdict(list, seen=[number]),
            "history": [Moments(0, number)] * rows,
            "buffer": deque([Transition(number, 0.5)] * rows, 5),
        }

    found = round_trip(tmp_path, Holder(state(7, 2)), Holder(state(0, 0))).state["value"]
    assert repr(found) == repr(state(7, 2))
    assert {type(one) for one in (found["chain"][0].mean, *found["history"])} == {Moments}
    assert (found["buffer"][1].reward, found["counts"]["new"]) == (0.5, [])


@pytest.mark.slow
def test_an_optax_state_goes_on(tmp_path):
    optax = pytest.importorskip("optax")
    optimizer, weights = optax.adam(0.1), {"w": np.ones(2, np.float32)}
    fresh = optimizer.init(weights)
    trained = optimizer.update(weights, fresh)[1]
    found = round_trip(tmp_path, Holder(trained), Holder(fresh)).state["value"]
    assert repr(optimizer.update(weights, found)) == repr(optimizer.update(weights, trained))


@pytest.mark.slow
def test_lazy_layers_save_and_restore_before_their_first_pass(torch, bus, tmp_path):
    def lazy():
        return torch.nn.ModuleList([torch.nn.LazyLinear(3), torch.nn.LazyBatchNorm1d()])

    trained, fresh, given = lazy(), lazy(), torch.ones(1, 4)
    bus.add(Checkpoint(tmp_path, objects={"model": trained}))
    with bus.run("lazy"):
        expected = trained[0](given)  # and the other is never used
        result(bus)
    with pytest.raises(ZeroDivisionError):
        Checkpoint(tmp_path, objects={"model": fresh}, load=lambda folder: 1 / 0).restore()
    assert fresh[0].has_uninitialized_params()
    Checkpoint(tmp_path, objects={"model": fresh}).restore()
    assert torch.equal(fresh[0](given), expected) and fresh[1].has_uninitialized_params()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # torch.compile's own imports
def test_a_compiled_model_is_served_plain_and_the_reverse(torch, tmp_path):
    def plain():
        return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))

    def partly():
        return torch.nn.Sequential(torch.compile(plain()[0], backend="eager"), plain()[1])

    def whole():
        return torch.compile(plain(), backend="eager")

    for number, (saved, live) in enumerate([(whole, plain), (plain, whole), (partly, whole)]):
        found = round_trip(tmp_path / str(number), model := saved(), live())
        assert all(map(torch.equal, found.parameters(), model.parameters()))


@pytest.mark.slow
def test_tied_weights_are_stored_once_and_equal_ones_stay_apart(torch, tmp_path):
    def tied():
        model = torch.nn.ModuleList([torch.nn.Linear(100, 100, bias=False)] * 4)
        model.register_buffer("turned", model[0].weight.detach().T)
        return model

    found = round_trip(tmp_path / "tied", model := tied(), tied())
    assert torch.equal(found[3].weight, model[0].weight) and found[0].weight is found[3].weight
    (file,) = tmp_path.glob("tied/*/objects/*")
    assert file.stat().st_size < 2 * 4 * 100 * 100 + 4000  # the weights, and the turned view
    zeros = Holder([torch.zeros(1000), torch.zeros(1000)])
    first, second = round_trip(tmp_path / "equal", zeros, Holder()).state["value"]
    assert (first.add_(1).sum(), second.sum()) == (1000, 0)


@pytest.mark.slow
def test_the_generator_of_mps_is_kept(torch, bus, tmp_path, monkeypatch):
    """No such device is here, so its two functions are stood in for."""
    loaded = []
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: torch.ByteTensor([len(loaded), 7]))
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state: loaded.append(state.tolist()))
    bus.add(checkpoint := Checkpoint(tmp_path))
    checkpoint.save(), loaded.append("drawn"), checkpoint.restore()
    assert loaded[:2] == ["drawn", [0, 7]] and loaded[-1] == [0, 7]


def test_a_save_does_not_rewind_the_generators_under_another_thread(bus, tmp_path, monkeypatch):
    draws, asked, drawn, save = [], threading.Event(), threading.Event(), Pipeline.save

    def sample():
        asked.wait(60), draws.append(np.random.random()), drawn.set()

    def save_slowly(*arguments):
        asked.set(), drawn.wait(60), save(*arguments)

    monkeypatch.setattr(Pipeline, "save", save_slowly)
    bus.add(Pipeline([MeanStdFilter()]).setup(Corridor.observation_space, Corridor.action_space))
    bus.add(checkpoint := Checkpoint(tmp_path))
    (thread := threading.Thread(target=sample)).start()
    checkpoint.save(), thread.join()
    assert drawn.is_set() and np.random.random() != draws[0]
