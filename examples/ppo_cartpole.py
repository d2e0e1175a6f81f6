"""PPO in NumPy alone learns CartPole on the bus, then plays with the pipeline that it saved.

python examples/ppo_cartpole.py [--seed 0] [--out runs/ppo_cartpole] [--max-iterations 300]

Kill it and run it again, and it resumes.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import numpy as np

import rlbus
from rlbus.connectors import GeneralAdvantageEstimation, MeanStdFilter, Pipeline
from rlbus.events import (
    LearnEnd,
    LearnOnBatch,
    PostprocessTrajectory,
    SampleEnd,
    SampleStart,
    TrainResult,
)

NUM_ENVS, STEPS = 16, 128  # one sampling round
EPOCHS, MINIBATCH = 8, 256
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2
VALUE_SCALE = 20.0  # returns reach 100, and the network starts near 0
TARGET = 475


class Network:
    """Two tanh layers, trained with Adam."""

    def __init__(self, sizes, rng, last_gain):
        self.params = []
        for index, (inputs, outputs) in enumerate(pairwise(sizes)):
            gain = last_gain if index == len(sizes) - 2 else 1.0
            weights = rng.normal(0, gain / np.sqrt(inputs), (inputs, outputs))
            self.params += [weights, np.zeros(outputs)]
        self.means = [np.zeros_like(param) for param in self.params]
        self.squares = [np.zeros_like(param) for param in self.params]
        self.updates = 0

    def state_dict(self):
        return {name: getattr(self, name) for name in ("params", "means", "squares", "updates")}

    def load_state_dict(self, state):
        vars(self).update(state)

    def __call__(self, x):
        self.inputs = [x]
        for weights, biases in zip(self.params[:-2:2], self.params[1:-2:2], strict=True):
            self.inputs.append(np.tanh(self.inputs[-1] @ weights + biases))
        return self.inputs[-1] @ self.params[-2] + self.params[-1]

    def descend(self, gradient, rate):
        """Take one step, given the loss's gradient for the output of the last call."""
        gradients = []
        for x, weights in zip(self.inputs[::-1], self.params[-2::-2], strict=True):
            gradients[:0] = [x.T @ gradient, gradient.sum(0)]
            gradient = gradient @ weights.T * (1 - x * x)
        self.updates += 1
        rate *= np.sqrt(1 - 0.999**self.updates) / (1 - 0.9**self.updates)
        for param, mean, square, new in zip(
            self.params, self.means, self.squares, gradients, strict=True
        ):
            mean += 0.1 * (new - mean)
            square += 0.001 * (new * new - square)
            param -= rate * mean / (np.sqrt(square) + 1e-6)


class Agent:
    """A policy over two actions, and a value function."""

    def __init__(self, seed=0, learning_rate=1e-3):
        self.rng = np.random.default_rng(seed)
        self.learning_rate = learning_rate
        self.actor = Network([4, 64, 64, 2], self.rng, last_gain=0.01)
        self.critic = Network([4, 64, 64, 1], self.rng, last_gain=1.0)

    def state_dict(self):
        networks = {"actor": self.actor.state_dict(), "critic": self.critic.state_dict()}
        return {**networks, "rng": self.rng.bit_generator.state}

    def load_state_dict(self, state):
        self.actor.load_state_dict(state["actor"])
        self.critic.load_state_dict(state["critic"])
        self.rng.bit_generator.state = state["rng"]

    def probabilities(self, obs):
        logits = self.actor(obs)
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)

    def act(self, obs):
        return (self.rng.random(len(obs)) < self.probabilities(obs)[:, 1]).astype(np.int64)

    def act_greedily(self, obs):
        return self.actor(obs).argmax(-1)

    def value(self, obs):
        return self.critic(obs)[..., 0] * VALUE_SCALE

    def update(self, batch):
        """Run PPO's epochs over a flat batch, and return the mean losses."""
        size = len(batch["obs"])
        before = self.probabilities(batch["obs"])[np.arange(size), batch["actions"]]
        losses = []
        for _ in range(EPOCHS):
            for rows in np.array_split(self.rng.permutation(size), max(size // MINIBATCH, 1)):
                obs, advantages = batch["obs"][rows], batch["advantages"][rows]
                chosen = np.eye(2)[batch["actions"][rows]]
                probabilities = self.probabilities(obs)
                ratio = (probabilities * chosen).sum(-1) / before[rows]
                gain, capped = ratio * advantages, np.clip(ratio, 1 - CLIP, 1 + CLIP) * advantages
                pull = np.where(gain <= capped, gain, 0)[:, None]  # no gradient past the clip
                self.actor.descend(pull * (probabilities - chosen) / len(rows), self.learning_rate)
                error = (self.value(obs) - batch["value_targets"][rows]) / VALUE_SCALE
                self.critic.descend(error[:, None] / len(rows), self.learning_rate)
                losses.append((-np.minimum(gain, capped).mean(), (error * error).mean()))
        policy_loss, value_loss = np.mean(losses, axis=0)
        return {"policy_loss": float(policy_loss), "value_loss": float(value_loss)}


def make_pipeline():
    return Pipeline([MeanStdFilter(), GeneralAdvantageEstimation(GAMMA, LAMBDA)])


def sample(bus, envs, agent, obs):
    """Play one round. Return a time-major batch, and the observations to go on from."""
    bus.emit(SampleStart())
    steps = []
    for _ in range(STEPS):
        actions = agent.act(obs)
        next_obs, rewards, terminated, truncated, _ = envs.step(actions)
        # A slot that ended spends its next step on the reset, which `first` marks.
        steps.append((obs, actions, rewards, next_obs, terminated, truncated, envs.first))
        obs = next_obs
    names = ("obs", "actions", "rewards", "next_obs", "terminated", "truncated", "first")
    batch = dict(zip(names, map(np.stack, zip(*steps, strict=True)), strict=True))
    bus.emit(SampleEnd())
    return batch, obs


def learn(bus, agent, batch):
    """Update the agent from a time-major batch, and return the losses."""
    batch["values"] = agent.value(batch["obs"])
    batch["next_values"] = agent.value(batch["next_obs"])
    bus.emit(PostprocessTrajectory(postprocessed_batch=batch))  # the pipeline adds advantages
    transitions = {name: column[~batch["first"]] for name, column in batch.items()}
    bus.emit(LearnOnBatch(train_batch=transitions))
    losses = agent.update(transitions)
    bus.emit(LearnEnd(metrics=losses))
    return losses


def train(seed, out, max_iterations):
    """Train until CartPole is solved. If `out` holds this run already, go on from there."""
    agent, pipeline = Agent(seed), make_pipeline()
    config = {"seed": seed, "num_envs": NUM_ENVS, "learning_rate": agent.learning_rate}
    stops = [
        rlbus.EarlyStop("episode_return_mean", at_least=TARGET),
        rlbus.StopAfter(iterations=max_iterations),
    ]
    with rlbus.run(out, config, objects={"agent": agent}, handlers=stops) as bus:

        @bus.on(TrainResult, every=5)
        def report(event):
            mean = event.result["episode_return_mean"]
            print(f"step {bus.clock.steps:>7}  mean return {mean:6.1f}")

        envs = rlbus.wrap(gym.make_vec("CartPole-v1", NUM_ENVS), bus, pipeline)
        obs, _ = envs.reset(seed=seed)
        while not bus.stop_requested:
            batch, obs = sample(bus, envs, agent, obs)
            bus.emit(TrainResult(result=learn(bus, agent, batch)))
    pipeline.save(out / "pipeline.npz")
    return agent


def play(agent, path, episodes=10):
    """Play with no bus: the saved pipeline loads frozen, and takes bare observations."""
    pipeline, returns = Pipeline.load(path), []
    with gym.make("CartPole-v1") as env:
        for seed in range(episodes):
            obs, total, done = pipeline.start(env.reset(seed=seed)[0]), 0.0, False
            while not done:
                action = pipeline.act(agent.act_greedily(obs))
                raw, reward, terminated, truncated, _ = env.step(action)
                obs, total, done = pipeline.observe(raw), total + reward, terminated or truncated
            returns.append(total)
    return returns


def main(train, out):
    parser = argparse.ArgumentParser(description="Train PPO on CartPole, then play ten episodes.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path(out))
    parser.add_argument("--max-iterations", type=int, default=300)
    args = parser.parse_args()
    agent = train(args.seed, args.out, args.max_iterations)
    print("returns with the saved pipeline:", play(agent, args.out / "pipeline.npz"))
    print("the trace is", args.out / "trace.jsonl")


if __name__ == "__main__":
    main(train, "runs/ppo_cartpole")
