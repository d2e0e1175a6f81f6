"""All that `rlbus.run` adds to the wall time of examples/ppo_cartpole.py.

Two copies of the example's run, from its set-up to its last checkpoint, take turns in one process,
an iteration each. One has a bus with no handlers. They share a seed, so they do the same training.
Imports are left out.
"""

import io
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import gymnasium as gym
import numpy as np
import ppo_cartpole as demo
from harness import Row

import rlbus
from rlbus.events import Bus, TrainResult

REPEATS = 5


@contextmanager
def bare_run():
    with Bus() as bus, bus.run("bare"):
        yield bus


def play(opened, agent, is_over):
    with opened as bus:
        envs = rlbus.wrap(gym.make_vec("CartPole-v1", demo.NUM_ENVS), bus, demo.make_pipeline())
        obs, _ = envs.reset(seed=0)
        while not is_over():
            batch, obs = demo.sample(bus, envs, agent, obs)
            bus.emit(TrainResult(result=demo.learn(bus, agent, batch)))
            yield bus


def time_runs(max_iterations=300):
    """Return the seconds of each turn, with `rlbus.run` and without. The last is the ending."""
    agents, seconds, is_over = [demo.Agent(0), demo.Agent(0)], [], False
    stops = [
        rlbus.EarlyStop("episode_return_mean", at_least=demo.TARGET),
        rlbus.StopAfter(iterations=max_iterations),
    ]
    with tempfile.TemporaryDirectory() as out, redirect_stderr(io.StringIO()):
        full = rlbus.run(out, {"seed": 0}, objects={"agent": agents[0]}, handlers=stops)
        runs = [
            play(*pair, lambda: is_over) for pair in zip((full, bare_run()), agents, strict=True)
        ]
        while True:
            spent, buses = [0.0, 0.0], [None, None]
            for side in (0, 1) if len(seconds) % 2 else (1, 0):
                began = time.perf_counter()
                buses[side] = next(runs[side], None)
                spent[side] = time.perf_counter() - began
            seconds.append(spent)
            if is_over:
                break
            is_over = buses[0].stop_requested
    np.testing.assert_array_equal(*(agent.actor.params[0] for agent in agents))
    return seconds


def totals(seconds):
    """Take seconds by repeat, turn and side. A turn's median repeat sheds a machine's stalls."""
    bare = np.median(seconds[..., 1], axis=0).sum()
    return bare + np.median(seconds[..., 0] - seconds[..., 1], axis=0).sum(), bare


def measure():
    time_runs(1)  # for the imports
    seconds = np.array([time_runs() for _ in range(REPEATS)])
    ours, theirs = totals(seconds)
    draws = np.random.default_rng(0).integers(REPEATS, size=(200, REPEATS))
    low, high = np.quantile([b / a for a, b in map(totals, seconds[draws])], (0.25, 0.75))
    work = f"The demo's PPO under rlbus.run (adds {ours / theirs - 1:.1%})"
    yield Row(work, "no handlers", ours, theirs, theirs / ours, low, high, 1 / 1.05, "s")
