"""Showing the policy its last actions and rewards."""

from typing import ClassVar, Self

import numpy as np
from gymnasium import spaces

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pure.form import PureCall, PureForm
from rlbus.connectors.pure.window import Window, memory_of
from rlbus.connectors.registry import stock
from rlbus.connectors.spaces.derived import repeated, unbounded
from rlbus.connectors.state.history import History
from rlbus.connectors.stock.action_memory import RemembersActions
from rlbus.connectors.stock.base import shown_rewards
from rlbus.connectors.stock.flatten import Encoder, PureEncoder
from rlbus.events import EnvStep
from rlbus.utils.checks import check_count
from rlbus.utils.types import Space


@stock
class PrevActionsPrevRewards(RemembersActions):
    """Gives `{"obs", "prev_n_actions", "prev_n_rewards"}`, oldest first, zeros before the start.

    Each action is one float32 row, as `Flatten` would write it.

    Args:
        n_prev_actions: How many of the policy's actions to give. With 0 the key is left out.
        n_prev_rewards: How many rewards to give. With 0 the key is left out.

    Raises:
        ConnectorError: A count is negative, or a step comes with no action before it.
    """

    binding_settings: ClassVar[tuple[str, ...]] = ("n_prev_actions", "n_prev_rewards")
    _fixed_by_setup: ClassVar[tuple[str, ...]] = binding_settings

    def __init__(self, n_prev_actions: int = 1, n_prev_rewards: int = 1) -> None:
        self.n_prev_actions = check_count(
            f"{self.name}: n_prev_actions", n_prev_actions, 0, error=ConnectorError
        )
        self.n_prev_rewards = check_count(
            f"{self.name}: n_prev_rewards", n_prev_rewards, 0, error=ConnectorError
        )

    @property
    def replay_needs(self) -> tuple[str, ...]:
        return ("actions",) * bool(self.n_prev_actions) + ("rewards",) * bool(self.n_prev_rewards)

    @property
    def lookback(self) -> int:
        return max(self.n_prev_actions, self.n_prev_rewards)

    def setup(self, observation_space: Space, action_space: Space) -> Self:
        super().setup(observation_space, action_space)
        parts = {"obs": observation_space}
        if count := self.n_prev_actions:
            layout = self._track_actions()
            self._encode = Encoder(layout.space, layout.what)
            row = unbounded((self._encode.width,))
            parts["prev_n_actions"] = repeated(self.name, row, count, None)
            self.actions = History(np.zeros(row.shape, np.float32), count, owner=self.name)
        if count := self.n_prev_rewards:
            parts["prev_n_rewards"] = repeated(self.name, unbounded(()), count, None)
            self.rewards = History(np.float32(0), count, owner=self.name)
        self.observation_space = spaces.Dict(parts)
        return self

    def on_env_step(self, event: EnvStep) -> None:
        parts = {"obs": event.obs}
        if self.n_prev_actions:
            action = self._last_actions(event)
            encoded = self._encode(action, event, skipped=event.first)
            parts["prev_n_actions"] = self.actions.push(encoded, event)
            self._forget_actions(action, event)
        if self.n_prev_rewards:
            rewards = shown_rewards(event)
            parts["prev_n_rewards"] = self.rewards.push(rewards, event)
        event.obs = parts

    def pure_form(self) -> PureForm:
        return _PurePrevious(self, self._encode if self.n_prev_actions else None)


class _PurePrevious(PureForm):
    def __init__(self, owner: PrevActionsPrevRewards, encoder: Encoder | None) -> None:
        self._encode, self._windows, chosen = None, {}, {}
        if encoder is not None:
            self._encode = PureEncoder(encoder, "action")
            self.constants = self._encode.constants
            chosen["chosen"] = row = unbounded((encoder.width,))
            self._windows["actions"] = Window("actions", row, owner.n_prev_actions)
        if owner.n_prev_rewards:
            self._windows["rewards"] = Window("rewards", unbounded(()), owner.n_prev_rewards)
        self.memory = {**chosen, **memory_of(self._windows.values())}

    def act(self, call: PureCall) -> None:
        if self._encode is not None:
            call.memory["chosen"] = self._encode(call, call.policy_action)

    def step(self, call: PureCall) -> None:
        call.obs = {"obs": call.obs}
        for column, window in self._windows.items():
            newest = call.memory["chosen"] if column == "actions" else call.reward
            call.obs[f"prev_n_{column}"] = window.push(call, newest)
