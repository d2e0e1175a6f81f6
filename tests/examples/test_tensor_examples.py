"""Short forms of the examples on PyTorch."""

import subprocess
import sys
from pathlib import Path

import pytest

from rlbus.traces import read_trace

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.slow


def run(name, folder, *options):
    command = [sys.executable, EXAMPLES / f"{name}.py", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def results(path):
    return [line["data"]["result"] for line in read_trace(path, "train_result")]


def test_ppo_anneals_resumes_and_exports_the_best(tmp_path):
    torch = pytest.importorskip("torch")
    run("ppo_torch", tmp_path, "--out", ".", "--steps", "8000")
    printed = run("ppo_torch", tmp_path, "--out", ".", "--steps", "16000")
    found = results(tmp_path / "trace.jsonl")
    assert len(found) == 4 and found[2]["rate"] > found[3]["rate"]
    best = max(one["evaluation/episode_return_mean"] for one in found[1::2])
    assert f"best evaluation: {best:.1f}" in printed
    actions = torch.export.load(tmp_path / "policy.pt2").module()(torch.randn(7, 3))
    assert actions.shape == (7, 1) and 0 < actions.abs().max() <= 2


def test_sac_fits_its_critics_on_replayed_samples(tmp_path):
    pytest.importorskip("torch")
    printed = run("sac_torch", tmp_path, "--out", ".", "--steps", "1200")
    first, last = results(tmp_path / "trace.jsonl")
    assert 0 < last["critic_loss"] < 0.01 and last["alpha"] < first["alpha"]
    assert f"{last['evaluation/episode_return_mean']:.1f}" in printed
