"""No play, NaN, second writer or signal costs a run the weights that it had."""

import functools
import json
import math
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import numpy as np
import pytest

from rlbus.adapters.gymnasium import wrap
from rlbus.checkpoints.directory import describe_checkpoint, list_checkpoints
from rlbus.connectors import FrameStack, MeanStdFilter, Pipeline
from rlbus.events import Bus, LearnEnd, Priority
from rlbus.handlers import Checkpoint, CheckpointError, StopOnNaN
from support.runs import Corridor, Holder, result


class Weights:
    def __init__(self):
        self.value = 0.0

    def save(self, folder):
        (folder / "w.json").write_text(json.dumps(self.value))

    def load(self, folder):
        self.value = json.loads((folder / "w.json").read_text())


def kept(directory):
    return [(one / "user/w.json").read_text() for one in sorted(directory.glob("checkpoint-*"))]


def train(directory, results, keep=3, breaks_after=math.inf):
    weights = Weights()
    with Bus() as bus:
        checkpoint = Checkpoint(directory, keep=keep, save=weights.save, load=weights.load)
        bus.add(checkpoint)
        bus.add(StopOnNaN())
        checkpoint.restore()
        began = weights.value
        with bus.run("train"):
            while not bus.stop_requested and bus.clock.iterations < results:
                weights.value += 1 if weights.value < breaks_after else math.nan
                result(bus, loss=weights.value)
    return began


def job(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, start_new_session=True, text=True, **options)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("can_save", [False, True])
def test_restoring_to_play_writes_nothing(tmp_path, steps, can_save):
    train(tmp_path, 10)
    before = sorted(tmp_path.iterdir())
    for _ in range(3):
        weights = Weights()
        with Bus() as bus:
            save = weights.save if can_save else None
            bus.add(checkpoint := Checkpoint(tmp_path, save=save, load=weights.load))
            checkpoint.restore()
            with bus.run("play"), wrap(Corridor(), bus) as env:
                env.reset()
                for _ in range(steps):
                    env.step(0)
        assert weights.value == 10
    assert sorted(tmp_path.iterdir()) == before and kept(tmp_path) == ["8.0", "9.0", "10.0"]


@pytest.mark.parametrize("keep", [1, 2, 3])
def test_a_broken_checkpoint_pushes_out_no_good_one_and_is_not_restored(tmp_path, keep):
    starts = [train(tmp_path, 100, keep, breaks_after=4) for _ in range(3)]
    assert starts == [0, 4, 4]
    assert kept(tmp_path) == [*["2.0", "3.0", "4.0"][-keep:], "NaN"]


def brokenness(directory):
    return [describe_checkpoint(path)["broken"] for path in list_checkpoints(directory)]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "kind", [float, np.array, pytest.param("bfloat16", marks=pytest.mark.slow)]
)
def test_weights_that_turn_bad_push_out_no_good_ones(bus, tmp_path, kind, bad):
    if isinstance(kind, str):
        torch = pytest.importorskip("torch")
        kind = functools.partial(torch.tensor, dtype=torch.bfloat16)
    mask = np.float32([0, -np.inf, np.nan])
    model = Holder({"mask": mask, "w": kind(0.0)})
    bus.add(checkpoint := Checkpoint(tmp_path, keep=2, best="x", objects={"model": model}))
    for score, weight in enumerate([1.0, 2.0, 3.0, bad, bad, bad]):
        model.state["value"]["w"] = kind(weight)
        result(bus, x=score)
    assert brokenness(tmp_path) == [None, None, f"objects['model']['value']['w'] has {bad}"]
    checkpoint.restore()
    assert (model.state["value"]["w"], checkpoint.best_score, bus.clock.iterations) == (3, 2, 3)


def test_which_values_that_are_not_finite_break_a_checkpoint(bus, tmp_path):
    model, buffer = Holder({"mask": np.float32([0, -np.inf])}), Holder(np.zeros(1))
    objects, state = {"model": model, "buffer": buffer}, model.state["value"]
    bus.add(Checkpoint(tmp_path, keep=None, objects=objects, allow_nonfinite=["buffer"]))
    for change in [
        lambda: buffer.state["value"].fill(np.nan),
        lambda: state.update(cache=np.float32([-np.inf]), losses=[math.nan]),
        lambda: state.update(moment=np.float32([np.nan])),
        lambda: state["moment"].fill(0),
        lambda: state["mask"].fill(np.nan),
    ]:
        change(), result(bus)
    assert [bool(why) for why in brokenness(tmp_path)] == [False, False, True, False, True]


def test_a_mask_that_the_first_set_up_made_breaks_no_resumed_run(tmp_path):
    for _ in range(2):
        with Bus() as bus:
            model = Holder(np.zeros(2))
            bus.add(checkpoint := Checkpoint(tmp_path, objects={"model": model}))
            if not checkpoint.restore():
                model.state["value"][0] = -np.inf
            with bus.run("job"):
                result(bus)
    assert brokenness(tmp_path) == [None, None]


def test_the_words_of_a_stop_break_nothing(bus, tmp_path):
    bus.add(Checkpoint(tmp_path, every=100))
    with bus.run("job"):
        result(bus), bus.request_stop("the next threshold is inf")
    assert brokenness(tmp_path) == [None]


def test_nothing_is_pruned_until_the_metric_comes(bus, tmp_path):
    bus.add(Checkpoint(tmp_path, keep=1, best="rare"))
    for _ in range(4):
        result(bus, loss=1)
    assert len(list_checkpoints(tmp_path)) == 4
    result(bus, rare=1)
    assert len(list_checkpoints(tmp_path)) == 1


def test_a_misspelt_metric_is_an_error_after_the_last_weights_are_saved(bus, tmp_path):
    bus.add(Checkpoint(tmp_path, every=100, best="scoer", objects={"model": (model := Holder())}))
    with pytest.raises(ValueError, match="the nearest key is 'score'"), bus.run("job"):
        for model.state["value"] in (1, 2):
            result(bus, score=1)
    Checkpoint(tmp_path, objects={"model": (model := Holder())}).restore()
    assert model.state["value"] == 2


def test_a_new_run_is_refused_in_the_folder_of_another(bus, tmp_path):
    train(tmp_path / "ours", 2), train(tmp_path / "other", 1)
    before, weights = sorted((tmp_path / "ours").iterdir()), Weights()
    checkpoint = Checkpoint(tmp_path / "ours", every=100, save=weights.save, load=weights.load)
    bus.add(checkpoint)
    for go_on in (
        lambda: result(bus),
        lambda: bus.emit(LearnEnd()),
        lambda: checkpoint.restore(tmp_path / "other") and checkpoint.save(),
    ):
        with pytest.raises(CheckpointError, match=r"another run.*restore\(\)"):
            go_on()
    assert sorted((tmp_path / "ours").iterdir()) == before
    checkpoint.restore(), checkpoint.save()
    checkpoint.restore(tmp_path / "other"), checkpoint.save()  # as a population's member does
    assert kept(tmp_path / "ours") == ["1.0", "2.0", "2.0", "1.0"]


@pytest.mark.parametrize(("fails", "expected"), [(False, 19), (True, 10)])
def test_closing_the_bus_saves_a_loop_that_has_no_run(tmp_path, fails, expected):
    with suppress(KeyError), Bus() as bus:
        bus.add(Checkpoint(tmp_path, every=10, objects={"model": (model := Holder())}))
        for model.state["value"] in range(1, 20):
            result(bus)
        if fails:
            raise KeyError
    Checkpoint(tmp_path, objects={"model": model}).restore()
    assert model.state["value"] == expected


@pytest.mark.parametrize(
    ("news", "is_saved"),
    [
        (lambda bus: None, False),
        (lambda bus: bus.clock.advance(steps=5), False),
        (lambda bus: bus.request_stop("enough", "limit"), False),
        (lambda bus: bus.request_stop("preempted", "signal"), True),
        (lambda bus: bus.emit(LearnEnd()), True),
        (lambda bus: bus.handlers[0].request_save(), True),
        (result, True),
    ],
)
def test_what_makes_a_resumed_run_save_at_its_end(bus, tmp_path, news, is_saved):
    train(tmp_path, 1)
    weights = Weights()
    bus.add(checkpoint := Checkpoint(tmp_path, every=100, save=weights.save, load=weights.load))
    checkpoint.restore()
    with bus.run("job"):
        weights.value = 2.0
        news(bus)
    assert kept(tmp_path) == ["1.0", "2.0"][: 1 + is_saved]


def test_a_loop_that_never_reports_is_saved_after_each_launch(tmp_path):
    for _ in range(2):
        with Bus() as bus:
            bus.add(checkpoint := Checkpoint(tmp_path, objects={"model": (model := Holder())}))
            checkpoint.restore()
            with bus.run("job"):
                bus.clock.advance(steps=5)
                model.state["value"] += 1
    Checkpoint(tmp_path, objects={"model": (model := Holder())}).restore()
    assert model.state["value"] == 2


def test_a_save_comes_after_the_last_handler_and_on_its_request(bus, tmp_path):
    class Last(Holder):
        priority = Priority.TRACK

        def on_train_result(self, event):
            self.state["value"] += 1
            if self.state["value"] == 2:
                checkpoint.request_save()

    bus.add(checkpoint := Checkpoint(tmp_path, every=100))
    bus.add(last := Last())
    result(bus), result(bus), result(bus)
    assert checkpoint.restore().name == "checkpoint-000001"
    assert last.state["value"] == bus.clock.iterations == 2


HOLDS_THE_DIRECTORY = """
    import sys
    from rlbus.events import Bus
    from rlbus.handlers import Checkpoint

    def save(folder):
        print("writing", flush=True)
        sys.stdin.read()

    with Bus() as bus:
        bus.add(checkpoint := Checkpoint(sys.argv[1], save=save))
        checkpoint.save()
"""


@pytest.mark.thorough
def test_a_second_writer_is_refused_until_the_first_is_killed(bus, tmp_path):
    bus.add(checkpoint := Checkpoint(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with job(HOLDS_THE_DIRECTORY, tmp_path, **pipes) as first:
        assert first.stdout.readline() == "writing\n"
        (draft,) = tmp_path.glob("*.tmp")
        with pytest.raises(CheckpointError, match="another process is writing"):
            checkpoint.save()
        assert (draft / "state.npz").exists()
        first.kill()
    assert {checkpoint.save(), tmp_path / ".lock"} == set(tmp_path.iterdir())


def test_two_runs_in_one_process_do_not_share_a_directory(bus, tmp_path):
    bus.add(Checkpoint(tmp_path))
    with bus.run("first"), Bus() as other:
        result(bus)
        other.add(second := Checkpoint(tmp_path))
        with pytest.raises(CheckpointError, match="another run in this process"):
            second.save()


SAVES_ON_A_SIGNAL = """
    import faulthandler, signal, sys
    import gymnasium as gym
    from rlbus.adapters.gymnasium import wrap
    from rlbus.events import Bus, TrainResult
    from rlbus.handlers import Checkpoint, Metrics, Trace

    faulthandler.dump_traceback_later(100, exit=True)
    saved = []
    with Bus() as bus, wrap(gym.make_vec("CartPole-v1", 64), bus) as envs:
        bus.add(checkpoint := Checkpoint(sys.argv[1], every=20, keep=None))
        bus.add(Metrics())
        bus.add(Trace(sys.argv[1] + "/trace.jsonl", episodes="batched"))
        signal.signal(signal.SIGALRM, lambda *_: saved.append(checkpoint.save()))
        envs.reset(seed=0)
        for count in range(20):
            signal.setitimer(signal.ITIMER_REAL, 0.003)
            while len(saved) == count:
                envs.step(envs.action_space.sample())
                bus.emit(TrainResult())
        print(sum(checkpoint.restore(path) == path for path in set(saved)))
"""


@pytest.mark.slow
def test_a_signal_handler_can_save_at_any_moment(tmp_path):
    with job(SAVES_ON_A_SIGNAL, tmp_path, stdout=subprocess.PIPE) as process:
        assert process.stdout.read() == "20\n"


SIGNALS_ITS_OWN_GROUP = """
    import os, sys
    import gymnasium as gym
    from rlbus.adapters.gymnasium import wrap
    from rlbus.events import Bus
    from rlbus.handlers import Checkpoint, StopOnSignal

    number = int(sys.argv[2])
    with Bus() as bus:
        bus.add(Checkpoint(sys.argv[1]))
        bus.add(StopOnSignal(number))
        with bus.run("job"), wrap(gym.make_vec("CartPole-v1", 2, "async"), bus) as envs:
            envs.reset(seed=0)
            for step in range(6):
                if step == 3:
                    os.killpg(os.getpid(), number)
                envs.step(envs.action_space.sample())
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_process_group_gives_a_checkpoint(bus, tmp_path, number):
    assert job(SIGNALS_ITS_OWN_GROUP, tmp_path, number.value).wait(100) == 0
    bus.add(checkpoint := Checkpoint(tmp_path))
    checkpoint.restore()
    assert bus.clock.steps == 12


def test_three_pipelines_in_turn_resume_and_do_not_pile_up(tmp_path):
    for _ in range(2):
        with Bus() as bus:
            bus.add(checkpoint := Checkpoint(tmp_path))
            checkpoint.restore()
            for frames in (2, 3, 4):
                with wrap(Corridor(), bus, Pipeline([MeanStdFilter(), FrameStack(frames)])) as env:
                    assert env.reset()[0].shape == (frames,)
            checkpoint.save()
            assert sum(isinstance(one, Pipeline) for one in bus.handlers) == 1


def test_a_masked_array_comes_back_with_its_mask(bus, tmp_path):
    bus.add(holder := Holder(np.ma.masked_array([1.0, 2.0], [False, True])))
    bus.add(checkpoint := Checkpoint(tmp_path))
    checkpoint.save()
    holder.state["value"] = None
    checkpoint.restore()
    assert holder.state["value"].tolist() == [1.0, None]


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_nan_in_a_model_that_was_added_to_the_bus_costs_no_good_weights(tmp_path, order):
    torch = pytest.importorskip("torch")
    model, unfilled = torch.nn.Linear(1, 1), Holder(torch.full((2,), math.nan))
    with Bus() as bus:
        checkpoint = Checkpoint(tmp_path, keep=1)
        for handler in (checkpoint, model, unfilled)[::order]:
            bus.add(handler)
        for value in (1, 2, math.nan, math.nan):
            torch.nn.init.constant_(model.bias, value)
            result(bus)
        checkpoint.restore()
    assert model.bias.item() == 2
