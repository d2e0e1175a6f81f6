import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import FrameStack, MeanStdFilter, Pipeline, PolicyOutput, StateBuffer
from rlbus.events import (
    EpisodeEnd,
    EvaluateEnd,
    EvaluateOfflineEnd,
    EvaluateOfflineStart,
    EvaluateStart,
    TrainResult,
)
from rlbus.handlers import Evaluate, Metrics, Recorder
from rlbus.utils import check
from support.runs import Corridor, corridors, result


def still(obs):
    return np.zeros(obs.shape[:-1], int)[()]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("episodes", "mean"), [(4, 5.5), (3, 4), (1, 1)])
def test_each_slot_plays_a_fixed_share(bus, mode, episodes, mean):
    bus.add(Evaluate(lambda: corridors(1, 10, mode=mode), still, episodes=episodes))
    found = result(bus)
    assert found["evaluation/episode_return_mean"] == found["evaluation/episode_len_mean"] == mean


def test_it_equals_a_plain_seeded_loop(bus):
    def lean(obs):
        return int(obs[2] > 0)

    env, returns = gym.make("CartPole-v1"), []
    for seed in (7, None, None):
        obs, done = env.reset(seed=seed)[0], False
        returns.append(0)
        while not done:
            obs, reward, done, _, _ = env.step(lean(obs))
            returns[-1] += reward
    bus.add(Evaluate(lambda: gym.make("CartPole-v1"), lean, episodes=3, seed=7))
    for _ in range(2):
        found = result(bus)
        figures = [found[f"evaluation/episode_return_{name}"] for name in ("min", "mean", "max")]
        assert figures == pytest.approx([min(returns), np.mean(returns), max(returns)])


def test_it_uses_the_training_statistics_and_changes_nothing_in_training(bus):
    pipeline, seen = Pipeline([MeanStdFilter(), FrameStack(2)]), []
    bus.add(Metrics())
    bus.add(Evaluate(lambda: Corridor(2), lambda obs: seen.append(obs) or 0, pipeline, episodes=1))
    bus.subscribe(EpisodeEnd, lambda event: event.episode.custom_data.update(x=4))
    with wrap(Corridor(9), bus, pipeline) as env:
        env.reset()
        env.step(0), env.step(0)  # 0, 1, 2: the mean and the deviation are 1
        before = pipeline.state_dict()
        found = result(bus)
        check(pipeline.state_dict(), before, atol=0, rtol=0)
    np.testing.assert_allclose(seen, [[0, -1], [-1, 0]], atol=1e-5)
    assert (bus.clock.steps, bus.clock.episodes) == (2, 0)
    assert found["evaluation/custom/x"] == 4 and "episode_return_mean" not in found


def test_events_frame_the_episodes_and_only_due_results_get_figures(bus):
    bus.add(recorder := Recorder(), source="eval")
    bus.add(Evaluate(Corridor, still, episodes=2, every=2))
    reused = {}
    had = [bool(bus.emit(TrainResult(result=reused)).result) for _ in range(3)]
    assert had == [False, True, False]
    assert type(recorder.events[0]) is EvaluateStart and type(recorder.events[-1]) is EvaluateEnd
    assert recorder.events[-1].evaluation_metrics["episode_return_mean"] == 3
    assert sum(type(event) is EpisodeEnd for event in recorder.events) == 2


@pytest.mark.parametrize(
    ("make", "mean", "cut"),
    [(lambda: Corridor(None), 20, 4), (lambda: corridors(None, 15), 17.5, 2)],
)
def test_an_endless_episode_is_cut(bus, make, mean, cut):
    bus.add(Evaluate(make, still, episodes=4, max_steps=20))
    with pytest.warns(UserWarning, match="after 20 steps"):
        found = result(bus)
    assert (found["evaluation/episode_return_mean"], found["evaluation/episodes_cut"]) == (
        mean,
        cut,
    )


def test_a_failing_policy_leaves_nothing_open(bus):
    env = Corridor()
    bus.add(evaluate := Evaluate(lambda: env, lambda obs: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        result(bus)
    assert env.closed and bus.handlers == (evaluate,)


@pytest.mark.parametrize(("given", "expected"), [(None, [-1, 0]), (Pipeline([]), [0, 1])])
def test_by_default_it_sees_through_the_training_pipeline(bus, given, expected):
    seen = []
    bus.add(Evaluate(lambda: Corridor(2), lambda obs: seen.append(obs[0]) or 0, given, episodes=1))
    with wrap(Corridor(9), bus, Pipeline([MeanStdFilter()])) as env:
        env.reset()
        env.step(0), env.step(0)  # 0, 1, 2: the mean and the deviation are 1
        result(bus)
    result(bus)  # the last evaluation often comes after the environment has closed
    assert seen == pytest.approx(expected * 2, abs=1e-5)
    with wrap(Corridor(9), bus):
        result(bus)
    assert seen[4:] == [0, 1]


def test_it_needs_no_bus():
    assert Evaluate(Corridor, still, episodes=2).evaluate()["episode_return_mean"] == 3
    assert Evaluate(policy=len, batches=[[0, 0]]).evaluate() == {"score": 2}


def test_batches_are_weighted_by_their_rows(bus):
    batches = [{"x": np.zeros(3)}, {"x": np.array([4.0])}]
    bus.add(recorder := Recorder(), source="eval")
    bus.add(Evaluate(policy=lambda b: {"loss": b["x"].mean()}, batches=batches))
    bus.add(Evaluate(policy=lambda b: math.nan, batches=lambda: iter(batches), name="other"))
    check(result(bus), {"evaluation/loss": 1, "other/score": math.nan})
    assert [type(e) for e in recorder.events] == [EvaluateOfflineStart, EvaluateOfflineEnd] * 2


def test_mistakes(bus):
    bus.add(empty := Evaluate(policy=len, batches=[]))
    for make, cause in [
        (lambda: Evaluate(Corridor(), still), "builds one"),
        (lambda: Evaluate(Corridor, still, batches=[]), "either"),
        (lambda: Evaluate(policy=len, batches=iter([])), "used up"),
        (lambda: Evaluate(Corridor, still, episodes=0), "episodes"),
        (lambda: bus.add(Evaluate(Corridor, still)), "another name"),
        (empty.evaluate, "no rows"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            make()


def test_a_recurrent_policy_gets_its_own_state_back(bus):
    seen = []

    def count(obs):
        seen.append(obs["state"][0])
        return PolicyOutput(0, {"state": obs["state"] + 1})

    bus.add(Evaluate(lambda: Corridor(3), count, Pipeline([StateBuffer([0.0])]), episodes=2))
    result(bus)
    assert seen == [0, 1, 2, 0, 1, 2]
