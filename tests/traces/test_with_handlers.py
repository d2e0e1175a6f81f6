"""Traces of CartPole runs with the stock handlers."""

import contextlib
import statistics
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import FrameStack, MeanStdFilter, Pipeline
from rlbus.events import Bus, EpisodeEnd, EvaluateEnd, TrainResult
from rlbus.handlers import Checkpoint, EarlyStop, Evaluate, Metrics, Trace
from rlbus.traces import replay

FIGURES = ["episode_return_mean", "episode_return_min", "episode_len_mean", "custom/tilt"]


def judge(bus, window=10):
    """Add the handlers under test, and return the figures that they give, by iteration."""
    metrics, figures = Metrics(window), {}
    bus.add(metrics)
    bus.add(EarlyStop("episode_return_mean", patience=6))

    @bus.on(TrainResult)
    def note(event):
        # From the handler as well, since a replayed result holds the recorded figures anyway.
        assert [event.result[key] for key in FIGURES] == [metrics.peek(key) for key in FIGURES]
        figures[bus.clock.iterations] = [event.result[key] for key in [*FIGURES, "loss"]]

    return figures


def train(path, seed, crash_at=None):
    with Bus() as bus, contextlib.suppress(ZeroDivisionError):
        figures, tests = judge(bus), {}
        bus.add(Trace(path))
        bus.add(Evaluate(lambda: gym.make("CartPole-v1"), lambda obs: 0, episodes=2, seed=seed))
        bus.add(checkpoint := Checkpoint(path.with_name("saved"), every=3))

        @bus.on(EpisodeEnd)
        def tilt(event):
            event.episode.custom_data["tilt"] = event.episode.get_observations(-1)[2]

        @bus.on(EvaluateEnd)
        def note(event):
            tests[bus.clock.iterations] = event.evaluation_metrics["episode_return_mean"]

        checkpoint.restore()
        with bus.run("random"), wrap(gym.make_vec("CartPole-v1", 4), bus) as envs:
            envs.reset(seed=seed)
            envs.action_space.seed(seed)
            while not bus.stop_requested:
                for _ in range(40):
                    envs.step(envs.action_space.sample())
                bus.emit(TrainResult(result={"loss": 1 / (bus.clock.iterations + 1)}))
                if bus.clock.iterations == crash_at:
                    raise ZeroDivisionError
    return bus, figures, tests


@pytest.mark.parametrize("resumes", [False, True])
def test_a_replay_gives_the_live_figures_and_decision(bus, path, summaries, resumes):
    _, before, tests_before = train(path, seed=1, crash_at=5) if resumes else (None, {}, {})
    live, after, tests_after = train(path, seed=2)
    assert min(after) == (4 if resumes else 1)
    replayed = judge(bus)
    replay(path, bus)
    assert replayed == before | after
    assert "has not improved" in live.stop_reason
    assert (bus.stop_reason, repr(bus.clock)) == (live.stop_reason, repr(live.clock))

    (run,), tests = summaries(), list((tests_before | tests_after).values())
    assert (run["steps"], run["returns"]["count"]) == (live.clock.steps, live.clock.episodes)
    assert (run["evaluations"]["count"], run["evaluations"]["best"]) == (len(tests), max(tests))
    assert [resume["after"] for resume in run["resumes"]] == ["failed"] * resumes


def test_another_window_gives_its_own_figures(bus, path):
    train(path, seed=2)
    returns, expected = [], {}
    bus.subscribe(EpisodeEnd, lambda e: returns.append(e.episode.get_return()), source="train")
    bus.subscribe(TrainResult, lambda e: expected.update({bus.clock.iterations: min(returns[-2:])}))
    figures = judge(bus, window=2)
    replay(path, bus)
    assert len(figures) > 5
    assert {iteration: row[1] for iteration, row in figures.items()} == expected


def test_inspect_a_pipeline(rlbus, tmp_path):
    pipeline = Pipeline([MeanStdFilter(), FrameStack(2)])
    pipeline.setup(gym.spaces.Box(-99, 99, (1,)), gym.spaces.Discrete(2))
    values = [1.0, 2.0, 6.0]
    for value in values:
        pipeline.start(np.float32([value]))
    pipeline.save(tmp_path / "p.npz")
    out = rlbus("inspect", tmp_path / "p.npz").out
    assert out.startswith(str(pipeline))
    assert out.endswith(f": 3 samples\n  mean  3\n  std   {statistics.stdev(values):.4g}\n")


def test_inspect_a_checkpoint(bus, rlbus, tmp_path):
    bus.add(Metrics())
    bus.add(Checkpoint(tmp_path, save=lambda folder: (folder / "weights").write_text("12345")))
    with bus.run("ppo\x1b[2J"):
        bus.clock.advance(steps=77)
    rows = {row.strip() for row in rlbus("inspect", tmp_path).out.splitlines()}
    assert {r"run: ppo\x1b[2J", "steps: 77", "weights: 5 bytes"} <= rows
    assert any(row.startswith("handlers: Metrics") for row in rows)


@pytest.mark.parametrize(
    ("name", "cause"),
    [(".", "is not a checkpoint"), ("p.npz", "p.npz: it is empty"), ("t.jsonl", "rlbus summary")],
)
def test_inspect_something_else(rlbus, tmp_path, name, cause):
    (tmp_path / "p.npz").touch()
    (line,) = rlbus("inspect", tmp_path / name, status=1).err.splitlines()
    assert cause in line


SAVES_ITS_OWN_CONNECTOR = """
import sys, gymnasium as gym
from rlbus.connectors import Connector, MeanStdFilter, Pipeline, register_connector
class Blur(Connector):
    def __init__(self, radius):
        self.radius = radius
    def on_env_step(self, event): ...
register_connector("Blur", Blur)
pipeline = Pipeline([Blur(3), MeanStdFilter()])
pipeline.setup(gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)).start([7.0])
pipeline.save(sys.argv[1])
"""


@pytest.mark.thorough
def test_inspect_a_pipeline_whose_connector_is_not_known_here(rlbus, tmp_path):
    subprocess.run([sys.executable, "-c", SAVES_ITS_OWN_CONNECTOR, tmp_path / "p.npz"], check=True)
    out = rlbus("inspect", tmp_path / "p.npz").out
    assert "0: Blur(radius=3)" in out and "mean  7" in out and "first register Blur" in out
