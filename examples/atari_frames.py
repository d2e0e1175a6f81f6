"""Atari, stepping whichever emulators are ready. Needs the extra `atari`.

The pipeline stacks the frames and clips the rewards in place of ale-py, so the learner gets
clipped rewards while the episodes keep the game's true score.
"""

import gymnasium as gym
import numpy as np

from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import ClipReward, FrameStack, Pipeline
from rlbus.events import Bus, EpisodeEnd
from rlbus.utils.extras import needs_extra

with needs_extra("atari"):
    import ale_py

gym.register_envs(ale_py)
emulators = gym.make_vec(
    "ALE/SpaceInvaders-v5",
    num_envs=4,
    batch_size=2,
    stack_num=1,
    reward_clipping=False,
    max_num_frames_per_episode=1200,
)
pipeline = Pipeline([FrameStack(4, axis=0), ClipReward(sign=True)])
rng = np.random.default_rng(0)
clipped = np.zeros(4)

with Bus() as bus, wrap(emulators, bus, pipeline) as envs:

    @bus.on(EpisodeEnd)
    def report(event):
        episode = event.episode
        print(f"emulator {event.env_index}: score {episode.get_return():g} in {len(episode)} steps")

    obs, info = envs.reset(seed=0)
    while bus.clock.episodes < 4:
        envs.send(rng.integers(envs.single_action_space.n, size=len(obs)))
        obs, reward, terminated, truncated, info = envs.recv()
        clipped[info["env_id"]] += reward

print(f"batches of {obs.shape}; the learner got {clipped.sum():g} in clipped rewards")
