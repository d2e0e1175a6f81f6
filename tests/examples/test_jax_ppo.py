"""The JAX example learns, and a run that is killed comes out as one that was not."""

import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from rlbus.connectors import Pipeline
from rlbus.traces import read_trace

EXAMPLE = Path(__file__).parents[2] / "examples" / "jax_ppo.py"
KEPT = ["episodes_ended", "train_result"]


def figures(lines):
    return [(line["step"], line["data"]) for line in lines]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("gymnax"), reason="needs gymnax")
def test_four_seeds_learn_cartpole_and_survive_a_kill(tmp_path):
    env = {**os.environ, "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled")}
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # compiling takes longer than this much training
    killed, resumed = tmp_path / "killed", tmp_path / "resumed"
    command, trace = [sys.executable, EXAMPLE, "--steps"], killed / "seed3.jsonl"
    with subprocess.Popen([*command, str(10**9), "--out", killed], env=env) as process:
        try:
            while not trace.exists() or trace.read_text().count('"train_result"') < 21:
                assert process.poll() is None
                time.sleep(0.02)
        finally:
            process.kill()
    # As if the kill had come before the second checkpoint, so that the lost updates are repeated.
    shutil.copytree(killed, resumed)
    for later in sorted((resumed / "checkpoints").glob("checkpoint-*"))[1:]:
        shutil.rmtree(later)
    done = subprocess.run([*command, "40000", "--out", resumed], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"over 4 runs" in done.stdout and b"at step 40,960" in done.stdout

    for name in (f"seed{seed}.jsonl" for seed in range(4)):
        before, after = ([*read_trace(out / name, KEPT)] for out in (killed, resumed))
        again = figures(after[len(before) :])
        assert again == figures(line for line in before if 20_480 < line["step"] <= 40_960)
        returns = [value for _, data in again for value in data.get("returns", ())]
        assert np.mean(returns[-20:]) > 200  # a random policy gets 22
    # The first observations, and then every step's, and that of each episode which follows.
    episodes = [*read_trace(resumed / "seed0.jsonl")][-1]["episodes"]
    assert Pipeline.load(resumed / "pipeline.npz")[0].count == 16 + 40_960 + episodes
