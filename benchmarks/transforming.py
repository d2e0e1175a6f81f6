"""Normalising and stacking observations, and computing advantages."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from harness import alternate, rows
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from rlbus.connectors import FrameStack, GeneralAdvantageEstimation, MeanStdFilter, Pipeline
from rlbus.events import Bus, EnvStep, PostprocessTrajectory

ACTIONS = Discrete(2)
SMALL, WIDE = Box(-np.inf, np.inf, (17,)), Box(-np.inf, np.inf, (64,))
# The work, its slots and space, and whether it is normalised. Then the targets: against
# Stable-Baselines3, against RLlib, and against Stable-Baselines3 with the generic kernels.
CASES = [
    ("Normalise and stack 4, 1 x 17 floats", 1, SMALL, True, 10, 2.5, 1.5),
    ("Normalise and stack 4, 16 x 17 floats", 16, SMALL, True, 10, 2.5, 1.5),
    ("Normalise and stack 4, 256 x 17 floats", 256, SMALL, True, 10, 2.5, 1.5),
    ("Normalise and stack 4, 4096 x 64 floats", 4096, WIDE, True, 5, 1, None),
    ("Stack 4, 16 x 84x84 bytes", 16, Box(0, 255, (84, 84, 1), np.uint8), False, 14, 4, None),
]


class Recorded(VecEnv):
    """Hands out prepared batches at no cost, so that only the wrappers are timed."""

    render_mode = None

    def __init__(self, batches, space):
        self.batches, slots = itertools.cycle(batches), len(batches[0])
        self.rest = np.zeros(slots, np.float32), np.zeros(slots, bool), [{} for _ in range(slots)]
        super().__init__(slots, space, ACTIONS)

    def reset(self):
        return next(self.batches)

    def step_wait(self):
        return next(self.batches), *self.rest

    def get_attr(self, name, indices=None):
        return [getattr(self, name)] * self.num_envs

    step_async = close = set_attr = env_method = env_is_wrapped = lambda *args: None


def with_rlbus(batches, space, normalise):
    bus, supply, slots = Bus(), itertools.cycle(batches), len(batches[0])
    bus.add(Pipeline([MeanStdFilter()] * normalise + [FrameStack(4)]).setup(space, ACTIONS))
    bus.emit(EnvStep.start(next(supply)))
    reward, no = np.zeros(slots, np.float32), np.zeros(slots, bool)
    return lambda: (
        bus.emit(EnvStep(obs=next(supply), reward=reward, terminated=no, truncated=no)).obs
    )


def with_sb3(batches, space, normalise):
    env = Recorded(batches, space)
    env = VecNormalize(env, norm_reward=False) if normalise else env
    env = VecFrameStack(env, 4)
    env.reset()
    return lambda: env.step_wait()[0]


def with_rllib(batches, space, normalise):
    """RLlib's connectors read episodes, so each call is given a step of each, written in place."""
    # Imported here, since the process that times the generic kernels does not need Ray.
    from ray.rllib.connectors import env_to_module
    from ray.rllib.connectors.common import BatchIndividualItems
    from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    shape = space.shape if len(space.shape) == 3 else (1, *space.shape, 1)  # it stacks only these
    space = Box(space.low.reshape(shape), space.high.reshape(shape), dtype=space.dtype)
    supply = itertools.cycle([list(batch.reshape(-1, *shape)) for batch in batches])
    members = [env_to_module.MeanStdFilter()] * normalise
    members += [FrameStackingEnvToModule(num_frames=4), BatchIndividualItems()]
    pipeline = env_to_module.EnvToModulePipeline(space, ACTIONS, connectors=members)
    episodes = [
        SingleAgentEpisode(
            observations=[np.zeros_like(obs)] * 4,
            actions=[0] * 3,
            rewards=[0.0] * 3,
            observation_space=space,
            len_lookback_buffer=0,
        )
        for obs in batches[0].reshape(-1, *shape)
    ]
    frames = [episode.observations.data for episode in episodes]

    def step():
        for kept, obs in zip(frames, next(supply), strict=True):
            del kept[0]
            kept.append(obs)
        return pipeline(rl_module=None, batch={}, episodes=episodes, explore=True)["obs"]

    step()
    return step


PEERS = {"Stable-Baselines3": with_sb3, "RLlib": with_rllib}


def compare(slots, space, normalise, peers=tuple(PEERS)):
    rng, shape = np.random.default_rng(0), (16, slots, *space.shape)
    data = rng.normal(3, 2, shape) if normalise else rng.integers(0, 256, shape)
    batches = list(data.astype(space.dtype))
    makers = {"rlbus": with_rlbus} | {name: PEERS[name] for name in peers}
    sides = {name: make(batches, space, normalise) for name, make in makers.items()}
    # Their running statistics differ in the first samples (ddof, row order), and then converge.
    for _ in range(max(4000 // slots, 5) if normalise else 5):
        outputs = {name: step() for name, step in sides.items()}
    ours = outputs.pop("rlbus")
    for name, theirs in outputs.items():
        if name == "RLlib" and normalise:
            theirs = theirs.transpose(0, 3, 1, 2).reshape(ours.shape)
        np.testing.assert_allclose(theirs, ours, atol=0.1 if normalise else 0)
    return alternate({**sides, "floor: one copy of the output": ours.copy}, rounds=21)


def observations(peers=tuple(PEERS)):
    """Return the samples of each case, in the order of `CASES`."""
    return [compare(slots, space, normalise, peers) for _, slots, space, normalise, *_ in CASES]


def with_generic_kernels():
    """The form is chosen on import, so this takes a process of its own, with its own peer."""
    environment = {**os.environ, "RLBUS_KERNELS": "generic"}
    return json.loads(subprocess.check_output([sys.executable, __file__], env=environment))


def trajectory(steps, slots):
    rng = np.random.default_rng(0)
    rewards, values = rng.normal(size=(2, steps + 1, slots)).astype(np.float32)
    ends, no = rng.random((steps, slots)) < 0.02, np.zeros((steps, slots), bool)
    batch = {"rewards": rewards[:-1], "values": values[:-1], "next_values": values[1:]}
    return batch | {"terminated": ends, "truncated": no, "first": no}


def advantages(steps=128, slots=256):
    batch = trajectory(steps, slots)
    pipeline = Pipeline([GeneralAdvantageEstimation(0.99, 0.95, standardize=False)])
    buffer = RolloutBuffer(steps, Box(0, 1), ACTIONS, "cpu", 0.95, 0.99, slots)
    buffer.rewards[:], buffer.values[:] = batch["rewards"], batch["values"]
    buffer.episode_starts[1:] = batch["terminated"][:-1]
    last = torch.as_tensor(batch["next_values"][-1]), batch["terminated"][-1]
    sides = {
        "rlbus": lambda: pipeline(PostprocessTrajectory(postprocessed_batch=batch)),
        "Stable-Baselines3": lambda: buffer.compute_returns_and_advantage(*last),
    }
    for side in sides.values():
        side()
    np.testing.assert_allclose(batch["advantages"], buffer.advantages, atol=1e-4)
    np.testing.assert_allclose(batch["value_targets"], buffer.returns, atol=1e-4)
    return alternate(sides)


def measure():
    for (work, *_, sb3, rllib, _), samples in zip(CASES, observations(), strict=True):
        yield from rows(work, samples, {"Stable-Baselines3": sb3, "RLlib": rllib})
    for (work, *_, sb3), samples in zip(CASES, with_generic_kernels(), strict=True):
        yield from rows(f"{work}, generic kernels", samples, {"Stable-Baselines3": sb3})
    yield from rows("Advantages, 128 steps x 256 slots", advantages(), {"Stable-Baselines3": 2})


if __name__ == "__main__":
    print(json.dumps(observations(["Stable-Baselines3"])))
