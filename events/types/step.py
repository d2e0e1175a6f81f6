"""Step events. Each covers many slots, and the first axis of every array is the row."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self, SupportsFloat

import numpy as np
from attrs import Factory, define

from rlbus import kernels
from rlbus.events.types.base import Event
from rlbus.events.types.info_columns import InfoColumn, info_columns
from rlbus.events.types.infos import info_row
from rlbus.utils import arrays
from rlbus.utils.checks import as_number
from rlbus.utils.moved import moved_to
from rlbus.utils.trees import count_rows
from rlbus.utils.types import Array, Flags, Info, Slots, Tree

__getattr__ = moved_to("rlbus.events", "EpisodesEnded")

MAX_SLOTS = 2**20
"""Slots number from 0, and per-slot state is as long as the highest: this keeps a typo cheap."""

_ONE_REWARD = "for a reward of several parts, sum them below rlbus and put the parts in info"


def check_reward(reward: object) -> float:
    """Return the reward of one environment or agent as a number."""
    number = as_number(reward)
    if number is None and isinstance(reward, SupportsFloat) and not arrays.is_array(reward):
        number = float(reward)
    if number is None:
        raise ValueError(f"the reward must be one number, found {reward!r:.80}; {_ONE_REWARD}")
    return number


def together_on_host(rewards: Sequence[Array], flags: Sequence[Array]) -> list[Any]:
    """Return rewards and then flags with NumPy arrays for tensors, in one transfer."""
    # Flags that are integers could not travel with the rewards.
    flags = [arrays.astype(one, bool) if arrays.is_on_device(one) else one for one in flags]
    return arrays.to_host_together(*rewards, *flags)


def _checked_slots(slots: Array) -> Slots:
    array = np.asarray(arrays.to_host(slots))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"slots must be a list of integers (not a mask), found {slots!r}")
    array = array.astype(np.intp)
    ordered = array if kernels.is_increasing(array) else np.unique(array)
    if array.size and not 0 <= ordered.item(0) <= ordered.item(-1) < MAX_SLOTS:
        raise ValueError(f"slots must be from 0 to {MAX_SLOTS - 1}, found {slots!r}")
    if ordered.size != array.size:
        raise ValueError(f"each slot may appear once in an event, found {slots!r}")
    return array


def _checked_flags(name: str, flags: Array, shape: tuple[int, ...]) -> Flags:
    if flags is None:
        return np.zeros(shape, bool)
    array = np.asarray(flags if isinstance(flags, np.ndarray) else arrays.to_host(flags), bool)
    if array.shape != shape:
        raise ValueError(f"EnvStep: reward has {shape[0]} rows, but {name} has shape {array.shape}")
    return array


@define(kw_only=True, eq=False)
class StepEvent(Event):
    """Base of the step events.

    Attributes:
        slots: The slot of each row, as a NumPy array. `None` means all slots, in order.

    Raises:
        ValueError: `slots` is a mask, repeats a slot, or has one outside 0 to 1,048,575.
    """

    slots: Array = None


@define(kw_only=True, eq=False)
class EnvReset(StepEvent):
    """These slots are about to be reset."""

    def __attrs_post_init__(self) -> None:
        if self.slots is not None:
            self.slots = _checked_slots(self.slots)


@define(kw_only=True, eq=False)
class EnvAction(StepEvent):
    """These slots are about to step.

    Attributes:
        action: What the environment will get. Connectors replace it.
        policy_action: What the policy gave. It defaults to `action`.
        extras: The policy's other outputs, such as its recurrent state.
        agent_ids: The agent of each row, in a multi-agent game.
    """

    action: Tree
    policy_action: Tree = Factory(lambda self: self.action, takes_self=True)
    extras: dict[str, Tree] | None = None
    agent_ids: Sequence[Hashable] | None = None

    def __attrs_post_init__(self) -> None:
        if self.slots is not None:
            self.slots = _checked_slots(self.slots)


@define(kw_only=True, eq=False)
class EnvStep(StepEvent):
    """These slots have stepped.

    Rewards, flags and `slots` may be given as lists or tensors, and are NumPy arrays afterwards.
    Observations, actions and infos stay in their library, on their device. A subclass that has an
    `__attrs_post_init__` of its own must call this class's.

    Attributes:
        obs: The observations after the step. Connectors replace them.
        reward: One number a row. Connectors replace it.
        terminated: The rows whose episode reached an end state. By default none.
        truncated: The rows whose episode was cut short, as by a time limit. By default none.
        first: The rows that are an episode's first observation, and not a transition.
        raw_obs: The environment's own observations. They default to `obs`.
        raw_reward: The environment's own rewards. They default to `reward`.
        action: What the environment was given.
        policy_action: What the policy gave, before any connector.
        info: The environment's infos. `info_for` reads one row's.
        agent_ids: The agent of each row, in a multi-agent game.
        policy_ids: The policy of each row, in a multi-agent game.
        env_steps: The steps of the game that this event counts for. Of the events that one step
            is split over, one says 1 and the others 0. By default it is one whole step.
        game_over: Whether this is the game's last event. By default, whether all its rows end.
        repeated: The rows whose observation only repeats the one before, since the simulator gave
            no last one, or `None`. They enter no statistic.

    Raises:
        ValueError: `reward` is not one number a row, or another field has more or fewer rows.
    """

    obs: Tree
    reward: Array
    terminated: Array = None
    truncated: Array = None
    first: Array = None
    raw_obs: Tree = None
    raw_reward: Array = None
    action: Tree = None
    policy_action: Tree = None
    info: Info = None
    agent_ids: Sequence[Hashable] | None = None
    policy_ids: Sequence[Hashable] | None = None
    env_steps: int | None = None
    game_over: bool | None = None
    repeated: Array = None

    def __attrs_post_init__(self) -> None:
        if self.first is None and type(self.reward) is np.ndarray:
            self.first = np.zeros(self.reward.shape, bool)
        if not kernels.are_columns(
            "nbbb", self.reward, self.terminated, self.truncated, self.first
        ):
            self._convert_outcome()
        reward, shape = self.reward, self.reward.shape
        if self.repeated is not None:
            self.repeated = _checked_flags("repeated", self.repeated, shape)
        if self.raw_obs is None:
            self.raw_obs = self.obs
        if self.raw_reward is None:
            self.raw_reward = reward
        else:
            self.raw_reward = np.asarray(arrays.to_host(self.raw_reward))
            if self.raw_reward.shape != shape:
                raise ValueError(
                    f"EnvStep: reward has {shape[0]} rows, but raw_reward has shape "
                    f"{self.raw_reward.shape}"
                )
        if self.slots is not None:
            self.slots = _checked_slots(self.slots)
            self._check_rows("slots", self.slots)
        if self.agent_ids is not None:
            self._check_rows("agent_ids", self.agent_ids)
            if self.env_steps is None:
                self.env_steps = int(not self.first.all())
            if self.game_over is None:
                ends = (self.terminated | self.truncated) & ~self.first
                self.game_over = bool(ends.size and ends.all())

    @classmethod
    def start(
        cls,
        obs: Tree,
        slots: Array = None,
        info: Info = None,
        source: str = "train",
        *,
        agent_ids: Sequence[Hashable] | None = None,
    ) -> Self:
        """Build a step whose rows are all first observations. The arguments are its fields.

        >>> EnvStep.start(np.zeros((2, 4))).first
        array([ True,  True])

        Raises:
            ValueError: `obs` is no batch, or `slots` has more or fewer rows.
        """
        rows = count_rows(obs)
        if slots is not None and (slots := np.asarray(arrays.to_host(slots))).size != rows:
            raise ValueError(f"EnvStep: obs has {rows} rows, but slots has {slots.size}")
        return cls(
            obs=obs,
            reward=np.zeros(rows),
            first=np.ones(rows, bool),
            slots=slots,
            info=info,
            source=source,
            agent_ids=agent_ids,
        )

    def info_for(self, row: int) -> dict[Any, Any]:
        """Return one row's info as a plain dict, without gymnasium's masks or filler."""
        return info_row(self.info, row, len(self.first))

    def info_columns(self, keys: Iterable[str] | None = None) -> dict[str, InfoColumn]:
        """Return, by name, the `values` of some keys of `info`, and the rows that were `given` one.

        `"a/b"` means `info["a"]["b"]`, and `"a"` each entry of that dict. `given` is `None` if
        all rows were. With no `keys`, it returns whatever is one number or text a row.

        Raises:
            ValueError: One of `keys` holds something else.
        """
        return info_columns(self.info, keys, len(self.first), strict=keys is not None)

    def _convert_outcome(self) -> None:
        if arrays.is_tensor(self.reward):
            self.reward, self.raw_reward, self.terminated, self.truncated, self.first = (
                together_on_host(
                    (self.reward, self.raw_reward), (self.terminated, self.truncated, self.first)
                )
            )
        reward = self.reward = np.asarray(self.reward)
        shape = reward.shape
        if len(shape) != 1 or reward.dtype.kind not in "fiub":
            remedy = _ONE_REWARD if shape else "a single environment is a batch of one"
            raise ValueError(
                f"EnvStep: reward must be one number per row, found {reward.dtype} of shape "
                f"{shape}; {remedy}"
            )
        self.terminated = _checked_flags("terminated", self.terminated, shape)
        self.truncated = _checked_flags("truncated", self.truncated, shape)
        self.first = _checked_flags("first", self.first, shape)

    def _check_rows(self, name: str, values: Sequence[object]) -> None:
        if len(values) != len(self.reward):
            raise ValueError(
                f"EnvStep: reward has {len(self.reward)} rows, but {name} has {len(values)}"
            )


@define(kw_only=True, eq=False)
class StepRecorded(StepEvent):
    """One step of a rollout that was recorded after the fact, with an `info`.

    Attributes:
        first: The rows that are a reset, and no transition.
        info: A dict with a value for each row.
    """

    first: Array
    info: Info

    def info_columns(self, keys: Iterable[str] | None = None) -> dict[str, InfoColumn]:
        """As `EnvStep.info_columns`."""
        return info_columns(self.info, keys, len(self.first), strict=keys is not None)

    def __attrs_post_init__(self) -> None:
        self.first = np.asarray(self.first, bool)
        if self.slots is not None:
            self.slots = _checked_slots(self.slots)
