import math
import multiprocessing
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rlbus.adapters.gymnasium import wrap
from rlbus.events import Bus, Every, LearnEnd, TrainResult
from rlbus.handlers import Checkpoint, EarlyStop, Evaluate, StopAfter, StopOnNaN, StopOnSignal
from support.libraries import tensor_libraries
from support.runs import Corridor, result

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    ("options", "values", "reason"),
    [
        ({"at_least": 3}, [1, math.nan, 3], "a/b is 3, at least 3"),
        ({"at_most": 0}, [1, -1], "a/b is -1, at most 0"),
        (
            {"patience": 2},
            [1, 0, 2, 2, None, None, math.nan],
            "a/b has not improved in 2 result(s)",
        ),
        ({"patience": 1, "mode": "min"}, [3, 2, 1, 2], "a/b has not improved in 1 result(s)"),
    ],
)
def test_early_stop_fires_on_the_last_value_only(bus, options, values, reason):
    bus.add(EarlyStop("a/b", **options))
    for value in values:
        bus.emit(TrainResult(result={"a/b": 100}, source="eval"))
        assert not bus.stop_requested
        result(bus, a={} if value is None else {"b": value})
    assert bus.stop_reason == reason


@pytest.mark.parametrize(
    "make",
    [
        lambda path: EarlyStop("los", at_most=0),
        lambda path: StopOnNaN("los"),
        lambda path: Checkpoint(path, best="los"),
    ],
)
def test_a_metric_that_never_appears_warns_once_with_the_nearest_key(bus, tmp_path, make):
    bus.add(make(tmp_path))
    with pytest.warns(UserWarning, match="nearest key is 'loss'") as caught, bus.run("short"):
        result(bus, loss=1, entropy=2)
    assert len(caught) == 1


def test_a_run_that_ends_before_its_first_evaluation_is_told_so(bus):
    bus.add(Evaluate(Corridor, lambda obs: 0, every=2))
    bus.add(EarlyStop("evaluation/episode_return_mean", at_least=3))
    with pytest.warns(UserWarning, match="no evaluation has been due"), bus.run("short"):
        result(bus, loss=1)


def test_a_long_run_is_warned_early_unless_it_awaits_an_evaluation(bus):
    bus.add(Evaluate(Corridor, lambda obs: 0, every=30))
    bus.add(EarlyStop("evaluation/episode_return_mean", at_least=3))
    bus.add(EarlyStop("los", at_most=0))
    with pytest.warns(UserWarning, match="'los'") as caught:
        for _ in range(30):
            result(bus, loss=1)
    assert len(caught) == 1 and bus.stop_requested


@pytest.mark.parametrize(
    ("unit", "limit", "steps"),
    [("steps", 5, 5), ("episodes", 2, 6), ("iterations", 2, 8), ("seconds", 70, 7)],
)
def test_stop_after(bus, unit, limit, steps):
    bus.add(StopAfter(**{unit: limit}))
    bus.clock.hold(0.0)
    with wrap(Corridor(3), bus) as env:
        env.reset()
        while not bus.stop_requested:
            bus.clock.hold(bus.clock.seconds + 10)
            if env.step(0)[2]:
                env.reset()
            if bus.clock.steps % 4 == 0:
                result(bus)
    assert (bus.clock.steps, bus.stop_reason) == (steps, f"reached {limit} {unit}")


@pytest.mark.parametrize(
    "make", [lambda path: StopAfter(steps=5), lambda path: Checkpoint(path, every=Every(steps=5))]
)
def test_a_rule_on_steps_warns_when_there_are_none(bus, tmp_path, make):
    bus.add(make(tmp_path))
    with pytest.warns(UserWarning, match="no steps"):
        result(bus)
    result(bus)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    "make", [lambda: StopAfter(iterations=1), lambda: EarlyStop("x", at_least=1)]
)
def test_a_finished_run_stays_finished_when_resumed(tmp_path, make, inside):
    for life in range(2):
        with Bus() as bus:
            bus.add(make())
            bus.add(checkpoint := Checkpoint(tmp_path))
            if not inside:
                checkpoint.restore()
            with bus.run("run"):
                if inside:
                    checkpoint.restore()
                assert bus.stop_requested == bool(life)
                if not life:
                    result(bus, x=1)


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (TrainResult(result={"a": {"loss": np.float32("nan")}}), "a/loss is nan"),
        (LearnEnd(metrics={"norms": np.array([[1, -np.inf]])}), "norms is -inf"),
        (LearnEnd(metrics={"norms": [1, math.inf]}), "norms is inf"),
        (TrainResult(result={"a": "nan", "b": None, "c": 10**400, "d": np.ones(2)}), None),
    ],
)
def test_stop_on_nan(bus, event, reason):
    bus.add(StopOnNaN())
    bus.emit(event)
    assert bus.stop_reason == reason


def test_stop_on_nan_can_be_narrowed(bus):
    bus.add(StopOnNaN(["loss"]))
    result(bus, unused=math.nan, loss=1)
    assert not bus.stop_requested
    result(bus, unused=math.nan, loss=math.nan)
    assert bus.stop_reason == "loss is nan"


def test_a_signal_during_set_up_stops_the_run_and_the_old_handler_comes_back():
    before = signal.getsignal(signal.SIGTERM)
    with Bus() as bus:
        bus.add(StopOnSignal())
        signal.raise_signal(signal.SIGTERM)
        with bus.run("run"):
            assert bus.stop_reason == "received SIGTERM"
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_forked_worker_stays_killable(bus):
    bus.add(StopOnSignal())
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    worker = context.Process(target=lambda: [(ready.set(), time.sleep(0.1)) for _ in range(200)])
    worker.start()
    ready.wait()
    worker.terminate()
    worker.join()
    assert worker.exitcode == -signal.SIGTERM


def test_mistakes(bus):
    for make, cause in [
        (lambda: EarlyStop("x"), "needs"),
        (lambda: EarlyStop("x", at_least=math.nan), "at_least"),
        (lambda: EarlyStop("x", patience=0), "patience"),
        (lambda: EarlyStop("x", patience=1, mode="up"), "mode"),
        (StopAfter, "needs"),
        (lambda: StopAfter(steps=-1), "steps"),
        (lambda: bus.add(StopOnSignal(signal.SIGKILL)), "cannot be caught"),
    ]:
        with pytest.raises(ValueError, match=cause):
            make()
    with ThreadPoolExecutor() as pool, pytest.raises(RuntimeError, match="main thread"):
        pool.submit(bus.add, StopOnSignal()).result()


@tensor_libraries
def test_a_nan_inside_a_tensor_stops_the_run(bus, library):
    bus.add(StopOnNaN())
    result(bus, norms=library([1.0, 2.0], np.float32))
    assert not bus.stop_requested
    result(bus, norms=[library([1.0, math.nan], np.float32)])
    assert bus.stop_reason == "norms is nan"


def test_every_so_many_steps_warns_in_a_loop_that_counts_none(bus, tmp_path):
    bus.add(Checkpoint(tmp_path, every=Every(steps=10)))
    with pytest.warns(UserWarning, match="no steps"):
        result(bus)
    with Bus() as other, pytest.warns(UserWarning, match="no steps"):
        other.subscribe(TrainResult, print, every=Every(steps=10))
        for _ in range(20):
            result(other)
