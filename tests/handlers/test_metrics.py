import gc
import io
import math
import sys

import numpy as np
import pytest

from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import ClipReward, Pipeline
from rlbus.events import Bus, EpisodeEnd, TrainResult
from rlbus.handlers import (
    Checkpoint,
    EarlyStop,
    FlightRecorder,
    Metrics,
    Progress,
    StopAfter,
    StopOnNaN,
    Trace,
)
from rlbus.traces import replay
from rlbus.utils import check_train_results
from support.runs import Corridor, end_episode, result


def test_figures_are_absent_until_an_episode_ends_and_then_cover_the_window(bus):
    bus.add(Metrics(window=2))
    assert list(check_train_results(result(bus))) == ["steps_per_second"]
    for total, length in [(100, 1), (1, 2), (5, 4)]:
        end_episode(bus, total, length)
    end_episode(bus, 1000, source="eval")
    expected = {"episode_return_mean": 3, "episode_return_min": 1, "episode_return_max": 5}
    assert result(bus) == result(bus) == {**expected, "episode_len_mean": 3, "steps_per_second": 0}


def test_returns_are_raw_and_custom_data_comes_from_handlers_added_later(bus):
    bus.add(metrics := Metrics())
    bus.subscribe(EpisodeEnd, lambda e: e.episode.custom_data.update(e.episode.get_infos(-1)))
    with wrap(Corridor(2, reward=7.0), bus, Pipeline([ClipReward(sign=True)])) as env:
        env.reset()
        assert [env.step(0)[1] for _ in range(2)] == [1, 1]
    assert result(bus)["episode_return_mean"] == metrics.peek("episode_return_mean") == 14
    assert result(bus)["custom/t"] == 2


def test_custom_numbers_are_means_over_the_episodes_that_have_them(bus):
    bus.add(Metrics())
    odd = {
        "won": np.True_,
        "deep": {"x": np.float32(2)},
        "text": "a",
        "list": [1],
        "big": np.ones(3),
    }
    odd["cycle"] = odd
    end_episode(bus, 0, custom=odd)
    end_episode(bus, 0, custom={"won": False})
    custom = {key: value for key, value in result(bus).items() if key.startswith("custom/")}
    assert custom == {"custom/won": 0.5, "custom/deep/x": 2}


def test_a_nan_return_shows_and_equal_returns_have_their_own_mean(bus):
    bus.add(Metrics())
    for _ in range(10):
        end_episode(bus, 0.1)
    assert result(bus)["episode_return_mean"] == 0.1
    end_episode(bus, math.nan)
    assert all(math.isnan(value) for key, value in result(bus).items() if "return" in key)


def test_a_game_counts_once_and_each_policy_apart(bus):
    bus.add(Metrics())
    end_episode(bus, 1, 2, agent="a", policy="red")
    end_episode(bus, 3, 4, agent="b", policy="red")
    assert "episode_return_mean" not in result(bus)
    end_episode(bus, 10, 5, agent="c", game_return=14, game_length=6)
    found = result(bus)
    assert (found["episode_return_min"], found["episode_len_mean"]) == (14, 6)
    assert found["policy/red/episode_return_mean"] == 2
    assert found["policy/c/episode_return_mean"] == 10


def test_the_rate_is_since_the_last_result_and_leaves_out_restored_steps(bus, tmp_path):
    bus.add(Metrics())
    bus.add(checkpoint := Checkpoint(tmp_path))
    bus.clock.advance(steps=1000)
    bus.clock.hold(50.0)
    checkpoint.save()
    checkpoint.restore()
    for seconds, rate in [(1050.0, 0.5), (1300.0, 2)]:
        bus.clock.advance(steps=500)
        bus.clock.hold(seconds)
        assert result(bus)["steps_per_second"] == pytest.approx(rate, rel=0.01)


def test_logged_values_merge_by_weight_and_last_one_result_even_in_a_reused_dict(bus):
    bus.add(metrics := Metrics())
    worker, reused = Metrics(), {}
    for _ in range(3):
        worker.log_dict({"a": {"b": 0}})
    metrics.log_value(("a", "b"), 4)
    metrics.aggregate([worker.reduce()])
    with metrics.log_time("time"):
        assert metrics.peek("a/b") == metrics.peek(("a", "b")) == metrics.peek()["a/b"] == 1
    assert bus.emit(TrainResult(result=reused)).result["a/b"] == 1 and "time" in reused
    assert list(bus.emit(TrainResult(result=reused)).result) == ["steps_per_second"]


def test_two_on_one_source_are_refused(bus):
    bus.add(Metrics())
    bus.add(Metrics(source="eval"))
    with pytest.raises(ValueError, match="overwrite"):
        bus.add(Metrics(10))


def test_a_replay_gives_the_live_figures_and_decision(tmp_path):
    def listen(bus):
        bus.add(Metrics(2))
        bus.add(EarlyStop("episode_return_mean", at_least=3))
        bus.subscribe(TrainResult, lambda event: seen.append(event.result), priority=-300)

    seen = []
    with Bus() as live, live.run("live"):
        live.add(Trace(tmp_path / "trace.jsonl"))
        listen(live)
        while not live.stop_requested:
            live.clock.advance(steps=5, episodes=1)
            end_episode(live, live.clock.episodes)
            result(live, loss=0.5)
    with Bus() as again:
        listen(again)
        replay(tmp_path / "trace.jsonl", again)
    assert seen[:4] == seen[4:] and again.stop_reason == live.stop_reason


@pytest.mark.slow
def test_memory_stays_flat_over_100_000_episodes(bus, tmp_path):
    for handler in (
        Metrics(),
        Progress(file=io.StringIO()),
        EarlyStop("episode_return_mean", patience=10**6),
        StopAfter(episodes=10**6),
        StopOnNaN(),
        Checkpoint(tmp_path / "saved", every=10, best="episode_return_max"),
        FlightRecorder(tmp_path / "flight.jsonl"),
    ):
        bus.add(handler)
    blocks = []
    for _ in range(10):
        for _ in range(10):
            for episode in range(1000):
                end_episode(bus, episode, custom={f"key{bus.clock.episodes + episode}": 1.0})
            bus.clock.advance(steps=1000, episodes=1000)
            result(bus)
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[-1] - blocks[3] < 2000  # one object kept per episode would be 60,000


def test_texts_in_custom_data_are_not_kept(bus):
    bus.add(metrics := Metrics())
    end_episode(bus, 1.0, custom={"answer": "a long text", "tries": "many"})
    end_episode(bus, 1.0, custom={"answer": "another", "tries": 3})
    assert metrics.state_dict()["episodes"]["custom"] == [{}, {"custom/tries": 3}]
    assert result(bus)["custom/tries"] == 3
