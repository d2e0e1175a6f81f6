from collections import deque

import numpy as np
import pytest

from rlbus.utils import (
    ExponentialSchedule,
    LinearSchedule,
    PiecewiseSchedule,
    add_mixins,
    check,
    check_train_results,
    deep_update,
    force_list,
    force_tuple,
    lstm,
    merge_dicts,
    one_hot,
    relu,
    sigmoid,
    softmax,
)


def test_a_piecewise_schedule_holds_its_end_values():
    schedule = PiecewiseSchedule([(0, 1), (10, 0)])
    assert [schedule(t) for t in (-1, 5, 10, 11)] == [1, 0.5, 0, 0]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: LinearSchedule(0, 1.0), "schedule_timesteps"),
        (lambda: ExponentialSchedule(10, decay_rate=-1), "decay_rate"),
        (lambda: PiecewiseSchedule([(5, 1), (0, 0)]), "in order"),
        (lambda: PiecewiseSchedule([]), "in order"),
        (lambda: one_hot(-1, 3), "found -1"),
        (lambda: one_hot([3], 3), "found 3"),
        (lambda: lstm(np.ones((1, 2, 3)), np.ones((4, 8))), "inputs \\+ units"),
    ],
)
def test_bad_settings_are_named(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


def test_softmax_takes_large_logits_and_sums_to_one():
    assert softmax([1000, 1000]).tolist() == [0.5, 0.5]
    assert softmax([0, -50]).sum() == 1
    assert softmax([0, -50], epsilon=0.25).tolist() == [0.8, 0.2]


@pytest.mark.filterwarnings("error")
def test_sigmoid_does_not_overflow():
    assert sigmoid([-1000, 0, 1000]).tolist() == [0, 0.5, 1]


def test_relu_leaves_its_input_and_takes_integers_and_scalars():
    x = np.array([-np.inf, -1.0, 2.0])
    assert relu(x).tolist() == [0, 0, 2]
    assert x.tolist() == [-np.inf, -1, 2]
    assert relu(np.array([-2, 3]), alpha=0.5).tolist() == [-1, 3]
    assert relu(-3) == 0


def test_lstm_without_biases_uses_zeros():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(2, 4, 3)), rng.normal(size=(5, 8))
    np.testing.assert_array_equal(lstm(x, weights)[0], lstm(x, weights, np.zeros(8))[0])


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ({"a": 1}, {"a": 1, "b": 2}),
        (True, "no"),
        ([1, 2], [1, 3]),
        ([1, 2], [1, 2, 3]),
        (10**17, 10**17 + 1),
        (1.0, 1.00002),
        (None, 0),
        ("ab", ["a", "b"]),
        ([], 0),
        (np.zeros((2, 1)), np.zeros(2)[None]),
        (np.nan, 1.0),
    ],
)
def test_check_finds_any_difference_and_false_accepts_any(x, y):
    for one, other in ((x, y), (y, x)):
        with pytest.raises(AssertionError):
            check(one, other)
        check(one, other, false=True)


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        ({"a": [1, (2.0, "b", None)]}, {"a": (1, [2.00001, "b", None])}, {}),
        (np.ones((2, 3)), 1, {}),
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]]), {}),
        ([np.nan, np.inf], np.array([np.nan, np.inf]), {}),
        (1.0, 1.01, {"decimals": 2}),
        (100.0, 101.0, {"rtol": 0.01}),
        (0.0, 0.5, {"atol": 0.5}),
    ],
)
def test_check_accepts_equal_values(x, y, options):
    check(x, y, **options)
    with pytest.raises(AssertionError, match="expected a difference"):
        check(x, y, false=True, **options)


def test_check_says_where():
    with pytest.raises(AssertionError, match=r"x\['a'\]\[1\] is 2, expected 3"):
        check({"a": [1, 2]}, {"a": [1, 3]})


def test_check_train_results():
    good = {"steps_per_second": 5.0, "episode_len_mean": 2}
    good |= {"episode_return_min": 1, "episode_return_mean": 2, "episode_return_max": 3}
    assert check_train_results(good) is good
    for bad, cause in [
        ({}, "no 'steps_per_second'"),
        ({"steps_per_second": 1, "episode_len_mean": 2}, "no 'episode_return_min'"),
        (good | {"episode_return_max": [3, 4]}, "finite number"),
        (good | {"episode_return_mean": 4}, "not between"),
    ]:
        with pytest.raises(AssertionError, match=cause):
            check_train_results(bad)


def test_force_list_copies_plain_containers_and_wraps_the_rest():
    items = [1]
    assert force_list(items) == items and force_list(items) is not items
    assert [force_list(x) for x in (None, (1,), {1}, deque([1]))] == [[], [1], [1], [1]]
    assert [force_tuple(x) for x in ("ab", {1: 2}, range(2))] == [("ab",), ({1: 2},), (range(2),)]


def test_add_mixins_order():
    a, b, base = (type(name, (), {}) for name in ("A", "B", "Base"))
    assert add_mixins(base, [a, b]).__mro__[1:4] == (a, b, base)
    assert add_mixins(base, [a, b], reversed=True).__mro__[1:4] == (base, b, a)
    assert add_mixins(base, []) is base


def test_deep_update_changes_nothing_when_a_key_is_unknown():
    original = {"a": 1, "b": {"c": 2}}
    with pytest.raises(KeyError, match=r"\['b'\]\['typo'\]"):
        deep_update(original, {"a": 5, "b": {"typo": 3}})
    assert original == {"a": 1, "b": {"c": 2}}


def test_deep_update_lists():
    original = {"open": {"x": {}}, "typed": {"type": 1, "x": 1}, "deep": {"whole": {"x": 1}}}
    new = {"open": {"x": {"y": 2}}, "typed": {"type": 2}, "deep": {"whole": {"y": 2}}}
    assert deep_update(original, new, False, ["open"], ["typed"], ["whole"]) is original
    assert original == new


def test_merge_dicts_copies_the_first_and_shares_the_second():
    first, second = {"a": {"x": [1]}}, {"a": {"y": [2]}}
    merged = merge_dicts(first, second)
    assert merged == {"a": {"x": [1], "y": [2]}} and first == {"a": {"x": [1]}}
    assert merged["a"]["x"] is not first["a"]["x"] and merged["a"]["y"] is second["a"]["y"]


def test_rllibs_names_for_arguments_are_taken():
    assert (force_list(1, to_tuple=True), force_tuple(1, to_tuple=False)) == ((1,), [1])
    assert PiecewiseSchedule(endpoints=[(0, 0), (10, 1)], framework=None)(5) == 0.5
