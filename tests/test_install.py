"""What users install: a wheel or a git URL, in a clean environment outside the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
QUICKSTART = ["python", "examples/quickstart.py"]
KILLED_AND_RESUMED = """
import json, subprocess, sys
from importlib.metadata import version
import rlbus
assert rlbus.__version__ == version("rlbus")
def state():
    command = [sys.executable, "-m", "rlbus.cli", "status", "job", "--json"]
    return json.loads(subprocess.check_output(command))[0]["state"]
program = "import os, rlbus\\nwith rlbus.run('job'): os.kill(os.getpid(), 9)"
subprocess.run([sys.executable, "-c", program])
assert state() == "dead"
with rlbus.run("job") as bus:
    assert bus.resumed and state() == "running"
"""
WITH_A_HANDLER = """
import warnings
import gymnasium as gym
import numpy as np
from rlbus.events import Bus, TrainResult
from rlbus.handlers import *
warnings.filterwarnings("error", ".*failed at step")
def filmed():
    env = gym.make("CartPole-v1").unwrapped
    env.render = lambda: np.zeros((16, 16, 3), np.uint8)
    return env
with Bus() as bus:
    bus.add({})
    bus.emit(TrainResult(result=dict(loss=1.0)))
"""
UNDER_JIT = """
import jax
from gymnasium.spaces import Box
from rlbus.adapters.jax import functional
from rlbus.connectors import MeanStdFilter, Pipeline
fn = functional(Pipeline([MeanStdFilter()]).setup(Box(0, 9, (1,)), Box(0, 1, (1,))))
assert jax.jit(fn.reset)(jax.numpy.ones((2, 1)))[1].tolist() == [[0], [0]]
"""


def with_a(handler):
    return [["python", "-c", WITH_A_HANDLER.format(handler)]]


USES = {
    "": [
        QUICKSTART,
        ["rlbus", "summary", "runs/cartpole"],
        ["python", "examples/serve.py"],
        ["python", "-c", KILLED_AND_RESUMED],
    ],
    "atari": [["python", "examples/atari_frames.py"]],
    "import": [*with_a("TensorBoard('runs/board')"), ["rlbus", "import", "runs", "-o", "traces"]],
    "jax": [["python", "-c", UNDER_JIT]],
    "mlflow": with_a("MLflow()"),
    "optuna": with_a("OptunaPrune(__import__('optuna').create_study().ask(), 'loss')"),
    "pettingzoo": [["python", "examples/pettingzoo_game.py"]],
    "ray": [["python", "examples/ppo_ray.py"]],
    "report": [
        QUICKSTART,
        ["rlbus", "report", "runs/cartpole", "-o", "runs/report.html"],
        ["rlbus", "plot", "runs/cartpole", "-o", "runs/figure.pdf"],
    ],
    "rllib": [["python", "examples/rllib_ppo.py"]],
    "rsl-rl": [["python", "examples/rsl_rl_ppo.py"]],
    "sb3": [["python", "examples/sb3_ppo.py"]],
    "tensorboard": with_a("TensorBoard('runs/board')"),
    "torch": [["python", "examples/sac_torch.py", "--steps", "1500"]],
    "trl": [["python", "examples/trl_grpo.py"]],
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
    if extra in ("rllib", "rsl-rl", "sb3", "torch", "trl"):
        with_users_home(tools / "pip", "install", "torch==2.13.0", cwd=tmp_path)
    name = f"rlbus[{extra}]" if extra else "rlbus"
    with_users_home(tools / "pip", "install", f"{name} @ {url}", cwd=tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for program, *arguments in USES[extra]:
        run(tools / program, *arguments, cwd=tmp_path)
    if not extra:
        (package,) = tmp_path.glob("env/lib/*/site-packages/rlbus")
        assert len(list(package.rglob("py.typed"))) == len(list(ROOT.glob("*/py.typed")))
    shutil.rmtree(tmp_path / "env")


@pytest.mark.extras
def test_the_oldest_torch_that_the_extra_allows(wheel, tmp_path):
    """PyPI's build of it is a download of gigabytes."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (oldest,) = project["optional-dependencies"]["torch"]
    tools = tmp_path / "env" / "bin"
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    wanted = f"rlbus[torch] @ {wheel.as_uri()}", oldest.replace(">=", "=="), "pytest", "hypothesis"
    with_users_home(tools / "pip", "install", *wanted, cwd=tmp_path)
    tests = ROOT / "tests" / "checkpoints", ROOT / "tests" / "adapters" / "torch"
    run(tools / "pytest", "-q", "-p", "no:cacheprovider", *tests, cwd=tmp_path)
