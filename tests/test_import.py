import subprocess
import sys

import pytest

CORE = (
    "import rlbus.events, rlbus.connectors, rlbus.adapters.gymnasium, rlbus.handlers, rlbus.traces"
)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_the_core_is_silent_and_imports_no_framework():
    done = python(f"""
{CORE}
import logging, sys
assert not {{"torch", "ray", "jax", "plotly", "tensorboard"}} & set(sys.modules)
assert not logging.getLogger().handlers
import structlog
assert not structlog.is_configured()
""")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_core_takes_under_60_mb():
    status = python(f"{CORE}\nprint(open('/proc/self/status').read())").stdout
    assert int(status.split("VmHWM:")[1].split()[0]) * 1024 < 60e6
