"""A config as plain data that is equal in two processes if, and only if, their settings are."""

import functools
import hashlib
import inspect
import re
from collections import deque
from collections.abc import Mapping, Sequence, Set
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from rlbus.traces.format.encoding import SMALL_ARRAY, as_plain, content_of, type_name
from rlbus.utils import arrays

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+\b")
_MAX_DEPTH = 20
_MAX_OBJECTS = 2  # within each other: beyond that lies the whole program, and no setting
_MAX_VALUES = 2**16


def by_value(config: Any) -> Any:
    """Return a config as plain data, with its secrets still in it."""
    is_bare = _has_no_repr(config) and content_of(config) is None
    return _Walk().value(_attributes(config) if is_bare else config)


class _Walk:
    def __init__(self) -> None:
        self._within: list[int] = []
        self._objects = 0
        self._left = _MAX_VALUES

    def value(self, value: Any) -> Any:
        self._left -= 1
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._within or len(self._within) > _MAX_DEPTH or self._left < 0:
            return type_name(value)
        self._within.append(id(value))
        try:
            return self._convert(value)
        except Exception:  # whatever a foreign object's methods raise
            return type_name(value)
        finally:
            self._within.pop()

    def _convert(self, value: Any) -> Any:
        if arrays.is_array(value) and np.prod(value.shape) > SMALL_ARRAY:
            host = arrays.to_host(value)
            content = repr(host.tolist()).encode() if host.dtype.hasobject else host.tobytes()
            return f"<array {host.shape} {host.dtype} {_digest(content)}>"
        if (content := _settings(value)) is not None:
            return {self._key(key): self.value(item) for key, item in content.items()}
        if isinstance(value, Set):  # whose order differs between processes
            return sorted(map(self.value, value), key=repr)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | range):
            items = value if isinstance(value, list | tuple | deque) else _resolved(value).values()
            return [self.value(item) for item in items]
        if isinstance(value, FunctionType):
            return self._described(f"function {_name(value)}", _captured(value))
        if isinstance(value, MethodType):
            return self._described(f"method {value.__qualname__}", {"self": value.__self__})
        if isinstance(value, functools.partial):
            given = {"function": value.func, "args": value.args, **value.keywords}
            return self._described("partial", given)
        if _has_no_repr(value):
            return self._described(f"{type(value).__qualname__} object", _attributes(value))
        plain = value.__name__ if isinstance(value, ModuleType) else as_plain(value)
        return _ADDRESS.sub("", plain) if isinstance(plain, str) else plain

    def _key(self, key: Any) -> Any:
        return key if type(key) in (str, int) else _ADDRESS.sub("", str(key))

    def _described(self, what: str, parts: dict[str, Any]) -> str:
        if not parts or self._objects >= _MAX_OBJECTS:
            return f"<{what}>"
        self._objects += 1
        try:
            listed = ", ".join(f"{name}={self.value(part)!r}" for name, part in parts.items())
        finally:
            self._objects -= 1
        return f"<{what} with {listed}>"


def _settings(value: Any) -> dict[Any, Any] | None:
    """Return the content of a mapping, or of an object that is made to hold settings."""
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return _resolved(value)
    if isinstance(fields := getattr(type(value), "model_fields", None), dict):  # pydantic's
        return {name: getattr(value, name) for name, field in fields.items() if field.repr}
    if (content := content_of(value)) is None and hasattr(type(value), "to_dict"):
        return dict(value.to_dict())
    return content


def _resolved(container: Any) -> dict[Any, Any]:
    """OmegaConf resolves a reference when it is read, and raises for a value that is missing."""
    items = {}
    for key in container if isinstance(container, Mapping) else range(len(container)):
        try:
            items[key] = container[key]
        except Exception:
            items[key] = "???"
    return items


def _has_no_repr(value: Any) -> bool:
    return inspect.getattr_static(type(value), "__repr__") is object.__repr__


def _attributes(value: Any) -> dict[str, Any]:
    """Return an object's public attributes, and the settings in its class's body."""
    found: dict[str, Any] = {}
    for cls in reversed(type(value).__mro__):
        found |= {name: one for name, one in vars(cls).items() if not hasattr(one, "__get__")}
    found |= getattr(value, "__dict__", {})
    return {name: one for name, one in found.items() if not name.startswith("_")}


def _name(function: FunctionType) -> str:
    is_lambda = function.__name__ == "<lambda>"  # of which one scope may have many
    suffix = f" {_digest(_spelling(function.__code__))}" if is_lambda else ""
    return function.__qualname__ + suffix


def _spelling(code: CodeType) -> bytes:
    constants = [
        _spelling(one) if isinstance(one, CodeType) else by_value(one) for one in code.co_consts
    ]
    return code.co_code + repr((code.co_names, constants)).encode()


def _captured(function: FunctionType) -> dict[str, Any]:
    """Return what sets a function apart from the others that the same source makes."""
    if "<" not in function.__qualname__:
        return {}
    code, known = function.__code__, function.__globals__
    names = code.co_varnames[: code.co_argcount]
    found = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    found |= function.__kwdefaults__ or {}
    if function.__name__ == "<lambda>":  # in a script, what it closes over is global
        found |= {n: known[n] for n in code.co_names if type(known.get(n)) in (int, float, str)}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        found[name] = cell.cell_contents
    return dict(sorted(found.items()))


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=4).hexdigest()
