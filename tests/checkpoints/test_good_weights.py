"""No play, NaN, second writer or signal costs a run the weights that it had."""

import json
import math
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import FrameStack, MeanStdFilter, Pipeline
from rlbus.events import Bus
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
        (draft,) = tmp_path.iterdir()
        with pytest.raises(CheckpointError, match="another process is writing"):
            checkpoint.save()
        assert (draft / "state.npz").exists()
        first.kill()
    assert [checkpoint.save()] == list(tmp_path.iterdir())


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
        for count in range(40):
            signal.setitimer(signal.ITIMER_REAL, 0.003)
            while len(saved) == count:
                envs.step(envs.action_space.sample())
                bus.emit(TrainResult())
        print(sum(checkpoint.restore(path) == path for path in set(saved)))
"""


@pytest.mark.slow
def test_a_signal_handler_can_save_at_any_moment(tmp_path):
    with job(SAVES_ON_A_SIGNAL, tmp_path, stdout=subprocess.PIPE) as process:
        assert process.stdout.read() == "40\n"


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
