"""Copying a policy, so that training cannot change it any more.

`copy.deepcopy` shares functions, and with them the networks that they close over. Of a method's
object it copies too much: environments, open files and replay buffers. So outside modules, only
what the code names is followed, and only what leads to a module or an array is copied.
"""

import copy
import functools
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Their code holds nobody's networks in its globals.
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch"} - {"__main__"}
_WEIGHTS = (nn.Module, Tensor, np.ndarray)
_CONTAINERS = (dict, list, tuple, set, deque)
_OPENED_BY_DEEPCOPY = (*_WEIGHTS, *_CONTAINERS, MethodType, functools.partial)

Parts = dict[Any, Any]


def frozen_copy(policy: Callable[[Any], Any]) -> tuple[Callable[[Any], Any], nn.Module]:
    """Return a copy with weights of its own, and a module of those that it does not register."""
    copier = _Copier(policy)
    with _DetachingCopies(), torch.no_grad():  # a scripted module copies by `clone`
        twin, *parts = copier.copies()
    outside = nn.Module()
    registered = _registered(twin) if isinstance(twin, nn.Module) else set()
    for index, part in enumerate(parts):
        if id(part) not in registered:
            setattr(outside, str(index), part)
            registered |= _registered(outside)
    return twin, outside


def _registered(module: nn.Module) -> set[int]:
    return {id(one) for one in (*module.modules(), *module.parameters())}


class _DetachingCopies(TorchFunctionMode):
    """A policy often keeps its last outputs, which torch will not copy with their graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and args[0].requires_grad:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


class _Copier:
    def __init__(self, policy: Any) -> None:
        self._policy, self._names = policy, {"__call__", "forward"}
        self._found: dict[int, tuple[Any, Parts]] = {}
        known = 0
        while known != len(self._names):  # code that is found may name more of what was seen
            known = len(self._names)
            self._explore()
        self._holders = self._leading_to(lambda value: isinstance(value, _WEIGHTS))
        self._learners = self._leading_to(_is_trainable)
        self._copies: dict[int, Any] = {}  # as `deepcopy` keeps them

    def copies(self) -> list[Any]:
        """Return the policy's copy, then its modules and parameters, the outermost first."""
        holders = [pair for key, pair in self._found.items() if key in self._holders]
        for value, parts in holders:
            if not isinstance(value, nn.Module):
                self._copies |= {id(x): x for x in parts.values() if id(x) not in self._holders}
        # Blank first, and filled afterwards, as they may refer to each other in a circle.
        by_hand = [value for value, _ in holders if not isinstance(value, _OPENED_BY_DEEPCOPY)]
        self._copies |= {id(value): _blank(value) for value in by_hand}
        for value, parts in holders:
            if isinstance(value, FunctionType):
                for (kind, key), part in parts.items():
                    _put_in_function(self._copy(value), kind, key, self._copy(part))
            elif isinstance(value, nn.Module) or not isinstance(value, _OPENED_BY_DEEPCOPY):
                self._fill(value, parts)
        weights = [value for value, _ in holders if isinstance(value, nn.Module | nn.Parameter)]
        return [self._copy(value) for value in (self._policy, *weights)]

    def _explore(self) -> None:
        self._found, waiting = {}, [self._policy]
        for value in waiting:
            if id(value) not in self._found:
                self._found[id(value)] = value, (parts := self._parts(value))
                waiting.extend(parts.values())

    def _parts(self, value: Any) -> Parts:
        if isinstance(value, FunctionType):
            if not _is_library(value.__module__):
                self._names.update(_names_in(value.__code__))
            return _parts_of_function(value)
        if isinstance(value, MethodType):
            return {"function": value.__func__, "self": value.__self__}
        if isinstance(value, functools.partial):
            return dict(enumerate([value.func, *value.args, *value.keywords.values()]))
        if isinstance(value, _CONTAINERS):
            return dict(enumerate(value.values() if isinstance(value, dict) else value))
        is_library = isinstance(value, ModuleType) and _is_library(value.__name__)
        if is_library or isinstance(value, Tensor | np.ndarray | type | str | int | float):
            return {}
        names = self._names.intersection(dir(value))
        if isinstance(value, nn.Module):
            names.update(vars(value))
        return dict(_attributes(value, sorted(names)))

    def _leading_to(self, is_wanted: Callable[[Any], bool]) -> set[int]:
        users: dict[int, list[int]] = {key: [] for key in self._found}
        for key, (_, parts) in self._found.items():
            for part in parts.values():
                users[id(part)].append(key)
        waiting = [key for key, (value, _) in self._found.items() if is_wanted(value)]
        holders: set[int] = set()
        for key in waiting:
            if key not in holders:
                holders.add(key)
                waiting.extend(users[key])
        return holders

    def _copy(self, value: Any) -> Any:
        if isinstance(value, MethodType) and id(value) in self._holders:
            return MethodType(self._copy(value.__func__), self._copy(value.__self__))
        return copy.deepcopy(value, self._copies)

    def _fill(self, value: Any, parts: Parts) -> None:
        """Replace an object's parts. Those of its class, such as methods, go in a subclass."""
        twin, own, methods = self._copy(value), _own_attributes(value), {}
        for name, part in parts.items():
            if id(part) not in self._holders:
                continue
            if name in own:
                object.__setattr__(twin, name, self._copy(part))
            elif id(part) in self._learners:  # a subclass cannot be pickled, so not for constants
                kind = type(inspect.getattr_static(value, name))
                is_wrapped = kind in (property, staticmethod, classmethod)
                methods[name] = kind(self._copy(part)) if is_wrapped else self._copy(part)
        if hasattr(value, "__del__") and not isinstance(value, nn.Module):
            methods["__del__"] = lambda _: None  # it would close what the original still uses
        if methods:
            cls: Any = type(value)
            twin.__class__ = type(cls)(cls.__name__, (cls,), {**methods, "__slots__": ()})


def _is_trainable(value: Any) -> bool:
    return isinstance(value, nn.Module) or (isinstance(value, Tensor) and value.requires_grad)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):  # as `getattr` takes
            yield constant


def _attributes(value: Any, names: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield these attributes, and run none of the object's code."""
    for name in names:
        part = inspect.getattr_static(value, name, None)
        if inspect.ismemberdescriptor(part):
            part = getattr(value, name, None)
        elif isinstance(part, property):
            part = part.fget
        elif isinstance(part, staticmethod | classmethod):
            part = part.__func__
        yield name, part


def _own_attributes(value: Any) -> dict[str, Any]:
    slots = [name for name, _ in inspect.getmembers(type(value), inspect.ismemberdescriptor)]
    held = {
        name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)
    }
    return {**getattr(value, "__dict__", {}), **held}


def _parts_of_function(function: FunctionType) -> Parts:
    parts: Parts = {("default", i): one for i, one in enumerate(function.__defaults__ or ())}
    parts |= {("keyword", name): one for name, one in (function.__kwdefaults__ or {}).items()}
    for index, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # a variable that has no value yet
            parts["cell", index] = cell.cell_contents
    if not _is_library(function.__globals__.get("__name__")):
        known = function.__globals__
        parts |= {("global", n): known[n] for n in _names_in(function.__code__) if n in known}
    return parts


def _put_in_function(function: Any, kind: str, key: Any, part: Any) -> None:
    if kind == "default":
        before = function.__defaults__
        function.__defaults__ = (*before[:key], part, *before[key + 1 :])
    elif kind == "cell":
        function.__closure__[key].cell_contents = part
    else:
        (function.__kwdefaults__ if kind == "keyword" else function.__globals__)[key] = part


def _blank(value: Any) -> Any:
    """Return a copy whose parts can be replaced with no effect on the original."""
    if isinstance(value, FunctionType):
        cells = tuple(CellType() for _ in value.__closure__ or ())
        twin = FunctionType(value.__code__, {**value.__globals__}, None, value.__defaults__, cells)
        twin.__kwdefaults__ = copy.copy(value.__kwdefaults__)
        return twin
    cls: Any = type(value)
    twin = cls.__new__(cls)  # `copy.copy` would build an environment anew
    for name, part in _own_attributes(value).items():
        object.__setattr__(twin, name, part)
    return twin
