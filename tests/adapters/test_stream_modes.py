"""`Stream` in each autoreset mode, and with some slots at a time."""

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from rlbus.adapters import Stream
from rlbus.connectors import FrameStack, MeanStdFilter, Pipeline
from rlbus.events import Bus, EnvReset, EnvStep, EpisodeAborted, EpisodesEnded
from rlbus.handlers import Checkpoint, FromInfo
from support.counting import LENGTHS, Counter, collect

MODES = ["same_step", "next_step", "disabled"]
NO, ONES = np.zeros(3, bool), np.ones(3)


class Pool:
    """Three counters, of which any may be stepped."""

    def __init__(self, mode):
        self.mode, self.envs, self.over = mode, [Counter(n) for n in LENGTHS], set()

    def reset(self, slots):
        self.over -= set(slots)
        return np.array([self.envs[slot].reset()[0] for slot in slots])

    def step(self, slots, actions):
        rows = [self._step(slot, action) for slot, action in zip(slots, actions, strict=True)]
        *columns, last, info = zip(*rows, strict=True)
        final_obs = np.array(last) if self.mode == "same_step" else None
        return *map(np.array, columns), final_obs, list(info)

    def _step(self, slot, action):
        if slot in self.over:
            return self.reset([slot])[0], 7.0, False, False, None, {}  # 7 is no reward
        last, reward, terminated, truncated, info = self.envs[slot].step(action)
        obs = last
        if terminated or truncated:
            self.over.add(slot)
            obs = self.reset([slot])[0] if self.mode == "same_step" else last
        return obs, reward, terminated, truncated, last, info


@pytest.mark.parametrize("is_partial", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_and_order_gives_the_same_episodes(bus, mode, is_partial):
    ends, pool, rng = collect(bus), Pool(mode), np.random.default_rng(0)
    bus.add(FromInfo(sums="t"))
    pipeline = Pipeline([MeanStdFilter(False, False, None), FrameStack(2)])
    shown, sent = np.zeros((3, 2)), np.zeros((3, 1))
    with Stream(bus, pipeline, num_envs=3, autoreset=mode, history=None) as stream:
        for slots in ([2], [1, 0]):
            shown[slots] = stream.reset(pool.reset(slots), slots=slots)
        idle = [0, 1, 2]
        for _ in range(40):
            # The slots that act are those of the last rows, and others may be ready first.
            sent[idle] = stream.act(shown[idle, 1:], slots=idle if is_partial else None)
            idle = rng.permutation(3)[: rng.integers(1, 4)].tolist() if is_partial else idle
            was_over = [slot in pool.over for slot in idle]
            step = stream.step(*pool.step(idle, sent[idle]), slots=idle if is_partial else None)
            assert step.first.tolist() == was_over and not step.reward[step.first].any()
            assert stream.due.nonzero()[0].tolist() == sorted(pool.over)
            shown[idle] = step.obs
            if mode == "disabled" and (over := sorted(pool.over)):
                shown[over] = stream.reset(pool.reset(over), slots=over)
            assert all(older == (newer - 1 if newer % 100 else 0) for older, newer in shown)
            assert stream.raw_obs[:, 0].tolist() == shown[:, 1].tolist()
    for slot, length in enumerate(LENGTHS):
        episodes = [end.episode for end in ends if end.env_index == slot]
        assert len(episodes) >= 4
        for number, episode in enumerate(episodes, 1):
            seen = [100 * number + t for t in range(length + 1)]
            assert (episode.get_observations(), episode.get_actions()) == (seen, seen[:-1])
            assert episode.get_return() == episode.custom_data["t"] == sum(range(length + 1))
    steps = sum((env.episode - 1) * env.length + env.t for env in pool.envs)
    assert (bus.clock.steps, bus.clock.episodes) == (steps, len(ends))


@pytest.mark.parametrize("mode", MODES)
def test_first_observations_may_come_through_step_after_expect_reset(bus, mode):
    resets, aborted = collect(bus, EnvReset), collect(bus, EpisodeAborted)
    with Stream(bus, num_envs=3, autoreset=mode) as stream:
        stream.reset(ONES)
        stream.expect_reset()
        assert len(aborted) == 3
        stream.reset(ONES[:1], slots=[1])
        assert stream.step(ONES, ONES, NO, NO).first.tolist() == [True, False, True]
        assert (len(resets), bus.clock.steps) == (2, 1)


def test_with_some_slots_and_no_final_obs_each_repeats_its_own(bus):
    ends = collect(bus)
    with Stream(bus, num_envs=3) as stream:
        stream.reset(np.array([0.0, 10, 20]))
        stream.step([21.0, 1.0], [0, 0], [0, 0], [0, 0], slots=[2, 0])
        stream.step(np.array([11.0]), [0], [0], [0], slots=[1])
        stream.step(np.array([5.0, 6.0]), [0, 0], [1, 1], [0, 0], slots=[1, 2])
    assert [end.episode.get_observations(-1) for end in ends] == [11, 21]


def test_what_is_unknown_after_a_truncation_raises_only_when_read(bus):
    with Stream(bus, num_envs=3) as stream:
        stream.reset(ONES)
        assert stream.step(2 * ONES, ONES, ~NO, ~NO).next_obs.tolist() == [1, 1, 1]
        step = stream.step(3 * ONES, ONES, NO, [False, True, False])
        assert step.obs.tolist() == [3, 3, 3] and "next_obs" not in repr(step)
        with pytest.raises(RuntimeError, match="the last observations as final_obs"):
            _ = step.next_obs
        assert stream.step(ONES, ONES, NO, ~NO, 4 * ONES).next_obs.tolist() == [4, 4, 4]


@pytest.mark.parametrize(
    ("mode", "wrong", "error", "message"),
    [
        ("disabled", {}, RuntimeError, r"slots \[0\] have no episode open"),
        ("next_step", {"terminated": ~NO}, RuntimeError, "should only reset ended"),
        ("next_step", {"truncated": [0, 1, 0], "final_obs": ONES}, RuntimeError, "final_obs"),
        ("same_step", {"slots": [0, 1]}, ValueError, r"shape \(2,\)"),
        ("same_step", {"slots": [0, 1, 3]}, ValueError, "some of 0 to 2"),
        ("same_step", {"slots": [0, 1, 1]}, ValueError, "once"),
        ("same_step", {"slots": ~NO}, ValueError, "not a mask"),
    ],
)
def test_a_step_that_cannot_be_is_refused_whole(bus, mode, wrong, error, message):
    with Stream(bus, num_envs=3, autoreset=mode) as stream:
        stream.reset(ONES)
        stream.step(ONES, ONES, [1, 0, 0], NO)
        steps = collect(bus, EnvStep)
        with pytest.raises(error, match=message):
            stream.step(**{"obs": ONES, "reward": ONES, "terminated": NO, "truncated": NO} | wrong)
        assert (steps, bus.clock.steps) == ([], 3)


def test_a_mode_has_several_spellings(bus):
    for name in (AutoresetMode.NEXT_STEP, "NextStep", "next_step"):
        with Stream(bus, num_envs=1, autoreset=name) as stream:
            assert stream.autoreset is AutoresetMode.NEXT_STEP
    with pytest.raises(ValueError, match=r"autoreset must be one of.*'same_step'"):
        Stream(bus, num_envs=1, autoreset="never")
    assert bus.handlers == ()


def rollout(mode, steps):
    pool, slots = Pool(mode), [0, 1, 2]
    pool.reset(slots)
    rows = [pool.step(slots, np.zeros((3, 1))) for _ in range(steps)]
    rewards, terminated, truncated = (np.array([row[i] for row in rows]) for i in (1, 2, 3))
    return rewards, terminated, truncated, {"terms": {"twice": 2 * rewards}}


def endings(batches):
    columns = ((e.slots, e.returns, e.lengths, e.custom["terms/twice"]) for e in batches)
    return [row for some in columns for row in zip(*some, strict=True)]


@pytest.mark.parametrize("time_axis", [0, 1])
@pytest.mark.parametrize("mode", MODES[:2])
def test_a_recorded_rollout_counts_as_its_steps_would(mode, time_axis, tmp_path):
    *outcome, info = rollout(mode, 20)
    found = []
    for part in (slice(0, 3), slice(3, 4), slice(4, 20)):  # each in a process of its own
        with Bus() as bus, Stream(bus, num_envs=3, autoreset=mode) as stream:
            bus.add(FromInfo(sums="terms"))
            bus.add(checkpoint := Checkpoint(tmp_path))
            checkpoint.restore(slots=True)
            batches = collect(bus, EpisodesEnded)
            columns = [c[part].swapaxes(0, time_axis) for c in (*outcome, info["terms"]["twice"])]
            stream.record(*columns[:3], {"terms": {"twice": columns[3]}}, time_axis)
            checkpoint.save()
            found += endings(batches)
    expected = []
    for slot, n in enumerate(LENGTHS):
        count = 20 // n if mode == "same_step" else 21 // (n + 1)
        expected += [(slot, n * (n + 1) / 2, n, n * (n + 1))] * count
    assert sorted(found) == expected
    assert bus.clock.steps == np.count_nonzero(outcome[0] != 7)


def test_a_rollout_may_be_of_some_slots(bus):
    *outcome, info = rollout("next_step", 5)
    bus.add(FromInfo(sums="terms"))
    batches, twice = collect(bus, EpisodesEnded), info["terms"]["twice"]
    with Stream(bus, num_envs=3, autoreset="next_step") as stream:
        for part in (slice(0, 3), slice(3, 5)):
            for slots in ([2, 1], [0]):
                columns = [column[part, slots] for column in outcome]
                stream.record(*columns, {"terms": {"twice": twice[part, slots]}}, slots=slots)
        with pytest.raises(ValueError, match="time_axis"):
            stream.record(*outcome, time_axis=2)
        with pytest.raises(RuntimeError, match="should only reset"):
            stream.record(np.ones((2, 3)), *np.ones((2, 2, 3), bool))
    assert sorted(endings(batches)) == [*[(0, 1, 1, 2)] * 3, (1, 6, 3, 12), (2, 10, 4, 20)]
