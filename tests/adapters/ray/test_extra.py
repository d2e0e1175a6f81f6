"""What the runner group needs installed."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def import_without(*modules):
    code = f"import sys; sys.modules.update(dict.fromkeys({modules})); import rlbus.adapters.ray"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_without_ray_the_error_names_the_extra():
    assert "extra 'ray'" in import_without("ray").stderr.splitlines()[-1]


def test_ray_core_is_enough():
    pytest.importorskip("ray")
    done = import_without("ray.rllib", "ray.tune", "torch")
    assert done.returncode == 0, done.stderr
