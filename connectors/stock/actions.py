"""Turning the policy's actions into the environment's."""

from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from gymnasium import spaces

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError, name_row
from rlbus.connectors.registry import stock
from rlbus.connectors.spaces.layout import Layout, action_rows, to_numpy
from rlbus.events import EnvAction


class _Clamping(Connector):
    """Moves each Box leaf in some way, then clamps it to its bounds."""

    def setup(self, observation_space: Any, action_space: Any) -> Self:
        super().setup(observation_space, action_space)
        self._layout = Layout(action_space, f"{self.name}: action")
        self._boxes = {
            index: leaf
            for index, leaf in enumerate(self._layout.leaves)
            if isinstance(leaf, spaces.Box)
        }
        return self

    def on_env_action(self, event: EnvAction) -> None:
        leaves = self._layout.arrays(event.action, action_rows(event))
        for index, box in self._boxes.items():
            values = leaves[index]
            if values.dtype.kind == "f" and np.isnan(values).any():
                row = int(np.argwhere(np.isnan(values))[0, 0])
                raise ConnectorError(
                    f"{self._layout.name(index)}: expected a number, found NaN in "
                    f"{name_row(event, row)}"
                )
            values = np.maximum(np.minimum(self._move(index, values), box.high), box.low)
            if box.low.dtype.kind != "f" and values.dtype.kind == "f":
                values = np.rint(values)
            leaves[index] = values.astype(box.dtype, copy=False)
        event.action = self._layout.join(leaves)

    def _move(self, index: int, values: Any) -> Any:
        return values


@stock
class ClipActions(_Clamping):
    """Clamps each Box leaf to its bounds, in the space's dtype. Other leaves pass."""


@stock
class NormalizeActions(_Clamping):
    """Maps `[-1, 1]` onto the bounds of each Box leaf, then clamps as `ClipActions` does.

    A value with an infinite bound is only clamped. For an integer Box the policy counts from 0.
    """

    def setup(self, observation_space: Any, action_space: Any) -> Self:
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

    def _move(self, index: int, values: Any) -> Any:
        scale, offset = self._maps[index]
        return values * scale + offset


def _box(low: Any, high: Any, dtype: np.dtype[Any]) -> spaces.Box:
    return spaces.Box(np.asarray(low, dtype), np.asarray(high, dtype), dtype=dtype.type)


@stock
class ConvertToNumpy(Connector):
    """Copies torch and JAX values, in actions and extras, into arrays with the same values."""

    needs_spaces: ClassVar[bool] = False

    def on_env_action(self, event: EnvAction) -> None:
        action = _converted(event.action)
        is_unchanged = event.policy_action is event.action
        event.policy_action = action if is_unchanged else _converted(event.policy_action)
        event.action, event.extras = action, _converted(event.extras)


def _converted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _converted(sub) for key, sub in value.items()}
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(_converted, value))
    if hasattr(value, "__array__") and not isinstance(value, np.ndarray | np.generic):
        return to_numpy(value).copy()  # a tensor's array shares its memory
    return value


@stock
class ImmutableActions(Connector):
    """Hands the action on as a read-only view. The policy's own arrays stay writable."""

    needs_spaces: ClassVar[bool] = False

    def on_env_action(self, event: EnvAction) -> None:
        event.action = _read_only(event.action)


class _ReadOnlyDict(dict[Any, Any]):
    """A real dict, as gymnasium asks for, that refuses changes."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("this action is read-only")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def _read_only(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _ReadOnlyDict({key: _read_only(sub) for key, sub in value.items()})
    if isinstance(value, tuple):
        return tuple(map(_read_only, value))
    if not isinstance(value, np.ndarray | list):
        return value
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view
