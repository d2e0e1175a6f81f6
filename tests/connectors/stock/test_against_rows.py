"""Whole batches against plain code that takes one row at a time."""

from collections import defaultdict

import numpy as np
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st

from rlbus import connectors as c
from rlbus.events import EnvAction, EnvStep, PostprocessTrajectory
from support.steps import assert_same, box, ready

seeds = st.integers(0, 2**32)
# For each step and each of three slots: absent, going on, terminated, truncated or reset.
patterns = st.lists(st.text("-..TUR", min_size=3, max_size=3), min_size=1, max_size=25)


def events(pattern, rng, shape):
    running = set()
    for letters in pattern:
        slots = [slot for slot in range(3) if letters[slot] != "-"]
        if not slots:
            continue
        if len(slots) < 3 or rng.random() < 0.3:
            slots = given_slots = rng.permutation(slots)
        else:
            given_slots = None
        letters = np.array(list(letters))[slots]
        first = np.array([slot not in running for slot in slots]) | (letters == "R")
        ended = np.isin(letters, ["T", "U"]) & ~first
        running = (running | set(slots)) - set(np.array(slots)[ended])
        event = EnvStep(
            obs=rng.normal(3, 2, (len(slots), *shape)).astype(np.float32),
            reward=rng.normal(size=len(slots)) * ~first,
            terminated=ended & (letters == "T"),
            truncated=ended & (letters == "U"),
            first=first,
            action=rng.integers(0, 3, len(slots)),
            slots=given_slots,
        )
        yield event, list(slots)


def last(items, count, pad):
    return ([pad] * count + items)[-count:]


@given(patterns, seeds, st.integers(1, 4), st.sampled_from([0, 1, -1, None]), st.booleans())
def test_filter_and_frames(pattern, seed, count, axis, zeros):
    where = {"new_axis": True} if axis is None else {"axis": axis}
    stack = c.FrameStack(count, pad="zeros" if zeros else "first", **where)
    pipeline = ready(c.MeanStdFilter(clip=1.5), stack, obs=box(2, 3, 2))
    seen, frames, outputs = [], defaultdict(list), []
    for event, slots in events(pattern, np.random.default_rng(seed), (2, 3, 2)):
        seen += list(event.obs.astype(float))
        deviation = np.std(seen, 0, ddof=1) if len(seen) > 1 else 0.0
        expected = []
        for obs, slot, first in zip(event.obs, slots, event.first, strict=True):
            frame = np.clip((obs - np.mean(seen, 0)) / (deviation + 1e-6), -1.5, 1.5)
            frames[slot] = [frame] if first else [*frames[slot], frame]
            window = last(frames[slot], count, frames[slot][0] * (not zeros))
            expected.append(np.stack(window) if axis is None else np.concatenate(window, axis))
        outputs.append((pipeline(event).obs, expected))
    for output, expected in outputs:  # only now, to show that no later call changed them
        assert_same(output, np.array(expected), 1e-5)
        assert all(row in pipeline.observation_space for row in output)


@given(patterns, seeds)
def test_earlier_actions_rewards_and_states(pattern, seed):
    views = {
        "obs": c.ViewRequirement(shift="-2:0"),
        "a": c.ViewRequirement("actions", [-1, -3]),
        "r": c.ViewRequirement("rewards", -2),
    }
    members = c.Views(views), c.PrevActionsPrevRewards(2, 3), c.StateBuffer(np.array([-1.0]))
    pipeline = ready(*members, act=Discrete(3))
    past = {}
    for event, slots in events(pattern, np.random.default_rng(seed), (1,)):
        states = event.action[:, None] + 0.5
        pipeline(EnvAction(action=event.action, extras={"state": states}, slots=event.slots))
        output = pipeline(event).obs
        for row, slot in enumerate(slots):
            if event.first[row]:
                past[slot] = [], [], []
            obs, actions, rewards = past[slot]
            obs.append(event.raw_obs[row])
            if not event.first[row]:
                actions.append(event.action[row])
                rewards.append(event.reward[row])
            inner = output["obs"]
            assert_same(output["state"][row], [actions[-1] + 0.5 if actions else -1])
            assert_same(inner["prev_n_rewards"][row], last(rewards, 3, 0), 1e-6)
            assert_same(inner["prev_n_actions"][row], last(list(np.eye(3)[actions]), 2, [0, 0, 0]))
            assert_same(inner["obs"]["obs"][row], last(obs, 3, obs[0]))
            assert_same(inner["obs"]["a"][row], last(actions, 3, 0)[::-2])
            assert_same(inner["obs"]["r"][row], last(rewards, 2, 0)[0], 1e-6)


@given(patterns, seeds)
def test_reward_scaling(pattern, seed):
    pipeline, returns, seen = ready(c.NormalizeReward(0.9, clip=3)), {}, []
    for event, slots in events(pattern, np.random.default_rng(seed), (1,)):
        for slot, first, reward in zip(slots, event.first, event.reward, strict=True):
            returns[slot] = 0.0 if first else 0.9 * returns[slot] + reward
            seen += [] if first else [returns[slot]]
        deviation = np.std(seen, ddof=1) if len(seen) > 1 else 0.0
        expected = np.clip(event.reward / (deviation + 1e-6), -3, 3)
        assert_same(pipeline(event).reward, expected, 1e-9)
    assert pipeline[0].count == len(seen)


@given(patterns, seeds, st.integers(1, 4))
def test_trajectories(pattern, seed, length):
    letters = np.array([list(row) for row in pattern])
    rewards, values, next_values = np.random.default_rng(seed).normal(size=(3, *letters.shape))
    first = letters == "R"
    rewards[first] = next_values[first | (letters == "T")] = np.nan  # must never be read
    batch = {"rewards": rewards, "values": values, "next_values": next_values, "first": first}
    batch |= {"terminated": letters == "T", "truncated": letters == "U"}
    members = c.GeneralAdvantageEstimation(0.9, 0.8), c.ReturnsToGo(0.7), c.SplitSequences(length)
    c.Pipeline(members)(PostprocessTrajectory(postprocessed_batch=batch))

    advantages, returns, rows = np.zeros(first.shape), np.zeros(first.shape), []
    for slot in range(3):
        episodes = [[]]
        for t, letter in enumerate(letters[:, slot]):
            episodes[-1] += [] if letter == "R" else [t]
            episodes += [[]] if letter in "TUR" else []
        for steps in episodes:
            rows += [rewards[steps[i : i + length], slot] for i in range(0, len(steps), length)]
            for i, t in enumerate(steps):
                for k, u in enumerate(steps[i:]):
                    later = 0 if letters[u, slot] == "T" else next_values[u, slot]
                    delta = rewards[u, slot] + 0.9 * later - values[u, slot]
                    advantages[t, slot] += 0.72**k * delta
                    returns[t, slot] += 0.7**k * rewards[u, slot]
    assert_same(batch["value_targets"], advantages + values, 1e-5)
    assert_same(batch["returns_to_go"], returns, 1e-5)
    if rows:
        real = advantages[~first]
        advantages[~first] = (real - real.mean()) / max(1e-4, real.std())
    assert_same(batch["advantages"], advantages, 1e-4)
    sequences = batch["sequences"]
    assert sequences["seq_lens"].tolist() == [len(row) for row in rows]
    padded = np.reshape([np.pad(row, (0, length - len(row))) for row in rows], (-1, length))
    assert_same(sequences["rewards"], padded)
    assert_same(sequences["loss_mask"], padded != 0)


@given(seeds, st.integers(0, 11))
def test_replay_gives_what_the_policy_saw_across_a_cut(seed, cut):
    rng = np.random.default_rng(seed)
    members = c.MeanStdFilter(), c.ClipReward(sign=True), c.FrameStack(3)
    pipeline = ready(*members, c.PrevActionsPrevRewards(2, 1), c.Flatten(), c.FrameStack(2))
    pipeline(EnvStep.start(rng.normal(size=(9, 1))))
    obs, actions, rewards = rng.normal(size=(12, 1)), rng.integers(0, 2, 11), rng.normal(size=11)
    view = pipeline.frozen()
    saw = [view(EnvStep.start(obs[:1])).obs[0]]
    for t in range(11):
        one = slice(t, t + 1)
        saw.append(view(EnvStep(obs=obs[1:][one], reward=rewards[one], action=actions[one])).obs[0])
    begin = max(cut - pipeline.lookback, 0)
    replayed = pipeline.replay(obs[begin:], actions[begin:], rewards[begin:], lookback=cut - begin)
    assert_same(replayed, np.array(saw[cut:]))
    assert pipeline[0].count == 9
