"""Checkpoints that releases wrote in the middle of episodes restore into today's wrappers."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from rlbus.events import Bus, EpisodeEnd
from rlbus.handlers import Checkpoint, CheckpointError
from support.counting import collect
from support.wrapped_jobs import GYMNASIUM, SAVED_AFTER, make, play, wrapped

FORMATS = Path(__file__).parents[1] / "formats"
CASES = [
    *((version, kind) for version in ("v1", "v2", "today") for kind in GYMNASIUM),
    ("v2", "stream"),
    *(pytest.param(version, "sb3", marks=pytest.mark.slow) for version in ("v2", "today")),
]


def stories(ends):
    episodes = [(end.env_index, end.episode) for end in ends]
    return [(slot, e.get_rewards(), np.ravel(e.get_observations())) for slot, e in episodes]


@pytest.mark.parametrize(("version", "kind"), CASES)
def test_a_checkpoint_goes_on_as_if_never_stopped(version, kind, tmp_path):
    folder = tmp_path / kind
    with Bus() as whole:
        env = wrapped(kind, make(kind), whole)
        env.reset()
        _, done = play(env, kind, SAVED_AFTER)
        if version == "today":
            with whole.add(checkpoint := Checkpoint(folder)):
                checkpoint.save()
        else:
            shutil.copytree(FORMATS / version / "wrapped" / kind, folder)
        expected_ends = collect(whole, EpisodeEnd)
        expected, _ = play(env, kind, 6, done)

    bare = make(kind)
    bare.reset()
    play(bare, kind, SAVED_AFTER)
    with Bus() as bus:
        env = wrapped(kind, bare, bus)
        bus.add(checkpoint := Checkpoint(folder))
        checkpoint.restore(slots=True)
        ends = collect(bus, EpisodeEnd)
        found, _ = play(env, kind, 6, done)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    np.testing.assert_equal(stories(ends), stories(expected_ends))
    assert (bus.clock.steps, bus.clock.episodes) == (whole.clock.steps, whole.clock.episodes)
    assert ends


def test_the_open_episodes_of_another_kind_of_wrapper_are_refused(bus, tmp_path):
    wrapped("SameStep", make("SameStep"), bus)
    folder = shutil.copytree(FORMATS / "v2" / "wrapped" / "stream", tmp_path / "stream")
    bus.add(checkpoint := Checkpoint(folder))
    with pytest.raises(CheckpointError, match="this kind of wrapper"):
        checkpoint.restore(slots=True)
