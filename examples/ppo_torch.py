"""PPO in PyTorch on Pendulum: evaluate, keep the best, anneal, resume and export.

python examples/ppo_torch.py [--out runs/ppo_torch] [--steps 300000]

Stop it and run it again: it goes on from its last checkpoint.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rlbus import connectors as c
from rlbus import handlers as h
from rlbus.adapters.gymnasium import wrap
from rlbus.adapters.torch import to_module
from rlbus.events import Bus, PostprocessTrajectory, TrainResult
from rlbus.utils import LinearSchedule

NUM_ENVS, STEPS, EPOCHS, MINIBATCH, GAMMA, RATE = 16, 256, 10, 256, 0.95, 1e-3
SCORE = "evaluation/episode_return_mean"


def network():
    return nn.Sequential(
        nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    )


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic, self.log_std = network(), network(), nn.Parameter(torch.zeros(1))

    def policy(self, obs):
        return torch.distributions.Normal(self.actor(obs), self.log_std.exp())

    @torch.no_grad()
    def greedy(self, obs):
        return self.actor(torch.as_tensor(obs)).numpy()


def make_envs(count=NUM_ENVS):
    return gym.make_vec("Pendulum-v1", count, vectorization_mode="sync")


@torch.no_grad()
def sample(bus, envs, agent, obs):
    """Play, and return a `(STEPS, NUM_ENVS, ...)` batch with its advantages."""
    rows = []
    for _ in range(STEPS):
        action = agent.policy(torch.as_tensor(obs)).sample().numpy()
        before, (obs, reward, terminated, truncated, _) = obs, envs.step(action)
        rows.append((before, action, obs, reward, terminated, truncated, envs.first))
    names = "obs", "actions", "next_obs", "rewards", "terminated", "truncated", "first"
    batch = {
        name: np.stack(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)
    }
    for name, source in (("values", "obs"), ("next_values", "next_obs")):
        batch[name] = agent.critic(torch.as_tensor(batch[source]))[..., 0]
    bus.emit(PostprocessTrajectory(postprocessed_batch=batch))  # the pipeline adds advantages
    return batch, obs


def learn(agent, optimizer, batch):
    moved = ~batch["first"]  # a row that only begins an episode is no transition
    names = "obs", "actions", "advantages", "value_targets"
    obs, actions, advantages, targets = (torch.as_tensor(batch[name][moved]) for name in names)
    with torch.no_grad():
        before = agent.policy(obs).log_prob(actions).sum(-1)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(obs)).split(MINIBATCH):
            ratio = (agent.policy(obs[rows]).log_prob(actions[rows]).sum(-1) - before[rows]).exp()
            gain = torch.min(ratio * advantages[rows], ratio.clamp(0.8, 1.2) * advantages[rows])
            value_loss = (agent.critic(obs[rows])[:, 0] - targets[rows]).square().mean()
            optimizer.zero_grad()
            (0.5 * value_loss - gain.mean()).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
    return {"value_loss": value_loss.item(), "std": agent.log_std.exp().item()}


def main(out, steps):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # for a network this small, more threads only wait for each other
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), RATE)
    objects = {"agent": agent, "optimizer": optimizer}

    def set_rate(rate):
        optimizer.param_groups[0]["lr"] = rate

    # All of rlbus's set-up.
    scaling = [c.MeanStdFilter(), c.NormalizeReward(GAMMA), c.NormalizeActions()]
    pipeline = c.Pipeline([*scaling, c.GeneralAdvantageEstimation(GAMMA, 0.95)])
    checkpoint = h.Checkpoint(out / "checkpoints", best=SCORE, objects=objects, random_state=True)
    with Bus() as bus, wrap(make_envs(), bus, pipeline) as envs:
        bus.add(h.Metrics())
        bus.add(h.Evaluate(lambda: make_envs(10), agent.greedy, pipeline, every=2, seed=0))
        bus.add(h.ApplySchedule(LinearSchedule(steps, 0.0, initial_p=RATE), set_rate, "rate"))
        bus.add(h.StopAfter(steps=steps))
        bus.add(h.Trace(out / "trace.jsonl"))
        bus.add(h.Progress(steps))
        bus.add(checkpoint)
        checkpoint.restore()

        with bus.run("ppo-pendulum", {"seed": 0, "rate": RATE}):
            obs, _ = envs.reset(seed=bus.clock.steps)
            while not bus.stop_requested:
                batch, obs = sample(bus, envs, agent, obs)
                bus.emit(TrainResult(result=learn(agent, optimizer, batch)))


def export(out):
    """This needs nothing of the training: only the best checkpoint, and an agent to load into."""
    agent = Agent()
    checkpoint = h.Checkpoint(out / "checkpoints", objects={"agent": agent})
    if checkpoint.best is None:
        raise SystemExit("no evaluation has been due yet; train for more steps")
    pipeline = c.Pipeline.load(checkpoint.restore(checkpoint.best))
    module = to_module(pipeline, agent.actor)
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(module, (torch.zeros(2, 3),), dynamic_shapes=(rows,))
    torch.export.save(program, out / "policy.pt2")
    print(f"best evaluation: {checkpoint.best_score:.1f}, exported to {out / 'policy.pt2'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/ppo_torch"))
    parser.add_argument("--steps", type=int, default=300_000)
    arguments = parser.parse_args()
    main(arguments.out, arguments.steps)
    export(arguments.out)
