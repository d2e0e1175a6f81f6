"""Checkpoints that version 0.1 wrote in the middle of episodes restore into today's wrappers.

Run against that version, this file as a script wrote them. They are never written again.
"""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import FrameStack, MeanStdFilter, Pipeline
from rlbus.events import Bus, EpisodeEnd
from rlbus.handlers import Checkpoint
from support.counting import Counter, collect, counters

FOLDER = Path(__file__).parents[2] / "formats" / "v1" / "wrapped"
MODES = ["NextStep", "SameStep", "Disabled", "single"]
SAVED_AFTER = 3  # steps: two slots have just ended, and one is under way


def make(mode):
    if mode == "single":
        return gym.wrappers.Autoreset(Counter())
    return counters(gym.vector.AutoresetMode(mode))


def wrapped(env, bus):
    return wrap(env, bus, Pipeline([MeanStdFilter(), FrameStack(2)]), history=None)


def play(env, mode, steps, done=(False,)):
    seen = []
    for _ in range(steps):
        if mode == "Disabled" and any(done):
            seen.append(env.reset(options={"reset_mask": done})[0])
        obs, _, terminated, truncated, _ = env.step(np.ones(env.action_space.shape, "f"))
        done = np.logical_or(terminated, truncated)
        seen.append(obs)
    return seen, done


def stories(ends):
    episodes = [(end.env_index, end.episode) for end in ends]
    return [(slot, e.get_rewards(), np.ravel(e.get_observations())) for slot, e in episodes]


@pytest.mark.parametrize("mode", MODES)
def test_a_released_checkpoint_goes_on_as_if_never_stopped(mode, tmp_path):
    with Bus() as whole, wrapped(make(mode), whole) as env:
        env.reset()
        _, done = play(env, mode, SAVED_AFTER)
        expected_ends = collect(whole, EpisodeEnd)
        expected, _ = play(env, mode, 6, done)

    bare = make(mode)
    bare.reset()
    play(bare, mode, SAVED_AFTER)
    with Bus() as bus, wrapped(bare, bus) as env:
        checkpoint = Checkpoint(shutil.copytree(FOLDER / mode, tmp_path / mode))
        bus.add(checkpoint)
        checkpoint.restore(slots=True)
        ends = collect(bus, EpisodeEnd)
        found, _ = play(env, mode, 6, done)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    np.testing.assert_equal(stories(ends), stories(expected_ends))
    assert (bus.clock.steps, bus.clock.episodes) == (whole.clock.steps, whole.clock.episodes)
    assert ends


if __name__ == "__main__":
    for mode in MODES:
        with Bus() as bus, wrapped(make(mode), bus) as env:
            bus.add(checkpoint := Checkpoint(FOLDER / mode))
            env.reset()
            play(env, mode, SAVED_AFTER)
            checkpoint.save()
