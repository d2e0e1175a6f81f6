"""A trace knows which run is which, whatever ended the process that wrote it."""

import io
import subprocess
import sys

import pytest

from rlbus.events import Bus, TrainResult
from rlbus.handlers import Checkpoint, Trace
from rlbus.traces import read_trace, replay
from rlbus.traces.format.writing import TraceFile
from support.runs import result


def job(trace, directory, seed, until):
    with Bus() as bus:
        bus.add(Trace(trace))
        bus.add(checkpoint := Checkpoint(directory))
        checkpoint.restore()
        with bus.run("ppo", {"seed": seed}):
            while bus.clock.iterations < until:
                bus.clock.advance(200, 1)
                result(bus, seed=seed)


def seeds_of(trace, run):
    found = []
    with Bus() as bus:
        bus.subscribe(TrainResult, lambda event: found.append(event.result["seed"]))
        replay(trace, bus, run=run)
    return found


def test_a_resume_joins_its_own_seed(path, tmp_path):
    for seed, until in [(0, 3), (1, 6), (0, 5)]:
        job(path, tmp_path / str(seed), seed, until)
    assert [seeds_of(path, run) for run in (0, 1)] == [[0] * 5, [1] * 6]


def test_a_run_that_starts_tracing_after_a_warm_up_erases_nothing(path, tmp_path):
    job(path, tmp_path / "first", 0, 4)
    with Bus() as bus:
        bus.clock.advance(200, 1)
        result(bus, seed=1)
        bus.add(Trace(path))
        with bus.run("ppo", {"seed": 1}):
            bus.clock.advance(200, 1)
            result(bus, seed=1)
    assert [seeds_of(path, run) for run in (0, 1)] == [[0] * 4, [1]]


DIES_AFTER_A_SAVE = """
import os, sys
from rlbus.events import Bus, CheckpointSaved, TrainResult
from rlbus.handlers import Checkpoint, Trace
bus = Bus()
bus.add(Trace(sys.argv[1]))
bus.add(Checkpoint(sys.argv[2]))
bus.subscribe(CheckpointSaved, lambda e: bus.clock.iterations == 2 and os.kill(os.getpid(), 9), 999)
with bus.run("ppo", {"seed": 0}):
    for _ in range(4):
        bus.clock.advance(200, 1)
        bus.emit(TrainResult(result={"seed": 0}))
"""


@pytest.mark.thorough
def test_a_kill_just_after_a_save_loses_no_result(path, tmp_path):
    done = subprocess.run([sys.executable, "-c", DIES_AFTER_A_SAVE, path, tmp_path / "saved"])
    assert done.returncode == -9
    job(path, tmp_path / "saved", 0, 4)
    assert [line["iteration"] for line in read_trace(path, "train_result")] == [1, 2, 3, 4]


@pytest.mark.parametrize("was_written", [False, True])
def test_ctrl_c_during_a_write_invents_no_resume(path, summaries, monkeypatch, was_written):
    write = TraceFile.write

    def interrupted(file, *args):
        monkeypatch.undo()
        if was_written:
            write(file, *args)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), Bus() as bus:
        bus.add(Trace(path))
        with bus.run("ppo"):
            result(bus)
            monkeypatch.setattr(TraceFile, "write", interrupted)
            result(bus)
    (run,) = summaries()
    assert (run["status"], run["resumes"]) == ("interrupted", [])


@pytest.mark.filterwarnings("ignore::rlbus.traces.TraceWarning")
@pytest.mark.parametrize("lost", [1, 20, 200])
def test_a_killed_trace_joined_to_another_loses_no_result(path, tmp_path, lost):
    for seed in (0, 1):
        job(tmp_path / f"{seed}.jsonl", tmp_path / str(seed), seed, 3)
    killed, whole = ((tmp_path / f"{seed}.jsonl").read_bytes() for seed in (0, 1))
    path.write_bytes(killed[:-lost] + whole)
    assert [seeds_of(path, run) for run in (0, 1)] == [[0] * 3, [1] * 3]


def test_export_tells_of_columns_that_the_trace_cut(path, tmp_path, rlbus):
    with Bus() as bus:
        bus.add(Trace(path))
        result(bus, **{f"grad_norm/layer_{i}/weight": 1 / (i + 3) for i in range(1500)})
    printed = rlbus("export", path, "--to", "csv", "--table", "results", "-o", tmp_path / "r.csv")
    assert "cut" in printed.err


def test_a_dash_is_standard_input(resumed, rlbus, monkeypatch):
    expected = rlbus("show", resumed).out
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(resumed.read_bytes())))
    assert rlbus("show", "-").out == expected != ""
