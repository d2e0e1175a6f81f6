"""What the connectors that show the policy its earlier actions have in common."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlbus.connectors.errors import ConnectorError, name_row
from rlbus.connectors.spaces.derived import unbounded
from rlbus.connectors.spaces.layout import Layout, action_rows
from rlbus.connectors.state.history import History
from rlbus.connectors.stock.base import Stock, beside_obs
from rlbus.events import EnvAction, EnvStep
from rlbus.utils import arrays
from rlbus.utils.trees import map_leaves
from rlbus.utils.types import Array, Flags, Tree


class RemembersActions(Stock):
    """Finds the action that the policy chose before each step, wherever it is in the pipeline.

    That is the step's `policy_action`, else that of the `EnvAction` before it, else its `action`.
    """

    _chosen: History | None = None

    def on_env_action(self, event: EnvAction) -> None:
        if self._chosen is not None:
            chosen, keep = event.policy_action, self.keep_tensors
            rows = self._actions.arrays(chosen, action_rows(event), keep)[0].shape[0]
            self._chosen.replace_latest(
                (self._actions.fit(chosen, rows, keep), np.ones(rows, bool)), event.slots
            )

    def to_policy_actions(self, actions: Tree) -> Tree:
        return actions

    def _track_actions(self) -> Layout:
        """Start to remember actions. Return their layout, unbounded as a policy may overshoot."""
        space = self.action_space if self.policy_action_space is None else self.policy_action_space
        layout = Layout(space, f"{self.name}: action").require_arrays()
        leaves = [
            unbounded(leaf.shape, leaf.dtype if leaf.low.dtype.kind == "f" else np.int64)
            if isinstance(leaf, spaces.Box)
            else leaf
            for leaf in layout.leaves
        ]
        self._actions = Layout(layout.join_spaces(leaves), layout.what)
        self._chosen = History((self._actions.zeros(), np.False_), 1, owner=self.name)
        return self._actions

    def _last_actions(self, event: EnvStep) -> Any:
        """Return the action that led to each row, and zeros on first rows."""
        assert self._chosen is not None
        rows = len(event.first)
        action, known = self._chosen.latest(event)
        unknown = ~(known | event.first)
        given = event.policy_action
        if given is None and unknown.any():
            given = event.action
            if given is None:
                raise ConnectorError(
                    f"{self.name}: expected the action that led to "
                    f"{name_row(event, int(unknown.argmax()))}, found none; give EnvStep an "
                    "action, or pass it through an EnvAction or pipeline.act first"
                )
        if given is not None:
            action = map_leaves(
                lambda leaf: _cleared(leaf, event.first),
                self._actions.fit(given, rows, self.keep_tensors),
            )
        return beside_obs(self.name, action, event)

    def _forget_actions(self, action: Any, event: EnvStep) -> None:
        """Mark the remembered actions as used, so that none serves two steps."""
        assert self._chosen is not None
        self._chosen.push((action, np.zeros(len(event.first), bool)), event)


def _cleared(leaf: Array, rows: Flags) -> Array:
    return arrays.where_rows(rows, arrays.namespace(leaf).zeros_like(leaf), leaf)
