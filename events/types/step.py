"""Step events. Each covers many slots, and the first axis of every array is the row."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from attrs import Factory, define
from numpy import asarray, ndarray, zeros
from numpy.typing import ArrayLike, NDArray

from rlbus.events.types.base import Event
from rlbus.events.types.infos import info_row
from rlbus.utils.trees import count_rows
from rlbus.utils.types import Flags, Slots

MAX_SLOTS = 2**20
"""Slots number from 0, and per-slot state is as long as the highest: this keeps a typo cheap."""

# Hot paths ask `1 in flags.tobytes()`: on short arrays it costs a twentieth of `flags.any()`.
_BOOL = np.dtype(bool)


def _checked_slots(slots: Any) -> Slots:
    array = asarray(slots)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"slots must be a list of integers (not a mask), found {slots!r}")
    listed = array.tolist()
    if listed and not 0 <= min(listed) <= max(listed) < MAX_SLOTS:
        raise ValueError(f"slots must be from 0 to {MAX_SLOTS - 1}, found {slots!r}")
    if len(set(listed)) != len(listed):
        raise ValueError(f"each slot may appear once in an event, found {slots!r}")
    return array.astype(np.intp)


def _checked_flags(name: str, flags: Any, rows: int) -> Flags:
    array = asarray(flags, bool)
    if array.shape != (rows,):
        raise ValueError(f"EnvStep: reward has {rows} rows, but {name} has shape {array.shape}")
    return array


@define(kw_only=True, eq=False)
class StepEvent(Event):
    """Base of the step events. `slots` is the slot of each row; `None` means all, in order."""

    slots: Any = None


@define(kw_only=True, eq=False)
class EnvReset(StepEvent):
    """These slots are about to be reset."""

    def __attrs_post_init__(self) -> None:
        if self.slots is not None:
            self.slots = _checked_slots(self.slots)


@define(kw_only=True, eq=False)
class EnvAction(StepEvent):
    """These slots are about to step. Connectors replace `action`.

    `extras` holds the policy's other outputs, such as its recurrent state.
    """

    action: Any
    policy_action: Any = Factory(lambda self: self.action, takes_self=True)
    extras: dict[str, Any] | None = None
    agent_ids: Sequence[Hashable] | None = None

    def __attrs_post_init__(self) -> None:
        if self.slots is not None:
            self.slots = _checked_slots(self.slots)


@define(kw_only=True, eq=False, init=False)
class EnvStep(StepEvent):
    """These slots have stepped. Connectors replace `obs` and `reward`, never the `raw_` pair.

    A row with `first` set is an episode's first observation, and not a transition.

    A multi-agent step that is split over several events sets `env_steps` to 1 on one of them and
    0 on the others, and `game_over` on the last one alone. By default an event with `agent_ids`
    is one whole step, and ends the game if all its rows end.
    """

    obs: Any
    reward: NDArray[Any]
    terminated: Flags
    truncated: Flags
    first: Flags
    raw_obs: Any
    raw_reward: NDArray[Any]
    action: Any
    policy_action: Any
    info: Any
    agent_ids: Sequence[Hashable] | None
    policy_ids: Sequence[Hashable] | None
    env_steps: int | None
    game_over: bool | None

    # Written out because this runs on every step, and attrs' converters cost three times as much.
    def __init__(
        self,
        *,
        obs: Any,
        reward: ArrayLike,
        terminated: Any = None,
        truncated: Any = None,
        first: Any = None,
        action: Any = None,
        policy_action: Any = None,
        info: Any = None,
        slots: Any = None,
        agent_ids: Sequence[Hashable] | None = None,
        policy_ids: Sequence[Hashable] | None = None,
        env_steps: int | None = None,
        game_over: bool | None = None,
        raw_obs: Any = None,
        raw_reward: ArrayLike | None = None,
        source: str = "train",
        runner: int | None = None,
    ) -> None:
        if type(reward) is not ndarray:
            reward = asarray(reward)
        if reward.ndim != 1 or reward.dtype.kind not in "fiub":
            raise ValueError(
                f"EnvStep: reward must be one number per row, found {reward.dtype} of shape "
                f"{reward.shape}; a single environment is a batch of one"
            )
        shape = reward.shape
        rows = shape[0]
        if terminated is None:
            terminated = zeros(rows, _BOOL)
        elif not (
            type(terminated) is ndarray and terminated.dtype is _BOOL and terminated.shape == shape
        ):
            terminated = _checked_flags("terminated", terminated, rows)
        if truncated is None:
            truncated = zeros(rows, _BOOL)
        elif not (
            type(truncated) is ndarray and truncated.dtype is _BOOL and truncated.shape == shape
        ):
            truncated = _checked_flags("truncated", truncated, rows)
        if first is None:
            first = zeros(rows, _BOOL)
        elif not (type(first) is ndarray and first.dtype is _BOOL and first.shape == shape):
            first = _checked_flags("first", first, rows)
        if slots is not None:
            slots = _checked_slots(slots)
            if len(slots) != rows:
                raise ValueError(f"EnvStep: reward has {rows} rows, but slots has {len(slots)}")
        if agent_ids is not None:
            if len(agent_ids) != rows:
                raise ValueError(
                    f"EnvStep: reward has {rows} rows, but agent_ids has {len(agent_ids)}"
                )
            if env_steps is None:
                env_steps = int(not first.all())
            if game_over is None:
                game_over = bool(rows and ((terminated | truncated) & ~first).all())
        self.source = source
        self.runner = runner
        self.slots = slots
        self.obs = obs
        self.reward = reward
        self.terminated = terminated
        self.truncated = truncated
        self.first = first
        self.raw_obs = obs if raw_obs is None else raw_obs
        self.raw_reward = reward if raw_reward is None else asarray(raw_reward)
        self.action = action
        self.policy_action = policy_action
        self.info = info
        self.agent_ids = agent_ids
        self.policy_ids = policy_ids
        self.env_steps = env_steps
        self.game_over = game_over

    @classmethod
    def start(
        cls,
        obs: Any,
        slots: Any = None,
        info: Any = None,
        source: str = "train",
        *,
        agent_ids: Sequence[Hashable] | None = None,
    ) -> "EnvStep":
        """Build a step whose rows are all first observations.

        >>> EnvStep.start(np.zeros((2, 4))).first
        array([ True,  True])
        """
        rows = count_rows(obs)
        if slots is not None and np.size(slots) != rows:
            raise ValueError(f"EnvStep: obs has {rows} rows, but slots has {np.size(slots)}")
        return cls(
            obs=obs,
            reward=zeros(rows),
            first=np.ones(rows, bool),
            slots=slots,
            info=info,
            source=source,
            agent_ids=agent_ids,
        )

    def info_for(self, row: int) -> dict[Any, Any]:
        """Return one row's info as a plain dict, without masks or filler."""
        return info_row(self.info, row, len(self.first))


@define(kw_only=True, eq=False)
class EpisodesEnded(StepEvent):
    """Every episode that ended on one step, a row each. It follows that step's `EpisodeEnd`s."""

    slots: Any
    returns: Any
    lengths: Any
    terminated: Any
    truncated: Any
    announced: Any = Factory(lambda self: np.zeros(len(self.slots), bool), takes_self=True)
    agent_ids: Sequence[Hashable] | None = None
    policy_ids: Sequence[Hashable] | None = None
    game_return: float | None = None
    game_length: int | None = None
