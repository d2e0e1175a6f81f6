"""Any value as one line of strict JSON of bounded size, with notes on what that changed."""

import dataclasses
import enum
import functools
import math
import numbers
import os
import re
import sys
import traceback
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import attrs
import numpy as np
import orjson

from rlbus.utils import arrays
from rlbus.utils.text import as_utf8

MAX_LINE_BYTES = 2**16 - 256
"""The longest encoded line: under 64 KiB, with room for the marks on a first line."""

SMALL_ARRAY = 64
"""Arrays with more elements are written as their shape, dtype and range."""

_MAX_SCANNED = 2**26  # a range takes a pass over the array
_MAX_VALUES = 2**15  # more cannot fit in a line, so a walk that meets more gives up
_MAX_KEY = 200
_KEY = re.compile(r"((?:[^.\\]|\\.)*)\.")
_SUMMARY = {"shape", "dtype", "min", "max"}

_dtype_name = functools.lru_cache(maxsize=64)(str)  # NumPy works each out in Python


class _Limits(NamedTuple):
    top_keys: int  # of the line, its data and each field: where results and summaries are
    keys: int
    items: int
    text: int
    depth: int
    key: int = _MAX_KEY
    values: int = _MAX_VALUES


# Tried in turn until the line fits. Tightening everywhere at once cuts the large values and
# keeps their small neighbours, which filling the line in order would lose.
_LIMITS = (
    _Limits(4096, 4096, 2048, 16384, 24),
    _Limits(2048, 256, 64, 2048, 10),
    _Limits(1024, 32, 8, 256, 6),
    _Limits(512, 8, 0, 200, 4),
    _Limits(128, 0, 0, 200, 3),
    _Limits(16, 0, 0, 200, 3),
)
_ANY = sys.maxsize
_WHOLE = _Limits(_ANY, _ANY, _ANY, _ANY, 24, _ANY, _ANY)


class _TooLarge(Exception):
    pass


def encode(line: dict[str, Any]) -> bytes:
    """Return the line as JSON with its line end, adding `non_finite` and `cut` if needed.

    >>> encode({"data": {"loss": float("nan")}})
    b'{"data":{"loss":null},"non_finite":{"data.loss":"nan"}}\\n'
    """
    for limits in _LIMITS:
        try:
            encoded = _Walk(limits).line(line)
        except (_TooLarge, RecursionError):
            continue
        if len(encoded) <= MAX_LINE_BYTES:
            return encoded
    walk = _Walk(_LIMITS[-1])
    walk.cut["data"] = "too large"
    return walk.line({**line, "data": {}})


def encode_whole(data: dict[str, Any]) -> dict[str, bytes]:
    """Return a line's `data`, and its `non_finite` if any, as JSON with nothing shortened."""
    walk = _Walk(_WHOLE)
    fields = walk.mapping({"data": data}, "", 0) | {"non_finite": walk.non_finite, "cut": walk.cut}
    return {name: orjson.dumps(value) for name, value in fields.items() if value}


def decoded_data(line: Mapping[str, Any]) -> dict[str, Any]:
    """Return a parsed line's `data` with NaN and infinity in the places of their nulls."""
    places = line.get("non_finite")
    return cast(dict[str, Any], _restored(line["data"], "data", places) if places else line["data"])


def as_plain(value: Any) -> Any:
    """Return any value as the plain data that a trace would give back."""
    return decoded_data(orjson.loads(encode({"data": {"value": value}}))).get("value")


def keys_to(line: Mapping[str, Any], place: str) -> list[str]:
    """Return the keys that lead to a place in `non_finite`, or to the array that holds it."""
    keys, node = [], dict(line)
    for escaped in _KEY.findall(f"{place}."):
        if not is_branch(node):
            break
        keys.append(re.sub(r"\\(.)", r"\1", escaped))
        node = node.get(keys[-1], {})
    return keys


def is_branch(node: Any) -> bool:
    """Open the objects of a parsed line, but not the summary of a large array."""
    return type(node) is dict and not {"shape", "dtype"} <= node.keys() <= _SUMMARY


def type_name(value: Any) -> str:
    return f"<{type(value).__name__}>"


def _restored(value: Any, path: str, places: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _restored(sub, _join(path, key), places) for key, sub in value.items()}
    if isinstance(value, list):
        return [_restored(sub, _join(path, i), places) for i, sub in enumerate(value)]
    return float(places[path]) if value is None and path in places else value


def _join(path: str, key: str | int) -> str:
    if isinstance(key, str) and ("." in key or "\\" in key):  # or two places could share a path
        key = key.replace("\\", "\\\\").replace(".", "\\.")
    return f"{path}.{key}" if path else str(key)


def _str(value: Any) -> str:
    try:
        return str(value)
    except Exception:
        return type_name(value)


class _Walk:
    """One attempt at a line, under one set of limits."""

    __slots__ = ("cut", "left", "limits", "non_finite", "within")

    def __init__(self, limits: _Limits) -> None:
        self.limits = limits
        self.left = limits.values
        self.within: list[int] = []
        self.non_finite: dict[str, str] = {}
        self.cut: dict[str, str] = {}

    def line(self, line: dict[str, Any]) -> bytes:
        plain = self.mapping(line, "", 0)
        if self.non_finite:
            plain["non_finite"] = self.non_finite
        if self.cut:
            plain["cut"] = self.cut
        return orjson.dumps(plain, option=orjson.OPT_APPEND_NEWLINE)

    def spend(self, values: int) -> None:
        self.left -= values
        if self.left < 0:
            raise _TooLarge

    def mapping(self, value: dict[Any, Any], path: str, depth: int) -> dict[str, Any]:
        size = len(value)
        limit = self.limits.top_keys if depth < 3 else self.limits.keys
        if size > limit:
            # Both ends, since handlers add their figures after the user's.
            ends = islice(value, limit // 2), reversed(list(islice(reversed(value), limit // 2)))
            value = {key: value[key] for key in chain(*ends)}
            self.cut[path] = f"{size - len(value)} of {size} keys"
            size = limit
        self.spend(size)
        plain = value.copy()
        for key, item in value.items():
            if type(key) is not str or not key.isascii() or len(key) > self.limits.key:
                return self.odd_mapping(value, path, depth)
            # Most values are right as they are, and this loop is most of a line's cost.
            kind = type(item)
            if kind is float:
                if item - item == 0.0:
                    continue
            elif kind is int:
                if -(2**63) <= item < 2**64:
                    continue
            elif kind is str:
                if len(item) <= _MAX_KEY and item.isascii():
                    continue
            elif kind is bool or item is None or kind is orjson.Fragment:
                continue
            plain[key] = self.value(item, _join(path, key), depth + 1)
        return plain

    def odd_mapping(self, value: dict[Any, Any], path: str, depth: int) -> dict[str, Any]:
        plain: dict[str, Any] = {}
        taken = {key for key in value if type(key) is str}
        for key, item in value.items():
            whole = _str(key)
            name = as_utf8(whole[: self.limits.key])
            if type(key) is not str or name != key:
                if name in taken:
                    name = f"{name} #{len(plain)}"
                    while name in taken:
                        name += "'"
                taken.add(name)
                if name != whole:
                    self.cut[_join(path, name)] = "key renamed"
            plain[name] = self.value(item, _join(path, name), depth + 1)
        return plain

    def value(self, value: Any, path: str, depth: int) -> Any:
        try:
            if type(value) is dict:
                return self.nested(value, value, path, depth)
            return self.convert(value, path, depth)
        except _TooLarge:
            raise
        except Exception as error:  # whatever a foreign object's methods raise
            self.cut[path] = f"unprintable ({type(error).__name__})"
            return as_utf8(type_name(value))

    def convert(self, value: Any, path: str, depth: int) -> Any:
        if value is None or type(value) in (bool, orjson.Fragment):
            return value
        if arrays.is_array(value):
            return self.array(value, path, depth)
        if isinstance(value, str):
            return self.text(value, path)
        if isinstance(value, np.datetime64 | np.timedelta64):  # NumPy calls the latter an integer
            return str(value)
        if isinstance(value, numbers.Integral):
            return self.integer(int(value), path)
        if isinstance(value, np.bool_):
            return bool(value)
        if isinstance(value, numbers.Real):
            if math.isfinite(number := float(value)):
                return number
            self.non_finite[path] = repr(number)
            return None
        if isinstance(value, list | tuple | set | frozenset | deque | range):
            return self.nested(value, value, path, depth)
        if (fields := content_of(value)) is not None:
            return self.nested(value, fields, path, depth)
        if hasattr(type(value), "tolist") and hasattr(type(value), "shape"):  # such as a Series
            return self.array(value, path, depth)
        if isinstance(value, os.PathLike):
            return self.text(os.fsdecode(value), path)
        if isinstance(value, enum.Enum):
            return self.text(str(value), path)
        if isinstance(value, bytes | bytearray):
            value = value[: self.limits.text + 1]
        return self.text(repr(value), path)

    def nested(self, owner: Any, content: Collection[Any], path: str, depth: int) -> Any:
        if depth > self.limits.depth or id(owner) in self.within:
            self.cut[path] = "cycle" if id(owner) in self.within else "too deep"
            return as_utf8(type_name(owner))
        self.within.append(id(owner))
        try:
            if type(content) is dict:
                return self.mapping(content, path, depth)
            size = len(content)
            if size <= self.limits.items or depth < 2:  # the line's own lists are short
                return self.items(content, size, path, depth)
            # Not a shorter list, whose sum or mean would pass for the whole one's.
            shown = min(self.limits.items, 8)
            self.cut[path] = f"{size - shown} of {size} items"
            return {"length": size, "first": self.items(content, shown, f"{path}.first", depth)}
        finally:
            self.within.pop()

    def items(self, items: Iterable[Any], count: int, path: str, depth: int) -> list[Any]:
        self.spend(count)
        return [
            item
            if type(item) is float and item - item == 0.0
            else self.value(item, f"{path}.{i}", depth + 1)
            for i, item in enumerate(islice(items, count))
        ]

    def integer(self, value: int, path: str) -> int | str:
        if -(2**63) <= value < 2**64:
            return value
        # Readers of JSON would round it to a float, or refuse the line.
        self.cut[path] = "integer past 64 bits"
        return str(value) if value.bit_length() <= 512 else f"<int of {value.bit_length()} bits>"

    def text(self, value: str, path: str) -> str:
        size, limit = len(value), self.limits.text
        if size > limit:
            self.cut[path] = f"{size - limit} of {size} characters"
            value = f"{value[: limit // 2]}…{value[-(limit // 2) :]}"
        self.spend(len(value) // 8)
        return as_utf8(value)

    def array(self, value: Any, path: str, depth: int) -> Any:
        """Take a NumPy array, or another library's tensor without moving a large and finite one."""
        shape = [int(length) for length in value.shape]
        size = math.prod(shape)
        # An empty array of shape (1000000, 0) is a million lists.
        if (size or math.prod(filter(None, shape))) <= max(min(SMALL_ARRAY, self.limits.items), 1):
            value = arrays.to_host(value)
            listed, kind = value.tolist(), _kind(value)
            if kind in ("b", "i", "u") or (
                kind == "f" and value.itemsize <= 8 and np.isfinite(value).all()
            ):
                self.spend(size)
                return listed
            return self.value(listed, path, depth + (not shape and kind == "O"))
        summary: dict[str, Any] = {"shape": shape, "dtype": _dtype_name(value.dtype)}
        if not 0 < size <= _MAX_SCANNED:
            value = None
        elif arrays.is_tensor(value) and not arrays.all_finite(value):
            value = arrays.to_host(value)  # worth the move, since a NaN must be named
        if _kind(value) in ("b", "i", "u", "f"):
            for end, found in (("min", value.min()), ("max", value.max())):
                summary[end] = self.value(found.item(), f"{path}.{end}", depth)
        self.spend(len(shape) + 4)
        return summary


def _kind(value: Any) -> str | None:
    return value.dtype.kind if isinstance(value, np.ndarray) else None


def content_of(value: Any) -> dict[Any, Any] | None:
    """Return the content of what is written as an object, or `None` for anything else."""
    if isinstance(value, dict):
        return dict(dict.items(value))  # a batch class may count rows, or convert on access
    if isinstance(value, Mapping):
        return dict(islice(value.items(), _MAX_VALUES))
    if isinstance(value, BaseException):
        return {
            "type": type(value).__name__,
            "message": _str(value),
            "traceback": "".join(traceback.format_exception(value)),
        }
    if isinstance(value, Namespace | SimpleNamespace):
        return dict(vars(value))
    # A field that its class keeps out of `repr` may be a secret.
    if dataclasses.is_dataclass(type(value)):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.repr}
    if attrs.has(type(value)):
        return {f.name: getattr(value, f.name) for f in attrs.fields(type(value)) if f.repr}
    return None
