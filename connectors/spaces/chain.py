"""Working out the spaces along a list of connectors."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError


class Chain(NamedTuple):
    inputs: list[tuple[Any, Any]]  # each member's spaces on the environment's side
    observation_space: Any
    action_space: Any


def resolve(members: Sequence[Connector], obs: Any, act: Any, policy_act: Any = None) -> Chain:
    """Return the spaces that the members would have, and change none of them.

    Observation spaces chain forwards and action spaces backwards, and `setup` takes both at once.
    So the backward pass guesses the observation spaces, and is repeated if a guess mattered.
    """
    observations = [obs] * len(members)
    for _ in range(len(members) + 1):
        actions = [act]  # from the environment's side to the policy's
        for member, guess in zip(reversed(members), reversed(observations), strict=True):
            taken = actions[-1]
            if member._hears("on_env_action"):
                with contextlib.suppress(Exception):  # the forward pass raises it, if it is real
                    taken = member._preview(guess, taken, _either(policy_act, taken))[1]
            actions.append(taken)
        actions.reverse()
        given, unsettled = obs, None
        for index, member in enumerate(members):
            observations[index] = given
            given, taken = member._preview(
                given, actions[index + 1], _either(policy_act, actions[0])
            )
            if taken != actions[index] and taken != _shared(actions[index]):
                unsettled = member
        if unsettled is None:
            return Chain(list(zip(observations, actions[1:], strict=True)), given, actions[0])
    assert unsettled is not None
    raise ConnectorError(
        f"{unsettled.name}: it declares another action space, but has no on_env_action, "
        "or declares a different one each time"
    )


def _shared(space: Any) -> Any:
    return next(iter(space.values())) if isinstance(space, dict) else space


def _either(space: Any, default: Any) -> Any:
    return default if space is None else space
