"""Plain data and arrays in one `.npz` file, without pickle.

The member `manifest` holds the UTF-8 bytes of `{"kind": ..., "format": ..., "data": ...}`.
What JSON cannot say is written as `{"$": tag, "value": ...}`; an array's value names its member,
unless the array is written in place as `[dtype, shape, hexadecimal bytes]`.
"""

import json
import math
import zipfile
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlbus.utils.files import StrPath, replacing

MAX_BYTES = 2**30
"""The most that a file's members may expand to."""

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


class ArchiveError(ValueError):
    """A file cannot be read, or a value cannot be stored."""


def write_archive(
    path: StrPath, data: Any, *, kind: str, version: int, inline: int = 0, draft: bool = False
) -> None:
    """Store `data` whole, or leave what was at `path` as it was.

    Arrays under `inline` bytes go into the manifest, which is much quicker than a member each.
    A `draft` is a new file in a folder that the caller syncs and renames, so it is just written.
    """
    arrays: dict[str, Any] = {}
    try:
        manifest = {"kind": kind, "format": version, "data": _encode(data, arrays, inline)}
    except RecursionError:
        raise ArchiveError(f"cannot write {path}: the data is cyclic or too deep") from None
    except _Unstorable as error:
        raise ArchiveError(
            f"cannot write {path}: data{error.where} has type {error}; only numbers, text, bytes, "
            "numeric arrays and containers of those can be stored"
        ) from None
    text = json.dumps(manifest, check_circular=False)  # `_encode` has met any cycle
    arrays["manifest"] = np.frombuffer(text.encode(), np.uint8)
    size = sum(array.nbytes + 1024 for array in arrays.values())  # with room for each header
    if size > MAX_BYTES:
        raise ArchiveError(f"cannot write {path}: {size:,} bytes pass the limit of {MAX_BYTES:,}")
    with open(path, "xb") if draft else replacing(path) as file:
        np.savez(file, **arrays)


def read_archive(path: StrPath, *, kind: str, version: int) -> Any:
    """Return the data of a file of this `kind` whose format is no newer than `version`."""
    try:
        with zipfile.ZipFile(path) as file:
            size = sum(member.file_size for member in file.infolist())
            if size > MAX_BYTES:
                raise ArchiveError(f"it expands to {size:,} bytes, past the limit of {MAX_BYTES:,}")
            if "manifest.npy" not in file.namelist():
                raise ArchiveError(f"it has no manifest, so it is not an rlbus {kind}")
            unread = set(file.namelist())
            manifest = json.loads(_read_array(file, unread, "manifest").tobytes())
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


def storable(value: Any) -> bool:
    """Tell whether `write_archive` can store this value."""
    try:
        _encode(value, {}, 0)
    except (_Unstorable, RecursionError):
        return False
    return True


class _Unstorable(Exception):
    where = ""


def _encode(value: Any, arrays: dict[str, Any], inline: int) -> Any:
    # The commonest kinds come first: a checkpoint holds hundreds of small containers.
    if isinstance(value, list):
        return _encode_into(list(value), enumerate(value), arrays, inline)
    if isinstance(value, (dict, Mapping)):  # `dict` spares most values the slower check
        twin = dict(value.items())
        _encode_into(twin, twin.items(), arrays, inline)
        if "$" not in twin and all(isinstance(key, str) for key in twin):
            return twin
        keys = _encode(list(twin), arrays, inline)
        return {"$": "dict", "value": list(zip(keys, twin.values(), strict=True))}
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        tag, array = "array" if isinstance(value, np.ndarray) else "scalar", np.asarray(value)
        if array.nbytes < inline and array.dtype.kind in "fiub":
            return {"$": tag, "value": [array.dtype.str, array.shape, array.tobytes().hex()]}
        name = f"array{len(arrays)}"
        arrays[name] = array
        return {"$": tag, "value": name}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$": "float", "value": repr(value)}
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, deque):
        return {"$": "deque", "value": [_encode(list(value), arrays, inline), value.maxlen]}
    if isinstance(value, bytes):
        return {"$": "bytes", "value": value.hex()}
    for tag, cls in _SEQUENCES.items():
        if isinstance(value, cls):
            return {"$": tag, "value": _encode(list(value), arrays, inline)}
    raise _Unstorable(type(value).__name__)


def _encode_into(
    twin: Any, items: Iterable[tuple[Any, Any]], arrays: dict[str, Any], inline: int
) -> Any:
    """Replace, in a container's copy, the items that JSON cannot take as they are."""
    for key, item in items:
        kind = type(item)
        if kind is int or kind is str or item is None or (kind is float and math.isfinite(item)):
            continue
        try:
            twin[key] = _encode(item, arrays, inline)
        except _Unstorable as error:
            error.where = (f".{key}" if isinstance(key, str) else f"[{key!r}]") + error.where
            raise
    return twin


def _decode(node: Any, file: zipfile.ZipFile, unread: set[str]) -> Any:
    if isinstance(node, list):
        return [_decode(item, file, unread) for item in node]
    if not isinstance(node, dict):
        return node
    if "$" not in node:
        return {key: _decode(item, file, unread) for key, item in node.items()}
    value = _decode(node["value"], file, unread)
    match node["$"]:
        case "array":
            return _read_array(file, unread, value)
        case "scalar":
            return _read_array(file, unread, value)[()]
        case "float":
            return float(value)
        case "dict":
            return dict(value)
        case "deque":
            return deque(*value)
        case "bytes":
            return bytes.fromhex(value)
        case tag:
            return _SEQUENCES[tag](value)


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
