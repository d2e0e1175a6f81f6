"""Thousands of slots: the figures are whole, and cost no object or line for each episode."""

import csv
import json

import gymnasium as gym
import numpy as np
import pytest

from rlbus.adapters import Stream
from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import ConnectorError, FrameStack, MeanStdFilter, NormalizeActions, Pipeline
from rlbus.events import Bus, Episode, EpisodeEnd, EpisodesEnded
from rlbus.handlers import Checkpoint, EarlyStop, Metrics, Trace
from rlbus.traces import replay
from support.counting import collect
from support.libraries import STRICT, every_library, transfers
from support.runs import Corridor, result
from support.traces import rlbus  # noqa: F401

SLOTS = 4096


def rollout(steps, slots, seed=0):
    rng = np.random.default_rng(seed)
    rewards = rng.integers(-3, 9, (steps, slots)).astype(np.float32)
    return rewards, *(rng.random((2, steps, slots)) < 0.05)


def by_hand(rewards, terminated, truncated):
    """Each episode's return and length, in order of step and then slot."""
    found, began = [], {}
    for step, slot in np.argwhere(terminated | truncated).tolist():
        own = rewards[began.get(slot, 0) : step + 1, slot]
        found.append((float(own.sum()), len(own)))
        began[slot] = step + 1
    return found


def play(bus, *outcome):
    obs = np.zeros((outcome[0].shape[1], 1), np.float32)
    with Stream(bus, num_envs=len(obs)) as stream:
        stream.reset(obs)
        for step in zip(*outcome, strict=True):
            stream.step(obs, *step)


def totals(bus):
    found = []
    bus.subscribe(EpisodeEnd, lambda e: found.append((e.episode.get_return(), len(e.episode))))
    return found


@pytest.mark.parametrize("heard_singly", [False, True])
def test_the_window_is_never_cut_within_a_step(bus, heard_singly):
    bus.add(Metrics())
    if heard_singly:
        totals(bus)
    everyone = np.ones((1, SLOTS), bool)
    play(bus, np.arange(SLOTS, dtype=float)[None], everyone, ~everyone)
    found = result(bus)
    assert [found[f"episode_return_{name}"] for name in ("min", "mean", "max")] == [0, 2047.5, 4095]


def test_metrics_and_a_batched_trace_build_no_episode(bus, tmp_path, monkeypatch):
    monkeypatch.setattr(Episode, "__init__", lambda *a, **k: pytest.fail("one was built"))
    bus.add(Metrics(window=10**6))
    bus.add(Trace(tmp_path / "trace.jsonl", episodes="batched"))
    play(bus, *(outcome := rollout(20, 256)))
    found = result(bus)
    means = [found["episode_return_mean"], found["episode_len_mean"]]
    assert means == pytest.approx(np.mean(by_hand(*outcome), axis=0))


@every_library
def test_a_recorded_rollout_ends_episodes_that_span_calls(bus, library):
    outcome, singly, batches = rollout(60, 7), totals(bus), collect(bus, EpisodesEnded)
    with Stream(bus, num_envs=7) as stream:
        for part in (slice(0, 1), slice(1, 25), slice(25, 25), slice(25, 60)):
            stream.record(*(library(column[part]) for column in outcome))
    expected = by_hand(*outcome)
    assert singly == expected
    assert [row for e in batches for row in zip(e.returns, e.lengths, strict=True)] == expected
    assert (bus.clock.steps, bus.clock.episodes) == (420, len(expected))


def test_a_rollout_of_another_shape_changes_nothing(bus):
    with Stream(bus, num_envs=7) as stream, pytest.raises(ValueError, match="shape"):
        stream.record(*rollout(7, 60))
    assert bus.clock.steps == 0


def on_a_device(bus):
    pipeline = Pipeline([MeanStdFilter(), FrameStack(2), NormalizeActions()], keep_tensors=True)
    stream = Stream(bus, pipeline, action_space=gym.spaces.Box(0, 1, (5,)), num_envs=9)
    stream.reset(obs := STRICT(np.random.default_rng(0).random((9, 5)), np.float32))
    return stream, obs, pipeline[0]


def test_a_whole_step_makes_two_transfers_and_none_of_an_observation(bus):
    bus.add(Metrics())
    stream, obs, _ = on_a_device(bus)
    for step in map(STRICT, zip(*rollout(30, 9), strict=True)):
        with transfers() as shapes:
            stream.act(obs)
            found = stream.step(obs, *step)
        assert len(shapes) == 2 and all(np.prod(shape) <= 27 for shape in shapes)
        assert STRICT.read(found.obs).shape == (9, 10)
    assert bus.clock.episodes > 10


@pytest.mark.parametrize("spoilt", ["action", "obs"])
def test_a_nan_on_a_device_is_raised_by_its_step_and_enters_no_statistic(bus, spoilt):
    stream, obs, statistics = on_a_device(bus)
    values = {"action": obs, "obs": obs, spoilt: obs * np.nan}
    stream.act(values["action"])
    with pytest.raises(ConnectorError, match=r"(?i)found nan in slot 0"):
        stream.step(values["obs"], *STRICT((np.zeros(9), np.zeros(9, bool), np.zeros(9, bool))))
    assert statistics.count == (9 if spoilt == "obs" else 18) and np.isfinite(statistics.mean).all()


def test_a_batched_trace_is_ten_times_smaller_and_tells_the_same(tmp_path, rlbus):  # noqa: F811
    outcome, told = rollout(12, 1024), {}
    for kind in ("each", "batched"):
        trace, table = tmp_path / f"{kind}.jsonl", tmp_path / f"{kind}.csv"
        with Bus() as bus:
            bus.add(Trace(trace, episodes=kind))
            with bus.run("run"):
                play(bus, *outcome)
        with Bus() as bus:
            replayed = totals(bus)
            replay(trace, bus)
        assert replayed == by_hand(*outcome)
        rlbus("export", trace, "--to", "csv", "--table", "episodes", "-o", table)
        rows = csv.DictReader(table.read_text().splitlines())
        assert [(float(row["return"]), int(row["length"])) for row in rows] == replayed
        (run,) = json.loads(rlbus("summary", trace, "--json").out)
        told[kind] = trace.stat().st_size, run["returns"]
    assert told["each"][0] > 10 * told["batched"][0] and told["each"][1] == told["batched"][1]


def test_episodes_that_a_time_limit_above_aborts_are_counted_and_leave_no_mean(bus):
    bus.add(Metrics())
    cut = 0
    with gym.wrappers.TimeLimit(wrap(gym.make("CartPole-v1"), bus), 20) as env:
        env.action_space.seed(0)
        for seed in range(100):
            env.reset(seed=seed)
            while not any(flags := env.step(env.action_space.sample())[2:4]):
                pass
            cut += not flags[0]
        env.reset()
        with pytest.warns(UserWarning, match="no episode figures.*time limit"):
            found = result(bus)
        assert (found["episodes_aborted"], bus.clock.episodes) == (cut, 100 - cut)
        assert "episode_return_mean" not in found.keys() | result(bus).keys()


@pytest.mark.filterwarnings("ignore:Metrics gives no episode figures")
@pytest.mark.parametrize("rule", ["EarlyStop", "Checkpoint"])
def test_a_rule_does_not_wait_for_a_mean_that_resets_keep_away(bus, rule, tmp_path):
    metric = "episode_return_mean"
    bus.add(Metrics())
    is_stop = rule == "EarlyStop"
    bus.add(EarlyStop(metric, at_least=9) if is_stop else Checkpoint(tmp_path, best=metric))
    env = wrap(Corridor(3), bus)

    def play(steps):
        env.reset()
        for _ in range(steps):
            env.step(0)

    play(3)
    assert result(bus)[metric] == 3
    for _ in range(4):
        play(2)
    for _ in range(20):  # one burst of resets proves nothing
        assert metric not in result(bus)
    with pytest.raises(ValueError, match=f"{rule} waits for {metric!r}.*time limit"):
        for _ in range(9):
            play(2)
            result(bus)
