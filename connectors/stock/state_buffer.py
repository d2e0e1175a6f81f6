"""Handing a recurrent policy its own last state."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import spaces

from rlbus.connectors.errors import ConnectorError, name_row
from rlbus.connectors.pure.batches import Fitter
from rlbus.connectors.pure.form import PureCall, PureForm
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
        ConnectorError: A state is not numbers, or not in the form of `initial_state`; or the policy
            did not give the state for a step.
    """

    _fixed_by_setup: ClassVar[tuple[str, ...]] = ("initial_state",)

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
        # Whether the slot's state has been handed out. Two deep, so that a failed step is undone.
        self._spent = History(np.False_, 2, owner=self.name)
        return self

    def on_env_action(self, event: EnvAction) -> None:
        rows = count_rows(event.action)
        state = self._layout.fit(_state_in(event.extras, self.name), rows, self.keep_tensors)
        self.states.replace_latest(state, event.slots)
        self._spent.replace_latest(np.zeros(rows, bool), event.slots)

    def on_env_step(self, event: EnvStep) -> None:
        # An agent may be told that its game is over before its turn, and then acts no more.
        stale = self._spent.latest(event) & ~(event.terminated | event.truncated)
        if stale.any():
            raise ConnectorError(
                f"{self.name}: expected the policy's state for "
                f"{name_row(event, int(stale.argmax()))}, found no action since the step before; "
                "call act(action, extras={'state': ...}) before each step"
            )
        state = beside_obs(self.name, self.states.latest(event), event)
        self.states.push(state, event)
        self._spent.push(np.ones(len(stale), bool), event)
        event.obs = {"obs": event.obs, "state": state}

    def to_policy_actions(self, actions: Tree) -> Tree:
        return actions

    def pure_form(self) -> PureForm:
        return _PureState(self, self._layout)


class _PureState(PureForm):
    def __init__(self, owner: StateBuffer, layout: Layout) -> None:
        self._name, self._fit = owner.name, Fitter(layout)
        self.memory = {f"state {index}": leaf for index, leaf in enumerate(layout.leaves)}
        self.constants = dict(zip(self.memory, layout.split(owner.initial_state), strict=True))

    def act(self, call: PureCall) -> None:
        leaves = self._fit(call, _state_in(call.extras, self._name))
        call.memory.update(zip(self.memory, leaves, strict=True))

    def step(self, call: PureCall) -> None:
        leaves = [call.where(call.first, call.constants[n], call.memory[n]) for n in self.memory]
        call.obs = {"obs": call.obs, "state": self._fit.layout.join(leaves)}


def _state_in(extras: Mapping[str, Tree] | None, owner: str) -> Tree:
    if extras is None or "state" not in extras:
        raise ConnectorError(
            f"{owner}: expected the policy's next state with its action, found none; pass "
            "extras={'state': ...} with the action, or where rlbus calls the policy, return "
            "PolicyOutput(action, {'state': ...})"
        )
    return extras["state"]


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
