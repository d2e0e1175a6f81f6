"""Giving connectors their spaces: all of them, or none."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlbus.connectors.base import Connector
from rlbus.connectors.spaces.derived import one_space
from rlbus.connectors.state.parts import attributes

_LOCK = threading.RLock()  # pipelines on several threads may hold one connector


class Wiring:
    """One attempt at setting connectors up, with the attributes that it found, to put back."""

    def __init__(self) -> None:
        self._before: dict[int, tuple[Connector, dict[str, Any]]] = {}

    @contextmanager
    def all_or_nothing(self) -> Iterator["Wiring"]:
        with _LOCK:
            try:
                yield self
            except BaseException:
                for connector, _ in self._before.values():
                    self._put_back(connector)
                raise

    def remember(self, connector: Connector) -> None:
        self._before.setdefault(id(connector), (connector, attributes(connector)))

    def has_met(self, connector: Connector) -> bool:
        return id(connector) in self._before

    def set_up(self, connector: Connector, obs: Any, act: Any, policy_act: Any) -> None:
        """Call `setup`, unless the connector has these spaces already."""
        if connector.needs_spaces:
            obs, act, policy_act = (one_space(s, connector.name) for s in (obs, act, policy_act))
        wanted = (obs, act), policy_act
        if (connector.input_spaces, connector.policy_action_space) == wanted:
            return
        # Each try starts from how it was found, so one that ends with its old spaces loses nothing.
        self._put_back(connector)
        if (connector.input_spaces, connector.policy_action_space) != wanted:
            connector.input_spaces = None
            connector.observation_space, connector.action_space = obs, act
            connector.policy_action_space = policy_act
            connector.setup(obs, act)
            connector.input_spaces = obs, act

    def taken_by(self, connector: Connector, obs: Any, act: Any, policy_act: Any) -> Any:
        """Return the action space that it takes to give `act`, if `obs` is a good enough guess."""
        known = connector.input_spaces
        if not connector.hears("on_env_action"):
            return act
        if known is None or known[1] != act:
            try:
                self.set_up(connector, known[0] if known else obs, act, either(policy_act, act))
            except Exception:  # the guess may be to blame; if not, the true spaces raise it again
                self._put_back(connector)
                return act
        return connector.action_space

    def _put_back(self, connector: Connector) -> None:
        self.remember(connector)
        found = self._before[id(connector)][1]
        for name in attributes(connector).keys() - found.keys():
            object.__delattr__(connector, name)
        for name, value in found.items():
            object.__setattr__(connector, name, value)  # which is no change of a setting


def either(space: Any, default: Any) -> Any:
    return default if space is None else space


def any_one(space: Any) -> Any:
    """Return a space as it is, or one out of a dict of them."""
    return next(iter(space.values())) if isinstance(space, dict) else space
