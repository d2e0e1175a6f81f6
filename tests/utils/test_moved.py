"""The names under which each release's public classes and functions were pickled."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

LISTS = sorted((Path(__file__).parents[1] / "formats").glob("v*/pickled_names.txt"))
ROWS = [line.split() for path in LISTS for line in path.read_text().splitlines()]
NEEDS = {
    "rlbus.adapters.pettingzoo": "pettingzoo",
    "rlbus.adapters.ray": "ray",
    "rlbus.adapters.rllib": "ray.rllib",
    "rlbus.adapters.rsl_rl": "rsl_rl",
    "rlbus.adapters.sb3": "stable_baselines3",
    "rlbus.adapters.torch": "torch",
}


def reference(module, name):
    return f"c{module}\n{name}\n.".encode()


@pytest.mark.parametrize(
    "package",
    [
        pytest.param(package, marks=[pytest.mark.slow] if package in NEEDS else [])
        for package in sorted({package for _, _, package in ROWS})
    ],
)
def test_each_name_loads_as_the_public_one(package):
    pytest.importorskip(NEEDS.get(package, package))
    public = importlib.import_module(package)
    for module, name, _ in (row for row in ROWS if row[2] == package):
        assert pickle.loads(reference(module, name)) is getattr(public, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("rlbus.events.bus", "Bus"),
        ("rlbus.events.lifecycle", "EpisodeEnd"),
        ("rlbus.connectors.filters", "MeanStdFilter"),
        ("rlbus.handlers.trace", "Trace"),
        ("rlbus.traces.checkpoints", "CheckpointError"),
        ("rlbus.adapters.rllib_handler", "RLlibCallbacks"),
    ],
)
def test_it_needs_no_import_before_it(module, name):
    program = f"import pickle; print(pickle.loads({reference(module, name)!r}).__name__)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == name, done.stderr
