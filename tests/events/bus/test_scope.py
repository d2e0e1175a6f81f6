"""What a handler declares about the events that are its business."""

import numpy as np
import pytest

import rlbus
from rlbus.events import (
    AlgorithmInit,
    Bus,
    EnvStep,
    EpisodeEnd,
    EpisodeTracker,
    Event,
    Every,
    LearnEnd,
    Stop,
    TrainResult,
)
from rlbus.handlers import (
    ApplySchedule,
    Background,
    Checkpoint,
    EarlyStop,
    FlightRecorder,
    FromInfo,
    Metrics,
    Progress,
    Recorder,
    StopAfter,
    StopOnNaN,
    Trace,
)
from support.runs import result


def recorder(bus, wrapper=lambda handler: handler, **scope):
    vars(handler := Recorder()).update(scope)
    bus.add(wrapper(handler))
    return handler.events


@pytest.mark.parametrize("wrapper", [lambda handler: handler, Background])
def test_the_bus_applies_a_declared_scope(wrapper):
    with Bus() as bus:
        of_eval = recorder(bus, wrapper, hears_source="eval")
        local = recorder(bus, wrapper, hears_relayed={TrainResult: False})
        first = recorder(bus, wrapper, rank_zero_only=True)
        bus.emit(AlgorithmInit())
        bus.emit(TrainResult(source="eval"))
        bus.rank = 1
        bus.emit(TrainResult(runner=2))
        bus.emit(LearnEnd(runner=2))
    assert [type(one) for one in of_eval] == [AlgorithmInit, TrainResult]
    assert [type(one) for one in local] == [AlgorithmInit, TrainResult, LearnEnd]
    assert [one.runner for one in first] == [None, None]


def test_hears_goes_by_the_scope(bus):
    recorder(bus, hears_source={EpisodeEnd: "eval"}, hears_relayed=False)
    assert bus.hears(EpisodeEnd, "eval") and not bus.hears(EpisodeEnd)
    assert bus.hears(LearnEnd) and not bus.hears(LearnEnd, relayed=True)
    assert "source='eval'" in bus.describe()


@pytest.mark.parametrize(
    "scope", [{"hears_source": 0}, {"hears_relayed": "no"}, {"rank_zero_only": {int: True}}]
)
def test_a_wrong_scope_is_refused(bus, scope):
    with pytest.raises(TypeError, match=r"must be|event class"):
        recorder(bus, **scope)
    assert bus.handlers == ()


@pytest.mark.parametrize(
    "option",
    [{"every": 5}, {"every": Every(steps=9)}, {"once": True}, {"when": bool}, {"exclude": Event}],
)
def test_stock_handlers_refuse_filters_that_would_falsify_them(bus, tmp_path, option):
    for handler in (
        ApplySchedule(float, print),
        Checkpoint(tmp_path),
        EarlyStop("x", patience=1),
        FromInfo("x"),
        Metrics(),
        Progress(),
        StopAfter(steps=1),
        StopOnNaN(),
    ):
        with pytest.raises(TypeError, match=f"refuses {next(iter(option))}"):
            bus.add(handler, **option)
    assert bus.handlers == ()


def test_a_source_is_refused_unless_it_is_the_handler_s_own(bus):
    with pytest.raises(TypeError, match=r"refuses source='eval'.*help\(Metrics\)"):
        bus.add(Metrics(), source="eval")
    bus.add(Metrics(source="eval"), source="eval")
    bus.add(Metrics(), source="train")


def test_every_nth_result_is_the_same_after_a_resume(bus):
    fired = []
    bus.clock.load_state_dict({**bus.clock.state_dict(), "iterations": 6})
    bus.subscribe(TrainResult, lambda e: fired.append((e.source, bus.clock.iterations)), every=4)
    for _ in range(6):
        result(bus)
        bus.emit(TrainResult(source="eval"))
    assert fired == [("train", 8), ("eval", 10), ("train", 12)]


def test_a_restore_undoes_a_nan_and_keeps_the_request(bus):
    with bus.run("first"):
        first = bus.current_run
        bus.request_stop("loss is nan", "nan")
        bus.current_run.resume("abc")
        assert first.stops == (Stop("nan", "loss is nan", undone=True),)
        assert (first.diverged, bus.run_id, bus.resumed) == (None, "abc", True)
    with bus.run("second"):
        assert bus.current_run is not first and not (bus.stop_requested or bus.resumed)
    with pytest.raises(ValueError, match="kind must be"):
        bus.request_stop("why", "tired")


def test_advice_fits_the_mistake(bus):
    async def passes(event):
        return True

    with pytest.raises(TypeError, match=r"cannot be async$"):
        bus.subscribe(TrainResult, print, when=passes)
    with pytest.raises(TypeError, match=r"did you mean on_episode_end\?"):
        bus.add(type("Misspelt", (), {"on_episode_ended": lambda self, event: None})())


def test_the_bus_tells_of_each_added_object_and_of_its_closing():
    def refuse(handler):
        if isinstance(handler, Progress):
            raise KeyError

    seen = []
    with Bus() as bus:
        bus.added.connect(refuse)
        bus.closing.connect(lambda bus: seen.append(bus.handlers), weak=False)
        bus.add(metrics := Metrics())
        with pytest.raises(KeyError):
            bus.add(Progress())
    bus.close()
    assert seen == [(metrics,)]


def rewards_saved_after(bus, steps):
    bus.add(tracker := EpisodeTracker())
    bus.emit(EnvStep.start(obs := np.zeros((2, 1))))
    for _ in range(steps):
        bus.emit(EnvStep(obs=obs, reward=[1.0, 2.0]))
    episodes = tracker.state_dict()["slots"]["episodes"]
    assert [episodes[slot]["return"] for slot in (0, 1)] == [steps, 2 * steps]
    return len(episodes[0]["rewards"])


def test_old_rewards_are_not_kept_for_the_stock_handlers(tmp_path):
    more = [FlightRecorder(tmp_path / "flight.jsonl"), Background(Trace(tmp_path / "more.jsonl"))]
    with rlbus.run(tmp_path, handlers=more) as bus:
        assert rewards_saved_after(bus, 700) <= 256


@pytest.mark.parametrize(
    ("scope", "keeps_all"),
    [({}, True), ({"reads_steps": False}, False), ({"reads_steps": {EpisodeEnd: False}}, True)],
)
def test_old_rewards_are_kept_while_any_handler_may_read_them(tmp_path, scope, keeps_all):
    with Bus() as bus:
        bus.add(Trace(tmp_path / "trace.jsonl"))
        recorder(bus, **scope)
        assert (rewards_saved_after(bus, 700) == 700) is keeps_all
