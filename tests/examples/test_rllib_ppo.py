import json
import subprocess
import sys
from pathlib import Path

import pytest

from rlbus.connectors import Pipeline

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "rllib_ppo.py"


def test_the_example_trains_traces_and_saves_its_pipeline(tmp_path):
    pytest.importorskip("ray.rllib")
    done = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    folder = tmp_path / "runs" / "rllib_ppo"
    lines = list(map(json.loads, (folder / "trace.jsonl").read_text().splitlines()))
    assert (lines[-1]["event"], lines[-1]["data"]["status"]) == ("algorithm_end", "stopped")

    def episodes(event):
        return [line["data"]["episode"] for line in lines if line["event"] == event]

    ended = episodes("episode_end")
    assert all(episode["return"] == episode["length"] for episode in ended)  # CartPole pays 1
    steps = sum(episode["length"] for episode in ended + episodes("episode_aborted"))
    assert steps == lines[-1]["step"] >= 4_000
    assert f"{steps} steps, {len(ended)} episodes" in done.stdout
    assert Pipeline.load(folder / "pipeline.npz")[0].count == steps + len(episodes("episode_start"))
