import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "sweep.py"


@pytest.mark.slow
def test_the_sweep_ends_with_a_comparison_and_a_report(tmp_path):
    command = [sys.executable, EXAMPLE, "--out", tmp_path, "--iterations", "6"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "learning_rate=0.001 has the highest mean" in done.stdout
    assert "6 runs of 2 configurations" in (tmp_path / "report.html").read_text("utf-8")
