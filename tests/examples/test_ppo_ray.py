import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("ray")

from rlbus.connectors import Pipeline
from rlbus.traces import read_trace
from support.ray_parts import eventually, is_running

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "ppo_ray.py"
# The example starts its own Ray, under the loopback settings that it inherits from the tests.
ENVIRONMENT = {**os.environ, "RAY_ADDRESS": "local", "OMP_NUM_THREADS": "1"}


def test_it_learns_cartpole_on_two_runners(tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLE, "--out", tmp_path],
        capture_output=True,
        text=True,
        env=ENVIRONMENT,
    )
    assert done.returncode == 0, done.stderr
    lines = list(read_trace(tmp_path / "trace.jsonl"))
    ends = [line for line in lines if line["event"] == "episode_end"]
    assert lines[-1]["data"]["status"] == "stopped"
    assert {line["runner"] for line in ends} == {0, 1}
    assert np.mean([line["data"]["episode"]["return"] for line in ends[-100:]]) > 450
    over = ends + [line for line in lines if line["event"] == "episode_aborted"]
    assert sum(line["data"]["episode"]["length"] for line in over) == lines[-1]["step"]
    # The filter has seen each step's observation, and each episode's first.
    assert Pipeline.load(tmp_path / "pipeline.npz")[0].count == lines[-1]["step"] + len(over)
    played = done.stdout.partition("saved pipeline:")[2].splitlines()[0]
    assert np.mean(json.loads(played)) > 400


def descendants(pid):
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
        except OSError:  # it has ended meanwhile
            continue
    found = [pid]
    for parent in found:
        found += [child for child in parents if parents[child] == parent]
    return found[1:]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ctrl_c_leaves_no_process(tmp_path):
    trace = tmp_path / "trace.jsonl"
    with subprocess.Popen(
        [sys.executable, EXAMPLE, "--out", tmp_path],
        env=ENVIRONMENT,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert eventually(lambda: trace.exists() and "train_result" in trace.read_text())
            started = descendants(process.pid)
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
            process.wait(120)
        finally:
            process.kill()
    assert list(read_trace(trace))[-1]["data"]["status"] == "interrupted"
    assert len(started) > 2
    assert eventually(lambda: not any(map(is_running, started)))
