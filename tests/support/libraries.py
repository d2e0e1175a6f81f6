"""Running one test on each array library, and counting what it brings to the host."""

import contextlib
from unittest import mock

import numpy as np
import pytest

from rlbus.utils import arrays


class Library:
    """`library(values)` makes one of its arrays. Dicts and tuples are converted leaf by leaf."""

    def __init__(self, name):
        self.name = name

    def __repr__(self):
        return self.name

    def __call__(self, values, dtype=None):
        if isinstance(values, dict):
            return {key: self(value, dtype) for key, value in values.items()}
        if isinstance(values, tuple):
            return tuple(self(value, dtype) for value in values)
        values = np.array(values, dtype, order="C")
        if self.name == "numpy":
            return values
        if self.name == "torch":
            return pytest.importorskip("torch").from_numpy(values)
        if self.name == "jax":
            return pytest.importorskip("jax.numpy").asarray(values)
        pytest.importorskip("numpy", minversion="2.1")  # array-api-strict's devices need it
        xp = pytest.importorskip("array_api_strict")
        if self.name == "strict32":
            narrow = {"float64": np.float32, "int64": np.int32}
            values = values.astype(narrow.get(values.dtype.name, values.dtype))
        return xp.asarray(values, device=xp.Device(STRICT_DEVICES[self.name]))

    def read(self, tree):
        """Assert that the arrays are this library's and on its device, and return NumPy copies."""
        if isinstance(tree, dict):
            return {key: self.read(value) for key, value in tree.items()}
        if isinstance(tree, tuple):
            return tuple(map(self.read, tree))
        example = self([0.0], np.float32)
        assert type(tree) is type(example), f"expected {self.name}, found {type(tree)}"
        if self.name in STRICT_DEVICES:
            assert tree.device == example.device
            return np.array(np.from_dlpack(tree.to_device(type(tree.device)())))
        return tree.numpy().copy() if self.name == "torch" else np.array(tree)


# Both devices refuse to become NumPy arrays. The second also has no 64-bit dtypes, like JAX.
STRICT_DEVICES = {"strict": "device1", "strict32": "no_x64"}
NUMPY, TORCH, JAX, STRICT, STRICT32 = map(Library, ["numpy", "torch", "jax", *STRICT_DEVICES])


def on(*libraries):
    """Parametrise a test's `library` argument. The cases that need a framework are slow."""
    cases = [
        pytest.param(each, id=each.name, marks=[pytest.mark.slow] * (each in (TORCH, JAX)))
        for each in libraries
    ]
    return pytest.mark.parametrize("library", cases)


every_library = on(NUMPY, TORCH, JAX, STRICT)
tensor_libraries = on(TORCH, JAX, STRICT)


@contextlib.contextmanager
def transfers():
    """Give a list that gains the shape of each tensor that is brought to the host.

    A torch tensor on the CPU is viewed, not moved, so count on `STRICT` or `JAX`. On `STRICT`,
    `bool(x)`, `int(x)` and `float(x)` count too, since on a real device each is a transfer.
    """
    shapes = []

    def counting(function):
        def counted(tensor):
            shapes.append(tuple(tensor.shape))
            return function(tensor)

        return counted

    strict = type(pytest.importorskip("array_api_strict").asarray(0))
    doors = [(strict, name) for name in ("__bool__", "__int__", "__float__", "__index__")]
    with contextlib.ExitStack() as stack:
        for owner, name in [(arrays, "transfer"), *doors]:
            stack.enter_context(mock.patch.object(owner, name, counting(getattr(owner, name))))
        yield shapes


@contextlib.contextmanager
def uploads():
    """Give a list that gains the shape of each NumPy array that is sent to `STRICT`'s device."""
    xp, shapes = pytest.importorskip("array_api_strict"), []

    def counted(values, *arguments, asarray=xp.asarray, **options):
        if isinstance(values, np.ndarray | np.generic | list):
            shapes.append(np.shape(values))
        return asarray(values, *arguments, **options)

    with mock.patch.object(xp, "asarray", counted):
        yield shapes
