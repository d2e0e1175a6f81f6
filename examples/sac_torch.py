"""SAC in PyTorch on Pendulum, with a replay buffer of raw transitions.

python examples/sac_torch.py [--out runs/sac_torch] [--steps 12000]

The statistics move for the whole run, and no sample is stale: `replay_batch` normalises each one
when it is drawn.
"""

import argparse
import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import MeanStdFilter, NormalizeActions, NormalizeReward, Pipeline
from rlbus.events import Bus, EpisodeStep, TrainResult
from rlbus.handlers import Evaluate, Metrics, Progress, StopAfter, Trace

BATCH, GAMMA, TAU, RATE, WARM_UP, STEPS_PER_RESULT = 256, 0.98, 0.01, 1e-3, 500, 1000


def network(inputs, outputs):
    hidden = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


class Buffer:
    """A handler that keeps each transition as the environment gave it."""

    def __init__(self, capacity):
        self.obs = np.zeros((capacity, 2, 3), np.float32)  # a window of two: before, and after
        self.actions = np.zeros((capacity, 1), np.float32)
        self.rewards, self.terminated = np.zeros((2, capacity, 1), np.float32)
        self.count, self.rng = 0, np.random.default_rng(0)

    def on_episode_step(self, event: EpisodeStep):
        row, self.count = self.count % len(self.obs), self.count + 1
        self.obs[row] = event.episode.get_observations([-2, -1])
        self.actions[row], self.rewards[row] = event.policy_action, event.raw_reward
        self.terminated[row] = event.episode.is_terminated

    def sample(self, pipeline):
        rows = self.rng.integers(min(self.count, len(self.obs)), size=BATCH)
        seen = pipeline.replay_batch(self.obs[rows], rewards=self.rewards[rows])
        columns = seen.obs[:, 0], self.actions[rows], seen.rewards, seen.obs[:, 1]
        return map(torch.as_tensor, (*columns, self.terminated[rows]))


class Agent:
    def __init__(self):
        self.actor, self.critics = network(3, 2), nn.ModuleList([network(4, 1), network(4, 1)])
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = torch.tensor(-3.0, requires_grad=True)
        self.actor_optimizer = torch.optim.Adam([*self.actor.parameters(), self.log_alpha], RATE)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), RATE)

    def explore(self, obs):
        """Return actions in [-1, 1], and their log-probabilities."""
        mean, log_std = self.actor(obs).chunk(2, dim=-1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
        draw = normal.rsample()
        return draw.tanh(), normal.log_prob(draw) - (1 - draw.tanh().square() + 1e-6).log()

    @torch.no_grad()
    def greedy(self, obs):
        return self.actor(torch.as_tensor(obs))[..., :1].tanh().numpy()

    def learn(self, obs, actions, rewards, next_obs, terminated):
        def values(critics, obs, actions):
            return torch.stack([critic(torch.cat([obs, actions], dim=-1)) for critic in critics])

        alpha = self.log_alpha.exp().detach()
        with torch.no_grad():
            later, log_prob = self.explore(next_obs)
            worth = values(self.targets, next_obs, later).amin(0) - alpha * log_prob
            target = rewards + GAMMA * (1 - terminated) * worth
        critic_loss = (values(self.critics, obs, actions) - target).square().mean()
        descend(self.critic_optimizer, critic_loss)

        chosen, log_prob = self.explore(obs)
        actor_loss = (alpha * log_prob - values(self.critics, obs, chosen).amin(0)).mean()
        descend(self.actor_optimizer, actor_loss - self.log_alpha * (log_prob.detach() - 1).mean())
        for slow, fast in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            slow.lerp_(fast.detach(), TAU)
        return {"critic_loss": critic_loss.item(), "alpha": alpha.item()}


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main(out, steps):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # for a network this small, more threads only wait for each other
    agent, buffer, figures = Agent(), Buffer(steps), {}
    pipeline = Pipeline([MeanStdFilter(), NormalizeReward(GAMMA), NormalizeActions()])
    evaluate = Evaluate(lambda: gym.make_vec("Pendulum-v1", 10), agent.greedy, pipeline, seed=0)

    with Bus() as bus, wrap(gym.make("Pendulum-v1"), bus, pipeline) as env:
        bus.add(buffer, source="train")
        for handler in (Metrics(10), evaluate, StopAfter(steps=steps), Progress(steps)):
            bus.add(handler)
        bus.add(Trace(out / "trace.jsonl"))

        with bus.run("sac-pendulum", {"seed": 0, "rate": RATE}):
            obs, _ = env.reset(seed=0)
            while not bus.stop_requested:
                with torch.no_grad():
                    action = agent.explore(torch.as_tensor(obs))[0].numpy()
                obs, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    obs, _ = env.reset()
                if buffer.count >= WARM_UP:
                    figures = agent.learn(*buffer.sample(pipeline))
                if bus.clock.steps % STEPS_PER_RESULT == 0 or bus.stop_requested:
                    result = bus.emit(TrainResult(result=dict(figures))).result
    print(f"last evaluation: {result['evaluation/episode_return_mean']:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/sac_torch"))
    parser.add_argument("--steps", type=int, default=12_000)
    arguments = parser.parse_args()
    main(arguments.out, arguments.steps)
