"""Plain data and arrays in one `.npz` file, without pickle.

The member `manifest` holds the UTF-8 bytes of `{"kind": ..., "format": ..., "data": ...}`.
What JSON cannot say is written as `{"$": tag, "value": ...}`; an array's value names its member,
unless the array is written in place as `[dtype, shape, hexadecimal bytes]`. A tensor is its bits
as such an array, with the names of its library, dtype and device.

Whatever is written comes back equal. What would not is refused.
"""

import json
import math
import os
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from rlbus.utils.arrays import from_bits, is_tensor, to_bits
from rlbus.utils.files import replacing
from rlbus.utils.types import StrPath

MAX_BYTES = 2**30
"""The most that a file's members may expand to."""

MAX_MANIFEST_BYTES, MAX_CONTAINERS, MAX_ITEMS = 2**26, 2**20, 2**22
"""The limits of a manifest. Parsed, an empty container takes twenty times its room in the file."""

_PLAIN_ARRAYS = (np.ndarray, np.matrix, np.memmap, np.recarray)
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    **_SEQUENCES,
    "float": float,
    "dict": dict,
    "counter": Counter,
    "bytes": bytes.fromhex,
    "deque": lambda value: deque(*value),
    "masked": lambda value: np.ma.MaskedArray(**value),
    "tensor": lambda value: _tensor(*value),
}


class ArchiveError(ValueError):
    """A file cannot be read, or a value cannot be stored."""


def write_archive(
    path: StrPath,
    data: Any,
    *,
    kind: str,
    version: int,
    inline: int = 0,
    draft: bool = False,
    large: bool = False,
    name: str = "data",
) -> None:
    """Store `data` whole, or leave what was at `path` as it was.

    Arrays under `inline` bytes go into the manifest, which is much quicker than a member each.
    A `draft` is a new file in a folder that the caller syncs and renames, so it is just written.
    A `large` file has no limits. An error calls the data by `name`.
    """
    encoder = _Encoder(inline)
    try:
        manifest = {"kind": kind, "format": version, "data": encoder.whole(data, name)}
        text = json.dumps(manifest, check_circular=False).encode()  # the encoder met any cycle
        members: dict[str, Any] = encoder.members | {"manifest": np.frombuffer(text, np.uint8)}
        if not large:
            size = sum(array.nbytes + 1024 for array in members.values())  # with each header
            _check_limit("the file", size, MAX_BYTES)
            _check_limit("the manifest", len(text) + 1024, MAX_MANIFEST_BYTES)
            _check_parts(text)
    except ValueError as error:  # json has one of its own, for an integer of thousands of digits
        raise ArchiveError(f"cannot write {path}: {error}") from None
    with open(path, "xb") if draft else replacing(path) as file:
        np.savez(file, **members)


def read_archive(path: StrPath, *, kind: str, version: int, large: bool = False) -> Any:
    """Return the data of a file of this `kind` whose format is no newer than `version`.

    A `large` file has no limits, as long as it holds no more than its size on the disk.
    """
    try:
        with zipfile.ZipFile(path) as file:
            size = sum(member.file_size for member in file.infolist())
            limited = not large or size > os.path.getsize(path)
            if limited and size > MAX_BYTES:
                raise ArchiveError(f"it expands to {size:,} bytes, past the limit of {MAX_BYTES:,}")
            if "manifest.npy" not in file.namelist():
                raise ArchiveError(f"it has no manifest, so it is not an rlbus {kind}")
            unread = set(file.namelist())
            if limited:
                size = file.getinfo("manifest.npy").file_size
                _check_limit("its manifest", size, MAX_MANIFEST_BYTES)
            text = _read_array(file, unread, "manifest").tobytes()
            if limited:
                _check_parts(text)
            manifest = json.loads(text)
            if manifest["kind"] != kind:
                raise ArchiveError(f"expected an rlbus {kind}, found {manifest['kind']!r:.80}")
            if manifest["format"] not in range(1, version + 1):
                raise ArchiveError(
                    f"it has format {manifest['format']!r:.20} and this rlbus reads up to format "
                    f"{version}; a newer format needs a newer rlbus"
                )
            return _decode(manifest["data"], file, unread)
    except ArchiveError as error:
        raise ArchiveError(f"cannot read {path}: {error}") from None
    except OSError as error:
        raise ArchiveError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # zipfile, zlib, json and NumPy each have errors of their own
        raise ArchiveError(
            f"cannot read {path}: it is empty, cut short, damaged or not an rlbus {kind} "
            f"({type(error).__name__}: {error!s:.200})"
        ) from error


def check_storable(value: Any, name: str = "data") -> None:
    """Raise `ArchiveError`, naming the part, unless this can be stored."""
    _Encoder(0).whole(value, name)


def storable(value: Any) -> bool:
    """Tell whether `write_archive` can store this value."""
    try:
        check_storable(value)
    except ArchiveError:
        return False
    return True


def _check_limit(what: str, size: int, limit: int, unit: str = "bytes") -> None:
    if size > limit:
        raise ArchiveError(f"{what} has {size:,} {unit}, past the limit of {limit:,}")


def _check_parts(text: bytes) -> None:
    count = text.count(b"{") + text.count(b"[")
    _check_limit("the manifest", count, MAX_CONTAINERS, "lists and dicts")
    _check_limit("the manifest", text.count(b","), MAX_ITEMS, "items")


class _Unstorable(Exception):
    where = ""


class _Encoder:
    """Turns data into what JSON can say, and collects its arrays in `members`."""

    def __init__(self, inline: int) -> None:
        self.members: dict[str, Any] = {}
        self._inline = inline

    def whole(self, data: Any, name: str) -> Any:
        try:
            return self._encode(data)
        except RecursionError:
            raise ArchiveError(f"{name} is cyclic or too deep") from None
        except _Unstorable as error:
            raise ArchiveError(
                f"{name}{error.where} {error}; only numbers, text, bytes, numeric arrays and "
                "tensors, and containers of those can be stored"
            ) from None

    def _encode(self, value: Any) -> Any:
        # The commonest kinds come first: a checkpoint holds hundreds of small containers.
        if isinstance(value, list):
            return self._fill(list(value), enumerate(value))
        if isinstance(value, (dict, Mapping)):  # `dict` spares most values the slower check
            encoded = self._mapping(dict(value.items()))
            return _tagged("counter", encoded) if type(value) is Counter else encoded
        if isinstance(value, (np.ndarray, np.generic)):
            return self._array(value)
        if isinstance(value, float):
            return value if math.isfinite(value) else _tagged("float", repr(float(value)))
        if value is None or isinstance(value, (int, str)):
            return value
        if isinstance(value, deque):
            return _tagged("deque", [self._encode(list(value)), value.maxlen])
        if isinstance(value, bytes):
            return _tagged("bytes", value.hex())
        for tag, cls in _SEQUENCES.items():
            if isinstance(value, cls):
                return _tagged(tag, self._encode(list(value)))
        if is_tensor(value):
            return self._tensor(value)
        raise _Unstorable(f"has type {type(value).__name__}")

    def _mapping(self, twin: dict[Any, Any]) -> Any:
        self._fill(twin, twin.items())
        if "$" not in twin and all(isinstance(key, str) for key in twin):
            return twin
        return _tagged("dict", list(zip(self._encode(list(twin)), twin.values(), strict=True)))

    def _fill(self, twin: Any, items: Iterable[tuple[Any, Any]]) -> Any:
        """Replace, in a container's copy, the items that JSON cannot take as they are."""
        for key, item in items:
            kind = type(item)
            if kind in (int, str) or item is None or (kind is float and math.isfinite(item)):
                continue
            try:
                twin[key] = self._encode(item)
            except _Unstorable as error:
                error.where = (f".{key}" if isinstance(key, str) else f"[{key!r}]") + error.where
                raise
        return twin

    def _array(self, value: Any) -> Any:
        is_scalar = isinstance(value, np.generic)
        if not is_scalar and type(value) not in _PLAIN_ARRAYS:
            if type(value) is not np.ma.MaskedArray:  # such as one with units, which would be lost
                raise _Unstorable(f"has type {type(value).__name__}")
            parts = {"data": value.data, "mask": value.mask, "fill_value": value.fill_value}
            return _tagged("masked", self._encode(parts | {"hard_mask": bool(value.hardmask)}))
        tag, array = "scalar" if is_scalar else "array", np.asarray(value)
        if not _comes_back(array.dtype):
            raise _Unstorable(f"has type {type(value).__name__}, of {array.dtype!s:.80}")
        if array.nbytes < self._inline and array.dtype.kind in "fiub":
            return _tagged(tag, [array.dtype.str, array.shape, array.tobytes().hex()])
        name = f"array{len(self.members)}"
        self.members[name] = array
        return _tagged(tag, name)

    def _tensor(self, value: Any) -> Any:
        try:
            bits, names = to_bits(value)
        except TypeError as error:
            raise _Unstorable(f"is {error}") from None
        return _tagged("tensor", [self._array(bits), *names])


def _tagged(tag: str, value: Any) -> dict[str, Any]:
    return {"$": tag, "value": value}


def _comes_back(dtype: np.dtype[Any]) -> bool:
    """Tell whether the plainest `.npy` header describes this dtype exactly."""
    if dtype.hasobject or dtype.isbuiltin == 2:  # the second is another package's, as bfloat16 is
        return False
    if dtype.names is None:
        return True
    text = repr(np.lib.format.dtype_to_descr(dtype))
    fields = (dtype[name].base for name in dtype.names)
    return text.isascii() and len(text) < 9000 and all(map(_comes_back, fields))


def _tensor(bits: Any, *names: str) -> Any:
    try:
        return from_bits(bits, *names)
    except TypeError as error:
        raise ArchiveError(str(error)) from error


def _decode(node: Any, file: zipfile.ZipFile, unread: set[str]) -> Any:
    if isinstance(node, list):
        return [_decode(item, file, unread) for item in node]
    if not isinstance(node, dict):
        return node
    if "$" not in node:
        return {key: _decode(item, file, unread) for key, item in node.items()}
    value = _decode(node["value"], file, unread)
    if node["$"] in ("array", "scalar"):
        array = _read_array(file, unread, value)
        return array if node["$"] == "array" else array[()]
    return _BUILDERS[node["$"]](value)


def _read_array(file: zipfile.ZipFile, unread: set[str], name: str | list[Any]) -> Any:
    if isinstance(name, list):
        dtype, shape, digits = name
        return np.frombuffer(bytes.fromhex(digits), dtype).reshape(shape).copy()  # never objects
    member = file.getinfo(f"{name}.npy")
    unread.remove(member.filename)  # naming one member many times would get round the limit
    with file.open(member) as stream:
        # NumPy allocates what the header claims before it reads, so look at the claim first.
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        if dtype.hasobject:
            raise ArchiveError("it holds pickled objects, which rlbus never loads")
        claimed = math.prod(shape) * dtype.itemsize
        if claimed != member.file_size - stream.tell():
            raise ArchiveError(
                f"{name} claims {claimed:,} bytes and holds {member.file_size - stream.tell():,} "
                f"(the limit is {MAX_BYTES:,})"
            )
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)
