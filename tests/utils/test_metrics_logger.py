import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlbus.utils import MetricsLogger, metrics, reductions
from rlbus.utils.archive import read_archive, write_archive

AFTER_1_2_6 = {
    "ema": 1.0599,
    "mean": 3,
    "min": 1,
    "max": 6,
    "sum": 9,
    "lifetime_sum": 9,
    "item": 6,
    "item_series": [1, 2, 6],
    "percentiles": {0: 1, 50: 2, 75: 4, 90: 5.2, 95: 5.6, 99: 5.92, 100: 6},
}


def logged(values, **settings):
    logger = MetricsLogger()
    for value in values:
        logger.log_value("x", value, **settings)
    return logger


@pytest.mark.parametrize("reduce", AFTER_1_2_6)
def test_each_reduction_alone_stored_and_merged(reduce, tmp_path):
    logger, expected = logged([1, 2, 6], reduce=reduce), pytest.approx(AFTER_1_2_6[reduce])
    write_archive(tmp_path / "f", logger.state_dict(), kind="test", version=1)
    loaded, driver = MetricsLogger(), MetricsLogger()
    loaded.load_state_dict(read_archive(tmp_path / "f", kind="test", version=1))
    driver.aggregate([loaded.reduce()])
    assert logger.peek("x") == expected and driver.peek("x") == expected
    assert logger.compile()["x"] == expected
    assert ("x" in logger.compile()) == (reduce in ("ema", "lifetime_sum"))


def test_defaults_windows_and_nan():
    assert logged([1, 2, 6]).peek("x") == pytest.approx(1.0599)
    assert logged([1, 2, 6], window=2).peek("x") == 4
    assert logged([1, math.nan, np.array([3.0])], reduce="mean").peek("x") == 2
    assert math.isnan(logged([math.nan], reduce="mean").compile()["x"])
    emptied = logged([1], window=5)
    emptied.reduce()
    assert math.isnan(emptied.peek("x"))


def test_a_merged_mean_is_weighted_and_not_a_mean_of_means():
    driver = MetricsLogger()
    driver.aggregate([logged(values, reduce="mean").reduce() for values in ([0, 0, 0], [4])])
    assert driver.peek("x") == 1


@given(
    st.lists(st.lists(st.integers(-99, 99), min_size=1, max_size=6), min_size=1, max_size=4),
    st.sampled_from(["mean", "min", "max", "sum"]),
    st.sampled_from([None, 1, 3]),
)
def test_merging_equals_pooling_each_window(parts, reduce, window):
    driver, *workers = (logged(part, reduce=reduce, window=window) for part in parts)
    for _ in range(2):  # the second round has nothing new
        driver.aggregate([worker.reduce() for worker in workers])
    pooled = [value for part in parts for value in part[-(window or 99) :]]
    assert driver.peek("x") == pytest.approx(getattr(np, reduce)(pooled))


def test_lifetime_sums_count_once_and_averages_merge_by_weight():
    driver, worker = MetricsLogger(), MetricsLogger()
    for _ in range(3):
        worker.log_value("x", 2, "lifetime_sum")
        driver.aggregate([worker.reduce()])
        driver.compile()
    assert (driver.peek("x"), worker.peek("x")) == (6, 0)
    driver.aggregate([logged([0, 0, 0]).reduce(), logged([4]).reduce()], key="ema")
    assert driver.peek(("ema", "x")) == 1


def test_nested_keys_dicts_and_times(monkeypatch):
    logger = MetricsLogger()
    for value in (1, 3):
        logger.log_dict({"b": {"c": value}}, key="a")
    with monkeypatch.context() as patch:
        patch.setattr(metrics.time, "perf_counter", iter([10, 12.5]).__next__)
        with logger.log_time(("a", "t")):
            pass
    assert logger.peek("a") == {"b": {"c": 2}, "t": 2.5}
    assert logger.peek("none", default=0) == 0
    with pytest.raises(KeyError, match="none"):
        logger.peek("none")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda log: log("x", 1, "sum"), "first logged with reduce='mean'"),
        (lambda log: log("x", "3"), "one number"),
        (lambda log: log("y", np.ones(2)), "one number"),
        (lambda log: log(("x", "y"), 1), "both a value and other keys"),
        (lambda log: log("y", 1, "ema", 5), "no window"),
        (lambda log: log("y", 1, "mean", ema_coeff=0.1), "ema_coeff"),
        (lambda log: log("y", 1, "median"), "must be one of"),
    ],
)
def test_mistakes_change_nothing(call, cause):
    logger = logged([5], reduce="mean")
    with pytest.raises((TypeError, ValueError), match=cause):
        call(logger.log_value)
    assert logger.peek() == {"x": 5}


def test_a_failed_merge_changes_nothing():
    driver = logged([5], reduce="mean")
    with pytest.raises(ValueError, match="first logged"):
        driver.aggregate([logged([1], reduce=name).reduce() for name in ("mean", "sum")])
    assert driver.peek("x") == 5


def test_memory_has_limits(monkeypatch):
    monkeypatch.setattr(reductions, "MAX_SERIES", 3)
    monkeypatch.setattr(metrics, "MAX_KEYS", 3)
    with pytest.raises(ValueError, match="at most 3 values"):
        logged(range(4), reduce="percentiles")
    with pytest.raises(ValueError, match="at most 3 keys"):
        MetricsLogger().log_dict(dict.fromkeys("abcd", 1))


def test_the_calls_that_rllibs_callbacks_make():
    logger = MetricsLogger()
    for _ in range(2):
        logger.log_value(("a", "cleared"), 1, reduce="sum", clear_on_reduce=True)
        logger.log_value(("a", "kept"), 1, reduce="sum", clear_on_reduce=False)
        figures = logger.compile()
    assert figures == {"a": {"cleared": 1, "kept": 2}}
    logger.log_dict(value_dict={"b": 5})
    assert "a" in logger and ("a", "kept") in logger and "kept" not in logger
    logger.delete("a", "kept")
    assert ("a", "kept") not in logger and logger.peek("b", compile=False) == [5]
    with pytest.raises(KeyError, match="kept"):
        logger.delete("a", "kept")
    logger.reset()
    assert logger.peek() == {}
