"""Ten million steps with the stock handlers, while threads subscribe and cancel.

python benchmarks/soak.py [--steps 10000000]

Exits with 1 unless memory is flat after warm-up, and the clock, the trace and the statistics agree
with counts that are kept below the wrapper, without the bus.
"""

import argparse
import math
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import gymnasium as gym
import numpy as np

from rlbus import connectors as c
from rlbus import handlers as h
from rlbus.adapters.gymnasium import wrap
from rlbus.events import (
    Bus,
    EnvStep,
    EpisodeEnd,
    EpisodeEvent,
    Event,
    SampleStart,
    TrainResult,
    rollout,
)
from rlbus.traces import read_rollouts, read_trace
from rlbus.utils import LinearSchedule

SLOTS, ROUND, THREADS, GROUP = 64, 256, 3, 16
MAX_GROWTH_MB = 5


class Counted(gym.vector.VectorWrapper):
    """CartPole pays 1 a transition, so its rewards count the steps."""

    steps = episodes = rows = 0
    sums = np.zeros((2, 4), np.longdouble)

    def note(self, obs):
        wide = obs.astype(np.longdouble)
        self.rows += len(obs)
        self.sums = self.sums + np.array([wide.sum(0), (wide * wide).sum(0)])

    def reset(self, **options):
        result = self.env.reset(**options)
        self.note(result[0])
        return result

    def step(self, actions):
        obs, reward, terminated, truncated, _ = self.env.step(actions)
        self.note(obs)
        self.steps += int(reward.sum())
        self.episodes += int((terminated | truncated).sum())
        return obs, reward, terminated, truncated, {"paid": reward}


def add_stock_handlers(bus, pipeline, folder, steps, background):
    def policy(obs):
        return (obs[:, -2] > 0).astype(int)

    for handler in (
        h.Trace(folder / "trace.jsonl"),
        h.Heartbeat(folder),
        h.Provenance(),
        h.FromInfo("paid"),
        h.FlightRecorder(folder / "flight.jsonl"),
        h.TensorBoard(folder / "tensorboard"),
        h.Progress(steps),
        h.MultiCallback([h.Metrics, h.StopOnNaN, h.StopOnSignal]),
        h.Evaluate(lambda: gym.make_vec("CartPole-v1", 2), policy, pipeline, every=5, seed=0),
        h.ApplySchedule(LinearSchedule(steps, 0.0), lambda value: None),
        h.EarlyStop("episode_return_mean", at_least=501),
        h.StopAfter(steps=steps),
        h.Checkpoint(folder / "checkpoints", every=5, best="episode_return_mean"),
    ):
        bus.add(handler)
    count = h.Background(lambda event: background.update(["episodes"]))
    bus.subscribe(EpisodeEnd, count, source="train")


def churn(bus, seed, done, tally):
    rng = random.Random(seed)
    while not done.wait(0.002):
        cls = rng.choice([Event, EnvStep, EpisodeEvent, EpisodeEnd, TrainResult])
        with bus.subscribe(cls, lambda event: None, rng.randint(-300, 300)):
            with bus.add(h.Recorder(), source="churn"):
                bus.emit(TrainResult(source="churn"))
            time.sleep(0.001)
        tally[seed] += 1


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def talk(bus, group):
    """Play one group of rollouts, of which every other one is right."""
    for number in range(GROUP):
        with rollout(bus, task=f"task {group}", group=group) as one:
            one.messages.append("an answer")
            one.tokens, one.scores["correct"] = 10, number % 2
    bus.emit(TrainResult())


def train(bus, envs, pipeline, chat):
    """Return the resident memory after each round."""
    rng, memory = np.random.default_rng(0), []
    with bus.run("soak"), wrap(envs, bus, pipeline) as wrapped:
        wrapped.reset(seed=0)
        while not bus.stop_requested:
            bus.emit(SampleStart())
            for actions in rng.integers(0, 2, (ROUND, SLOTS)):
                wrapped.step(actions)
            bus.emit(TrainResult(result={"loss": rng.random()}))
            talk(chat, len(memory))
            memory.append(resident_mb())
    return memory


def read_back(path):
    counts = Counter()
    for number, line in enumerate(read_trace(path)):
        counts["out of order"] += line["seq"] != number
        counts[line["source"], line["event"]] += 1
        if line["source"] == "train" and line["event"] in ("episode_end", "episode_aborted"):
            counts["length"] += line["data"]["episode"]["length"]
            counts["return"] += line["data"]["episode"]["return"]
        if line["source"] == "train" and line["event"] == "episode_end":
            episode = line["data"]["episode"]
            counts["summed"] += episode["custom_data"]["paid"] == episode["length"]
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10_000_000)
    steps, began = parser.parse_args().steps, time.perf_counter()
    pipeline = c.Pipeline([c.MeanStdFilter(), c.FrameStack(4), c.NormalizeReward()])
    envs, done = Counted(gym.make_vec("CartPole-v1", SLOTS)), threading.Event()
    background, tally = Counter(), [0] * THREADS
    with tempfile.TemporaryDirectory() as folder:
        transcripts = Path(folder, "rollouts.jsonl")
        with Bus() as bus, Bus() as chat:  # rollouts would move the clock that is checked
            chat.add(h.MultiCallback([h.Metrics, h.Groups]))
            chat.add(h.Transcripts(transcripts))
            add_stock_handlers(bus, pipeline, Path(folder), steps, background)
            threads = [
                threading.Thread(target=churn, args=(bus, seed, done, tally))
                for seed in range(THREADS)
            ]
            for thread in threads:
                thread.start()
            try:
                memory = train(bus, envs, pipeline, chat)
            finally:
                alive = sum(thread.is_alive() for thread in threads)
                done.set()
                for thread in threads:
                    thread.join()
        traced = read_back(Path(folder, "trace.jsonl"))
        correct = sum(one["return"] for one in read_rollouts(transcripts))

    mean = envs.sums[0] / envs.rows
    var = (envs.sums[1] - envs.rows * mean * mean) / (envs.rows - 1)
    pairs = {
        "clock's steps": (bus.clock.steps, envs.steps),
        "clock's episodes": (bus.clock.episodes, envs.episodes),
        "clock's iterations": (bus.clock.iterations, len(memory)),
        "traced episodes": (traced["train", "episode_end"], envs.episodes),
        "traced lengths": (traced["length"], envs.steps),
        "traced returns": (traced["return"], envs.steps),
        "episodes that FromInfo summed right": (traced["summed"], envs.episodes),
        "correct rollouts": (correct, len(memory) * GROUP // 2),
        "traced results of the threads": (traced["churn", "train_result"], sum(tally)),
        "trace lines out of order": (traced["out of order"], 0),
        "episodes heard in the background": (background["episodes"], envs.episodes),
        "threads that lasted": (alive, THREADS),
        "filter's count": (pipeline[0].count, envs.rows),
        "reward scaler's count": (pipeline[2].count, envs.steps),
        **{f"filter's mean[{i}]": (pipeline[0].mean[i], float(mean[i])) for i in range(4)},
        **{f"filter's var[{i}]": (pipeline[0].var[i], float(var[i])) for i in range(4)},
    }
    verdicts = [math.isclose(*pair, rel_tol=1e-9, abs_tol=1e-12) for pair in pairs.values()]
    for (name, (found, expected)), holds in zip(pairs.items(), verdicts, strict=True):
        print(f"{'ok  ' if holds else 'FAIL'} {name}: {found:,.12g} against {expected:,.12g}")
    warm = memory[len(memory) // 5 :]
    verdicts.append(max(warm) - warm[0] < MAX_GROWTH_MB)
    print(
        f"{'ok  ' if verdicts[-1] else 'FAIL'} memory: {warm[0]:.1f} MB after the first fifth, "
        f"at most {max(warm):.1f} MB later; {time.perf_counter() - began:.0f} s in all"
    )
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
