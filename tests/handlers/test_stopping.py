import math
import multiprocessing
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

from rlbus.adapters.gymnasium import wrap
from rlbus.events import AlgorithmEnd, Bus, Every, LearnEnd, TrainResult
from rlbus.handlers import (
    Checkpoint,
    EarlyStop,
    Evaluate,
    Metrics,
    StopAfter,
    StopOnNaN,
    StopOnSignal,
)
from support.counting import collect
from support.libraries import tensor_libraries
from support.runs import Corridor, end_episode, result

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
def test_a_metric_that_never_appears_raises_with_the_nearest_key(bus, tmp_path, make):
    bus.add(make(tmp_path))
    with pytest.raises(ValueError, match="nearest key is 'loss'"), bus.run("short"):
        result(bus, loss=1, entropy=2)


def test_a_run_that_ends_before_its_first_evaluation_is_told_so(bus):
    bus.add(Evaluate(Corridor, lambda obs: 0, every=2))
    bus.add(EarlyStop("evaluation/episode_return_mean", at_least=3))
    with pytest.warns(UserWarning, match="no evaluation has been due"), bus.run("short"):
        result(bus, loss=1)


def test_a_misspelt_metric_raises_early_unless_it_is_awaited(bus):
    bus.add(Evaluate(Corridor, lambda obs: 0, every=30))
    bus.add(EarlyStop("evaluation/episode_return_mean", at_least=3))
    bus.add(Metrics())
    bus.add(EarlyStop("episode_len_mean", at_least=100))
    bus.add(EarlyStop("los", at_most=0))
    with pytest.raises(ValueError, match="'los'"):
        while True:
            result(bus, loss=1)
    assert bus.clock.iterations == 10
    while not bus.stop_requested:
        result(bus, loss=1)
    end_episode(bus, 1.0)
    assert bus.clock.iterations == 30 and result(bus)["episode_len_mean"] == 1


@pytest.mark.parametrize("ending", ["it comes", "a limit", "a signal"])
def test_a_rare_metric_is_an_error_only_once_the_whole_run_has_lacked_it(bus, ending):
    bus.add(EarlyStop("val_loss", at_most=0))
    outcome = (
        pytest.raises(ValueError, match="'val_loss'") if ending == "a limit" else nullcontext()
    )
    with outcome, bus.run("run"):
        with pytest.warns(UserWarning, match="'val_loss'") as caught:
            for _ in range(25):
                result(bus, loss=1)
        if ending == "it comes":
            result(bus, val_loss=1)
        bus.request_stop("over", "signal" if ending == "a signal" else "limit")
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("rare", "usual"),
    [("val_loss", "value_loss"), ("test_return", "best_return"), ("score_top5", "score_top1")],
)
def test_a_rare_metric_may_look_like_another(bus, rare, usual):
    bus.add(EarlyStop(rare, at_least=2))
    with pytest.warns(UserWarning, match=rare):
        for _ in range(12):
            result(bus, **{usual: 1})
    result(bus, **{rare: 2})
    assert bus.stop_reason == f"{rare} is 2, at least 2"


def test_a_metric_that_has_not_come_hides_no_interruption():
    with pytest.warns(UserWarning, match="'score'"), pytest.raises(KeyboardInterrupt), Bus() as bus:
        bus.add(EarlyStop("score", at_least=2))
        result(bus, loss=1)
        raise KeyboardInterrupt


def test_rules_in_both_directions_on_one_metric_resume_in_any_order(tmp_path):
    for order, losses in ((1, [3, 1, 4]), (-1, [2])):
        low, high = EarlyStop("loss", at_most=0, patience=2), EarlyStop("loss", at_least=9)
        with Bus() as bus:
            for handler in (checkpoint := Checkpoint(tmp_path), *(low, high)[::order]):
                bus.add(handler)
            checkpoint.restore()
            for loss in losses:
                result(bus, loss=loss)
    assert (low.best, low.waited, high.best, high.waited) == (1, 2, 4, 1)
    assert bus.stop_reason == "loss has not improved in 2 result(s)"


def test_early_stop_takes_its_direction_from_its_bound(bus):
    bus.add(EarlyStop("loss", at_most=0.01, patience=3))
    while not bus.stop_requested:
        result(bus, loss=0.5**bus.clock.iterations)
    assert bus.stop_reason == "loss is 0.0078125, at most 0.01"
    with pytest.raises(ValueError, match="needs mode"):
        EarlyStop("loss", at_least=9, at_most=0, patience=3)


def test_each_rule_records_its_kind_and_a_nan_outlives_an_earlier_limit(bus):
    bus.add(StopAfter(iterations=1))
    bus.add(StopOnNaN())
    ends = collect(bus, AlgorithmEnd)
    with bus.run("run"):
        bus.request_stop("my budget is inf")
        assert bus.current_run.diverged is None
        result(bus, loss=math.nan)
        result(bus, loss=math.nan)
    assert [stop.kind for stop in ends[0].stops] == ["user", "limit", "nan"]
    assert (ends[0].reason, bus.current_run.diverged) == ("my budget is inf", "loss is nan")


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
def test_a_rule_on_steps_raises_when_there_are_none(bus, tmp_path, make):
    bus.add(make(tmp_path))
    result(bus)  # one may come before the first step
    with pytest.raises(RuntimeError, match=r"can never fire.*no steps"):
        result(bus)
    with wrap(Corridor(), bus):  # learning from recorded data, before the first step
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


@pytest.mark.parametrize("cls", [TrainResult, LearnEnd])
def test_every_so_many_steps_raises_in_a_loop_that_counts_none(bus, cls):
    bus.subscribe(cls, print, every=Every(steps=10))
    with pytest.raises(RuntimeError, match="no steps"):
        for _ in range(20):
            bus.emit(cls())
