import math

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlbus.adapters import Stream
from rlbus.adapters.gymnasium import wrap
from rlbus.events import Bus, EnvStep, Episode, EpisodeEnd, EpisodesEnded, EpisodeTracker
from rlbus.handlers import Checkpoint, Evaluate, FromInfo, Metrics, StopOnNaN
from support.counting import collect
from support.libraries import STRICT, every_library, transfers
from support.runs import Corridor, end_episode, result
from support.steps import start, step


class Task(Corridor):
    """Its terms are `t` and -1 on step `t`. Only the reset names it, and only the end a success."""

    def reset(self, **options):
        return super().reset(**options)[0], {"task": f"t{self.length}", "terms": {"speed": 1000.0}}

    def step(self, action):
        *outcome, _ = super().step(action)
        info = {"terms": {"speed": float(self.t), "cost": -1.0}}
        return *outcome, info | ({"success": self.length == 3} if outcome[2] else {})


def tasks(mode):
    return SyncVectorEnv([lambda n=n: Task(n) for n in (3, 4)], autoreset_mode=mode)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_figures_by_task_in_every_autoreset_mode(bus, mode, monkeypatch):
    monkeypatch.setattr(Episode, "__init__", lambda *a, **k: pytest.fail("one was built"))
    bus.add(FromInfo(sums="terms", lasts=["success", "task"]))
    bus.add(metrics := Metrics(window=2, by="task"))
    with wrap(tasks(mode), bus) as envs:
        envs.reset()
        envs.step(np.zeros(2, int))
        envs.reset()  # what the aborted episodes had summed is gone
        for _ in range(25):
            ends = envs.step(np.zeros(2, int))[2]
            if mode is AutoresetMode.DISABLED and ends.any():
                envs.reset(options={"reset_mask": ends})
    metrics.load_state_dict(metrics.state_dict())
    found = result(bus)
    names = "episode_return_mean", "custom/terms/speed", "custom/terms/cost", "custom/success"
    assert [found[f"task/t3/{name}"] for name in names] == [3, 6, -3, 1]
    assert [found[f"task/t4/{name}"] for name in names] == [4, 10, -4, 0]


def test_a_single_environment_evaluations_and_single_endings_get_them(bus):
    bus.add(FromInfo(sums="terms/speed", lasts="success"))
    bus.add(Evaluate(lambda: Task(4), lambda obs: 0, episodes=2))
    ends = collect(bus, EpisodeEnd)
    found = result(bus)
    assert (found["evaluation/custom/terms/speed"], found["evaluation/custom/success"]) == (10, 0)
    assert [end.episode.custom_data for end in ends] == [{"terms/speed": 10, "success": 0}] * 2


def rollout():
    rng = np.random.default_rng(0)
    terms, ends = rng.integers(0, 9, (40, 5)).astype(np.float32), rng.random((40, 5)) < 0.1
    expected, began = [], [0] * 5
    for t, slot in np.argwhere(ends):
        expected.append({"x": terms[began[slot] : t + 1, slot].sum(), "y": -terms[t, slot]})
        began[slot] = t + 1
    return terms, ends, expected


@every_library
@pytest.mark.parametrize("is_recorded", [False, True])
def test_every_library_stepped_or_recorded(bus, library, is_recorded):
    (terms, ends, expected), heard = rollout(), collect(bus, EpisodeEnd)
    bus.add(FromInfo(sums="x", lasts="y"))
    if is_recorded:
        bus.add(tracker := EpisodeTracker())
        tracker.record(library(terms), library(ends), info=library({"x": terms, "y": -terms}))
    else:
        with Stream(bus, num_envs=5) as stream:
            stream.reset(obs := np.zeros((5, 1)))
            for x, done in zip(terms, ends, strict=True):
                stream.step(obs, x, done, done & False, info=library({"x": x, "y": -x}))
    assert [end.episode.custom_data for end in heard] == expected


def test_tensors_stay_on_their_device_until_an_episode_ends(bus):
    bus.add(EpisodeTracker())
    bus.add(FromInfo(sums=["a", "b"]))
    bus.emit(start(0, 0))
    info = STRICT({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    with transfers() as shapes:
        for _ in range(5):
            bus.emit(step(1, 1, info=info))
        assert shapes == []
        bus.emit(step(1, 1, info=info, terminated=[1, 0]))
    assert shapes == [(4,)]


@pytest.mark.parametrize("slots", [False, True])
def test_across_a_resume(tmp_path, slots):
    for life in range(2):
        with Bus() as bus:
            for handler in (EpisodeTracker(), FromInfo("x"), Metrics(), Checkpoint(tmp_path)):
                bus.add(handler)
            bus.emit(start(0))
            handler.restore(slots=slots)
            if not slots:
                bus.emit(start(0))
            bus.emit(step(1, info={"x": np.array([10.0**life])}, terminated=[life]))
            found = result(bus)
    assert found["custom/x"] == (11 if slots else 10)


def test_a_sum_that_is_seldom_given_is_zero_elsewhere(bus):
    for handler in (EpisodeTracker(), FromInfo("bonus"), Metrics()):
        bus.add(handler)
    for info in ({}, {}, {"bonus": 8}, {}):
        bus.emit(start(0))
        bus.emit(step(1, info=[info], terminated=[True]))
    assert result(bus)["custom/bonus"] == 2


@pytest.mark.parametrize(
    ("key", "nearest", "steps"), [("terms/sped", "terms/speed", 3), ("succeeded", "success", 9)]
)
def test_a_key_that_never_appears_names_the_nearest(key, nearest, steps):
    with pytest.raises(ValueError, match=f"{key!r}; the nearest key is {nearest!r}"), Bus() as bus:
        bus.add(FromInfo(lasts=key))
        with bus.run("run"), wrap(Task(3), bus) as env:
            for _ in range(3):
                env.reset()
                for _ in range(3):
                    env.step(0)
    assert bus.clock.steps == steps


def test_what_is_no_number_for_each_slot_is_refused(bus):
    bus.add(FromInfo(sums="x"))
    with pytest.raises(ValueError, match=r"info\['x'\] .* each of 2 slot.*shape \(\)"):
        bus.emit(EnvStep(obs=None, reward=[0, 0], info={"x": np.array(0.5)}))
    with pytest.raises(TypeError, match="cannot sum 'x'"):
        bus.emit(EnvStep(obs=None, reward=[0], info=[{"x": "text"}]))
    with pytest.raises(ValueError, match="cannot be in both"):
        FromInfo("x", "x")


def test_ids_name_the_groups_and_are_not_averaged(bus):
    bus.add(Metrics(by="level"))
    for total, level in ((1, 7), (3, 7), (10, 2)):
        end_episode(bus, total, custom={"level": level})
    end_episode(bus, 2)
    found = result(bus)
    assert [found[f"{key}episode_return_mean"] for key in ("", "level/7/", "level/2/")] == [
        4,
        2,
        10,
    ]
    assert "custom/level" not in found


def test_a_misspelt_key_to_group_by_is_refused(bus):
    bus.add(Metrics(by="levle"))
    result(bus)
    end_episode(bus, 1, custom={"levle_up": 1, "speed": 2})
    result(bus)
    end_episode(bus, 1, custom={"levl": "cave"})
    with pytest.raises(ValueError, match="'levle'; the nearest key is 'levl'"):
        result(bus)


def test_an_integer_that_no_float_holds_is_no_figure(bus):
    bus.add(Metrics())
    end_episode(bus, 1, custom={"digest": 2**2048, "coins": 3})
    assert {key for key in result(bus) if key.startswith("custom/")} == {"custom/coins"}


def test_an_integer_that_no_float_holds_is_refused_only_under_a_key_that_is_asked_for():
    event = EnvStep(obs=None, reward=[0], info=[{"digest": 2**2048, "coins": 3}])
    assert list(event.info_columns()) == ["coins"]
    with pytest.raises(ValueError, match=r"info\['digest'\] .* an integer of 2,049 bits"):
        event.info_columns(["digest"])


@pytest.mark.parametrize("steps_before", [0, 2])
def test_an_episode_that_began_unheard_has_no_sums(bus, steps_before):
    ends = collect(bus, EpisodeEnd)
    with wrap(tasks(AutoresetMode.SAME_STEP), bus) as envs:
        envs.reset()
        for number in range(8):
            if number == steps_before:
                bus.add(FromInfo(sums="terms/speed", lasts="success"))
            envs.step(np.zeros(2, int))
    found = [end.episode.custom_data for end in ends]
    assert [one["success"] for one in found] == [1, 0, 1, 0]
    firsts = [None, None] if steps_before else [6, 10]
    assert [one.get("terms/speed") for one in found] == [*firsts, 6, 10]


@pytest.mark.parametrize("reduce", ["mean", "max", "sum", "ema", "lifetime_sum"])
def test_a_logged_nan_reaches_one_result(bus, reduce):
    bus.add(metrics := Metrics())
    bus.add(StopOnNaN())
    other = Metrics()
    for value in (2.0, math.nan):
        other.log_value("loss", value, reduce)
    other.load_state_dict(other.state_dict())
    metrics.aggregate([other.reduce()])
    assert math.isnan(result(bus)["loss"]) and bus.stop_reason == "loss is nan"
    metrics.log_value("loss", 2.0, reduce)
    assert result(bus)["loss"] == (4 if reduce == "lifetime_sum" else 2)


def test_a_sum_that_another_source_had_first_is_zero_until_it_comes(bus):
    bus.add(FromInfo(sums=["goal", "terms"]))
    ends = collect(bus, EpisodesEnded)
    for source, info in (("eval", {"goal": np.ones(1), "terms": {"a": np.ones(1)}}), ("train", {})):
        with Stream(bus, num_envs=1, source=source) as stream:
            stream.reset(obs := np.zeros((1, 1)))
            stream.step(obs, [0.0], [True], [False], info=info)
    assert [{key: list(column) for key, column in end.custom.items()} for end in ends] == [
        {"goal": [1], "terms/a": [1]},
        {"goal": [0]},
    ]


def test_a_missing_key_does_not_hide_the_error_that_closes_the_bus():
    with pytest.raises(KeyboardInterrupt) as caught, Bus() as bus:
        bus.add(FromInfo(sums="unlike_any"))
        end_episode(bus, 1)
        raise KeyboardInterrupt
    assert caught.value.__context__ is None
