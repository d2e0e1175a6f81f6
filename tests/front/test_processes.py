"""Jobs in processes of their own, which are asked, signalled and killed."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rlbus.traces import read_trace

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="signals")]

JOB = Path(__file__).parents[1] / "support" / "job.py"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


class Job(subprocess.Popen):
    def order(self, words="train"):
        self.stdin.write(f"{words}\n")
        self.stdin.flush()
        return self.stdout.readline().strip()

    def die(self):
        """Kill it, and leave it a zombie, as a launcher that has not looked yet does."""
        self.kill()
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        return self.stderr.read()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "runs" / "one"


@pytest.fixture
def start(folder):
    jobs = []

    def start(*words, script=JOB, **options):
        line = [sys.executable, "-P", script, folder, *words]
        jobs.append(job := Job(line, text=True, **PIPES, **options))
        job.greeting = job.stdout.readline().strip()
        return job

    yield start
    for job in jobs:
        job.kill()
        job.communicate()


@pytest.fixture
def status(command, folder):
    def status():
        (row,) = json.loads(command("status", folder.parent, "--json").out)
        return row

    return status


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def data(folder, event):
    return [line["data"] for line in read_trace(folder / "trace.jsonl", event)]


def test_a_job_s_life(start, folder, status, command):
    def summary():
        (run,) = json.loads(command("summary", folder, "--json").out)
        return run

    job = start()
    assert [job.greeting, job.order(), job.order()] == ["ready 0", "trained 1", "trained 2"]
    eventually(lambda: status()["step"] == 20)
    row = status()
    assert row.pop("idle_seconds") >= 0
    expected = {"path": str(folder), "run": "job", "state": "running", "step": 20}
    assert row == expected | {"host": socket.gethostname(), "pid": job.pid}
    assert summary()["state"] == "running"
    assert f"another process is running in {folder}" in start().stderr.read()

    command("stop", folder)  # which it never gets to
    assert "resuming" not in job.die()
    assert status()["state"] == summary()["state"] == "dead"
    for request in ("stop", "save"):
        assert f"is dead, so it cannot {request}" in command(request, folder, status=1).err

    job = start()
    assert [job.greeting, job.order(), job.order()] == ["ready 0", "trained 1", "trained 2"]
    command("save", folder)
    assert [job.order(), job.order()] == ["trained 3", "trained 4"]
    assert job.die().startswith(f"rlbus: resuming {folder} at step 0, as it has no checkpoint")

    job = start()
    command("stop", folder / "trace.jsonl")
    assert [job.greeting, job.order(), job.wait(60)] == ["ready 3", "trained 4", 0]
    assert f"rlbus: resuming {folder} at step 30, from checkpoint-" in job.stderr.read()
    assert (status()["state"], status()["step"]) == ("stopped", 40)
    assert "has ended (stopped)" in command("stop", folder, status=1).err

    job = start()
    job.terminate()
    job.communicate("train\n", 60)
    assert (job.greeting, job.returncode) == ("ready 4", 0)
    run = summary()
    assert (run["reason"], len(run["resumes"]), run["undone_steps"]) == ("received SIGTERM", 3, 30)
    assert len(data(folder, "launched")) == 4
    files = ["checkpoints", "rlbus-run.json", "rlbus-status.json", "trace.jsonl"]
    assert sorted(os.listdir(folder)) == files


def test_from_another_host_a_job_is_dead_after_a_minute(start, folder, status, monkeypatch):
    start().die()
    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
    for silence, state in [(30, "running"), (61, "dead")]:
        os.utime(folder / "rlbus-status.json", (time.time() - silence,) * 2)
        assert status()["state"] == state


def test_a_stall_is_seen_once_and_ends_with_the_next_event(start, folder, status, monkeypatch):
    job = start("1")
    eventually(lambda: status()["state"] == "stalled" and data(folder, "stalled"))
    before = len(data(folder, "stalled"))
    time.sleep(1.5)
    *_, stall = stalls = data(folder, "stalled")
    assert len(stalls) == before
    assert stall["idle_seconds"] >= 1
    assert "in main" in stall["stacks"].pop("MainThread")
    assert "in idle_worker" in stall["stacks"].pop("loader")
    assert stall["stacks"] == {}
    eventually(lambda: job.order() and status()["state"] == "running")

    job.send_signal(signal.SIGSTOP)  # it can say nothing now, as when the interpreter is held
    os.waitid(os.P_PID, job.pid, os.WSTOPPED)
    later = time.time() + 100
    monkeypatch.setattr(time, "time", lambda: later)
    assert status()["state"] == "stalled"


def test_a_repeated_signal_shows_where_compiled_code_hangs(start, folder):
    job = start()
    assert job.order("hang") == "hung"
    time.sleep(0.2)
    job.terminate()
    time.sleep(0.3)
    assert data(folder, "stalled") == []
    eventually(lambda: job.terminate() or data(folder, "stalled"))
    stall = data(folder, "stalled")[0]
    assert stall["reason"] == "SIGTERM came again"
    assert "in hang_in_compiled_code" in stall["stacks"]["MainThread"]
    assert "is stalled: SIGTERM came again" in job.stderr.readline()


WITH_WORKERS = """
import sys, gymnasium as gym, numpy as np, rlbus
def make():
    return gym.make("CartPole-v1")
def vector(kind, context):
    if kind == "gymnasium":
        return gym.vector.AsyncVectorEnv([make], context=context)
    from stable_baselines3.common.vec_env import SubprocVecEnv
    return SubprocVecEnv([make], context)
if __name__ == "__main__":
    with rlbus.run(sys.argv[1]) as bus:
        envs = rlbus.wrap(vector(*sys.argv[2:]), bus)
        envs.reset()
        print("ready", flush=True)
        sys.stdin.readline()
        envs.step(np.zeros(1, int))
        bus.emit(rlbus.TrainResult())
        envs.close()
"""


@pytest.mark.parametrize(
    ("kind", "context"),
    [("gymnasium", "fork"), ("gymnasium", "forkserver"), ("stable_baselines3", "forkserver")],
)
def test_a_signal_to_the_group_spares_the_workers(start, folder, tmp_path, kind, context):
    pytest.importorskip(kind)
    (script := tmp_path / "workers.py").write_text(WITH_WORKERS)
    job = start(kind, context, script=script, start_new_session=True)
    os.killpg(job.pid, signal.SIGTERM)  # the group that was made for it just now
    time.sleep(0.3)
    _, errors = job.communicate("go\n", 120)
    assert job.returncode == 0, errors
    assert [end["status"] for end in data(folder, "algorithm_end")] == ["stopped"]
    assert (len(data(folder, "checkpoint_saved")), data(folder, "stalled")) == (1, [])


RANK = """
import os, sys
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
import numpy as np, torch, torch.distributed as dist, rlbus
from rlbus.adapters.torch import Distributed
from rlbus.cli.main import main
folder, rank = sys.argv[1], int(sys.argv[2])
print(flush=True)
dist.init_process_group("gloo", f"file://{folder}.meet", rank=rank, world_size=2)
def launch(lr, request):
    model = torch.nn.Linear(1, 1)
    options = {"objects": {"model": model}, "handlers": [Distributed(timeout=100)]}
    with rlbus.run(folder, {"lr": lr, "rank": rank}, **options) as bus:
        stream, ends = rlbus.Stream(bus, num_envs=4), np.ones((50, 4), bool)
        while not bus.stop_requested:
            stream.record(ends * (10.0 + 80 * rank), ends, ~ends)
            if rank == 0:
                main([request.pop(0), folder])
            bus.emit(rlbus.TrainResult())
    print("steps", bus.clock.steps)
launch(1, ["save", "stop"])
try:
    launch(2, [])
except ValueError as error:
    print(error)
launch(1, ["stop"])
"""


def test_ranks_are_one_run(start, folder, tmp_path, command):
    pytest.importorskip("torch")
    folder.parent.mkdir()
    (script := tmp_path / "rank.py").write_text(RANK)
    for job in [start(rank, script=script) for rank in "01"]:
        printed, errors = job.communicate(timeout=200)
        assert job.returncode == 0, errors
        first, refusal, second = (line for line in printed.splitlines() if "asked" not in line)
        assert (first, second) == ("steps 800", "steps 1200")
        assert "lr was 1, and is 2" in refusal
    (run,) = json.loads(command("summary", folder, "--json").out)
    assert run["checkpoints"]["count"] == 3
    assert run["returns"]["count"] == 1200 - 8  # after a resume, each slot ends a piece first
    assert run["returns"]["recent_mean"] == (10 + 90) / 2
