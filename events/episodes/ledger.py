"""The values of every slot's running episode, stored by step so that no step loops over rows."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlbus.events.episodes.stores import Column, Record
from rlbus.events.types.infos import SingleInfo, info_row
from rlbus.events.types.step import EnvStep, Slots
from rlbus.utils.trees import copy_arrays, take_rows

# Rewards lie in a ring of two blocks. Only an episode that outlasts a block has its rewards moved
# to a list of its own.
_BLOCK = 128
_RING = 2 * _BLOCK

# One EnvStep as it is remembered: observations, actions, info, and the number of rows.
Frame = tuple[Any, Any, Any, int]


class _Past:
    """The part of one episode that came before the present run of whole-batch steps."""

    __slots__ = ("rewards", "rows")

    def __init__(self, depth: int | None) -> None:
        self.rewards: list[float] = []
        self.rows: deque[tuple[Frame, int]] = deque(maxlen=depth)


class Ledger:
    """A step of all slots is one row of `_rewards` and one frame of `_frames`.

    A slot's episode is its `_past`, if it has one, and then every such step from `_since[slot]`
    on. A step of some slots goes to their `_past`.
    """

    def __init__(self, history: int | None) -> None:
        self.history = history
        self.size = 0
        self.open = np.zeros(0, bool)
        self._depth = None if history is None else history + 1
        self._tick = 0  # whole-batch steps so far
        self._oldest = 0  # the tick of the oldest row of `_rewards`
        self._rewards = np.zeros((0, 0))
        self._frames: deque[Frame] = deque(maxlen=self._depth)
        self._returns = np.zeros(0)
        self._now = 0.0
        self._since = np.zeros(0, np.int64)
        self._origin = np.zeros(0, np.int64)  # the episode's length is `_tick` less this
        self._began = np.zeros(0)
        self._past: dict[int, _Past] = {}

    def resize(self, size: int) -> None:
        """Make room for more slots, or drop closed ones from the end."""
        for slot in (self.open & (self._since < self._tick)).nonzero()[0].tolist():
            self._part(slot)

        def resized(array: Any) -> Any:
            return np.append(array[:size], np.zeros(max(size - self.size, 0), array.dtype))

        self.open, self._returns = resized(self.open), resized(self._returns)
        self._origin, self._began = resized(self._origin), resized(self._began)
        self._since = np.full(size, self._tick)
        self._rewards = np.zeros((0, size))  # allocated by the first whole-batch step
        self._oldest = self._tick
        self._frames.clear()
        self.size = size

    def record_all(self, event: EnvStep) -> None:
        """Record a step that has a row for every slot, in order."""
        if self._tick - self._oldest == len(self._rewards):
            self._make_room()
        self._rewards[self._tick % _RING] = event.raw_reward
        reward = self._rewards[self._tick % _RING]
        self._returns += reward
        self._frames.append(_frame(event, self.size))
        self._tick += 1
        self._now = time.monotonic()

    def begin_all(self, slots: Slots) -> None:
        """Make the whole-batch step just recorded the first observation of these slots."""
        self._returns[slots] = 0.0
        self.open[slots] = True
        self._since[slots] = self._tick - 1
        self._origin[slots] = self._tick
        self._began[slots] = self._now
        if self._past:
            for slot in self._past.keys() & slots.tolist():
                del self._past[slot]

    def record_some(self, event: EnvStep, slots: list[int]) -> None:
        """Record a step of some slots, first observations included."""
        self._now = time.monotonic()
        frame = _frame(event, len(slots))
        rows = zip(slots, event.first.tolist(), event.raw_reward.tolist(), strict=True)
        for row, (slot, first, reward) in enumerate(rows):
            if first:
                self._past[slot] = _Past(self._depth)
                self._since[slot] = self._origin[slot] = self._tick
                self._returns[slot], self._began[slot], self.open[slot] = 0.0, self._now, True
            else:
                self._part(slot)
                self._past[slot].rewards.append(reward)
                self._returns[slot] += reward
                self._origin[slot] -= 1
            self._past[slot].rows.append((frame, row))

    def restore(self, slot: int, record: Record) -> None:
        """Reopen a saved episode."""
        past = self._past[slot] = _Past(self._depth)
        past.rewards = list(record.columns["rewards"])
        observations, infos = record.columns["observations"], record.columns["infos"]
        actions = list(record.columns["actions"])
        actions[:0] = [None] * (len(observations) - len(actions))
        for obs, action, info in zip(observations, actions, infos, strict=True):
            past.rows.append((([obs], [action], [info], 1), 0))
        self._now = time.monotonic()
        self._since[slot], self._origin[slot] = self._tick, self._tick - record.steps
        self._began[slot] = self._now - record.seconds
        self._returns[slot], self.open[slot] = record.episode_return, True

    def total(self, slot: int) -> float:
        return self._returns.item(slot)

    def length(self, slot: int) -> int:
        return self._tick - self._origin.item(slot)

    def duration(self, slot: int) -> float:
        return self._now - self._began.item(slot)

    def started(self, slot: int) -> bool:
        return True

    def span(self, slot: int, column: Column) -> int:
        length = self.length(slot)
        if column == "rewards":
            return length
        past = self._past.get(slot)
        held = self._tick - self._since.item(slot) + (len(past.rows) if past else 0)
        if self._depth is not None:
            held = min(held, self._depth)
        return held - 1 if column == "actions" else held

    def item(self, slot: int, column: Column, back: int) -> Any:
        if column == "rewards":
            recent = self._tick - self._first_reward(slot)
            if back < recent:
                return self._rewards.item((self._tick - 1 - back) % _RING, slot)
            return self._past[slot].rewards[recent - 1 - back]
        recent = self._tick - self._since.item(slot)
        if back < recent:
            frame, row = self._frames[-1 - back], slot
        else:
            frame, row = self._past[slot].rows[recent - 1 - back]
        if column == "infos":
            return copy_arrays(info_row(frame[2], row, frame[3]))
        # Copied, since a view would keep the whole batch alive.
        return copy_arrays(take_rows(frame[column == "actions"], row))

    def items(self, slot: int, column: Column) -> Sequence[Any]:
        if column == "rewards":
            past = self._past.get(slot)
            return (past.rewards if past else []) + self._ring_rewards(slot, self._tick)
        return [self.item(slot, column, back) for back in reversed(range(self.span(slot, column)))]

    def missing(self, column: Column) -> str:
        return (
            f"the tracker keeps history={self.history} steps; "
            "give wrap or EpisodeTracker a larger history, or None for all"
        )

    def _first_reward(self, slot: int) -> int:
        return max(self._since.item(slot), self._origin.item(slot), self._oldest)

    def _ring_rewards(self, slot: int, until: int) -> list[float]:
        ticks = np.arange(self._first_reward(slot), until)
        rewards: list[float] = self._rewards[ticks % _RING, slot].tolist()
        return rewards

    def _past_of(self, slot: int) -> _Past:
        if slot not in self._past:
            self._past[slot] = _Past(self._depth)
        return self._past[slot]

    def _part(self, slot: int) -> None:
        """Move all that the shared stores hold of this slot to its own past."""
        if recent := self._tick - self._since.item(slot):
            past, held = self._past_of(slot), min(recent, len(self._frames))
            past.rewards += self._ring_rewards(slot, self._tick)
            past.rows.extend((self._frames[-back], slot) for back in range(held, 0, -1))
            self._since[slot] = self._tick

    def _make_room(self) -> None:
        if not len(self._rewards):
            self._rewards = np.zeros((_RING, self.size))
            return
        oldest = self._oldest + _BLOCK
        for slot in (self.open & (self._since < oldest)).nonzero()[0].tolist():
            self._past_of(slot).rewards += self._ring_rewards(slot, oldest)
        self._oldest = oldest
        if self._depth is None:  # keep the frames only as far back as the oldest open episode
            needed = self._tick - self._since.min(initial=self._tick, where=self.open)
            while len(self._frames) > needed:
                self._frames.popleft()


def _frame(event: EnvStep, rows: int) -> Frame:
    # Environments and loops reuse their buffers, so what is remembered must be a copy.
    obs, action, info = event.raw_obs, event.action, event.info
    obs = obs.copy("K") if type(obs) is np.ndarray else copy_arrays(obs)
    if action is not None:
        action = action.copy() if type(action) is np.ndarray else copy_arrays(action)
    if not info:
        info = None
    elif isinstance(info, SingleInfo):
        info = [copy_arrays(info)]
    else:
        info = copy_arrays(info)
    return obs, action, info, rows
