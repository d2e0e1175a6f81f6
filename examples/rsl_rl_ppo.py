"""Train rsl_rl's PPO to steer a point to its goal, in 1,024 environments of a torch simulator.

Needs the extra `rsl-rl`. It writes a trace and checkpoints to runs/rsl_rl_ppo/, and resumes from
them when it is run again.
"""

import argparse
from pathlib import Path

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from rlbus.adapters.rsl_rl import RunnerState, learn, wrap
from rlbus.connectors import MeanStdFilter, Pipeline
from rlbus.events import Bus
from rlbus.handlers import Checkpoint, EarlyStop, Evaluate, Metrics, Progress, Trace

SCORE = "evaluation/episode_return_mean"


class Reach(VecEnv):
    """A point with inertia is pushed about a plane, and must come within 0.15 of its goal.

    Arriving pays 10 and ends the episode, and each step costs a tenth of the distance that is
    left. An episode is cut after 60 steps. Standing still returns about -6.
    """

    num_actions = 2
    max_episode_length = 60
    device = "cpu"

    def __init__(self, num_envs: int, seed: int) -> None:
        self.num_envs, self.cfg = num_envs, {"seed": seed}
        self.generator = torch.Generator().manual_seed(seed)
        self.offset = self._new_offsets()
        self.velocity = torch.zeros(num_envs, 2)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)

    def get_observations(self) -> TensorDict:
        # The offset is in centimetres, which would swamp the velocity without a filter.
        groups = {
            "policy": torch.cat([100 * self.offset, self.velocity], dim=1),
            "privileged": self.episode_length_buf[:, None].float(),
        }
        return TensorDict(groups, batch_size=[self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple[TensorDict, torch.Tensor, torch.Tensor, dict]:
        self.velocity = 0.8 * self.velocity + 0.2 * actions.clamp(-1, 1)
        self.offset = self.offset - 0.1 * self.velocity
        self.episode_length_buf = self.episode_length_buf + 1
        distance = self.offset.norm(dim=1)
        arrived = distance < 0.15
        time_outs = (self.episode_length_buf >= self.max_episode_length) & ~arrived
        extras = {
            "time_outs": time_outs,
            "final_obs": self.get_observations(),
            "log": {"Reach/distance": distance},
        }
        dones = arrived | time_outs
        self.offset = torch.where(dones[:, None], self._new_offsets(), self.offset)
        self.velocity = self.velocity * ~dones[:, None]
        self.episode_length_buf = self.episode_length_buf * ~dones
        return self.get_observations(), 10.0 * arrived - 0.1 * distance, dones, extras

    def _new_offsets(self) -> torch.Tensor:
        angle, reach = torch.rand(2, self.num_envs, 1, generator=self.generator)
        angle = 2 * torch.pi * angle
        return (0.5 + reach) * torch.cat([angle.cos(), angle.sin()], dim=1)


def make_config() -> dict:
    network = {"class_name": "MLPModel", "hidden_dims": [32, 32]}
    return {
        "num_steps_per_env": 24,
        "obs_groups": {"actor": ["policy"], "critic": ["policy", "privileged"]},
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 3, "entropy_coef": 0.0},
        "actor": {**network, "distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/rsl_rl_ppo"))
    parser.add_argument("--iterations", type=int, default=40)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # for a network this small, more threads only wait for each other

    pipeline = Pipeline([MeanStdFilter()])
    with Bus() as bus, wrap(Reach(1024, seed=0), bus, pipeline) as env:
        runner = OnPolicyRunner(env, make_config())

        @torch.no_grad()
        def policy(obs: TensorDict) -> torch.Tensor:
            return runner.get_inference_policy()(obs)

        checkpoint = Checkpoint(
            arguments.out / "checkpoints", best=SCORE, objects={"runner": RunnerState(runner)}
        )
        bus.add(Metrics())
        bus.add(Evaluate(lambda: Reach(64, seed=1), policy, pipeline, episodes=64, every=2))
        bus.add(EarlyStop(SCORE, at_least=8.8))
        bus.add(checkpoint)
        bus.add(Trace(arguments.out / "trace.jsonl"))
        bus.add(Progress())
        checkpoint.restore()
        learn(runner, bus, max(arguments.iterations - bus.clock.iterations, 0))
        print(f"best evaluation: {checkpoint.best_score:.2f}, in {checkpoint.best}")


if __name__ == "__main__":
    main()
