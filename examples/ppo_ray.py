"""The PPO of ppo_cartpole.py, with its sampling moved to two Ray runners.

python examples/ppo_ray.py [--seed 0] [--out runs/ppo_ray] [--max-iterations 300]
"""

from collections import deque

import gymnasium as gym
import numpy as np
from ppo_cartpole import NUM_ENVS, STEPS, TARGET, Agent, learn, main, make_pipeline

from rlbus.adapters.ray import RunnerGroup
from rlbus.events import Bus, EpisodeEnd, TrainResult
from rlbus.handlers import Trace

NUM_RUNNERS = 2


class Policy:
    """A runner's copy of the agent, with random numbers of its own."""

    def __init__(self, runner):
        self.agent = Agent(runner.seed)

    def set_weights(self, params):
        self.agent.actor.params = params

    def __call__(self, obs):
        return self.agent.act(obs)


def make_env():
    return gym.make_vec("CartPole-v1", NUM_ENVS // NUM_RUNNERS)


def add_handlers(bus, out):
    """Trace the run, report it, and stop it once CartPole is solved."""
    returns = deque(maxlen=100)
    bus.add(Trace(out / "trace.jsonl"))

    @bus.on(EpisodeEnd)
    def stop_when_solved(event):
        returns.append(event.episode.get_return())
        if len(returns) == 100 and np.mean(returns) >= TARGET:
            bus.request_stop(f"mean return {np.mean(returns):.1f} over 100 episodes")

    @bus.on(TrainResult, priority=10)
    def add_mean_return(event):
        event.result["mean_return"] = float(np.mean(returns))

    @bus.on(TrainResult, every=5)
    def report(event):
        print(f"step {bus.clock.steps:>7}  mean return {event.result['mean_return']:6.1f}")


def train(seed, out, max_iterations):
    agent, pipeline = Agent(seed), make_pipeline()
    with Bus() as bus:
        add_handlers(bus, out)
        config = {"seed": seed, "num_envs": NUM_ENVS, "num_runners": NUM_RUNNERS}
        with (
            bus.run("ppo-ray", config),
            RunnerGroup(
                bus, make_env, Policy, pipeline, num_runners=NUM_RUNNERS, seed=seed
            ) as group,
        ):
            while not bus.stop_requested and bus.clock.iterations < max_iterations:
                parts = group.sample(STEPS, weights=agent.actor.params)
                batch = {key: np.concatenate([p[key] for p in parts], axis=1) for key in parts[0]}
                bus.emit(TrainResult(result=learn(bus, agent, batch)))
        print(f"stopped at step {bus.clock.steps}: {bus.stop_reason or 'out of iterations'}")
    pipeline.save(out / "pipeline.npz")
    return agent


if __name__ == "__main__":
    main(train, "runs/ppo_ray")
