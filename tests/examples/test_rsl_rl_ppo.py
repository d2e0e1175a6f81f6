import subprocess
import sys
from pathlib import Path

import pytest

from rlbus.traces import read_trace

EXAMPLE = Path(__file__).parents[2] / "examples" / "rsl_rl_ppo.py"

pytestmark = pytest.mark.slow


def test_it_learns_to_reach_the_goal(tmp_path):
    pytest.importorskip("rsl_rl")
    command = [sys.executable, EXAMPLE, "--out", tmp_path, "--iterations", "12"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = list(read_trace(tmp_path / "trace.jsonl"))
    results = [line["data"]["result"] for line in lines if line["event"] == "train_result"]
    assert lines[-1]["step"] == len(results) * 24 * 1024
    # An episode that never arrives returns less than 0, and one that does at most 10.
    assert results[2]["episode_return_mean"] < 0
    assert results[-1]["episode_return_mean"] > 5
    assert float(done.stdout.partition("best evaluation: ")[2].partition(",")[0]) > 7
