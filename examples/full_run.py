"""A whole job: train, evaluate, keep the best, anneal, stop at a target, and survive a kill.

python examples/full_run.py [--out runs/full_run]    # kill it, and run it again
"""

import argparse
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
from ppo_cartpole import NUM_ENVS, Agent, learn, make_pipeline, sample

from rlbus.adapters.gymnasium import wrap
from rlbus.events import Bus, EpisodeEnd, TrainResult
from rlbus.handlers import (
    ApplySchedule,
    Checkpoint,
    EarlyStop,
    Evaluate,
    Metrics,
    Progress,
    StopAfter,
    StopOnNaN,
    StopOnSignal,
    Trace,
)
from rlbus.utils import LinearSchedule

SCORE = "evaluation/episode_return_mean"


class ReportOffset(gym.vector.VectorWrapper):
    """CartPole's info is empty, so put something there: how far the cart is from the centre."""

    def step(self, actions):
        obs, reward, terminated, truncated, info = self.env.step(actions)
        return obs, reward, terminated, truncated, {**info, "offset": np.abs(obs[:, 0])}


def make_env(count=10):
    return ReportOffset(gym.make_vec("CartPole-v1", count))


def note_offset(event):
    event.episode.custom_data["final_offset"] = event.episode.get_infos(-1)["offset"]


class Job:
    """What the bus cannot know: the agent and, for an exact resume, the environment."""

    def __init__(self, seed):
        self.agent, self.env, self.obs = Agent(seed), make_env(NUM_ENVS), None
        self.networks = (self.agent.actor, self.agent.critic)
        self.arrays = [a for net in self.networks for a in net.params + net.means + net.squares]

    def set_rate(self, rate):
        self.agent.learning_rate = rate

    def save(self, folder):
        env = self.env.unwrapped
        np.savez(
            folder / "job.npz",
            weights=np.concatenate([array.ravel() for array in self.arrays]),
            updates=[net.updates for net in self.networks],
            obs=self.obs,
            **{name: getattr(env, name) for name in ("state", "steps", "prev_done")},
        )
        states = [rng.bit_generator.state for rng in (self.agent.rng, env.np_random)]
        (folder / "random.json").write_text(json.dumps(states))

    def load(self, folder):
        env = self.env.unwrapped
        with np.load(folder / "job.npz") as saved:
            parts = np.split(saved["weights"], np.cumsum([array.size for array in self.arrays]))
            for array, part in zip(self.arrays, parts[:-1], strict=True):
                array[...] = part.reshape(array.shape)
            self.agent.actor.updates, self.agent.critic.updates = saved["updates"].tolist()
            self.obs = saved["obs"]
            env.state, env.steps, env.prev_done = saved["state"], saved["steps"], saved["prev_done"]
        states = json.loads((folder / "random.json").read_text())
        self.agent.rng.bit_generator.state, env.np_random.bit_generator.state = states


def set_up(bus, job, args):
    """All of the job's set-up. The `bus` lines may come in any order."""
    pipeline, options = make_pipeline(), {"keep": args.keep, "save": job.save, "load": job.load}
    checkpoint = Checkpoint(args.out / "checkpoints", every=args.every, best=SCORE, **options)
    bus.add(checkpoint)
    bus.add(Trace(args.out / "trace.jsonl"))
    bus.add(Metrics())
    bus.subscribe(EpisodeEnd, note_offset)
    bus.add(Evaluate(make_env, job.agent.act_greedily, pipeline, every=args.every, seed=1))
    bus.add(ApplySchedule(LinearSchedule(args.steps, 0.0, initial_p=1e-3), job.set_rate, "rate"))
    bus.add(EarlyStop("episode_return_mean", at_least=args.target))
    bus.add(EarlyStop(SCORE, patience=args.patience))
    bus.add(StopAfter(steps=args.steps))
    bus.add(StopOnNaN())
    bus.add(StopOnSignal())
    bus.add(Progress(args.steps))
    return pipeline, checkpoint


def main(args):
    job = Job(args.seed)
    with Bus() as bus:
        pipeline, checkpoint = set_up(bus, job, args)
        with bus.run("full-run", {"seed": args.seed}), wrap(job.env, bus, pipeline) as envs:
            if checkpoint.restore(slots=True):
                print(f"resumed at step {bus.clock.steps}")
            else:
                job.obs, _ = envs.reset(seed=args.seed)
            while not bus.stop_requested:
                batch, job.obs = sample(bus, envs, job.agent, job.obs)
                bus.emit(TrainResult(result=learn(bus, job.agent, batch)))
    print(f"best evaluation: {checkpoint.best_score}, in {checkpoint.best}")
    print("the trace is", args.out / "trace.jsonl")


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/full_run"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=200_000, help="the most to train for")
    parser.add_argument("--target", type=float, default=475, help="the mean return to stop at")
    parser.add_argument("--patience", type=int, default=12, help="in evaluations")
    parser.add_argument("--every", type=int, default=5, help="iterations between evaluations")
    parser.add_argument("--keep", type=int, default=3, help="checkpoints, besides the best")
    return parser.parse_args(argv)


if __name__ == "__main__":
    main(parse())
