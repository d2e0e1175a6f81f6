import re
import subprocess
import sys
from pathlib import Path

import pytest

from rlbus.connectors import Pipeline
from rlbus.traces import read_trace

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, folder):
    command = [sys.executable, str(EXAMPLES / name)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_sb3_ppo_learns_until_it_is_stopped(tmp_path):
    pytest.importorskip("stable_baselines3")
    output = run("sb3_ppo.py", tmp_path)
    assert float(re.findall(r"evaluation return (\S+)", output)[-1]) >= 300
    lines = list(read_trace(tmp_path / "runs/sb3_ppo.jsonl"))
    (end,) = [line for line in lines if line["event"] == "algorithm_end"]
    assert end["data"]["status"] == "stopped"
    assert Pipeline.load(tmp_path / "runs/sb3_ppo.npz")[0].count == (
        8 + end["step"] + end["episodes"]
    )


def test_pettingzoo_game_reports_what_its_loop_was_paid(tmp_path):
    pytest.importorskip("pettingzoo")
    output = run("pettingzoo_game.py", tmp_path)
    total = float(re.search(r"25 games, 500 steps, (\S+) in rewards", output)[1])
    means = {name: float(mean) for name, mean in re.findall(r"(\w+): (\S+)", output)}
    assert means["game"] == pytest.approx(total / 25, abs=0.01)
    assert means["game"] == pytest.approx(means["fox"] + 4 * means["hare"], abs=0.03)


def test_atari_frames_keeps_the_true_score(tmp_path):
    pytest.importorskip("ale_py")
    output = run("atari_frames.py", tmp_path)
    scores = [int(score) for score in re.findall(r"score (\d+)", output)]
    clipped = int(re.search(r"\(2, 4, 84, 84\); the learner got (\d+)", output)[1])
    assert len(scores) >= 4
    assert all(score % 5 == 0 for score in scores)  # as are all of the game's rewards
    assert sum(scores) > clipped > 0
