import asyncio
import io
import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from rlbus.events import Bus, EpisodeAborted, EpisodeEnd, RolloutEnd, TrainResult, rollout
from rlbus.handlers import EarlyStop, Groups, Metrics, Progress, StopAfter, Trace, Transcripts
from rlbus.traces import read_rollouts, read_trace, replay
from support.counting import collect
from support.rollouts import figures, play
from support.traces import rlbus  # noqa: F401


def test_a_rollout_is_an_episode_whose_ids_are_never_averaged(bus):
    bus.add(Metrics(by="task"))
    ends = collect(bus, EpisodeEnd)
    with rollout(bus, task=np.int64(7), group=3, version=0) as r:
        r.tokens += 5
        r.scores["format"] = np.float32(0.5)
        r.scores["judge"] = True  # long after the last token
        r.scores["second judge"] = None
    play(bus, {"judge": -1}, task=8, group=4, tokens=9, truncated=True)
    assert [(e.episode.is_terminated, e.episode.is_truncated) for e in ends] == [
        (True, False),
        (False, True),
    ]
    assert (bus.clock.steps, bus.clock.episodes) == (14, 2)
    found = figures(bus)
    assert {key: found[key] for key in found if key.startswith("custom/")} == {
        "custom/format": 0.5,
        "custom/judge": 0,
    }
    assert (found["episode_return_mean"], found["episode_len_mean"]) == (0.25, 7)
    assert (found["task/7/episode_return_mean"], found["task/8/episode_return_mean"]) == (1.5, -1)


def test_long_tasks_are_shortened_and_stay_apart(bus):
    ends = collect(bus, EpisodeEnd)
    for middle in "ab":
        play(bus, 1, task=5000 * "x" + middle + 5000 * "x")
    tasks = {end.episode.custom_data["task"] for end in ends}
    assert len(tasks) == 2
    assert max(map(len, tasks)) <= 200


@pytest.mark.parametrize("episodes", ["each", "batched"])
def test_the_unscored_and_the_failed_are_counted_and_enter_no_mean(episodes, tmp_path, rlbus):  # noqa: F811
    path, shown = tmp_path / "trace.jsonl", io.StringIO()
    with Bus() as bus:
        for handler in Metrics(), Progress(file=shown), Trace(path, episodes=episodes):
            bus.add(handler)
        with bus.run("agent"):
            play(bus, 2, 4, tokens=10, messages=["a long text"])
            play(bus, None, {}, tokens=100)
            play(bus, *11 * [9], tokens=0, error=TimeoutError())  # in the first call
            play(bus, 9, tokens=1000, error=KeyError())
            found = figures(bus, "episode", "custom")
    assert found == {
        "episode_return_mean": 3,
        "episode_return_min": 2,
        "episode_return_max": 4,
        "episode_len_mean": 10,
        "custom/judge": 3,
        "episodes_aborted": 12,
    }
    assert "return 3," in shown.getvalue()
    (summary,) = json.loads(rlbus("summary", path, "--json").out)
    assert [summary[key] for key in ("steps", "episodes", "aborted_episodes")] == [1220, 4, 12]
    assert summary["returns"]["recent_mean"] == 3
    assert json.loads(rlbus("compare", path, "--json").out)[0]["mean"] == 3
    assert "a long text" not in path.read_text()
    with Bus() as again:
        again.add(metrics := Metrics())
        replay(path, again)
        assert metrics.peek() == found


def test_the_slowest_of_a_batch_never_stand_for_it(tmp_path, rlbus):  # noqa: F811
    def batch(*scores):
        with ExitStack() as stack:
            for score in reversed(scores):
                r = stack.enter_context(rollout(bus))
                r.tokens, r.scores["judge"] = 1, score

    with Bus() as bus:
        bus.add(metrics := Metrics())
        bus.add(Trace(tmp_path / "trace.jsonl"))
        play(bus, *range(102))  # one after another, they are as any episodes
        assert metrics.peek("episode_return_min") == 2
        with bus.run("agent"), rollout(bus):
            batch(*100 * [50])
            bus.emit(TrainResult())  # which ends a wave, even while one is open
            batch(*300 * [1], *100 * [0])
            assert metrics.peek("episode_return_mean") == 0.75
    summary = json.loads(rlbus("summary", tmp_path, "--json").out)[-1]
    assert (summary["returns"]["recent_mean"], summary["recent_episodes"]) == (0.75, 400)


def test_a_score_that_is_nan_is_not_hidden(bus):
    bus.add(Metrics())
    play(bus, 1, math.nan)
    assert math.isnan(figures(bus)["episode_return_mean"])


def test_an_exception_and_a_cancellation_go_on_their_way(bus):
    aborted = collect(bus, EpisodeAborted)

    async def wait():
        with rollout(bus):
            await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(wait(), 0.001))
    with pytest.raises(ZeroDivisionError), rollout(bus) as r:
        r.tokens, r.scores["judge"] = "many", "good"  # which must not hide the error
        r.scores["length"] = 1 / 0
    assert [event.reason for event in aborted] == ["CancelledError", "ZeroDivisionError"]
    with pytest.raises(asyncio.CancelledError), rollout(bus):
        bus.close()
        raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("name", "value", "error", "words"),
    [
        ("scores", {"judge": "0.5"}, TypeError, "the score 'judge' must be a number or None"),
        ("scores", {1: 0.5}, TypeError, "the name of a score"),
        ("scores", 0.5, TypeError, "scores must be a dict"),
        ("tokens", [1, 2], TypeError, "tokens must be a count"),
        ("tokens", -1, TypeError, "tokens must be a count"),
        ("truncated", "length", TypeError, "truncated must be True or False"),
        ("score", 1, AttributeError, "score"),
        ("group", 2, AttributeError, None),
    ],
)
def test_a_mistake_is_refused_and_counts_as_a_failure(bus, name, value, error, words):
    ends = collect(bus, RolloutEnd)
    with pytest.raises(error, match=words), rollout(bus, group=1) as r:
        setattr(r, name, value)
    assert [(end.total, end.group, end.reason is not None) for end in ends] == [(None, 1, True)]


def test_a_group_must_be_an_id(bus):
    with pytest.raises(TypeError, match="group must be an id"), rollout(bus, group=[1]):
        pass


def test_a_handlers_error_leaves_no_group_open(bus):
    bus.add(Groups())
    play(bus, 1, group=0)
    with bus.subscribe(EpisodeEnd, lambda event: 1 / 0), pytest.raises(ZeroDivisionError):
        play(bus, 1, group=0)
    assert figures(bus)["groups/flat"] == 1


def test_the_stop_rules_hear_them_and_another_source_leaves_the_clock(bus):
    bus.add(Metrics())
    bus.add(StopAfter(steps=10))
    bus.add(EarlyStop("episode_return_mean", at_least=1))
    with rollout(bus):  # results may come while the first is still open
        bus.emit(TrainResult())
        bus.emit(TrainResult())
    play(bus, 0, tokens=50, source="eval")
    play(bus, 1, tokens=9)
    assert not bus.stop_requested
    play(bus, 1)
    assert bus.stop_reason == "reached 10 steps"
    bus.emit(TrainResult())
    assert bus.current_run.stops[1].reason == "episode_return_mean is 1, at least 1"


@pytest.fixture
def quick_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(before)


@pytest.mark.thorough
def test_thousands_at_once_in_tasks_and_threads_lose_nothing(tmp_path, quick_switches):
    threads, each = 8, 250
    with Bus() as bus:
        bus.add(Metrics(window=threads * each))
        bus.add(Groups())
        bus.add(Progress(file=io.StringIO(), interval=0.005))
        bus.add(Trace(tmp_path / "trace.jsonl"))
        bus.add(Transcripts(tmp_path / "rollouts.jsonl"))

        async def one(index):
            with rollout(bus, task=index, group=index // 4) as r:
                await asyncio.sleep(0)  # so that all of this thread's are open together
                r.tokens += index % 7
                r.messages.append(f"text {index}")
                r.scores["judge"] = index
                if index % 10 == 0:
                    raise OSError
                if index % 50 == 1:
                    bus.emit(TrainResult())

        async def many(thread):
            own = range(thread, threads * each, threads)
            return await asyncio.gather(*map(one, own), return_exceptions=True)

        with bus.run("agents"), ThreadPoolExecutor(threads) as pool:
            outcomes = list(pool.map(lambda thread: asyncio.run(many(thread)), range(threads)))
            last = figures(bus)
    everyone = range(threads * each)
    ended = [index for index in everyone if index % 10]
    assert {type(one) for own in outcomes for one in own} == {type(None), OSError}
    assert (bus.clock.steps, bus.clock.episodes) == (sum(i % 7 for i in everyone), len(ended))
    assert last["episode_return_mean"] == pytest.approx(np.mean(ended))
    assert last["episodes_aborted"] == len(everyone) - len(ended)
    lines = list(read_trace(tmp_path / "trace.jsonl"))
    assert [line["step"] for line in lines] == sorted(line["step"] for line in lines)
    ends = [line["data"]["episode"] for line in lines if line["event"] == "episode_end"]
    assert sorted(end["return"] for end in ends) == ended
    kept = {one["task"]: one["messages"] for one in read_rollouts(tmp_path)}
    assert kept == {index: [f"text {index}"] for index in everyone}
