"""The kernels against plain arithmetic, on each library that they serve."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rlbus import kernels
from rlbus.kernels import compensated, generic
from support.libraries import JAX, NUMPY, STRICT, STRICT32, TORCH, every_library, on, transfers

both_forms = pytest.mark.parametrize("form", [kernels, generic], ids=["in use", "generic"])


class Moments(NamedTuple):
    samples: int
    mean: np.ndarray
    squares: np.ndarray


NOTHING = Moments(0, np.zeros(1), np.zeros(1))


def flags(*texts):
    return [np.array([letter == "x" for letter in text]) for text in texts]


@both_forms
def test_flags_and_slots(form):
    none, some, every = flags("...", ".x.", "xxx")
    assert [form.any_set(none), form.any_set(none, some), form.any_set()] == [False, True, False]
    assert [form.all_set(each) for each in (some, every, none[:0])] == [False, True, True]
    assert [form.is_increasing(np.array(x)) for x in ([0, 2], [2, 2], [])] == [True, False, True]
    reward = np.array([1.0, np.nan, 3.0])
    assert form.clear_rows(reward, none) is reward
    assert form.clear_rows(reward, some).tolist() == [1, 0, 3]
    assert form.are_columns("ndb", np.arange(3), reward, some)
    wrong = (reward, some[:2], some.tolist(), some[:, None], np.ma.array(some))
    assert not any(form.are_columns("db", reward, column) for column in wrong)


@both_forms
def test_a_first_row_begins_an_episode_and_never_ends_one(form):
    step = flags("x.x.", ".x..", "..x.")
    returns, began, ended = form.advance_episodes(np.ones(4), np.array([1, 2, np.nan, 4]), *step)
    assert (returns.tolist(), began.tolist(), ended.tolist()) == ([2, 3, 0, 5], [2], [0, 1])
    assert_array_equal(form.advance_slots(*flags("...x"), *step), flags("xx..", "..xx"))


@both_forms
@on(NUMPY, STRICT)
def test_moments_are_those_of_all_kept_rows_whatever_the_offset(form, library):
    rng, moments = np.random.default_rng(0), NOTHING
    data, left_out = rng.normal(1e9, 1, (300, 3)), rng.random(300) < 0.2
    for part in np.split(np.arange(300), [1, 1, 2, 200]):
        if not moments.samples:
            moments = Moments(0, library(NOTHING.mean), library(NOTHING.squares))
        moments = form.update_moments(moments, library(data[part]), left_out[part])
    kept = data[~left_out] - 1e9
    assert moments.samples == len(kept)
    assert_allclose(library.read(moments.mean) - 1e9, kept.mean(0), atol=1e-6)
    assert_allclose(library.read(moments.squares), kept.var(0) * len(kept), rtol=1e-6)
    expected = ((kept - kept.mean(0)) / (kept.std(0, ddof=1) + 1e-6)).clip(-2, 2)
    found = form.normalize(moments, library(data[~left_out]), True, True, 2.0)
    assert_allclose(library.read(found), expected, atol=1e-5)


@both_forms
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e140])
@pytest.mark.parametrize("left_out", [None, *flags("x.")])
def test_a_value_out_of_range_gives_no_moments(form, value, left_out):
    rows = np.array([[value], [1.0]])
    assert form.update_moments(NOTHING, rows, left_out) is None
    assert form.update_moments(NOTHING, rows[:1], None) is None
    assert not form.in_range(rows)


@both_forms
def test_rewards_are_divided_by_the_deviation_of_the_returns(form):
    reward, (first,) = np.array([1, 9, 2, 5], np.float32), flags(".x..")
    before = np.array([2.0, 0, 4, 2])
    moments, returns, scaled = form.scale_rewards(NOTHING, before, reward, first, 0.5, 2.0, True)
    assert (returns.tolist(), moments.samples, scaled.dtype) == ([2, 0, 4, 6], 3, np.float32)
    assert_allclose(scaled, [0.5, 0, 1, 2], rtol=1e-6)


@both_forms
@every_library
@pytest.mark.parametrize(("outer", "inner"), [(5, 1), (2, 40)])
@pytest.mark.parametrize("pads_with_first", [False, True])
def test_windows_are_each_slots_last_frames(form, library, outer, inner, pads_with_first):
    rng, blank = np.random.default_rng(0), np.full((outer, 1, inner), 7, np.uint8)
    frames, oldest, kept = library(np.zeros((3, outer, 4, inner), np.uint8)), 0, {}
    for step in range(14):
        slots = rng.permutation(3)[:2] if step % 3 == 2 else None
        listed = range(3) if slots is None else slots
        values = rng.integers(0, 255, (len(listed), outer, 1, inner), np.uint8)
        fresh = rng.random(len(listed)) < (0.15 if step else 1)
        padding = None if pads_with_first else library(blank)
        frames, oldest, windows = form.push_frame(
            frames, oldest, library(values), slots, fresh, padding
        )
        for slot, value, begins in zip(listed, values, fresh, strict=True):
            if begins:
                kept[slot] = [value if pads_with_first else blank] * 3
            kept[slot].append(value)
        expected = np.array([np.concatenate(kept[slot][-4:], axis=1) for slot in listed])
        assert_array_equal(library.read(windows), expected, strict=True)


@both_forms
@every_library
def test_advantages_stop_at_each_kind_of_end(form, library):
    terminated, truncated, first = (x[:, None] for x in flags(".x....", "....x.", "..x..."))
    rewards, values = np.arange(1.0, 7)[:, None], np.ones((6, 1))
    next_values = np.where(terminated | first, np.nan, 4.0)
    columns = map(library, (rewards, values, next_values, terminated, truncated, first))
    found = library.read(form.estimate_advantages(*columns, 0.5, 0.5))
    assert found.ravel().tolist() == [2 + 1 / 4, 1, 0, 5 + 6 / 4, 6, 7]


@on(TORCH, JAX, STRICT, STRICT32)
@pytest.mark.parametrize("rows", [1, 512])
def test_statistics_on_a_device_keep_a_small_spread_around_a_large_mean(library, rows):
    rng = np.random.default_rng(0)
    data, kept = rng.normal(1e5, 1, (40, rows, 2)).astype(np.float32), rng.random((40, rows)) < 0.8
    data[~kept], kept[0] = np.nan, False
    pairs = compensated.split(NOTHING, library(data[0]))
    with transfers() as moved:
        for batch, mask in zip(data, kept, strict=True):
            pairs = compensated.update(pairs, library(batch), library(mask))
        scaled = compensated.normalize(pairs, library(data[kept]), True, True, np.inf)
    assert not moved
    exact, (count, mean, squares) = data[kept].astype(float), compensated.join(pairs)
    assert count == len(exact)
    assert_allclose(mean, exact.mean(0), rtol=0, atol=1e-6)
    assert_allclose(squares / count, exact.var(0), rtol=1e-5)
    expected = (exact - exact.mean(0)) / (exact.std(0, ddof=1) + 1e-6)
    assert_allclose(library.read(scaled), expected, atol=1e-5)


@on(JAX, STRICT32)
def test_one_sample_still_counts_after_ten_billion(library):
    many, row = 10**10 + 1, library([[100002.0]], np.float32)
    pairs = compensated.split((many, np.array([1e5]), np.array([1e10])), row)
    count, mean, squares = compensated.join(compensated.update(pairs, row, library([True])))
    assert count == many + 1
    assert mean[0] - 1e5 == pytest.approx(float(Fraction(2, count)), rel=0.1)
    assert squares[0] - 1e10 == pytest.approx(4, rel=1e-3)


@on(JAX, STRICT32)
def test_what_float32_cannot_square_is_refused(library):
    rows = library([[1e13, -1e14, np.nan]], np.float32)
    assert library.read(compensated.usable(rows)).tolist() == [[True, False, False]]
    with pytest.raises(OverflowError, match="too large"):
        compensated.split((2, np.zeros(3), np.full(3, 1e50)), rows)
