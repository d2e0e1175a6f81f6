"""Environments that reuse their observation array.

A vector that resets in the step that ends keeps the last observation without copying it, so such an
environment's reset overwrites it with the next episode's first.
"""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from typing import Any

from rlbus.adapters.patching import replaced
from rlbus.utils.testing import difference
from rlbus.utils.trees import copy_arrays


def keep_last_observations(members: Iterable[Any], undo: ExitStack) -> None:
    """Make each of a vector's environments copy what its last step gives."""
    for member in members:
        undo.enter_context(replaced(member, step=functools.partial(_step, member.step)))


def _step(step: Callable[[Any], Any], action: Any) -> Any:
    obs, reward, terminated, truncated, info = result = step(action)
    if terminated or truncated:
        return copy_arrays(obs), reward, terminated, truncated, copy_arrays(info)
    return result


def refuse_overwriting(make_env: Callable[[], Any]) -> None:
    """Try a new environment, since those in other processes are out of reach."""
    with closing(make_env()) as env:
        env.reset(seed=0)
        env.action_space.seed(0)
        last = env.step(env.action_space.sample())[0]
        kept = copy_arrays(last)
        env.reset(seed=1)
        if difference(copy_arrays(last), kept, 0, 0):
            raise RuntimeError(
                f"{type(env.unwrapped).__name__} reuses its observation array, so its reset has "
                "overwritten an episode's last observation; make its step return a copy"
            )
