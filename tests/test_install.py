"""What users install: a wheel or a git URL, in a clean environment outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
QUICKSTART = ["python", "examples/quickstart.py"]
WITH_A_HANDLER = """
import os, warnings
import gymnasium as gym
import numpy as np
from rlbus.events import Bus, TrainResult
from rlbus.handlers import *
os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
warnings.filterwarnings("error", ".*failed at step")
def filmed():
    env = gym.make("CartPole-v1").unwrapped
    env.render = lambda: np.zeros((16, 16, 3), np.uint8)
    return env
with Bus() as bus:
    bus.add({})
    bus.emit(TrainResult(result=dict(loss=1.0)))
"""


def with_a(handler):
    return [["python", "-c", WITH_A_HANDLER.format(handler)]]


USES = {
    "": [QUICKSTART, ["rlbus", "summary", "runs/cartpole.jsonl"], ["python", "examples/serve.py"]],
    "atari": [["python", "examples/atari_frames.py"]],
    "mlflow": with_a("MLflow('test', tracking_uri='runs/mlflow')"),
    "optuna": with_a("OptunaPrune(__import__('optuna').create_study().ask(), 'loss')"),
    "pettingzoo": [["python", "examples/pettingzoo_game.py"]],
    "ray": [["python", "examples/ppo_ray.py"]],
    "report": [QUICKSTART, ["rlbus", "report", "runs/cartpole.jsonl", "-o", "runs/report.html"]],
    "rllib": [["python", "examples/rllib_ppo.py"]],
    "rsl-rl": [["python", "examples/rsl_rl_ppo.py"]],
    "sb3": [["python", "examples/sb3_ppo.py"]],
    "tensorboard": with_a("TensorBoard('runs/board')"),
    "torch": [["python", "examples/sac_torch.py", "--steps", "1500"]],
    "video": with_a("Evaluate(filmed, lambda obs: 0, video='runs/videos')"),
    "wandb": with_a("WandB(mode='offline')"),
}


def run(*command, cwd, **env):
    environment = {**os.environ, **env}
    environment.pop("PYTHONPATH", None)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def with_users_home(*command, cwd):
    run(*command, cwd=cwd, HOME=os.environ["RLBUS_USERS_HOME"])


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from an sdist of a clean copy, so no leftover of the checkout gets in."""
    folder = tmp_path_factory.mktemp("wheel")
    leftovers = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info")
    shutil.copytree(ROOT, folder / "copy", ignore=leftovers)
    with_users_home(sys.executable, "-m", "build", "--outdir", ".", "copy", cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.parametrize(
    "extra", [pytest.param(extra, marks=[pytest.mark.extras] * bool(extra)) for extra in USES]
)
def test_the_matching_example_runs(extra, origin, wheel, tmp_path):
    url = (
        wheel.as_uri()
        if origin == "wheel"
        else "git+" + ROOT.as_uri().replace("//", "//localhost", 1)
    )
    tools = tmp_path / "env" / "bin"
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    if extra in ("rllib", "rsl-rl", "sb3", "torch"):
        with_users_home(tools / "pip", "install", "torch==2.13.0", cwd=tmp_path)
    name = f"rlbus[{extra}]" if extra else "rlbus"
    with_users_home(tools / "pip", "install", f"{name} @ {url}", cwd=tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for program, *arguments in USES[extra]:
        run(tools / program, *arguments, cwd=tmp_path)
    if not extra:
        (package,) = tmp_path.glob("env/lib/*/site-packages/rlbus")
        assert len(list(package.glob("*/py.typed"))) == len(list(ROOT.glob("*/py.typed")))
    shutil.rmtree(tmp_path / "env")
