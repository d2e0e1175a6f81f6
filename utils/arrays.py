"""Arrays of any library: the one place that tells NumPy, torch, JAX and the rest apart.

A *tensor* is an array of any Array API library but NumPy. The *host* is where NumPy's arrays
live. No library is imported here: whoever made a tensor has imported its own.
"""

import functools
import math
import sys
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import array_api_compat as compat
import numpy as np
from numpy.typing import DTypeLike, NDArray

# From 2.1 NumPy follows the standard itself, which saves the wrapper's import and its calls.
_NUMPY_IS_STANDARD = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
_NARROWER = {"float64": "float32", "int64": "int32", "uint64": "uint32", "complex128": "complex64"}
_DTYPE_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_STORED_LIBRARIES = ("torch", "jax", "cupy", "array_api_strict")
_is_tensor_class: dict[type, bool] = {}
_namespaces: dict[type, Any] = {}
_row_tables: dict[tuple[Any, ...], Any] = {}
_MOST_SHARED_ROWS = 2**16  # beyond that it is a buffer, and a table of its rows would be a waste


def is_tensor(value: object) -> bool:
    """Say whether this is an array of a library other than NumPy."""
    cls = type(value)
    if cls not in _is_tensor_class:
        others = (np.ndarray, np.generic, type)
        _is_tensor_class[cls] = not isinstance(value, others) and compat.is_array_api_obj(value)
    return _is_tensor_class[cls]


def is_array(value: object) -> bool:
    """Say whether this is an array of any library. NumPy's scalars are not."""
    return isinstance(value, np.ndarray) or is_tensor(value)


def namespace(array: Any) -> Any:
    """Return the Array API functions of the array's library."""
    if _NUMPY_IS_STANDARD and isinstance(array, np.ndarray):
        return np
    if type(array) not in _namespaces:
        _namespaces[type(array)] = compat.array_namespace(array)
    return _namespaces[type(array)]


def refuse_traced(value: object) -> None:
    """Raise `TypeError` if JAX is tracing this value, which then has no numbers and no device."""
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(value, jax.core.Tracer):
        raise TypeError(
            "a pipeline and its events keep state on the host, so they cannot run under jax.jit, "
            "scan or vmap; there, use rlbus.adapters.jax.functional(pipeline)"
        )


def device(array: Any) -> Any:
    """Return what to pass as `device=` for a new array that will be used with this one."""
    refuse_traced(array)
    if compat.is_jax_array(array) and len(array.devices()) > 1:
        return None  # a sharding fits one shape only, and JAX moves an unplaced array by itself
    return compat.device(array)


def describe(value: Any) -> str:
    """Name a value's library and device, for a message.

    >>> describe(np.zeros(1))
    'a NumPy array'
    """
    if not is_tensor(value):
        return "a NumPy array" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
    return f"a tensor of {_library(value)} on {compat.device(value)}"


def _library(tensor: Any) -> str:
    return str(namespace(tensor).__name__).removeprefix("array_api_compat.").partition(".")[0]


def alike(one: Any, other: Any) -> bool:
    """Say whether two arrays are of one library and on one device."""
    if not is_tensor(one) or not is_tensor(other):
        return is_tensor(one) == is_tensor(other)
    if type(one) is not type(other) and namespace(one) is not namespace(other):
        return False
    return bool(device(one) == device(other))


def require_alike(owner: str, one: Any, other: Any, error: type[Exception] = TypeError) -> None:
    """Raise an error that names both, unless they are of one library and on one device."""
    if not alike(one, other):
        raise error(
            f"{owner}: expected arrays of one library on one device, "
            f"found {describe(one)} and {describe(other)}"
        )


def dtype_of(array: Any) -> np.dtype[Any]:
    """Return the array's dtype as NumPy's. Floats that NumPy lacks (bfloat16) count as float32."""
    if not is_tensor(array):
        dtype: np.dtype[Any] = np.dtype(array.dtype)
        return dtype
    return _numpy_dtype(namespace(array), array.dtype)


@functools.lru_cache(maxsize=256, typed=True)
def _numpy_dtype(xp: Any, dtype: Any) -> np.dtype[Any]:
    known = (name for name in _DTYPE_NAMES if hasattr(xp, name) and getattr(xp, name) == dtype)
    return np.dtype(next(known, "float32"))


def held_dtype(dtype: DTypeLike, reference: Any) -> np.dtype[Any]:
    """Return the dtype, or its 32-bit form if the reference's device lacks it, as JAX's do."""
    wanted = np.dtype(dtype)
    if not is_tensor(reference) or wanted.itemsize < 8 or wanted.name not in _NARROWER:
        return wanted
    if compat.is_torch_array(reference):  # torch's answer below leaves out uint64
        held = wanted.kind in "iu" or reference.device.type != "mps"
    else:
        info = namespace(reference).__array_namespace_info__()
        held = wanted.name in info.dtypes(device=device(reference))
    return wanted if held else np.dtype(_NARROWER[wanted.name])


def astype(array: Any, dtype: DTypeLike) -> Any:
    """Return the array in the `held_dtype` for a NumPy dtype. It is copied only if that differs."""
    if not is_tensor(array):
        return array.astype(dtype, copy=False)
    xp = namespace(array)
    return xp.astype(array, getattr(xp, held_dtype(dtype, array).name), copy=False)


def detach(value: Any) -> Any:
    """Return the value outside any autograd graph, with no copy."""
    return value.detach() if compat.is_torch_array(value) and value.requires_grad else value


def copy(array: Any) -> Any:
    """Return a copy on the same device, outside any autograd graph."""
    if not is_tensor(array):
        return array.copy()
    if compat.is_torch_array(array):
        return detach(array).clone()
    return namespace(array).asarray(array, copy=True)


def host_view(value: Any) -> NDArray[Any] | None:
    """Return a NumPy array as it is, a view of a torch tensor on the CPU, and otherwise None."""
    if isinstance(value, np.ndarray):
        return value
    if not (compat.is_torch_array(value) and value.is_cpu):
        return None
    try:
        view: NDArray[Any] = value.numpy(force=value.requires_grad)
    except TypeError:  # a dtype or a layout that NumPy lacks
        return None
    return view


def is_on_device(value: object) -> bool:
    """Say whether this is a tensor whose memory NumPy cannot read."""
    return is_tensor(value) and host_view(value) is None


def to_host(value: Any) -> Any:
    """Return a tensor as a NumPy array of its `dtype_of`, and anything else as it is.

    The result may share the tensor's memory, and may be read-only: copy what you keep or edit.
    """
    if not is_tensor(value):
        return value
    view = host_view(value)
    return transfer(value) if view is None else view


def to_host_together(*values: Any) -> list[Any]:
    """Do `to_host` to each value, with one transfer for all the floats and flags of a device.

    Integers, which floats cannot carry exactly, take one more for each of their dtypes.
    """
    results = list(values)
    parcels: list[list[int]] = []
    for index, value in enumerate(values):
        if is_tensor(value):
            results[index] = host_view(value)
            if results[index] is None:
                _add_to_parcel(parcels, values, index)
    for parcel in parcels:
        tensors = [detach(values[index]) for index in parcel]
        xp, dtypes = namespace(tensors[0]), [dtype_of(tensor) for tensor in tensors]
        carrier = np.result_type(*dtypes)
        flat = transfer(xp.concat([xp.reshape(astype(t, carrier), (-1,)) for t in tensors]))
        parts = np.split(flat, np.cumsum([math.prod(tensor.shape) for tensor in tensors]))
        for index, part, dtype in zip(parcel, parts, dtypes, strict=False):
            results[index] = part.astype(dtype).reshape(values[index].shape)
    return results


def _add_to_parcel(parcels: list[list[int]], values: Sequence[Any], index: int) -> None:
    for parcel in parcels:
        dtypes = {dtype_of(values[member]) for member in (*parcel, index)} - {np.dtype(bool)}
        travel_together = len(dtypes) < 2 or all(dtype.kind == "f" for dtype in dtypes)
        if travel_together and alike(values[parcel[0]], values[index]):
            parcel.append(index)
            return
    parcels.append([index])


def transfer(tensor: Any) -> NDArray[Any]:
    """Bring a tensor from its device to the host. Every such move goes through here."""
    refuse_traced(tensor)
    tensor = astype(detach(tensor), dtype_of(tensor))
    if compat.is_torch_array(tensor):
        return np.asarray(tensor.numpy(force=True))
    if compat.is_jax_array(tensor):
        return np.asarray(tensor)
    return np.from_dlpack(tensor, device="cpu") if _NUMPY_IS_STANDARD else np.from_dlpack(tensor)


def like(values: Any, reference: Any) -> Any:
    """Return the values as an array of the reference's library, on its device.

    They keep their own dtype, as `held_dtype` allows. The result may share their memory.

    Raises:
        OverflowError: An integer does not fit the device's 32 bits.
    """
    if is_tensor(values) and alike(values, reference):
        return values
    host = values if type(values) is np.ndarray else np.asarray(to_host(values))
    if not is_tensor(reference):
        return host
    xp = namespace(reference)
    if compat.is_torch_array(reference) and reference.is_cpu:
        return xp.from_numpy(host if host.flags.carray else host.copy())
    # A private copy, since a library may go on using the memory that it is given.
    held = host.astype(held_dtype(host.dtype, reference), order="C")
    if held.dtype != host.dtype and held.dtype.kind in "iu" and not np.array_equal(held, host):
        raise OverflowError(f"{describe(reference)} cannot hold these {host.dtype} values")
    return xp.asarray(held, device=device(reference))


def beside(owner: str, values: Any, reference: Any, error: type[Exception] = TypeError) -> Any:
    """Do `like`, outside any autograd graph, but refuse to turn one kind of tensor into another."""
    if is_tensor(values) and is_tensor(reference):
        require_alike(owner, reference, values, error)
    return like(detach(values), reference)


def take(array: Any, rows: Any) -> Any:
    """Index the first axis by one row or a slice (maybe a view), or by rows or a mask (a copy)."""
    if not is_tensor(array):
        return array[to_host(rows)]
    array = detach(array)
    if isinstance(rows, slice):
        return array[slice(*rows.indices(array.shape[0])), ...]
    if (view := host_view(array)) is not None:
        return like(view[to_host(rows), ...], array)
    # Checked on the host, since JAX answers a row that is out of range with a made-up value.
    rows = np.arange(array.shape[0])[to_host(rows)]
    if not rows.ndim:
        return array[int(rows), ...]
    taken = namespace(array).take(array, _rows_like(rows.ravel(), array), axis=0)
    return reshape(taken, (*rows.shape, *array.shape[1:])) if rows.ndim > 1 else taken


def with_rows(array: Any, rows: Any, values: Any) -> Any:
    """Return a copy of the array in which these rows hold `values`, which may be from the host."""
    if not is_tensor(array):
        is_text = array.dtype.kind in "US"  # whose dtype has a length, and would cut a longer one
        array = array.astype(np.result_type(array, np.asarray(values))) if is_text else array.copy()
        array[to_host(rows)] = to_host(values)
        return array
    if is_tensor(values):
        require_alike("rows", array, values)
    if (view := host_view(array)) is not None:
        return like(with_rows(view, rows, values), array)
    xp, size = namespace(array), array.shape[0]
    replaced = np.atleast_1d(np.arange(size)[to_host(rows)])
    values = xp.astype(like(detach(values), array), array.dtype)
    values = xp.broadcast_to(values, (len(replaced), *array.shape[1:]))
    if not replaced.size or _is_every_row(replaced, size):
        return copy(values if replaced.size else array)
    sources = _row_table(replaced, size, array)[1, :]
    return xp.take(xp.concat([detach(array), values]), sources, axis=0)


def put_rows(array: Any, rows: Any, values: Any) -> Any:
    """Do `with_rows`, but in the array's own memory if it is NumPy's."""
    if is_tensor(array):
        return with_rows(array, rows, values)
    array[rows] = values
    return array


def shifted(array: Any, newest: Any) -> Any:
    """Return a copy whose last axis but one has lost its first entry, and ends in `newest`."""
    if is_tensor(array):
        return namespace(array).concat([array[..., 1:, :], newest], axis=-2)
    # One flat move is far quicker than a short one for each pixel. What spills is overwritten.
    flat, step = array.ravel(), array.shape[-1]
    moved = np.concatenate([flat[step:], flat[:step]]).reshape(array.shape)
    moved[..., -1:, :] = newest
    return moved


def where_rows(mask: NDArray[np.bool_], chosen: Any, others: Any) -> Any:
    """Return a new array with the rows of `chosen` where the mask is set, and else of `others`.

    The mask is on the host. No shape depends on its values, so JAX compiles this only once.
    """
    require_alike("rows", others, chosen)
    placed = reshape(flags_like(mask, others), (len(mask), *[1] * (others.ndim - 1)))
    return namespace(others).where(placed, detach(chosen), detach(others))


def flags_like(mask: NDArray[np.bool_], reference: Any) -> Any:
    """Do `like` to one flag a row, with no upload if these rows were lately taken or replaced."""
    if not is_on_device(reference):
        return like(mask, reference)
    xp, rows = namespace(reference), mask.nonzero()[0]
    if len(rows) in (0, len(mask)):
        return xp.full(mask.shape, bool(len(rows)), dtype=xp.bool, device=device(reference))
    return _row_table(rows, len(mask), reference)[1, :] >= len(mask)


def _rows_like(rows: NDArray[np.intp], array: Any) -> Any:
    size = array.shape[0]
    if _is_every_row(rows, size):
        return namespace(array).arange(size, device=device(array))
    if not 0 < len(rows) <= size <= _MOST_SHARED_ROWS:
        return like(rows, array)
    return _row_table(rows, size, array)[0, : len(rows)]


def _is_every_row(rows: NDArray[np.intp], size: int) -> bool:
    return len(rows) == size and np.array_equal(rows, np.arange(size))


def _row_table(rows: NDArray[np.intp], size: int, reference: Any) -> Any:
    """Return on the device these rows, padded, and where each row comes from in `with_rows`.

    An upload waits for the device. A step takes, replaces and masks the same rows many times, those
    that ended, and one such table serves them all.
    """
    key = rows.tobytes(), size, type(reference), str(device(reference))
    table = _row_tables.get(key)
    if table is None:
        sources = np.arange(size)
        sources[rows] = size + np.arange(len(rows))
        if len(_row_tables) >= 16:
            _row_tables.clear()
        table = _row_tables[key] = like(np.stack([np.resize(rows, size), sources]), reference)
    return table


def reshape(array: Any, shape: Sequence[int]) -> Any:
    """Return the array in another shape, as a view if it can be one."""
    if isinstance(array, np.ndarray):
        return array.reshape(shape)
    return namespace(array).reshape(array, tuple(shape))


def stack(values: Sequence[Any]) -> Any:
    """Join values along a new first axis, in a new array: a tensor if one of them is."""
    if not any(map(is_tensor, values)):
        return np.array(values)
    tensors = _as_tensors(values)
    return namespace(tensors[0]).stack(tensors)


def concat(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays along an axis that they have, in a new array: a tensor if one of them is."""
    if not any(map(is_tensor, arrays)):
        return np.concatenate(arrays, axis)
    tensors = _as_tensors(arrays)
    return namespace(tensors[0]).concat(tensors, axis=axis)


def _as_tensors(values: Sequence[Any]) -> list[Any]:
    """Bring host values to the tensors among them. Tensors of two kinds are refused."""
    first = next(filter(is_tensor, values))
    for tensor in filter(is_tensor, values):
        require_alike("joining arrays", first, tensor)
    return [like(detach(value), first) for value in values]


def all_finite(array: Any) -> bool:
    """Say whether the array holds no NaN and no infinity. Only the answer comes to the host."""
    if dtype_of(array).kind not in "fc":
        return True
    view = host_view(array)
    if view is not None:
        return bool(np.isfinite(view).all())
    xp = namespace(array)
    return bool(transfer(xp.all(xp.isfinite(array))))


def to_bits(tensor: Any) -> tuple[NDArray[Any], list[str]]:
    """Return a tensor's exact bits on the host, and the names of its library, dtype and device.

    Raises:
        TypeError: `from_bits` could not give it back, as for a sparse tensor.
    """
    library = _library(tensor)
    xp, dtype = sys.modules[library], str(tensor.dtype).rpartition(".")[2]
    if library == "torch":
        is_dense = tensor.layout == xp.strided and not (tensor.is_nested or tensor.is_quantized)
        if type(tensor) not in (xp.Tensor, xp.nn.Parameter) or not is_dense or tensor.is_meta:
            raise TypeError("a sparse, nested, quantised, sharded or unallocated tensor")
        size = tensor.element_size()
        plain = tensor if dtype in _DTYPE_NAMES else tensor.detach().view(_bits_type(xp, size))
        bits = plain.numpy(force=True)
    elif library == "jax" and xp.dtypes.issubdtype(tensor.dtype, xp.dtypes.prng_key):
        bits, dtype = np.asarray(xp.random.key_data(tensor)), f"key {xp.random.key_impl(tensor)}"
        return bits, [library, dtype, ""]
    elif library == "jax":
        bits = np.asarray(tensor)
        bits = bits if dtype in _DTYPE_NAMES else bits.view(_bits_type(np, bits.itemsize))
    elif library in ("cupy", "array_api_strict"):
        bits = transfer(tensor)
    else:
        raise TypeError(describe(tensor))
    return bits, [library, dtype, str(device(tensor))]


def from_bits(bits: NDArray[Any], library: str, dtype: str, where: str) -> Any:
    """Undo `to_bits`. A device that this machine lacks gives the library's default.

    No library is imported: without it, the result is a NumPy array.

    Raises:
        TypeError: The dtype cannot be had here.
    """
    xp = sys.modules.get(library) if library in _STORED_LIBRARIES else None
    if xp is None:
        if dtype != bits.dtype.name:
            raise TypeError(f"it holds a tensor of {dtype}, so import {library} first")
        return bits
    if library == "torch":
        tensor, place = xp.from_numpy(bits).view(vars(xp)[dtype]), xp.device(where)
        backend = getattr(xp, place.type, None)
        has_it = backend and backend.is_available() and (place.index or 0) < backend.device_count()
        return tensor.to(place) if has_it else tensor
    if library == "jax" and dtype.startswith("key "):
        return xp.random.wrap_key_data(bits, impl=dtype.removeprefix("key "))
    if library == "jax":
        xp, bits = xp.numpy, bits.view(dtype)
    places = {str(place): place for place in xp.__array_namespace_info__().devices()}
    tensor = xp.asarray(bits, device=places.get(where))
    if bits.dtype.name in _NARROWER and dtype_of(tensor) != bits.dtype:
        raise TypeError(f"it holds a tensor of {dtype}, which {library} is not set up for")
    return tensor


def _bits_type(xp: Any, size: int) -> Any:
    return getattr(xp, f"int{8 * size}")


def memory_of(array: Any) -> Hashable:
    """Return what is equal for two live arrays only if they are one, as tied weights are."""
    if not compat.is_torch_array(array) or type(array).__name__ not in ("Tensor", "Parameter"):
        return id(array)
    if array.layout != sys.modules["torch"].strided or array.is_nested:
        return id(array)
    view = array.dtype, array.shape, array.stride(), array.is_conj(), array.is_neg()
    return array.device, array.data_ptr(), view


def on_card_of(array: Any, reference: Any) -> Any:
    """Move a torch tensor to the reference's device, if that is another of the same kind."""
    are_torch = compat.is_torch_array(array) and compat.is_torch_array(reference)
    if are_torch and array.device.type == reference.device.type:
        return array.to(reference.device)
    return array


def is_lazy(value: Any) -> bool:
    """Say whether this is a lazy layer's tensor that has no shape yet."""
    return compat.is_torch_array(value) and bool(sys.modules["torch"].nn.parameter.is_lazy(value))


def make_lazy(tensor: Any, cls: type) -> None:
    """Take back the shape that a lazy tensor of this class was given, if any."""
    if not is_lazy(tensor):
        tensor.data, tensor.__class__ = tensor.data.new_empty(0), cls


def editing(values: Iterable[Any]) -> AbstractContextManager[Any]:
    """Give a block in which these may be changed in place, even if made in inference mode."""
    if any(compat.is_torch_array(value) and value.is_inference() for value in values):
        block: AbstractContextManager[Any] = sys.modules["torch"].inference_mode()
        return block
    return nullcontext()
