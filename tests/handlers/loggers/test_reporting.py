import io
import subprocess
import sys

import numpy as np
import pytest

from rlbus.events import Bus, SampleStart
from rlbus.handlers import ApplySchedule, Checkpoint, Metrics, Progress, TensorBoard
from support.runs import end_episode, result


def test_a_schedule_is_applied_at_the_start_on_sampling_and_after_a_restore(bus, tmp_path):
    applied = []
    bus.add(ApplySchedule(lambda steps: steps + 1, applied.append, "rate"))
    bus.add(checkpoint := Checkpoint(tmp_path))
    with bus.run("run"):
        for expected in (1, 11):
            bus.emit(SampleStart())
            bus.clock.advance(steps=10)
            bus.emit(SampleStart(source="eval"))
            assert result(bus) == {"rate": expected}
        checkpoint.restore()
    assert applied == [1, 1, 11, 21]


def test_a_schedule_moves_in_a_loop_with_no_sampling_events(bus):
    bus.add(ApplySchedule(float, lambda value: None))
    with pytest.raises(ValueError, match="another name"):
        bus.add(ApplySchedule(float, print))
    with bus.run("run"):
        for expected in (0, 10, 20):
            bus.clock.advance(steps=10)
            assert result(bus) == {"schedule": expected}


def drive(file, name):
    with Bus() as bus:
        bus.clock.advance(steps=400)
        bus.clock.hold(0.0)
        bus.add(Progress(1000, interval=20, file=file))
        with bus.run(name):
            end_episode(bus, 7)
            end_episode(bus, 99, source="eval")
            for seconds in (10, 20, 30):
                bus.clock.advance(steps=50)
                bus.clock.hold(seconds)
                result(bus)
    return file.getvalue()


def test_progress_writes_occasional_plain_lines_to_a_file():
    assert drive(io.StringIO(), "a\x1b[2J").splitlines() == [
        r"a\x1b[2J: 500/1,000 steps, 5/s, 0:01:40 left, return 7",
        r"a\x1b[2J: 550/1,000 steps, 5/s, return 7, completed",
    ]


def test_progress_draws_a_bar_in_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    text = drive(Terminal(), "[/bold]\x1b[2J")
    assert "━" in text and "0:01:50 left, return 7" in text
    assert r"[/bold]\x1b[2J" in text and "\x1b[2J" not in text
    assert text.rfind("\x1b[?25h") > text.rfind("\x1b[?25l")  # the cursor is shown again


def test_tensorboard_reads_back_what_was_written_before_the_bus_closes(bus, tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    bus.add(TensorBoard(tmp_path / "a" / "b"))
    for loss in (0.5, 0.25):
        bus.clock.advance(steps=10)
        result(bus, learner={"loss": np.float32(loss)}, note="text", array=np.ones(3))
    reader = reading.EventAccumulator(str(tmp_path / "a" / "b")).Reload()
    assert reader.Tags()["scalars"] == ["learner/loss"]
    found = [(one.step, one.value) for one in reader.Scalars("learner/loss")]
    assert found == [(10, 0.5), (20, 0.25)]


@pytest.mark.thorough
def test_tensorboard_needs_no_torch(tmp_path):
    pytest.importorskip("tensorboard")
    code = """
import sys
sys.modules["torch"] = None
from rlbus.events import Bus, TrainResult
from rlbus.handlers import TensorBoard
with Bus() as bus:
    bus.add(TensorBoard(sys.argv[1]))
    bus.emit(TrainResult(result={"loss": 1}))
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    (events,) = tmp_path.glob("*tfevents*")
    assert b"loss" in events.read_bytes()


def test_without_tensorboard_the_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto", None)
    with pytest.raises(ModuleNotFoundError, match="extra 'tensorboard'"):
        TensorBoard(tmp_path)


def test_progress_shows_the_return_of_metrics_after_a_resume(tmp_path):
    for total in (10, 30):
        with Bus() as bus:
            for handler in (Progress(file=(shown := io.StringIO())), Metrics()):
                bus.add(handler)
            bus.add(checkpoint := Checkpoint(tmp_path))
            checkpoint.restore()
            with bus.run("run"):
                end_episode(bus, total)
                result(bus)
    assert "return 20," in shown.getvalue()
