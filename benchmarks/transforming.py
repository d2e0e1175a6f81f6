"""Normalising and stacking observations, and computing advantages."""

import itertools

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from harness import alternate, rows
from ray.rllib.connectors import env_to_module
from ray.rllib.connectors.common import BatchIndividualItems
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from rlbus.connectors import FrameStack, GeneralAdvantageEstimation, MeanStdFilter, Pipeline
from rlbus.events import Bus, EnvStep, PostprocessTrajectory

ACTIONS = Discrete(2)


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


def compare(slots, space, normalise):
    rng, shape = np.random.default_rng(0), (16, slots, *space.shape)
    data = rng.normal(3, 2, shape) if normalise else rng.integers(0, 256, shape)
    batches = list(data.astype(space.dtype))
    makers = {"rlbus": with_rlbus, "Stable-Baselines3": with_sb3, "RLlib": with_rllib}
    sides = {name: make(batches, space, normalise) for name, make in makers.items()}
    # Their running statistics differ in the first samples (ddof, row order), and then converge.
    for _ in range(max(4000 // slots, 5) if normalise else 5):
        ours, sb3, rllib = (step() for step in sides.values())
    if normalise:
        rllib = rllib.transpose(0, 3, 1, 2).reshape(ours.shape)
    for theirs in (sb3, rllib):
        np.testing.assert_allclose(theirs, ours, atol=0.1 if normalise else 0)
    return alternate({**sides, "floor: one copy of the output": ours.copy}, rounds=21)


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
    for slots, size, sb3, rllib in (
        (1, 17, 3.5, 2.5),
        (16, 17, 3, 2.5),
        (256, 17, 3, 2.5),
        (4096, 64, 1, 1),
    ):
        samples = compare(slots, Box(-np.inf, np.inf, (size,)), normalise=True)
        work = f"Normalise and stack 4, {slots} x {size} floats"
        yield from rows(work, samples, {"Stable-Baselines3": sb3, "RLlib": rllib})
    samples = compare(16, Box(0, 255, (84, 84, 1), np.uint8), normalise=False)
    yield from rows("Stack 4, 16 x 84x84 bytes", samples, {"Stable-Baselines3": 8, "RLlib": 4})
    yield from rows("Advantages, 128 steps x 256 slots", advantages(), {"Stable-Baselines3": 2})
