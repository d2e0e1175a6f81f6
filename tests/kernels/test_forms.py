"""The compiled kernels against the generic ones, on every instruction set of this processor."""

import copy
import sys
import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rlbus.kernels import generic

compiled = pytest.importorskip("rlbus.kernels._compiled")

CASES = 150
SIZES = [0, 1, 2, 3, 7, 16, 33, 130]
FLOATS = [np.float32, np.float64]
NUMBERS = [*FLOATS, *FLOATS, np.uint8, np.int64, np.float16, ">f4"]


class Moments(NamedTuple):
    samples: int
    mean: np.ndarray
    squares: np.ndarray


class Draw:
    """Random arguments. `usual` ones are those that the compiled form must cover by itself."""

    def __init__(self, seed, usual=False):
        self.rng, self.usual = np.random.default_rng(seed), usual

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, least=0):
        return self.pick(*SIZES[1 if self.usual else least :])

    def laid_out(self, array):
        """Return the same values, lying in memory in one of several ways."""
        way = "C" if self.usual else self.pick(*"CCCCCCCCF", "gaps", "backwards", "askew", "fixed")
        if way == "gaps":
            return np.repeat(array, 2, axis=-1)[..., ::2]
        if way == "backwards":
            return array[::-1].copy()[::-1]
        if way == "askew":
            unaligned = np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1)
            return unaligned.reshape(array.shape)
        array = np.array(array, order="F" if way == "F" else "C")
        array.flags.writeable = way != "fixed"
        return array

    def numbers(self, *shape, dtypes=NUMBERS, damage=True):
        dtype = np.dtype(self.pick(*(FLOATS if self.usual and dtypes is NUMBERS else dtypes)))
        array = self.rng.normal(20, 4, shape).astype(dtype)
        if damage and array.size and dtype.kind == "f" and self.rng.random() < 0.2:
            huge = [9e139, -2e140] if dtype == np.float64 else []
            array.flat[self.rng.integers(array.size)] = self.pick(np.nan, np.inf, -np.inf, *huge)
        return self.laid_out(array)

    def flags(self, *shape):
        flags = self.rng.random(shape) < self.pick(0, 0.2, 0.2, 1)
        # NumPy takes any byte but 0 for True.
        return self.laid_out((flags * np.uint8(self.pick(1, 1, 2))).view(bool))

    def moments(self, width):
        count = self.pick(0, 1, 2, 1000, 2**40)
        if not count:
            return Moments(0, np.zeros(1), np.zeros(1))
        mean, spread = self.rng.normal(20, 1, width), self.rng.random(width)
        return Moments(count, self.laid_out(mean), spread * (count - 1))

    def any_set(self):
        return [self.flags(self.size()) for _ in range(self.pick(1, 2, 3))]

    def all_set(self):
        return [self.flags(self.size())]

    def any_equal(self):
        flags = self.flags(self.size())
        return [flags, self.pick(self.laid_out(~flags), self.flags(len(flags)))]

    def are_columns(self):
        rows = self.size()
        dtypes = {"b": [bool], "d": [float], "q": [np.int64], "n": NUMBERS}
        kinds = "".join(self.pick(*dtypes) for _ in range(3))
        found = [kind if self.usual else self.pick(*kind * 9, *dtypes) for kind in kinds]
        return [kinds, *(self.numbers(rows, dtypes=dtypes[kind]) for kind in found)]

    def count_transitions(self):
        rows = self.pick(self.size(), 700)
        return [self.flags(rows) for _ in range(3)]

    def is_increasing(self):
        steps = self.rng.integers(self.pick(-1, 0, 1, 1), 9, self.size())
        return [self.laid_out(steps.cumsum(dtype=np.intp if self.usual else self.pick(int, "i4")))]

    def clear_rows(self):
        first = self.flags(rows := self.size())
        reward = self.numbers(rows)
        return [np.where(first, 0, reward) if self.usual or self.pick(0, 1) else reward, first]

    def advance_episodes(self):
        rows = self.pick(self.size(), 1100)
        flags = [self.flags(rows) for _ in range(3)]
        return [self.numbers(rows, dtypes=[float]), self.numbers(rows), *flags]

    def advance_slots(self):
        rows = self.size()
        return [self.flags(rows) for _ in range(4)]

    def in_range(self):
        return [self.numbers(self.size(), self.size())]

    def update_moments(self):
        rows, width = self.size(), self.size(1)
        return [self.moments(width), self.numbers(rows, width), self.pick(None, self.flags(rows))]

    def normalize(self):
        rows, width = self.size(), self.size(1)
        settings = self.pick(True, False), self.pick(True, False), self.pick(0.1, 10.0, np.inf)
        return [self.moments(width), self.numbers(rows, width), *settings]

    def scale_rewards(self):
        rows = self.size()
        values = self.numbers(rows, dtypes=[float]), self.numbers(rows, dtypes=FLOATS)
        settings = 0.9, self.pick(1.0, np.inf), self.pick(True, False)
        return [self.moments(1), *values, self.flags(rows), *settings]

    def push_frame(self):
        count, depth = self.size(), self.pick(1, 2, 4, 4)
        outer, inner = self.pick((1, 1), (1, 3), (1, 17), (37, 1), (37, 1), (5, 3), (2, 40))
        dtypes = [self.pick(np.uint8, np.uint8, np.float32, np.int64, np.float16, bool)]
        frames = self.numbers(count, outer, depth, inner, dtypes=dtypes)
        slots = self.pick(None, self.rng.permutation(count)[: self.size()])
        rows = count if slots is None else len(slots)
        values = self.numbers(rows, outer * inner, dtypes=dtypes)
        blank = self.pick(None, self.numbers(outer, 1, inner, dtypes=dtypes))
        oldest = self.pick(0, int(self.rng.integers(depth)))
        frames = frames if frames.flags.writeable else frames.copy()
        return [frames, oldest, values, slots, self.flags(rows), blank]

    def gather_frames(self):
        steps, inner = self.size(), self.pick(1, 3, 17)
        outer = 1 if self.usual else self.pick(1, 1, 1, 5)
        dtypes = [self.pick(np.uint8, np.float32, np.int64, np.float16, bool)]
        frames = self.numbers(steps, outer, 1, inner, dtypes=dtypes)
        rows = self.laid_out(self.rng.permutation(steps)[: self.size()])
        blank = self.pick(None, self.numbers(outer, 1, inner, dtypes=dtypes))
        return [frames, self.flags(steps), rows, self.pick(1, 2, 4, 9), blank]

    def estimate_advantages(self):
        shape = self.pick(*SIZES[:5]), self.size()
        columns = [self.numbers(*shape) for _ in range(3)] + [self.flags(*shape) for _ in range(3)]
        return [*columns, 0.9, self.pick(0.0, 0.8)]


KERNELS = sorted(set(dir(compiled)) & set(dir(generic)) - set(dir(sys)) - {"__file__"})


def run(form, name, arguments):
    with np.errstate(all="ignore"):
        result = getattr(form, name)(*arguments)
    if name == "push_frame":  # either form may turn the ring as it likes
        return np.roll(result[0], -result[1], axis=2), result[2]
    return result


def assert_same(found, expected, exactly):
    assert type(found) is type(expected)
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, exactly)
    elif not isinstance(expected, np.ndarray):
        assert found == expected
    elif exactly or expected.dtype.kind != "f":
        assert_array_equal(found, expected, strict=True)
    else:
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert_allclose(found, expected, rtol=2e-7 if found.itemsize == 4 else 1e-11)


@pytest.fixture(autouse=True)
def best_level_afterwards():
    yield
    compiled.use_level(compiled.levels()[-1])


@pytest.mark.parametrize("name", KERNELS)
def test_the_forms_agree_and_each_instruction_set_gives_the_same_bits(name):
    # Only sums down the rows may differ between the forms, by their order.
    exactly = name not in ("update_moments", "scale_rewards")
    for seed in range(CASES):
        expected, results = run(generic, name, getattr(Draw(seed), name)()), []
        for level in compiled.levels():
            compiled.use_level(level)
            assert compiled.level() == level
            arguments = getattr(Draw(seed), name)()
            inputs = arguments[name == "push_frame" :]
            before = copy.deepcopy(inputs)
            results.append(run(compiled, name, arguments))
            assert_same(tuple(inputs), tuple(before), exactly=True)
            assert_same(results[-1], results[0], exactly=True)
        assert_same(results[0], expected, exactly)


@pytest.mark.parametrize("name", KERNELS)
def test_usual_arguments_are_not_left_to_the_generic_form(name, monkeypatch):
    monkeypatch.delattr(generic, name)
    for seed in range(20):
        getattr(compiled, name)(*getattr(Draw(seed, usual=True), name)())
    with pytest.raises(AttributeError, match=name):
        getattr(compiled, name)(None)


def mistakes(value):
    yield from (None, "text", -1, 2**70, np.nan)
    if isinstance(value, np.ndarray):
        yield from (value[:-1], value[..., :-1], value[None], value.astype(object), value.tolist())
        yield from (np.ma.array(value), np.concatenate([value, value]))
        if value.dtype == np.intp:
            yield from (value + 1000, value - 1000)
    if isinstance(value, Moments):
        yield from (value[:2], value._replace(samples=-1), value._replace(mean=np.ones(500)))


@pytest.mark.parametrize("name", KERNELS)
def test_a_mistaken_argument_is_left_to_the_generic_form(name, monkeypatch):
    """The generic form is replaced by one that says when it is asked."""
    reference = getattr(generic, name)
    for seed in range(4):
        arguments = getattr(Draw(seed, usual=True), name)()
        for index, argument in enumerate(arguments):
            for mistake in mistakes(argument):
                wrong = copy.deepcopy([*arguments[:index], mistake, *arguments[index + 1 :]])
                monkeypatch.setattr(generic, name, lambda *_: "handed over")
                found = getattr(compiled, name)(*copy.deepcopy(wrong))
                monkeypatch.setattr(generic, name, reference)
                if not isinstance(found, str):  # no mistake after all, so it must be right
                    assert_same(
                        run(compiled, name, copy.deepcopy(wrong)), run(generic, name, wrong), False
                    )


def test_frames_that_outgrow_the_cache_are_stacked_alike():
    rng, fresh = np.random.default_rng(0), np.arange(700) % 9 == 0
    arguments = [rng.random((700, 1, 4, 40)), 2, rng.random((700, 40)), None, fresh, None]
    found, expected = (run(f, "push_frame", copy.deepcopy(arguments)) for f in (compiled, generic))
    assert_same(found, expected, exactly=True)


def test_a_frame_that_lies_in_the_ring_itself_is_read_before_it_is_overwritten():
    frames = np.arange(64.0).reshape(2, 1, 4, 8)
    values, expected = frames.reshape(-1)[:16].reshape(2, 8), np.arange(16.0).reshape(2, 8)
    windows = compiled.push_frame(frames, 0, values, None, np.zeros(2, bool), None)[2]
    assert_array_equal(windows[:, 0, -1], expected)


@pytest.mark.parametrize("name", KERNELS)
def test_nothing_leaks(name):
    cases = [getattr(Draw(seed, usual=True), name)() for seed in range(10)]

    def held_after_calls():
        for _ in range(20):
            for arguments in cases:
                getattr(compiled, name)(*arguments)
        tracked = (x for case in cases for x in case if isinstance(x, np.ndarray | Moments))
        return tracemalloc.get_traced_memory()[0], sum(map(sys.getrefcount, tracked))

    tracemalloc.start()
    try:
        (memory, references), (more_memory, more_references) = (held_after_calls() for _ in "12")
    finally:
        tracemalloc.stop()
    assert more_references == references
    assert more_memory - memory < 2000


def test_an_instruction_set_that_the_processor_lacks_is_refused():
    with pytest.raises(ValueError, match="avx9"):
        compiled.use_level("avx9")
