import pytest
from structlog.testing import capture_logs

from rlbus.events import (
    AlgorithmEnd,
    AlgorithmEvent,
    AlgorithmInit,
    HandlerFailed,
    LearnEnd,
    SampleStart,
    TrainResult,
)


def fail(event):
    raise KeyError("boom")


def interrupt(event):
    raise KeyboardInterrupt


@pytest.fixture
def failures(bus):
    heard = []
    bus.subscribe(HandlerFailed, heard.append)
    return heard


def test_one_exception_gives_one_report_and_one_note_at_any_depth(bus, failures):
    later = []
    bus.subscribe(TrainResult, lambda _: bus.emit(SampleStart()))
    bus.subscribe(TrainResult, later.append)
    bus.subscribe(SampleStart, lambda _: bus.emit(LearnEnd()))
    bus.subscribe(LearnEnd, fail)
    with pytest.raises(KeyError) as raised:
        bus.emit(TrainResult())
    (report,) = failures
    assert (report.handler, type(report.failed_event)) == ("fail", LearnEnd)
    assert report.error is raised.value
    assert raised.value.__notes__ == ["rlbus: raised in handler fail, on LearnEnd"]
    assert later == []


@pytest.mark.parametrize(("policy", "count"), [("log", 2), ("disable", 1)])
def test_log_and_disable_warn_and_go_on(bus, failures, policy, count):
    later = []
    bus.subscribe(TrainResult, fail, on_error=policy)
    bus.subscribe(TrainResult, later.append)
    with capture_logs() as logs:
        bus.emit(TrainResult())
        bus.emit(TrainResult())
    assert (len(failures), len(later)) == (count, 2)
    assert [(log["log_level"], log["handler"]) for log in logs] == [("warning", "fail")] * count


def test_keyboard_interrupt_always_propagates(bus, failures):
    bus.subscribe(TrainResult, interrupt, on_error="log")
    with pytest.raises(KeyboardInterrupt):
        bus.emit(TrainResult())
    assert failures == []


def test_a_failing_reporter_does_not_hide_the_error(bus):
    bus.subscribe(HandlerFailed, lambda _: bus.emit(TrainResult()))
    bus.subscribe(TrainResult, lambda _: 1 / 0)
    bus.subscribe(SampleStart, fail)
    with capture_logs() as logs, pytest.raises(KeyError):
        bus.emit(SampleStart())
    assert "ZeroDivisionError" in logs[0]["error"]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ValueError("x"), "failed"),
        (KeyboardInterrupt(), "interrupted"),
        (SystemExit(0), "interrupted"),
        (SystemExit(3), "failed"),
    ],
)
def test_a_run_that_raises_still_ends(bus, error, status):
    heard = []
    bus.subscribe(AlgorithmEvent, heard.append)
    with pytest.raises(type(error)), bus.run("name", {"seed": 1}):
        raise error
    init, end = heard
    assert (init.name, init.config, end.status, end.error) == ("name", {"seed": 1}, status, error)
    assert bus.run_name is None


def test_a_new_run_clears_the_request_and_not_the_clock(bus):
    ends = []
    bus.subscribe(AlgorithmEnd, ends.append)
    with bus.run("one"):
        bus.emit(TrainResult())
        bus.request_stop("solved")
        bus.request_stop("also tired")
        assert bus.stop_requested
    with bus.run("two"):
        assert (bus.stop_requested, bus.clock.iterations) == (False, 1)
        with pytest.raises(RuntimeError, match="nest"), bus.run("three"):
            pass
    assert [(end.status, end.reason) for end in ends] == [
        ("stopped", "solved"),
        ("completed", None),
    ]


@pytest.mark.parametrize(("handler", "error"), [(fail, KeyError), (interrupt, KeyboardInterrupt)])
def test_every_handler_hears_the_end(bus, handler, error):
    ends = []
    bus.subscribe(AlgorithmEnd, handler)
    bus.subscribe(AlgorithmEnd, ends.append, priority=-1)
    with pytest.raises(error), bus.run("name"):
        pass
    assert len(ends) == 1


def test_the_runs_own_error_wins_over_a_handlers(bus):
    ends = []
    bus.subscribe(AlgorithmInit, lambda _: 1 / 0)
    bus.subscribe(AlgorithmEnd, fail)
    bus.subscribe(AlgorithmEnd, ends.append)
    with capture_logs(), pytest.raises(ZeroDivisionError), bus.run("name"):
        pass
    assert [end.status for end in ends] == ["failed"]


def test_one_exception_raised_in_two_emits_is_reported_twice(bus):
    error, reports = KeyError("boom"), []

    def fail_alike(event):
        raise error

    bus.subscribe(TrainResult, fail_alike)
    bus.subscribe(HandlerFailed, reports.append)
    for _ in range(2):
        with pytest.raises(KeyError):
            bus.emit(TrainResult())
    assert len(reports) == 2
