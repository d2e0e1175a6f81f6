import subprocess
import sys
from pathlib import Path

import pytest

RECIPES = Path(__file__).parents[1] / "support" / "recipes.py"


@pytest.mark.slow
def test_each_recipe_counts_as_its_framework_does_and_resumes(tmp_path):
    """In a process of its own, since importing TorchRL and skrl changes global settings."""
    command = [sys.executable, "-P", RECIPES]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("passed check_") == 3
