import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rlbus.utils import arrays, trees
from support.libraries import (
    JAX,
    STRICT,
    STRICT32,
    TORCH,
    every_library,
    on,
    tensor_libraries,
    transfers,
)

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)


@every_library
def test_arrays_are_told_from_other_values(library):
    array = library(TABLE)
    assert arrays.is_array(array)
    assert arrays.is_tensor(array) == (library.name != "numpy")
    for other in (1.0, np.float32(1), [1], "a", None, {"a": array}, type(array)):
        assert not arrays.is_array(other)
        assert arrays.to_host(other) is other


@every_library
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.float32])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_values_come_back_from_a_library_as_they_went(library, dtype, shape):
    values = np.ones(shape, dtype)
    values.flags.writeable = False
    there = arrays.like(values, library(TABLE))
    assert arrays.dtype_of(there) == dtype
    for back in (library.read(there), library.read(arrays.copy(there)), arrays.to_host(there)):
        assert_array_equal(back, values, strict=True)


@every_library
@pytest.mark.parametrize(
    "rows", [[3, 0], [], [-1], [[0, 1], [3, 3]], slice(1, 9), np.array([True, False, True, False])]
)
def test_rows_are_taken_as_numpy_takes_them(library, rows):
    assert_array_equal(library.read(arrays.take(library(TABLE), rows)), TABLE[rows], strict=True)


@every_library
def test_a_row_out_of_range_is_refused(library):
    assert_array_equal(library.read(arrays.take(library(TABLE), np.int64(2))), TABLE[2])
    with pytest.raises(IndexError):
        arrays.take(library(TABLE), [4])


@every_library
def test_rows_are_replaced_in_a_copy(library):
    table, expected = library(TABLE), TABLE.copy()
    expected[[3, 1]] = -TABLE[:2]
    for values in (-TABLE[:2].astype(float), library(-TABLE[:2])):
        found = library.read(arrays.with_rows(table, [3, 1], values))
        assert_array_equal(found, expected, strict=True)
    mask = np.array([False, True, False, True])
    assert_array_equal(library.read(arrays.where_rows(mask, library(expected), table)), expected)
    assert_array_equal(library.read(table), TABLE)


@every_library
def test_host_values_join_the_tensors_beside_them(library):
    parts = [TABLE, library(TABLE)]
    assert_array_equal(library.read(arrays.stack(parts)), [TABLE, TABLE])
    assert_array_equal(library.read(arrays.concat(parts, 1)), np.hstack([TABLE, TABLE]))


@every_library
@pytest.mark.parametrize("value", [1.0, np.nan, -np.inf])
def test_nan_and_infinity_are_found(library, value):
    assert arrays.all_finite(library([0.0, value])) == (value == 1)
    assert arrays.all_finite(library([1, 2]))


@on(JAX, STRICT)
def test_floats_and_flags_travel_together_and_integers_stay_exact(library):
    values = [TABLE / 7, np.array([True, False]), np.float32(3), np.array([2**31 - 1], np.int32)]
    with transfers() as moved:
        found = arrays.to_host_together(*map(library, values), None)
    assert moved == [(15,), (1,)]
    assert found.pop() is None
    for array, expected in zip(found, values, strict=True):
        assert_array_equal(array, expected, strict=True)


@on(JAX, STRICT32)
def test_a_device_without_64_bits_gets_32_or_an_error(library):
    assert library.read(arrays.like(np.ones(2), library(TABLE))).dtype == np.float32
    assert library.read(arrays.astype(library(TABLE), np.int64)).dtype == np.int32
    with pytest.raises(OverflowError, match="int64"):
        arrays.like(np.array([2**40]), library(TABLE))


@tensor_libraries
def test_mixed_libraries_are_both_named(library):
    arrays.require_alike("Owner", library(TABLE), library([1]))
    with pytest.raises(TypeError, match=rf"Owner: .*a NumPy array and .*{library.name}"):
        arrays.require_alike("Owner", TABLE, library(TABLE))


def test_mixed_devices_are_both_named():
    with pytest.raises(TypeError, match=r"device1.*no_x64"):
        arrays.stack([STRICT(TABLE), STRICT32(TABLE)])


@on(TORCH, JAX)
def test_bfloat16_comes_to_the_host_as_float32(library):
    xp = arrays.namespace(library(TABLE))
    half = xp.astype(library(TABLE), xp.bfloat16)
    assert_array_equal(arrays.to_host(half), TABLE, strict=True)
    assert_array_equal(arrays.to_host_together(half, library([True]))[0], TABLE, strict=True)


@on(TORCH)
def test_a_cpu_tensor_is_viewed_and_its_graph_is_left_behind(library):
    tensor = library(TABLE).requires_grad_() * 1
    copied = arrays.copy(tensor)
    for made in (copied, arrays.take(tensor, [1]), arrays.stack([tensor])):
        assert not made.requires_grad
    arrays.host_view(tensor)[0, 0] = 9
    assert (tensor[0, 0].item(), copied[0, 0].item()) == (9, 0)


def test_text_is_never_cut():
    short = np.array(["go", "up"])
    assert arrays.with_rows(short, [1], ["turn around"]).tolist() == ["go", "turn around"]
    assert trees.take_rows({"say": ["search(cats)"]}, 0) == {"say": "search(cats)"}
    for use in (
        lambda text: trees.count_rows(text),
        lambda text: trees.take_rows({"say": text}, 0),
        lambda text: trees.with_rows(["a", "b"], [0, 1], text),
    ):
        with pytest.raises(ValueError, match="the text 'no'; put it in a list"):
            use("no")
