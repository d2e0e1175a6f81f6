import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from rlbus.cli.main import main
from rlbus.events import (
    AlgorithmInit,
    Bus,
    CheckpointLoaded,
    CheckpointSaved,
    Episode,
    EpisodeEnd,
    EvaluateEnd,
    EvaluateStart,
    LearnEnd,
    LearnOnBatch,
    SampleEnd,
    SampleStart,
    TrainResult,
)
from rlbus.handlers.loggers.trace import Trace
from rlbus.traces.format import lines


class Loop:
    """A training loop on a real bus, whose time passes only when it says so."""

    def __init__(self, bus, wall):
        self.bus, self.wall = bus, wall

    def episode(self, value, source="train", **summary):
        if source == "train":
            self.bus.clock.advance(steps=10, episodes=1)
        episode = Episode.from_summary(episode_return=value, length=10, terminated=True, **summary)
        self.bus.emit(EpisodeEnd(episode=episode, source=source))

    def iterate(self, *returns, evaluate=(), save=False, **result):
        """Sample for 3 s, learn for 2 s and evaluate for 1 s. Return the clock's state."""
        emit = self.bus.emit
        emit(SampleStart())
        self.wall.now += 3
        for value in returns:
            self.episode(value)
        emit(SampleEnd())
        for _ in range(2):
            emit(LearnOnBatch())
            self.wall.now += 1
        emit(LearnEnd())

        def on_result(event):  # inside the result, where the stock handlers work
            if evaluate:
                emit(EvaluateStart())
                self.wall.now += 1
                for value in evaluate:
                    self.episode(value, "eval")
                emit(EvaluateEnd())
            if save:
                emit(CheckpointSaved(path=f"saved/{self.bus.clock.iterations}"))

        with self.bus.subscribe(TrainResult, on_result):
            emit(TrainResult(result=result))
        return self.bus.clock.state_dict()

    def begin(self, name="ppo"):
        """Start a run that is never ended, as if killed."""
        self.bus.emit(AlgorithmInit(name=name))

    def restore(self, state):
        self.bus.clock.load_state_dict(state)
        self.bus.emit(CheckpointLoaded(path=f"saved/{state['iterations']}"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


@pytest.fixture
def process(path, monkeypatch):
    """Give a new bus that appends to the trace, an hour after the one before."""
    wall = SimpleNamespace(now=1_700_000_000.0)
    monkeypatch.setattr(lines, "time", SimpleNamespace(time=lambda: wall.now))

    @contextmanager
    def process(to=path, **options):
        wall.now += 3600
        with Bus() as bus:
            bus.add(Trace(to, **options))
            yield Loop(bus, wall)

    return process


@pytest.fixture
def resumed(process, path):
    """A run killed after its second result, and resumed from its first. 900 and 800 are undone."""
    with process() as loop:
        loop.begin()
        state = loop.iterate(1, 2, evaluate=[10, 20], save=True, loss=0.5)
        loop.iterate(900, 800, evaluate=[999], loss=99.0)
    with process() as loop:
        loop.restore(state)
        with loop.bus.run("ppo", {"lr": 0.01}):
            loop.iterate(7, 4, evaluate=[12], save=True, loss=0.25)
    return path


@pytest.fixture
def rlbus(capsys):
    def rlbus(*args, status=0):
        capsys.readouterr()  # what the bus logged while the trace was made
        code = main([str(arg) for arg in args])
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed

    return rlbus


@pytest.fixture
def summaries(rlbus, path):
    return lambda *args: json.loads(rlbus("summary", path, "--json", *args).out)
