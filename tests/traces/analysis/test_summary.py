import math
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlbus.adapters.gymnasium import wrap
from rlbus.events import (
    CheckpointLoaded,
    EnvStep,
    Episode,
    EpisodeEnd,
    EpisodesAborted,
    EpisodesEnded,
    EpisodeTracker,
    EvaluateEnd,
    SampleEnd,
    SampleStart,
    TrainResult,
)
from rlbus.handlers import Metrics
from rlbus.traces.analysis.runs import read_runs
from rlbus.traces.analysis.summary import summarise
from rlbus.traces.format.reading import Reader


def pick(summary, *keys):
    return tuple(summary[key] for key in keys)


def test_a_whole_run(process, summaries):
    with process() as loop, loop.bus.run("ppo", {"max_norm": math.inf}):
        loop.iterate(3, 9, evaluate=[100, 300], save=True)
        loop.bus.subscribe(EpisodeEnd, lambda e: 1 / 0, on_error="log", name="bad", source="train")
        loop.iterate(5, 7, evaluate=[150], loss=math.nan)
        loop.wall.now += 8
        loop.bus.request_stop("good enough")
    (run,) = summaries()
    assert pick(run, "run", "status", "reason") == ("ppo", "stopped", "good enough")
    assert pick(run, "steps", "episodes", "iterations") == (40, 4, 2)
    assert pick(run, "duration_s", "steps_per_second") == (20, 2)
    assert run["returns"] == {
        "count": 4,
        "first": 3,
        "best": 9,
        "best_step": 20,
        "last": 7,
        "recent_mean": 6,
        "trend": [3, 9, 5, 7],
    }
    assert run["evaluations"] == {"count": 2, "best": 200, "best_step": 20, "last": 150}
    assert run["other_sources"] == {"eval": {"episodes": 3, "mean_return": 550 / 3}}
    assert run["checkpoints"] == {"count": 1, "last_path": "saved/1", "last_step": 20}
    assert run["handler_failures"] == [
        {
            "handler": "bad",
            "event": "episode_end",
            "error": "ZeroDivisionError: division by zero",
            "first_step": 30,
            "count": 2,
        }
    ]
    odd = run["first_non_finite"]
    assert pick(odd, "path", "value", "step") == ("data.result.loss", "nan", 40)
    assert run["time_s"] == {"sampling": 6, "learning": 4, "evaluating": 2, "other": 8}


def test_cartpole_agrees_with_gymnasium_s_statistics(process, summaries):
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    env.action_space.seed(0)
    with process() as loop, loop.bus.run("random"), wrap(env, loop.bus) as wrapped:
        for seed in range(30):
            wrapped.reset(seed=seed)
            while not any(wrapped.step(env.action_space.sample())[2:4]):
                pass
    (run,), returns = summaries(), list(env.return_queue)
    assert pick(run, "steps", "episodes") == (sum(env.length_queue), 30)
    assert pick(run["returns"], "trend", "best") == (returns, max(returns))


def test_a_resume_leaves_out_what_it_undid(resumed, summaries):
    (run,) = summaries()
    assert pick(run, "status", "steps", "episodes", "iterations") == ("completed", 40, 4, 2)
    assert run["returns"]["trend"] == [1, 2, 7, 4]
    assert run["evaluations"] == {"count": 2, "best": 15, "best_step": 20, "last": 12}
    assert run["resumes"] == [
        {"step": 20, "path": "saved/1", "after": "unfinished", "after_step": 40}
    ]
    # The hour in between is no part of it, and the undone steps took time like any other.
    assert pick(run, "undone_steps", "duration_s", "steps_per_second") == (20, 18, 60 / 18)


STYLES = ["before the run", "in the run", "unheard", "unheard in the run", "midway"]
ATTEMPTS = st.tuples(st.sampled_from(STYLES), st.integers(0, 9), st.integers(1, 3), st.booleans())


@pytest.mark.thorough
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(attempts=st.lists(ATTEMPTS, min_size=1, max_size=5))
def test_any_history_of_resumes_gives_what_the_last_process_knows(process, attempts):
    """The loop keeps its returns in its checkpoints, as a handler's state would be."""
    saved, returns, serial = {}, [], iter(range(1, 1000))

    def train(loop, rounds):
        for _ in range(rounds):
            new = [next(serial), next(serial)]
            returns.extend(new)
            state = loop.iterate(*new, save=True)
            saved[state["iterations"]] = state, list(returns)  # over any older one of that name

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.jsonl")
        with process(path) as loop:
            loop.begin()
            train(loop, 2)
        for style, back, rounds, spills in attempts:
            state, known = [*saved.values()][back % len(saved)]
            with process(path) as loop:
                if style == "unheard":
                    loop.bus.clock.load_state_dict(state)
                elif "in the run" not in style:
                    loop.restore(state)
                loop.begin()
                if style == "midway":
                    loop.iterate(-5)
                if style in ("in the run", "midway"):
                    loop.restore(state)
                if style == "unheard in the run":
                    loop.bus.clock.load_state_dict(state)
                returns[:] = known
                train(loop, rounds)
                if spills:
                    loop.episode(0.5)
                    returns.append(0.5)
        (run,) = read_runs(Reader(path))
    assert run.kept("returns", 3)[:, 2].tolist() == returns
    assert pick(summarise(run), "steps", "episodes") == (10 * len(returns), len(returns))


def test_a_resume_whose_checkpoint_was_saved_without_an_event(process, summaries):
    with process() as loop:
        loop.begin()
        state = loop.iterate(1)
        loop.iterate(900)
    with process() as loop:
        loop.begin()
        loop.restore(state)
        loop.iterate(2)
    (run,) = summaries()
    assert (run["returns"]["trend"], run["status"]) == ([1, 2], "unfinished")


def test_loading_the_best_checkpoint_afterwards_undoes_nothing(process, summaries):
    with process() as loop, loop.bus.run("ppo"):
        best = loop.iterate(5, save=True)
        loop.iterate(3)
    with process() as loop:
        loop.restore(best)
        loop.episode(50, "eval")
    (run,) = summaries()
    assert pick(run, "status", "steps", "undone_steps") == ("completed", 20, 0)
    assert run["returns"]["trend"] == [5, 3]


def test_a_resume_in_a_new_file_is_not_credited_with_the_earlier_speed(process, summaries):
    with process() as loop, loop.bus.run("ppo"):
        loop.restore({**loop.bus.clock.state_dict(), "steps": 1000, "iterations": 7})
        loop.iterate(1)
    (run,) = summaries()
    assert pick(run, "steps", "steps_per_second", "undone_steps") == (1010, 2, 0)


def test_a_restore_with_no_event_is_not_taken_for_training(process, summaries):
    with process() as loop, loop.bus.run("ppo"):
        loop.bus.clock.load_state_dict({**loop.bus.clock.state_dict(), "steps": 1000})
        loop.wall.now += 5
        loop.episode(1)
    assert pick(summaries()[0], "steps", "steps_per_second") == (1010, 2)


def test_loading_weights_alone_is_no_resume(process, summaries):
    with process() as loop, loop.bus.run("self-play"):
        for value in (1, 2):
            loop.iterate(value, save=True)
            loop.bus.clock.advance(steps=5)
            loop.bus.emit(CheckpointLoaded(path="opponent"))
    (run,) = summaries()
    assert (run["resumes"], run["steps"], run["returns"]["trend"]) == ([], 30, [1, 2])


def test_the_trend_is_over_steps(process, summaries):
    with process() as loop:
        for _ in range(100):
            loop.episode(0)
        for _ in range(31):
            loop.bus.clock.advance(steps=990)
            loop.episode(1)
    assert summaries()[0]["returns"]["trend"].count(0) == 1


def test_runs_that_do_not_resume_stay_apart(process, summaries):
    with process() as loop:
        loop.begin()
        loop.iterate(1, save=True)
    with process() as loop:
        with loop.bus.run("ppo"):
            loop.iterate(2, 3)
        with pytest.raises(KeyError), loop.bus.run("ppo"):  # on one bus, so the clock runs on
            loop.iterate(4)
            raise KeyError("obs")
        loop.episode(5)
    assert [(*pick(run, "status", "steps"), run["returns"]["trend"]) for run in summaries()] == [
        ("unfinished", 10, [1]),
        ("completed", 20, [2, 3]),
        ("failed", 10, [4]),
        ("unfinished", 10, [5]),
    ]


def test_a_game_s_return_is_the_sum_over_its_agents(process, summaries, rlbus, path):
    with process() as loop, loop.bus.run("duel"):
        loop.bus.add(EpisodeTracker())
        obs, agents = np.zeros((2, 1)), ["a", "b"]
        for rewards in ([1.0, 2.0], [5.0, -1.0]):
            loop.bus.emit(EnvStep.start(obs, agent_ids=agents))
            loop.bus.emit(EnvStep(obs=obs, reward=rewards, terminated=[1, 1], agent_ids=agents))
    (run,) = summaries()
    assert (run["returns"]["trend"], run["steps"], run["episodes"]) == ([3, 4], 2, 2)


def test_runners_at_work_together_count_once(process, summaries):
    with process() as loop, loop.bus.run("r"):
        for event in (SampleStart(runner=1), SampleStart(runner=2), SampleEnd(runner=1)):
            loop.bus.emit(event)
            loop.wall.now += 1
        for event in (SampleEnd(runner=2), SampleStart(source="eval"), SampleEnd(source="eval")):
            loop.bus.emit(event)
            loop.wall.now += 1
    times = summaries()[0]["time_s"]
    assert times == {"sampling": 3, "learning": None, "evaluating": None, "other": 3}


def test_a_loop_that_tells_the_clock_nothing(process, summaries):
    with process() as loop:
        for value in (math.nan, 2.0):
            loop.bus.emit(EpisodeEnd(episode=Episode.from_summary(episode_return=value, length=1)))
        loop.bus.emit(EvaluateEnd(evaluation_metrics={"env_runners": {"episode_return_mean": 8}}))
        loop.bus.emit(TrainResult())
    (run,) = summaries()
    assert pick(run, "run", "episodes", "steps_per_second") == (None, 2, None)
    assert pick(run["returns"], "first", "best", "recent_mean") == (None, 2, None)
    assert run["evaluations"]["last"] == 8


def test_the_lines_of_two_writers_at_once_get_a_warning(process, rlbus, path):
    parts = [path.with_name(name) for name in ("one", "two")]
    for part in parts:
        with process(part) as loop:
            loop.begin(part.name)
            loop.iterate(1)
    (first, *ones), twos = (part.read_text().splitlines(keepends=True) for part in parts)
    path.write_text("".join([first, twos[0], *ones, *twos[1:]]))
    assert "two processes wrote at once" in rlbus("summary", path).err


def test_only_the_wanted_results_are_kept(process, path):
    with process() as loop:
        loop.iterate(loss=1.0, entropy=2.0, note="text", late=None)
        loop.iterate(loss=3.0, late=4)
    (run,) = read_runs(Reader(path), results={"loss", "note"})
    assert list(run.tip.results) == ["loss"]
    assert run.kept("results", 4, "loss")[:, 3].tolist() == [1, 3]
    assert run.tip.result_keys == {"loss": True, "entropy": True, "note": False, "late": True}


def test_each_result_has_its_first_last_and_extreme_values(process, summaries):
    with process() as loop:
        for entropy in (0.5, 0.7, math.nan, 0.001, 0.01):
            loop.iterate(1, policy={"entropy": entropy}, empty=math.nan, note="text")
    results = summaries()[0]["results"]
    assert results.pop("policy/entropy") == {
        "count": 5,
        "first": 0.5,
        "last": 0.01,
        "min": 0.001,
        "min_step": 40,
        "max": 0.7,
        "max_step": 20,
    }
    assert pick(results.pop("empty"), "count", "min", "max_step") == (5, None, None)
    assert results == {}


@pytest.mark.parametrize(
    ("resets", "slots", "later", "reason", "is_biased"),
    [
        (3, 2, 0, None, True),
        (3, 2, 97, None, True),  # 6 of 106
        (3, 1, 97, None, False),  # 3 of 103
        (2, 50, 0, None, False),
        (3, 2, 100, None, False),
        (3, 2, 0, "TimeoutError", False),
    ],
)
def test_there_is_no_mean_while_resets_keep_cutting_episodes_short(
    process, summaries, resets, slots, later, reason, is_biased
):
    with process() as loop, loop.bus.run("ppo"):
        loop.bus.add(metrics := Metrics())
        for _ in range(resets):
            loop.episode(1)
            rows = dict.fromkeys(["returns", "lengths"], np.ones(slots))
            loop.bus.emit(EpisodesAborted(slots=np.arange(slots), reason=reason, **rows))
        for _ in range(later):
            loop.episode(1)
        assert metrics.will_report("episode_return_mean") == is_biased
    (run,) = summaries()
    assert run["biased_by_resets"] == is_biased
    assert run["returns"]["recent_mean"] == (None if is_biased else 1)


@pytest.mark.parametrize(
    ("ticks", "counted"), [((1, 1, 2), 101), ((1, 2, 2), 100), ((1, 2, 3), 100)]
)
def test_the_last_hundred_take_in_whole_steps_of_several_runners(
    process, summaries, ticks, counted
):
    with process(episodes="batched") as loop:
        for tick, slots in zip(ticks, ([0], [1], range(2, 101)), strict=True):
            ones = np.ones(len(slots))
            columns = dict.fromkeys(["returns", "lengths", "terminated", "truncated"], ones)
            loop.bus.emit(EpisodesEnded(slots=list(slots), tick=tick, **columns))
    assert summaries()[0]["recent_episodes"] == counted
