"""A scripted rsl_rl environment, and small runners."""

import torch
from rsl_rl import runners
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

STEPS = 6
IS_VERSION_5 = not hasattr(runners, "OffPolicyRunner")


class Stairs(VecEnv):
    """In slot s, step t gives the observation 10 s + t and the reward t, for s + 2 steps.

    Odd slots end by a time-out. As in legged_gym, the flags of `time_outs` stay until the next
    episode ends, and one tensor of rewards is used again.
    """

    num_actions, max_episode_length, device = 1, 5, "cpu"

    def __init__(self, num_envs=4, final_groups=("policy", "critic")):
        self.num_envs, self.cfg, self.final_groups = num_envs, {}, final_groups
        self.slots = torch.arange(num_envs)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)
        self.rewards, self.extras, self.actions = torch.zeros(num_envs), {}, []
        self.closed = False

    def get_observations(self):
        value = (10.0 * self.slots + self.episode_length_buf)[:, None]
        return TensorDict({"policy": value, "critic": torch.cat([value, -value], 1)}, self.num_envs)

    def step(self, actions):
        self.actions.append(actions.clone())
        t = self.episode_length_buf = self.episode_length_buf + 1
        dones = t >= self.slots + 2
        self.rewards[:] = t
        if dones.any():
            self.extras["time_outs"] = dones & (self.slots % 2 == 1)
        if self.final_groups:
            self.extras["final_obs"] = self.get_observations().select(*self.final_groups)
        self.extras.update(t=t, log={"/speed/mean": t.float(), "steps": len(self.actions)})
        self.episode_length_buf = t * ~dones
        return self.get_observations(), self.rewards, dones.long(), self.extras

    def close(self):
        self.closed = True


class Toll(VecEnv):
    """Each step costs 1 for 10 steps. The observations lie about 3, with a deviation of 2."""

    num_envs, num_actions, max_episode_length, device = 16, 1, 10, "cpu"

    def __init__(self):
        self.cfg, self.episode_length_buf = {}, torch.zeros(16, dtype=torch.long)

    def get_observations(self):
        groups = {"policy": (16, 2), "critic": (16, 1)}
        return TensorDict({key: 3 + 2 * torch.randn(shape) for key, shape in groups.items()}, 16)

    def step(self, actions):
        self.episode_length_buf = (self.episode_length_buf + 1) % 10
        dones = self.episode_length_buf == 0
        extras = {"time_outs": dones, "terms": {"toll": torch.full((16,), 0.5), "note": "text"}}
        return self.get_observations(), -torch.ones(16), dones, extras


def ppo(env, log_dir=None, actor="MLPModel", runner=OnPolicyRunner, **config):
    network = {"class_name": "MLPModel", "hidden_dims": [4]}
    gaussian = {"class_name": "GaussianDistribution"}
    memory = {"rnn_hidden_dim": 4} if actor == "RNNModel" else {}
    config = {
        "num_steps_per_env": STEPS,
        "save_interval": 100,
        "obs_groups": {"actor": ["policy"], "critic": ["critic"]},
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 2, "num_mini_batches": 2},
        "actor": {**network, **memory, "class_name": actor, "distribution_cfg": gaussian},
        "critic": dict(network),
        **config,
    }
    return runner(env, config, log_dir and str(log_dir))


def sac(env):
    sizes = {"replay_buffer_capacity": 400, "num_warmup_transitions": 16, "batch_size": 8}
    squashed = {"class_name": "SquashedGaussianDistribution"}
    config = {
        "num_steps_per_env": STEPS,
        "obs_groups": {"actor": ["policy"], "critic": ["critic"]},
        "algorithm": {"class_name": "SAC", **sizes},
        "actor": {"class_name": "MLPModel", "hidden_dims": [4], "distribution_cfg": squashed},
        "critic": {"class_name": "QMLPModel", "hidden_dims": [4]},
    }
    return runners.OffPolicyRunner(env, config)
