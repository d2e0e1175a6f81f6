"""The driver's time for a round of 10, 100 and 1,000 runners, in its real merge and relay code.

    python benchmarks/ray_driver.py [--repeats 7]

One real runner is played in this process. Its replies are pickled, and loaded once for each
simulated runner, so the time covers unpickling, copying the batches, merging the statistics and
emitting the events. It leaves out Ray's own calls and the network, and starts no Ray.
"""

import argparse
import itertools
import pickle
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from loopback import stay_on_loopback

stay_on_loopback()

from rlbus.adapters.ray.inbox import Inbox  # noqa: E402
from rlbus.adapters.ray.messages import Order, Reply, heard_by, pack  # noqa: E402
from rlbus.adapters.ray.outbox import STEP_EVENTS  # noqa: E402
from rlbus.adapters.ray.runner import Recipe, RunnerActor  # noqa: E402
from rlbus.connectors import MeanStdFilter, Pipeline  # noqa: E402
from rlbus.events import Bus  # noqa: E402
from rlbus.handlers import Metrics, Trace  # noqa: E402

COUNTS = (10, 100, 1000)
ENVS, STEPS, EPISODE, FEATURES = 8, 125, 200, 64
ROUND_SECONDS = ENVS * STEPS * 0.001  # what a runner takes at 1 ms a step
SHARE = 0.1  # of a round, that the driver may add


class Noise(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (FEATURES,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(FEATURES, np.float32), {}

    def step(self, action):
        obs = self.np_random.random(FEATURES, np.float32)
        return obs, 1.0, self.np_random.random() < 1 / EPISODE, False, {}


def make_bus(make_trace):
    bus = Bus()
    bus.add(Metrics())
    if make_trace is not None:
        bus.add(make_trace())
    return bus


def record_replies(make_trace, rounds):
    pipeline, worker = Pipeline([MeanStdFilter()]), RunnerActor()
    parts = {
        "make_env": lambda: gym.vector.SyncVectorEnv([Noise] * ENVS),
        "make_policy": lambda: lambda obs: np.zeros(ENVS, int),
        "make_handlers": list,
        "pipeline": pipeline,
    }
    with make_bus(make_trace) as bus:
        order = Order(pipeline.get_statistics(), [True], heard_by(bus, STEP_EVENTS))
    recipe = Recipe({name: pack(part, name) for name, part in parts.items()}, 0, 1)
    worker.start(recipe, 0, 0, order, None, ())
    replies = [worker.sample(order, None, STEPS) for _ in range(rounds)]
    assert all(isinstance(reply, Reply) for reply in replies), replies
    return replies


def measure(name, make_trace, repeats):
    replies = record_replies(make_trace, repeats + 1)
    drivers, seconds = {}, {count: [] for count in COUNTS}
    for count in COUNTS:
        bus, pipeline = make_bus(make_trace), Pipeline([MeanStdFilter()])
        drivers[count] = bus, pipeline, Inbox(bus, pipeline, [ENVS] * count, 1)
    for reply in replies:
        # As in Ray, arrays are views of buffers beside the pickle.
        buffers = []
        packed = pickle.dumps(reply, 5, buffer_callback=buffers.append)
        for count, (_, _, inbox) in drivers.items():
            start = time.process_time()
            inbox.deliver({index: pickle.loads(packed, buffers=buffers) for index in range(count)})
            seconds[count].append(time.process_time() - start)
            inbox.held.raise_first()
    steps = sum(int((~reply.batch["first"]).sum()) for reply in replies)
    for count, (bus, pipeline, _) in drivers.items():
        assert bus.clock.steps == count * steps
        assert pipeline[0].count == count * ENVS * (STEPS * len(replies) + 1)
        bus.close()
    times = {count: np.array(values[1:]) for count, values in seconds.items()}  # less a warm-up
    few, many = COUNTS[0], COUNTS[-1]
    growth = statistics.median(times[few] / few / (times[many] / many))
    each = statistics.median(times[many]) / many
    cells = " | ".join(f"{statistics.median(times[count]) * 1e3:,.1f} ms" for count in COUNTS)
    print(f"| {name} | {cells} | {growth:.2f}x | {SHARE * ROUND_SECONDS / each:,.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    print(
        "| On the driver | 10 runners | 100 | 1,000 | Speed a runner, 1,000 against 10 "
        f"| Runners that add {SHARE:.0%} to a {ROUND_SECONDS:g} s round |"
    )
    print("|---|---|---|---|---|---|")
    measure("`Metrics`", None, args.repeats)
    with tempfile.TemporaryDirectory() as folder:
        paths = (Path(folder, f"{number}.jsonl") for number in itertools.count())

        def make_trace(episodes):
            return Trace(next(paths), episodes=episodes)

        for name, episodes in (
            ("a batched `Trace`", "batched"),
            ("a `Trace` of each episode", "each"),
        ):
            measure(f"`Metrics` and {name}", partial(make_trace, episodes), args.repeats)
