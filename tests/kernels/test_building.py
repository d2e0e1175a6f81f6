"""Building with a compiler and with none, from a clean copy and with this environment's tools."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
COMPILERS = pytest.mark.parametrize(
    ("compiler", "form"), [({}, "compiled"), ({"CC": "no-such-compiler"}, "generic")]
)
# Without `site`, so that the rlbus of this environment is out of sight.
PROBE = """
import site, sys
site.addsitedir(sys.argv[1])
sys.path.append(sys.argv[2])
import numpy as np
from rlbus import kernels
assert kernels.__file__.startswith(sys.argv[3]), kernels.__file__
print(kernels.describe().split()[0], kernels.any_set(np.array([False, True])))
"""


def python(*arguments, cwd, **more):
    ours = ("PYTHONPATH", "RLBUS_KERNELS")
    environment = {key: value for key, value in os.environ.items() if key not in ours} | more
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def probe(folder):
    libraries = sysconfig.get_path("platlib")
    return python("-S", "-c", PROBE, folder / "site", libraries, folder, cwd=folder).split()


@pytest.fixture
def source(tmp_path):
    leftovers = shutil.ignore_patterns(".*", "build", "runs", "tests", "*.egg-info", "*.so")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=leftovers)


@COMPILERS
def test_a_wheel_built_from_the_sdist_runs(compiler, form, source, tmp_path):
    python("-m", "build", "--no-isolation", "--outdir", ".", source, cwd=tmp_path, **compiler)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    assert probe(tmp_path) == [form, "True"]
    assert (tmp_path / "site/rlbus/kernels/_compiled.pyi").exists()


@COMPILERS
def test_a_strict_editable_install_runs(compiler, form, source, tmp_path):
    code = "import setuptools.build_meta as b; b.build_editable('..', {'editable_mode': 'strict'})"
    # As under pip, the folder is not on the path: `kernels` is also a package that TRL installs.
    python("-P", "-c", code, cwd=source, **compiler)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    assert probe(tmp_path) == [form, "True"]
