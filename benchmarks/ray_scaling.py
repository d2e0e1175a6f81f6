"""Two runners against one, and the group against bare Ray actors, at 1 ms of CPU a step.

    python benchmarks/ray_scaling.py [--envs 1 8] [--pairs 15]

Each figure is the median ratio of short rounds that alternate within one run. It needs two idle
cores. The group normalises observations and feeds `Metrics`; the bare actors only fill a batch.
"""

import argparse
import statistics
import time
from contextlib import ExitStack

import gymnasium as gym
import numpy as np
from loopback import stay_on_loopback

stay_on_loopback()

import ray  # noqa: E402

from rlbus.adapters.ray import RunnerGroup  # noqa: E402
from rlbus.connectors import MeanStdFilter, Pipeline  # noqa: E402
from rlbus.events import Bus  # noqa: E402
from rlbus.handlers import Metrics  # noqa: E402

STEPS = 400  # of each runner in a round, over all its environments
NAMES = ("obs", "actions", "rewards", "next_obs", "terminated", "truncated", "first")


class Costly(gym.Env):
    """Spends 1 ms of this thread's CPU time on each step. An episode has 200."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (16,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.random(16, np.float32), {}

    def step(self, action):
        until = time.thread_time() + 0.001
        obs = self.np_random.random(16, np.float32)
        self.steps += 1
        while time.thread_time() < until:
            pass
        return obs, 1.0, False, self.steps == 200, {}


class Linear:
    def set_weights(self, weights):
        self.weights = weights

    def __call__(self, obs):
        return (obs @ self.weights).argmax(-1)


@ray.remote(num_cpus=1)
class Bare:
    """The same sampling, written directly."""

    def __init__(self, envs):
        self.env, self.policy = gym.vector.SyncVectorEnv([Costly] * envs), Linear()
        self.obs, self.first = self.env.reset(seed=0)[0], np.zeros(envs, bool)

    def sample(self, steps, weights):
        self.policy.set_weights(weights)
        rows = []
        for _ in range(steps):
            actions = self.policy(self.obs)
            obs, rewards, terminated, truncated, _ = self.env.step(actions)
            rows.append((self.obs, actions, rewards, obs, terminated, truncated, self.first))
            self.obs, self.first = obs, terminated | truncated
        return dict(zip(NAMES, map(np.array, zip(*rows, strict=True)), strict=True))


def measure(envs, pairs):
    steps, weights = STEPS // envs, np.random.default_rng(0).normal(size=(16, 2))
    actors = [Bare.remote(envs) for _ in range(2)]

    def bare(count):
        stored = ray.put(weights)
        return ray.get([actor.sample.remote(steps, stored) for actor in actors[:count]])

    def make_env():
        return gym.vector.SyncVectorEnv([Costly] * envs)

    with ExitStack() as stack:
        groups = []
        for count in (1, 2):
            bus, pipeline = stack.enter_context(Bus()), Pipeline([MeanStdFilter()])
            bus.add(Metrics())
            group = RunnerGroup(bus, make_env, Linear, pipeline, num_runners=count, seed=0)
            groups.append(stack.enter_context(group))
        cases = {
            "one": lambda: groups[0].sample(steps, weights),
            "two": lambda: groups[1].sample(steps, weights),
            "bare two": lambda: bare(2),
            "bare one": lambda: bare(1),
        }
        costs = {name: [] for name in cases}
        for turn in range(pairs + 1):
            for name in list(cases)[:: -1 if turn % 2 else 1]:
                start = time.perf_counter()
                batches = cases[name]()
                seconds = time.perf_counter() - start
                if turn:  # the first is a warm-up
                    costs[name].append(seconds / sum((~one["first"]).sum() for one in batches))
    for actor in actors:
        ray.kill(actor)

    def ratio(top, bottom):
        return statistics.median(np.divide(costs[top], costs[bottom]))

    print(
        f"| {envs} | {ratio('one', 'two'):.2f}x | {ratio('bare one', 'bare two'):.2f}x "
        f"| {ratio('bare two', 'two'):.2f}x | {1 / statistics.median(costs['two']):,.0f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--envs", type=int, nargs="+", default=[1, 8], help="on each runner")
    parser.add_argument("--pairs", type=int, default=15)
    args = parser.parse_args()
    # All five actors stay up so that rounds can alternate, and at most two work at a time.
    ray.init(address="local", num_cpus=5, include_dashboard=False)
    try:
        print(
            "| Environments a runner | Two runners against one | The same for bare actors "
            "| The group against bare actors | Steps a second, two runners |"
        )
        print("|---|---|---|---|---|")
        for envs in args.envs:
            measure(envs, args.pairs)
    finally:
        ray.shutdown()
