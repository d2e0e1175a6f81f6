"""What a vector environment and its wrappers say of when it resets, and of its episodes."""

from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv, VectorRewardWrapper, VectorWrapper
from gymnasium.wrappers.vector import NormalizeReward, RecordEpisodeStatistics

from rlbus.adapters.stream import autoreset_named

_COUNTS_SAME_STEP = tuple(map(int, gymnasium.__version__.split(".")[:2])) >= (1, 4)
MISCOUNTED = (
    "gymnasium's vector RecordEpisodeStatistics miscounts {}, and a wrapper outside it may change "
    "the rewards, so the returns are unknown; put gymnasium.wrappers.RecordEpisodeStatistics "
    "around each environment in its place"
)


def layers(env: Any) -> list[Any]:
    """Return a vector environment and those inside it, outermost first."""
    return [env, *layers(env.env)] if isinstance(env, VectorWrapper) else [env]


def is_maniskill(env: VectorEnv[Any, Any, Any]) -> bool:
    return hasattr(layers(env)[-1], "auto_reset") and hasattr(layers(env)[-1], "base_env")


def mode_of(
    env: VectorEnv[Any, Any, Any], given: AutoresetMode | None
) -> tuple[AutoresetMode, bool]:
    """Return the mode to follow, and whether a reward on a reset would show it to be wrong."""
    # The attribute comes first: some environments share one metadata dict, and overwrite it.
    name = own = getattr(env.unwrapped, "autoreset_mode", None)
    if is_maniskill(env) and not layers(env)[-1].auto_reset:  # its metadata says SameStep always
        name = AutoresetMode.DISABLED
    elif name is None and env.metadata is not VectorEnv.metadata:
        name = env.metadata.get("autoreset_mode")
    declared = None if name is None else autoreset_named(name, "autoreset_mode")
    mode = given or declared
    if mode is None:
        raise ValueError(
            f"{type(env.unwrapped).__name__} does not say when it resets, and a guess could "
            "count wrongly; pass autoreset_mode='NextStep', 'SameStep' or 'Disabled'"
        )
    is_confirmed = own is not None or given is not None or any(map(_may_pay, layers(env)[:-1]))
    return mode, not (mode is declared and is_confirmed)


def depends_on_recorder(env: VectorEnv[Any, Any, Any], mode: AutoresetMode) -> bool | None:
    """Say whether only a vector `RecordEpisodeStatistics` knows the returns. `None` if it has none.

    Raises:
        ValueError: It does, and it counts wrongly in this mode.
    """
    wrappers = layers(env)[:-1]
    places = [i for i, one in enumerate(wrappers) if isinstance(one, RecordEpisodeStatistics)]
    if not places:
        return None
    depends = any(map(_may_pay, wrappers[: places[0]]))
    is_right = mode is AutoresetMode.NEXT_STEP or (
        mode is AutoresetMode.SAME_STEP and _COUNTS_SAME_STEP
    )
    if depends and not is_right:
        raise ValueError(MISCOUNTED.format(f"under {mode.value}"))
    return depends


def _may_pay(wrapper: Any) -> bool:
    """Say whether a wrapper may change rewards."""
    is_own = not type(wrapper).step.__module__.startswith("gymnasium.")
    return is_own or isinstance(wrapper, VectorRewardWrapper | NormalizeReward)
