"""A user's editor and type checker find the mistakes in a small program."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """
import gymnasium as gym

import rlbus
from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import FrameStack, MeanStdFilter, Pipeline
from rlbus.events import Bus, EpisodeEnd, TrainResult
from rlbus.handlers import Metrics, Trace

bus = Bus()
bus.add(Metrics())
pipeline = Pipeline([MeanStdFilter(), FrameStack(4)])
env = wrap(gym.make("CartPole-v1"), bus, pipeline)


@bus.on(EpisodeEnd, priority=10)
def right(event: EpisodeEnd) -> None:
    total: float = event.episode.get_return()
    event.episode.get_retrun()  # attr-defined
    text: str = event.episode.get_return()  # assignment


@bus.on(TrainResult)  # arg-type
def wrong_event(event: EpisodeEnd) -> None: ...


bus.subscribe(TrainResult, lambda event: event.result["loss"])
bus.subscribe(TrainResult, lambda event: event.episode)  # attr-defined
bus.on(TrainResult, priority="high")  # arg-type
bus.emit(TrainResult(result={"loss": 1.0})).result.keys()
bus.emit(TrainResult(results={}))  # call-arg
pipeline.setup((4,), env.action_space)  # arg-type
pipeline.setup(env.observation_space, env.action_space)
Pipeline([MeanStdFilter])  # list-item
Trace("run.jsonl", episodes="batch")  # arg-type
wrap(gym.make("CartPole-v1"), pipeline, bus)  # call-overload

with rlbus.run("runs/a", steps=10, handlers=[rlbus.handlers.Heartbeat("runs/a")]) as job:
    job.emit(rlbus.TrainResult(result={}))
    job.stop_requsted  # attr-defined
rlbus.run("runs/a", step=10)  # call-arg
rlbus.Pipelin  # attr-defined
"""


@pytest.mark.slow
def test_mypy_finds_each_mistake_and_nothing_else(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    # The linter's cache, with its settings: most of the time would go to the frameworks' types.
    shared = ["--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"]
    command = [sys.executable, "-m", "mypy", "--strict", *shared, "program.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = re.findall(r"^program.py:(\d+): error: .*\[([\w-]+)\]$", printed, re.MULTILINE)
    expected = {
        (str(number), line.partition("  # ")[2])
        for number, line in enumerate(PROGRAM.splitlines(), 1)
        if "  # " in line
    }
    assert set(found) == expected, printed
