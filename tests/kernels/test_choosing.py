import importlib.util
import os
import subprocess
import sys

import pytest

IS_BUILT = importlib.util.find_spec("rlbus.kernels._compiled") is not None
HIDE = "import sys; sys.modules['rlbus.kernels._compiled'] = None; "


def described(wanted, prelude=""):
    code = f"{prelude}from rlbus import kernels as k; print(k.describe(), k.normalize.__module__)"
    environment = {**os.environ, "RLBUS_KERNELS": wanted}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    return (done.stdout + done.stderr).decode().splitlines()[-1]


@pytest.mark.thorough
@pytest.mark.skipif(not IS_BUILT, reason="installed with no compiler")
def test_the_compiled_form_is_used_unless_the_variable_says_generic():
    assert described("").startswith("compiled (")
    assert described("generic") == "generic rlbus.kernels.generic"


@pytest.mark.thorough
def test_without_the_extension_the_generic_form_runs_unless_the_other_is_demanded():
    assert described("", HIDE) == "generic rlbus.kernels.generic"
    assert "no C compiler" in described("compiled", HIDE)


def test_a_mistyped_variable_is_refused():
    assert described("genric").endswith("must be 'generic' or 'compiled', found 'genric'")
