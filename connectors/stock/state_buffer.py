"""Handing a recurrent policy its own last state."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.registry import stock
from rlbus.connectors.spaces.derived import unbounded
from rlbus.connectors.spaces.layout import Layout, to_numpy
from rlbus.connectors.state.history import History
from rlbus.connectors.stock.base import Stock, beside_obs
from rlbus.events import EnvAction, EnvStep
from rlbus.utils.trees import count_rows, is_state, rebuild
from rlbus.utils.types import Space, Tree


@stock
class StateBuffer(Stock):
    """Gives `{"obs", "state"}`: the slot's last `extras["state"]`, or the initial one at a start.

    Args:
        initial_state: One slot's: an array, or dicts and tuples of them.

    Raises:
        ConnectorError: A state is not numbers, or not in the form of `initial_state`.
    """

    def __init__(self, initial_state: Tree) -> None:
        self.initial_state = _as_arrays(initial_state)

    @property
    def replay_needs(self) -> tuple[str, ...]:
        return ("extras",)

    @property
    def lookback(self) -> int:
        return 1

    def config(self) -> dict[str, Any]:
        return {"initial_state": _to_json(self.initial_state)}

    def __repr__(self) -> str:
        return f"{self.name}({_space_of(self.initial_state)})"

    def setup(self, observation_space: Space, action_space: Space) -> Self:
        super().setup(observation_space, action_space)
        self._layout = Layout(_space_of(self.initial_state), f"{self.name}: extras['state']")
        self.observation_space = spaces.Dict(
            {"obs": observation_space, "state": self._layout.space}
        )
        self.states = History(self.initial_state, 1, owner=self.name)
        return self

    def on_env_action(self, event: EnvAction) -> None:
        if event.extras is None or "state" not in event.extras:
            warnings.warn(
                f"{self.name}: an action came without extras={{'state': ...}}, so the policy "
                "will be given its earlier state again",
                RuntimeWarning,
                stacklevel=2,
            )
            return
        state = self._layout.fit(event.extras["state"], count_rows(event.action), self.keep_tensors)
        self.states.replace_latest(state, event.slots)

    def on_env_step(self, event: EnvStep) -> None:
        state = beside_obs(self.name, self.states.latest(event), event)
        self.states.push(state, event)
        event.obs = {"obs": event.obs, "state": state}


def _as_arrays(state: Any) -> Any:
    if isinstance(state, Mapping) and "$array" in state:
        return np.array(state["$array"], state["dtype"])
    if isinstance(state, Mapping) and "$tuple" in state:
        return tuple(map(_as_arrays, state["$tuple"]))
    if isinstance(state, Mapping):
        return {key: _as_arrays(sub) for key, sub in state.items()}
    if is_state(state):
        return tuple(map(_as_arrays, state))
    array = to_numpy(state)
    if array.dtype.kind not in "fiub" or not array.size:
        raise ConnectorError(f"StateBuffer: expected a state of numbers, found {state!r}")
    return array.copy() if hasattr(state, "dtype") else array.astype(np.float32)


def _space_of(state: Any) -> Any:
    return rebuild(state, lambda leaf: unbounded(leaf.shape, leaf.dtype), spaces.Dict, spaces.Tuple)


def _to_json(state: Any) -> Any:
    def written(leaf: Any) -> dict[str, Any]:
        return {"$array": leaf.tolist(), "dtype": leaf.dtype.name}

    return rebuild(state, written, dict, lambda items: {"$tuple": items})
