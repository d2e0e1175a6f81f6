import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rlbus.connectors import Pipeline
from rlbus.handlers import Checkpoint
from rlbus.traces import read_trace

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, folder):
    done = subprocess.run(
        [sys.executable, EXAMPLES / f"{name}.py"], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def data(path, event):
    return [line["data"] for line in read_trace(path) if line["event"] == event]


def test_quickstart_and_serving_its_pipeline(tmp_path):
    run("quickstart", tmp_path)
    # Ten rounds hold 8,000 steps with the resets, which do not count.
    assert len(data(tmp_path / "runs/cartpole/trace.jsonl", "train_result")) == 11
    latest = Checkpoint(tmp_path / "runs/cartpole/checkpoints").latest
    assert Pipeline.load(latest)[0].count == 8 * 1101
    assert re.findall(r"action (\d)", run("serve", tmp_path))[1:] == ["0", "0"]


def test_custom_handler(tmp_path):
    run("custom_handler", tmp_path)
    trace = tmp_path / "runs/custom_handler.jsonl"
    episodes = [end["episode"] for end in data(trace, "episode_end")]
    records = sorted(set(np.maximum.accumulate([episode["return"] for episode in episodes])))
    assert [record["episode_return"] for record in data(trace, "new_record")] == records
    assert all(episode["custom_data"]["widest_angle"] > 0 for episode in episodes)


def test_own_loop(tmp_path):
    printed = run("own_loop", tmp_path)
    episodes = [end["episode"] for end in data(tmp_path / "runs/own_loop.jsonl", "episode_end")]
    assert printed.startswith(f"{len(episodes)} episodes in 2000 steps")
    returns, lengths = np.array([(episode["return"], episode["length"]) for episode in episodes]).T
    np.testing.assert_allclose(returns, 1 - 0.1 * lengths, atol=1e-9)


def test_custom_connector(tmp_path):
    printed = run("custom_connector", tmp_path)
    assert "the policy sees (4, 8)" in printed
    assert "AddChange(steps=2)" in printed


def test_ppo_learns_cartpole_and_plays_from_the_file(tmp_path):
    printed = run("ppo_cartpole", tmp_path)
    trace = tmp_path / "runs/ppo_cartpole/trace.jsonl"
    returns = [end["episode"]["return"] for end in data(trace, "episode_end")]
    assert np.convolve(returns, np.ones(100), "valid").max() >= 475 * 100
    assert [end["status"] for end in data(trace, "algorithm_end")] == ["stopped"]
    played = re.findall(r"[\d.]+", printed.split("saved pipeline:")[1].splitlines()[0])
    assert len(played) == 10
    assert np.mean(np.array(played, float)) >= 450
    # Run again, it has nothing left to learn, and plays with the weights that it restores.
    assert run("ppo_cartpole", tmp_path).splitlines() == printed.splitlines()[-2:]
