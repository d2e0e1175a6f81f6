"""Plain data and arrays in one `.npz` file, without pickle.

The member `manifest` holds the UTF-8 bytes of `{"kind": ..., "format": ..., "data": ...}`.
What JSON cannot say is written as `{"$": tag, "value": ...}`; an array's value names its member,
unless the array is written in place as `[dtype, shape, hexadecimal bytes]`. A tensor is its bits
as such an array, with the names of its library, dtype and device.

Whatever is written comes back equal. What would not is refused.

`write_archive` is for files that get passed around, and has limits. `pack` is for the parts of a
checkpoint, which have none, and which also keep named tuples, ordered dicts and tied arrays.
"""

import functools
import json
import math
import os
import struct
import zipfile
from collections import Counter, OrderedDict, deque, namedtuple
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from rlbus.utils.arrays import from_bits, is_lazy, is_tensor, memory_of, to_bits
from rlbus.utils.files import replacing
from rlbus.utils.types import StrPath

MAX_BYTES = 2**30
"""The most that a file's members may expand to."""

MAX_MANIFEST_BYTES, MAX_CONTAINERS, MAX_ITEMS = 2**26, 2**20, 2**22
"""The limits of a manifest. Parsed, an empty container takes twenty times its room in the file."""

LAZY = object()
"""Is read in place of a lazy layer's tensor that had no shape yet."""

_PLAIN_ARRAYS = (np.ndarray, np.matrix, np.memmap, np.recarray)
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    **_SEQUENCES,
    "float": float,
    "dict": dict,
    "counter": Counter,
    "ordered": OrderedDict,
    "named": lambda value: _named(*value),
    "lazy": lambda value: LAZY,
    "bytes": bytes.fromhex,
    "deque": lambda value: deque(*value),
    "masked": lambda value: np.ma.MaskedArray(**value),
    "tensor": lambda value: _tensor(*value),
}


class ArchiveError(ValueError):
    """A file cannot be read, or a value cannot be stored."""


class Packed(NamedTuple):
    """An archive in memory. Its members may be views of the arrays that were packed."""

    text: bytes
    members: dict[str, Any]
    devices: frozenset[str]

    def write(self, file: Any) -> None:
        members: dict[str, Any] = self.members | {"manifest": np.frombuffer(self.text, np.uint8)}
        np.savez(file, **members)


def pack(data: Any, *, kind: str, version: int, name: str = "data") -> Packed:
    """Prepare a file for `read_numbered` with `checked=True`. An error calls the data by `name`."""
    return _Encoder(1024, exact=True).packed(data, kind, version, name)


def write_archive(path: StrPath, data: Any, *, kind: str, version: int, inline: int = 0) -> None:
    """Store `data` whole, or leave what was at `path` as it was.

    Arrays under `inline` bytes go into the manifest, which is much quicker than a member each.
    """
    try:
        packed = _Encoder(inline).packed(data, kind, version, "data")
        size = sum(array.nbytes + 1024 for array in packed.members.values())  # with each header
        _check_limit("the file", size + len(packed.text) + 1024, MAX_BYTES)
        _check_limit("the manifest", len(packed.text) + 1024, MAX_MANIFEST_BYTES)
        _check_parts(packed.text)
    except ArchiveError as error:
        raise ArchiveError(f"cannot write {path}: {error}") from None
    with replacing(path) as file:
        packed.write(file)


def read_archive(path: StrPath, *, kind: str, version: int) -> Any:
    """Return the data of a file of this `kind` whose format is no newer than `version`."""
    return read_numbered(path, kind=kind, version=version)[1]


def read_numbered(
    path: StrPath, *, kind: str, version: int, checked: bool = False, base: StrPath | None = None
) -> tuple[int, Any]:
    """As `read_archive`, but return the file's format beside its data.

    If the caller has `checked` the whole file, its CRCs are passed over, and it has no limits as
    long as it holds no more than its size on the disk. Members that it lacks come from `base`.
    """
    try:
        with ExitStack() as stack:
            paths = [path] if base is None else [path, base]
            files = [stack.enter_context(zipfile.ZipFile(one)) for one in paths]
            size = sum(member.file_size for file in files for member in file.infolist())
            limited = not checked or size > sum(map(os.path.getsize, paths))
            if limited and size > MAX_BYTES:
                raise ArchiveError(f"it expands to {size:,} bytes, past the limit of {MAX_BYTES:,}")
            if "manifest.npy" not in files[0].namelist():
                raise ArchiveError(f"it has no manifest, so it is not an rlbus {kind}")
            if limited:
                size = files[0].getinfo("manifest.npy").file_size
                _check_limit("its manifest", size, MAX_MANIFEST_BYTES)
            decoder = _Decoder(files, checked)
            text = decoder.array("manifest").tobytes()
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
            return manifest["format"], decoder.decode(manifest["data"])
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

    def __init__(self, inline: int, *, exact: bool = False) -> None:
        self.members: dict[str, Any] = {}
        self._inline, self._is_exact = inline, exact
        self._devices: set[str] = set()
        self._met: dict[Hashable, tuple[Any, Any]] = {}  # with the array, lest its id be reused

    def packed(self, data: Any, kind: str, version: int, name: str) -> Packed:
        manifest = {"kind": kind, "format": version, "data": self.whole(data, name)}
        try:
            text = json.dumps(manifest, check_circular=False).encode()  # `whole` met any cycle
        except ValueError as error:  # an integer of thousands of digits
            raise ArchiveError(str(error)) from None
        return Packed(text, self.members, frozenset(self._devices))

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
            if self._is_exact and isinstance(value, OrderedDict):
                return _tagged("ordered", encoded)
            return _tagged("counter", encoded) if type(value) is Counter else encoded
        if isinstance(value, (np.ndarray, np.generic)):
            return self._once(value, self._array)
        if isinstance(value, float):
            return value if math.isfinite(value) else _tagged("float", repr(float(value)))
        if value is None or isinstance(value, (int, str)):
            return value
        if isinstance(value, deque):
            return _tagged("deque", [self._encode(list(value)), value.maxlen])
        if isinstance(value, bytes):
            return _tagged("bytes", value.hex())
        if self._is_exact and isinstance(value, tuple) and hasattr(value, "_fields"):
            return _tagged("named", [type(value).__name__, value._fields, self._encode([*value])])
        for tag, cls in _SEQUENCES.items():
            if isinstance(value, cls):
                return _tagged(tag, self._encode(list(value)))
        if is_tensor(value):
            return _tagged("lazy", None) if is_lazy(value) else self._once(value, self._tensor)
        raise _Unstorable(f"has type {type(value).__name__}")

    def _once(self, array: Any, encode: Callable[[Any], Any]) -> Any:
        """Let an array that comes again name the member that it has already."""
        if not self._is_exact:
            return encode(array)
        if (key := memory_of(array)) not in self._met:
            self._met[key] = array, encode(array)
        return self._met[key][1]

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
        self._devices.add(names[-1])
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


def _named(name: str, fields: list[str], items: list[Any]) -> Any:
    return _stand_in(name, tuple(fields))(*items)


@functools.lru_cache(maxsize=256)
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    """Return a named tuple's class that reads like the one that was written, with no import."""
    cls: Any = namedtuple("cls", fields, rename=True)  # type: ignore[misc]
    cls.__name__ = cls.__qualname__ = name
    return cls


class _Decoder:
    """Undoes `_Encoder`, with the members of the first of `files` that has them."""

    def __init__(self, files: Sequence[zipfile.ZipFile], checked: bool) -> None:
        self._homes = {name: file for file in reversed(files) for name in file.namelist()}
        self._is_checked = checked
        self._read: dict[str, Any] = {}

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$" not in node:
            return {key: self.decode(item) for key, item in node.items()}
        value = self.decode(node["value"])
        if node["$"] in ("array", "scalar"):
            array = self.array(value)
            return array if node["$"] == "array" else array[()]
        return _BUILDERS[node["$"]](value)

    def array(self, name: str | list[Any]) -> Any:
        if isinstance(name, list):  # `frombuffer` never gives objects
            dtype, shape, digits = name
            return np.frombuffer(bytes.fromhex(digits), dtype).reshape(shape).copy()
        if name not in self._read:
            self._read[name] = self._member(name)
        elif not self._is_checked:  # whoever copied each would get round the limit
            raise KeyError(name)
        return self._read[name]

    def _member(self, name: str) -> Any:
        file = self._homes[f"{name}.npy"]
        member = file.getinfo(f"{name}.npy")
        with file.open(member) as stream:
            # NumPy allocates what the header claims before it reads, so look at the claim first.
            np.lib.format.read_magic(stream)
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
            if dtype.hasobject:
                raise ArchiveError("it holds pickled objects, which rlbus never loads")
            claimed, held = math.prod(shape) * dtype.itemsize, member.file_size - stream.tell()
            if claimed != held:
                raise ArchiveError(
                    f"{name} claims {claimed:,} bytes and holds {held:,} "
                    f"(the limit is {MAX_BYTES:,})"
                )
            if self._is_checked and held and member.compress_type == zipfile.ZIP_STORED:
                raw = _at_start_of(member, file.fp)
                flat = np.fromfile(raw, dtype, math.prod(shape), offset=stream.tell())
                return flat.reshape(shape, order="F" if is_fortran else "C")
            stream.seek(0)
            return np.lib.format.read_array(stream, allow_pickle=False)


def _at_start_of(member: zipfile.ZipInfo, file: Any) -> Any:
    """From the file itself NumPy reads straight into the array, with no copy and no CRC."""
    file.seek(member.header_offset + 26)  # the lengths of the name and of the extra field
    file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
    return file
