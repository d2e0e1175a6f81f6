"""The values of every slot's running episode, stored by step so that no step loops over rows."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlbus.events.episode import Column, Record
from rlbus.events.infos import SingleInfo, info_row
from rlbus.events.steps import EnvStep, Slots
from rlbus.utils.tree import copy_arrays, take_rows

_BLOCK = 256  # steps between the moves of rewards from the shared block to each slot's own list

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
        self._block_start = 0  # the tick of the first row of `_rewards`
        self._rewards = np.zeros((_BLOCK, 0))
        self._frames: deque[Frame] = deque(maxlen=self._depth)
        self._returns = np.zeros(0)
        self._now = 0.0
        self._since: list[int] = []
        self._origin: list[int] = []  # the episode's length is `_tick` less this
        self._began: list[float] = []
        self._past: dict[int, _Past] = {}

    def resize(self, size: int) -> None:
        """Make room for more slots, or drop closed ones from the end."""
        self._flush(range(self.size), frames=True)
        kept, extra = min(size, self.size), max(size - self.size, 0)
        self.open = np.append(self.open[:kept], np.zeros(extra, bool))
        self._returns = np.append(self._returns[:kept], np.zeros(extra))
        self._since = [self._tick] * size
        self._origin = self._origin[:kept] + [0] * extra
        self._began = self._began[:kept] + [0.0] * extra
        self._rewards = np.zeros((0, size))  # allocated by the first whole-batch step
        self._block_start = self._tick
        self._frames.clear()
        self.size = size

    def record_all(self, event: EnvStep) -> None:
        """Record a step that has a row for every slot, in order."""
        row = self._tick - self._block_start
        if row == len(self._rewards):
            self._next_block()
            row = 0
        self._rewards[row] = reward = event.raw_reward
        self._returns += reward
        self._frames.append(_frame(event, self.size))
        self._tick += 1
        self._now = time.monotonic()

    def begin_all(self, slots: Slots, listed: list[int]) -> None:
        """Make the whole-batch step just recorded the first observation of these slots."""
        tick, now, since, origin, began = (
            self._tick,
            self._now,
            self._since,
            self._origin,
            self._began,
        )
        self._returns[slots] = 0.0
        self.open[slots] = True
        for slot in listed:
            since[slot] = tick - 1
            origin[slot] = tick
            began[slot] = now
        if self._past:
            for slot in listed:
                self._past.pop(slot, None)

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
                self._flush((slot,), frames=True)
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
        return self._tick - self._origin[slot]

    def duration(self, slot: int) -> float:
        return self._now - self._began[slot]

    def started(self, slot: int) -> bool:
        return True

    def span(self, slot: int, column: Column) -> int:
        length = self.length(slot)
        if column == "rewards":
            return length
        past = self._past.get(slot)
        held = self._tick - self._since[slot] + (len(past.rows) if past else 0)
        if self._depth is not None:
            held = min(held, self._depth)
        return held - 1 if column == "actions" else held

    def item(self, slot: int, column: Column, back: int) -> Any:
        if column == "rewards":
            recent = self._tick - self._first_reward(slot)
            if back < recent:
                return self._rewards.item(self._tick - self._block_start - 1 - back, slot)
            return self._past[slot].rewards[recent - 1 - back]
        recent = self._tick - self._since[slot]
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
            return (past.rewards if past else []) + self._recent_rewards(slot)
        return [self.item(slot, column, back) for back in reversed(range(self.span(slot, column)))]

    def missing(self, column: Column) -> str:
        return (
            f"the tracker keeps history={self.history} steps; "
            "give wrap or EpisodeTracker a larger history, or None for all"
        )

    def _first_reward(self, slot: int) -> int:
        return max(self._since[slot], self._origin[slot], self._block_start)

    def _recent_rewards(self, slot: int) -> list[float]:
        start, stop = self._first_reward(slot) - self._block_start, self._tick - self._block_start
        rewards: list[float] = self._rewards[start:stop, slot].tolist()
        return rewards

    def _flush(self, slots: Sequence[int], *, frames: bool) -> None:
        """Move the open ones among `slots` from the shared stores to their own past."""
        for slot in slots:
            recent = self._tick - self._since[slot]
            if not recent or not self.open[slot]:
                continue
            if slot not in self._past:
                self._past[slot] = _Past(self._depth)
            past = self._past[slot]
            past.rewards += self._recent_rewards(slot)
            if frames:
                held = min(recent, len(self._frames))
                past.rows.extend((self._frames[-back], slot) for back in range(held, 0, -1))
                self._since[slot] = self._tick

    def _next_block(self) -> None:
        self._flush(range(self.size), frames=False)
        self._block_start = self._tick
        if not len(self._rewards):
            self._rewards = np.zeros((_BLOCK, self.size))
        if self._depth is None:  # keep the frames only as far back as the oldest open episode
            oldest = min(self._since[slot] if o else self._tick for slot, o in enumerate(self.open))
            while len(self._frames) > self._tick - oldest:
                self._frames.popleft()


def _frame(event: EnvStep, rows: int) -> Frame:
    # Environments and loops reuse their buffers, so what is remembered must be a copy.
    obs, action, info = event.raw_obs, event.action, event.info
    obs = obs.copy() if type(obs) is np.ndarray else copy_arrays(obs)
    if action is not None:
        action = action.copy() if type(action) is np.ndarray else copy_arrays(action)
    if not info:
        info = None
    elif isinstance(info, SingleInfo):
        info = [copy_arrays(info)]
    else:
        info = copy_arrays(info)
    return obs, action, info, rows
