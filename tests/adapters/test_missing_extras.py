import subprocess
import sys
from pathlib import Path

import pytest

ATARI = str(Path(__file__).parents[2] / "examples" / "atari_frames.py")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("package", "code", "extra"),
    [
        ("stable_baselines3", "import rlbus.adapters.sb3", "sb3"),
        ("pettingzoo", "import rlbus.adapters.pettingzoo", "pettingzoo"),
        ("jax", "import rlbus.adapters.jax", "jax"),
        ("trl", "import rlbus.adapters.trl", "trl"),
        ("ale_py", f"import runpy; runpy.run_path({ATARI!r})", "atari"),
    ],
    ids=["sb3", "pettingzoo", "jax", "trl", "atari"],
)
def test_a_missing_package_names_its_extra(package, code, extra):
    command = [sys.executable, "-c", f"import sys; sys.modules[{package!r}] = None; {code}"]
    last_line = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert last_line.startswith(f"ModuleNotFoundError: {package}")
    assert f'pip install ".[{extra}]"' in last_line


@pytest.mark.thorough
def test_wrap_imports_no_framework_that_is_not_in_use():
    program = (
        "import sys, gymnasium, rlbus\n"
        "rlbus.wrap(gymnasium.make('CartPole-v1'), rlbus.Bus()).reset()\n"
        "print(*{'torch', 'stable_baselines3', 'pettingzoo', 'rsl_rl'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"
