"""Turning the policy's actions into the environment's."""

from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from gymnasium import spaces

from rlbus.connectors.errors import ConnectorError, name_row
from rlbus.connectors.pure.batches import checked_leaves, fits_float32
from rlbus.connectors.pure.form import PureCall, PureForm
from rlbus.connectors.registry import stock
from rlbus.connectors.spaces.layout import Layout, action_rows, to_numpy
from rlbus.connectors.state.verdicts import refuse_where
from rlbus.connectors.stock.base import Stock, constant_like
from rlbus.events import EnvAction
from rlbus.utils import arrays
from rlbus.utils.trees import is_container, map_leaves, rebuild
from rlbus.utils.types import Array, Space, Tree


class _Clamping(Stock):
    """Moves each Box leaf in some way, then clamps it to its bounds."""

    def setup(self, observation_space: Space, action_space: Space) -> Self:
        super().setup(observation_space, action_space)
        self._layout = Layout(action_space, f"{self.name}: action")
        self._boxes = {
            index: leaf
            for index, leaf in enumerate(self._layout.leaves)
            if isinstance(leaf, spaces.Box)
        }
        return self

    def on_env_action(self, event: EnvAction) -> None:
        leaves = self._layout.arrays(event.action, action_rows(event), self.keep_tensors)
        for index in self._boxes:
            view = arrays.host_view(leaves[index])
            moved = self._clamped(index, leaves[index] if view is None else view, event)
            leaves[index] = arrays.like(moved, leaves[index])
        event.action = self._layout.join(leaves)

    def to_policy_actions(self, actions: Tree) -> Tree:
        """Undo the move. An action that is out of bounds counts as the nearest one within them."""
        leaves = self._layout.arrays(actions, None, self.keep_tensors)
        taken = Layout(self.action_space, self.name).leaves
        for index, box in self._boxes.items():
            values = to_numpy(leaves[index])
            if values.dtype.kind == "f" and np.isnan(values).any():
                row = np.argwhere(np.isnan(values))[0, 0]
                raise ConnectorError(
                    f"{self._layout.name(index)}: expected a number, found NaN in row {row}"
                )
            factor, offset = self.mapping(index) or (1, 0)
            values = np.clip(values, box.low, box.high) - offset
            if box.low.dtype.kind == "f":  # where the bounds are equal, any action will do
                values = np.divide(values, factor, np.zeros(values.shape), where=factor != 0)
                values = np.clip(values, taken[index].low, taken[index].high)
            leaves[index] = arrays.like(values.astype(taken[index].dtype), leaves[index])
        return self._layout.join(leaves)

    def pure_form(self) -> PureForm:
        return _PureClamping(self._layout, {index: self.mapping(index) for index in self._boxes})

    def mapping(self, index: int) -> tuple[Any, Any] | None:
        """Return the factor and the offset by which it moves this leaf, if it does."""
        return None

    def _clamped(self, index: int, values: Array, event: EnvAction) -> Array:
        box, xp = self._boxes[index], arrays.namespace(values)
        has_floats = arrays.dtype_of(values).kind == "f"
        if has_floats:
            refuse_where(
                xp.isnan(values),
                lambda row, *place: (
                    f"{self._layout.name(index)}: expected a number, found NaN in "
                    f"{name_row(event, row)}"
                ),
            )
        low, high, mapping = box.low, box.high, list(self.mapping(index) or [])
        if arrays.is_tensor(values):  # NumPy alone mixes dtypes freely
            values = arrays.astype(
                values, float if has_floats or low.dtype.kind == "f" else np.int64
            )
            low, high, *mapping = (_beside(one, values) for one in (low, high, *mapping))
        if mapping:
            values = values * mapping[0] + mapping[1]
        values = xp.maximum(xp.minimum(values, high), low)
        if box.low.dtype.kind != "f" and has_floats:
            values = xp.round(values)
        return arrays.astype(values, box.low.dtype)


def _beside(constant: Any, values: Array) -> Array:
    """Return a constant in the tensor's own dtype. A bound that is past its range is none."""
    dtype = arrays.dtype_of(values)
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    constant = np.asarray(constant, np.float64 if dtype.kind == "f" else np.int64)
    within = np.where(np.isinf(constant), constant, constant.clip(limits.min, limits.max))
    return constant_like(np.asarray(within, dtype), values)


class _PureClamping(PureForm):
    def __init__(self, layout: Layout, mappings: dict[int, tuple[Any, Any] | None]) -> None:
        self._layout, self._dtypes, self.constants = layout, {}, {}
        for index, mapping in mappings.items():
            box = layout.leaves[index]
            terms = np.stack(np.broadcast_arrays(*(mapping or (1, 0)), box.low, box.high))
            floats = np.float32 if fits_float32(box) else np.float64
            self._dtypes[index] = box.dtype.name
            self.constants[f"floats {index}"] = terms.astype(floats)
            if box.dtype.kind != "f":
                self.constants[f"integers {index}"] = terms.astype(np.int64)

    def act(self, call: PureCall) -> None:
        xp, leaves = call.xp, checked_leaves(self._layout, call.action)
        for index, dtype in self._dtypes.items():
            terms, is_whole = call.constants[f"floats {index}"], not dtype.startswith("float")
            has_floats = xp.isdtype(leaves[index].dtype, "real floating")
            if is_whole and not has_floats:
                terms = call.constants[f"integers {index}"]
            factor, offset, low, high = (terms[row, ...] for row in range(4))
            values = xp.astype(leaves[index], terms.dtype) * factor + offset
            values = xp.maximum(xp.minimum(values, high), low)
            leaves[index] = call.cast(
                xp.round(values) if is_whole and has_floats else values, dtype
            )
        call.action = self._layout.join(leaves)


@stock
class ClipActions(_Clamping):
    """Clamps each Box leaf to its bounds, in the space's dtype. Other leaves pass.

    Raises:
        ConnectorError: An action holds NaN, or has another shape than its space.
    """


@stock
class NormalizeActions(_Clamping):
    """Maps `[-1, 1]` onto the bounds of each Box leaf, then clamps as `ClipActions` does.

    A value with an infinite bound is only clamped. For an integer Box the policy counts from 0.

    Raises:
        ConnectorError: An action holds NaN, or has another shape than its space.
    """

    def setup(self, observation_space: Space, action_space: Space) -> Self:
        super().setup(observation_space, action_space)
        leaves = list(self._layout.leaves)
        self._maps: dict[int, tuple[Any, Any]] = {}
        for index, box in self._boxes.items():
            bounded = box.bounded_below & box.bounded_above
            if box.low.dtype.kind == "f":
                # Halved first, so that bounds near the largest float do not overflow.
                low = np.where(bounded, box.low, -1).astype(float) / 2
                high = np.where(bounded, box.high, 1).astype(float) / 2
                self._maps[index] = high - low, high + low
                taken = np.where(bounded, -1, box.low), np.where(bounded, 1, box.high)
                leaves[index] = _box(*taken, box.low.dtype)
            else:
                origin = np.where(bounded, box.low, 0).astype(np.int64)
                self._maps[index] = np.int64(1), origin
                leaves[index] = _box(box.low - origin, box.high - origin, np.dtype(np.int64))
        self.action_space = self._layout.join_spaces(leaves)
        return self

    def mapping(self, index: int) -> tuple[Any, Any]:
        return self._maps[index]


def _box(low: Any, high: Any, dtype: np.dtype[Any]) -> spaces.Box:
    return spaces.Box(np.asarray(low, dtype), np.asarray(high, dtype), dtype=dtype.type)


@stock
class ConvertToNumpy(Stock):
    """Copies torch and JAX values, in actions and extras, into arrays with the same values."""

    needs_spaces: ClassVar[bool] = False

    def on_env_action(self, event: EnvAction) -> None:
        action = _converted(event.action)
        is_unchanged = event.policy_action is event.action
        event.policy_action = action if is_unchanged else _converted(event.policy_action)
        event.action, event.extras = action, _converted(event.extras)

    def to_policy_actions(self, actions: Tree) -> Tree:
        return actions

    def pure_form(self) -> PureForm:
        return PureForm()


def _converted(tree: Any) -> Any:
    return map_leaves(_as_numpy, tree, branch=is_container)


def _as_numpy(value: Any) -> Any:
    is_like_array = arrays.is_tensor(value) or hasattr(value, "__array__")
    if is_like_array and not isinstance(value, np.ndarray | np.generic):
        return to_numpy(value).copy()  # a tensor's array shares its memory
    return value


@stock
class ImmutableActions(Stock):
    """Hands the action on as a read-only view. The policy's own arrays stay writable.

    A tensor has no such view, and passes as it is.
    """

    needs_spaces: ClassVar[bool] = False

    def on_env_action(self, event: EnvAction) -> None:
        event.action = rebuild(event.action, _read_only, _ReadOnlyDict)

    def to_policy_actions(self, actions: Tree) -> Tree:
        return actions

    def pure_form(self) -> PureForm:
        return PureForm()


class _ReadOnlyDict(dict[Any, Any]):
    """A real dict, as gymnasium asks for, that refuses changes."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("this action is read-only")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def _read_only(value: Any) -> Any:
    if not isinstance(value, np.ndarray | list):
        return value
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view
