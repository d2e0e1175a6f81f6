"""Which learning rate is better? Train with each over three seeds, then compare and report.

python examples/sweep.py [--out runs/sweep] [--iterations 20]    # needs the extra `report`
"""

import argparse
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
from ppo_cartpole import NUM_ENVS, Agent, learn, make_pipeline, sample

from rlbus.adapters.gymnasium import wrap
from rlbus.events import Bus, TrainResult
from rlbus.handlers import Evaluate, Metrics, StopAfter, StopOnNaN, Trace

LEARNING_RATES, SEEDS = (1e-3, 5e-5), (0, 1, 2)


def make_env(count=10):
    return gym.make_vec("CartPole-v1", count)


def train(config, trace, iterations):
    agent, pipeline = Agent(config["seed"], config["learning_rate"]), make_pipeline()
    trace.unlink(missing_ok=True)  # a trace is appended to, and an earlier sweep would count too
    with Bus() as bus:
        bus.add(Trace(trace))
        bus.add(Metrics())
        bus.add(Evaluate(make_env, agent.act_greedily, pipeline, every=4))
        bus.add(StopOnNaN())
        bus.add(StopAfter(iterations=iterations))
        # Runs whose configs differ in `seed` alone are one configuration.
        envs = make_env(NUM_ENVS)
        with bus.run("ppo-cartpole", config), wrap(envs, bus, pipeline) as envs:
            obs, _ = envs.reset(seed=config["seed"])
            while not bus.stop_requested:
                batch, obs = sample(bus, envs, agent, obs)
                bus.emit(TrainResult(result=learn(bus, agent, batch)))


def rlbus(*arguments):
    print("$ rlbus", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "rlbus.cli", *arguments], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/sweep"))
    parser.add_argument("--iterations", type=int, default=20)
    args = parser.parse_args()
    for rate in LEARNING_RATES:
        for seed in SEEDS:
            print(f"training with learning rate {rate:g}, seed {seed}")
            config = {"learning_rate": rate, "seed": seed, "num_envs": NUM_ENVS}
            train(config, args.out / f"lr{rate:g}-seed{seed}.jsonl", args.iterations)
    rlbus("compare", args.out)
    rlbus("report", args.out, "-o", args.out / "report.html")
