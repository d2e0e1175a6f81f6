"""Network layers in NumPy, for small policies and for tests. None writes into its input."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from rlbus.utils.aliases import also_takes

SMALL_NUMBER = 1e-6
LARGE_INTEGER = 100_000_000
MIN_LOG_NN_OUTPUT = -5
MAX_LOG_NN_OUTPUT = 2

Array = NDArray[Any]


def _floats(x: ArrayLike) -> Any:
    array = np.asarray(x)
    return array if array.dtype.kind == "f" else array.astype(float)


def sigmoid(x: ArrayLike, derivative: bool = False) -> Array:
    """The logistic function. With `derivative`, its slope where its *output* is `x`."""
    values = _floats(x)
    return np.asarray(values * (1 - values) if derivative else np.exp(-np.logaddexp(0, -values)))


def softmax(x: ArrayLike, axis: int = -1, epsilon: float | None = None) -> Array:
    """Probabilities that sum to 1. `epsilon` raises the small ones before a last normalisation.

    >>> softmax([1000, 1000])
    array([0.5, 0.5])
    """
    logits = _floats(x)
    odds = np.exp(logits - logits.max(axis, keepdims=True))
    if epsilon:
        odds = np.maximum(odds / odds.sum(axis, keepdims=True), epsilon)
    return np.asarray(odds / odds.sum(axis, keepdims=True))


def relu(x: ArrayLike, alpha: float = 0.0) -> Array:
    """`max(x, alpha * x)`."""
    values = _floats(x)
    return np.asarray(np.maximum(values, alpha * values if alpha else 0))  # 0 * inf is NaN


def one_hot(
    x: ArrayLike,
    depth: int = 0,
    on_value: float = 1.0,
    off_value: float = 0.0,
    dtype: DTypeLike = np.float32,
) -> Array:
    """Add a last axis of length `depth`: by default the largest index plus 1, or 2 for booleans."""
    indices = np.asarray(x)
    if indices.dtype.kind not in "biu":
        raise TypeError(f"one_hot takes integers or booleans, found {indices.dtype}")
    depth = depth or (2 if indices.dtype.kind == "b" else int(indices.max(initial=0)) + 1)
    outside = indices[(indices < 0) | (indices >= depth)]
    if outside.size:
        raise ValueError(f"one_hot takes indices from 0 to {depth - 1}, found {outside[0]}")
    return np.where(indices[..., None] == np.arange(depth), on_value, off_value).astype(dtype)


@also_takes(framework=None)
def fc(x: ArrayLike, weights: ArrayLike, biases: ArrayLike | None = None) -> Array:
    """`x @ weights + biases`. The weights are `(inputs, outputs)`, so transpose PyTorch's."""
    product = np.matmul(x, weights)
    return np.asarray(product if biases is None else np.add(product, biases))


def lstm(
    x: ArrayLike,
    weights: ArrayLike,
    biases: ArrayLike | None = None,
    initial_internal_states: tuple[ArrayLike, ArrayLike] | None = None,
    time_major: bool = False,
    forget_bias: float = 1.0,
) -> tuple[Array, tuple[Array, Array]]:
    """Run an LSTM over `(batch, time, inputs)`, and return `(outputs, (c, h))`.

    The weights are `(inputs + units, 4 * units)`: the input, candidate, forget and output gates.
    """
    steps, matrix = _floats(x), _floats(weights)
    units = matrix.shape[-1] // 4
    if steps.ndim != 3 or matrix.shape != (steps.shape[2] + units, 4 * units):
        raise ValueError(
            "lstm takes x with three axes and weights of shape (inputs + units, 4 * units), "
            f"found {steps.shape} and {matrix.shape}"
        )
    if not time_major:
        steps = steps.swapaxes(0, 1)
    outputs = np.zeros((*steps.shape[:2], units), np.result_type(steps, matrix))
    zeros = np.zeros(outputs.shape[1:], outputs.dtype)
    c, h = map(
        _floats, (zeros, zeros) if initial_internal_states is None else initial_internal_states
    )
    for t, step in enumerate(steps):
        i, g, f, o = np.split(fc(np.concatenate([step, h], 1), matrix, biases), 4, axis=1)
        c = c * sigmoid(f + forget_bias) + sigmoid(i) * np.tanh(g)
        outputs[t] = h = sigmoid(o) * np.tanh(c)
    return outputs if time_major else outputs.swapaxes(0, 1), (c, h)
