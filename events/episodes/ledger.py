"""The values of every slot's running episode, stored by step so that no step loops over rows."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import Factory, define
from numpy.typing import NDArray

from rlbus import kernels
from rlbus.events.episodes.stores import Column, Record
from rlbus.events.types.infos import info_row
from rlbus.events.types.step import EnvStep
from rlbus.utils.trees import copy_arrays, take_rows
from rlbus.utils.types import Info, Slots, State, Tree

_BLOCK = 128
"""The steps in one block of rewards."""

_STRAGGLERS = 16
"""A block is let go once at most one slot in this many needs it. Those take their own rewards."""


@define
class Frame:
    """What is remembered of one `EnvStep`, beside its rewards. Nobody else may edit these."""

    obs: Tree
    action: Tree
    info: Info
    rows: int

    def read(self, column: Column, row: int) -> Any:
        """Return a copy of one row, since a view would keep the whole batch alive."""
        if column == "infos":
            return copy_arrays(info_row(self.info, row, self.rows))
        return copy_arrays(take_rows(self.action if column == "actions" else self.obs, row))


@define
class _Past:
    """The part of one episode that came before the present run of whole-batch steps."""

    rows: deque[tuple[Frame, int]]
    rewards: list[float] = Factory(list)


class Ledger:
    """A step of all slots is one row of a block of rewards, and one frame of `_frames`.

    A slot's episode is its past, and then every such step from `_since[slot]` on. A step of some
    slots goes to their pasts. A start of some slots is only noted, since most are never read.
    Unless `needs_rewards()`, only the latest block or two of them are kept.
    """

    def __init__(self, history: int | None, needs_rewards: Callable[[], bool]) -> None:
        self.size = 0
        self.open = np.zeros(0, bool)
        self.returns = np.zeros(0)
        self._needs_rewards = needs_rewards
        self._depth = None if history is None else history + 1
        self._why = (
            f"the tracker keeps history={history} steps; "
            "give wrap or EpisodeTracker a larger history, or None for all (and it keeps "
            "every reward only while a handler hears single episodes)"
        )
        self._tick = 0  # whole-batch steps so far
        self._oldest = 0  # the tick of the first row of the first block
        self._blocks: list[NDArray[np.float64]] = []
        self._frames: deque[Frame] = deque(maxlen=self._depth)
        self._now = 0.0
        self._since = np.zeros(0, np.int64)
        self._origin = np.zeros(0, np.int64)  # the episode's length is `_tick` less this
        self._began = np.zeros(0)
        self._start_frames = np.zeros(0, object)
        self._start_rows = np.zeros(0, np.intp)
        self._pasts: dict[int, _Past] = {}

    def resize(self, size: int) -> None:
        """Make room for more slots, or drop closed ones from the end."""
        for slot in self.open.nonzero()[0].tolist():
            self._part(slot)

        def resized(array: Any) -> Any:
            return np.append(array[:size], np.zeros(max(size - self.size, 0), array.dtype))

        self.open, self.returns = resized(self.open), resized(self.returns)
        self._origin, self._began = resized(self._origin), resized(self._began)
        self._start_frames, self._start_rows = np.zeros(size, object), np.zeros(size, np.intp)
        self._since = np.full(size, self._tick)
        self._oldest, self._blocks, self.size = self._tick, [], size
        self._frames.clear()

    def keep_rewards_only(self) -> None:
        """Keep no observations, actions or infos from now on."""
        self._depth, self._why = 0, "a recorded rollout has only rewards"
        self._frames = deque(maxlen=0)

    def add_all(self, event: EnvStep, frame: Frame) -> tuple[Slots, Slots]:
        """Add a step that has a row for every slot, in order. Return who begins, and who ends."""
        row = (self._tick - self._oldest) % _BLOCK
        if not row:
            self._add_block()
        self._blocks[-1][row] = event.raw_reward
        self.returns, begun, ended = kernels.advance_episodes(
            self.returns, event.raw_reward, event.terminated, event.truncated, event.first
        )
        self._frames.append(frame)
        self._tick += 1
        self._now = time.monotonic()
        if begun.size:
            self._begin(begun, since=self._tick - 1)
        return begun, ended

    def add_some(self, event: EnvStep, frame: Frame, slots: Slots) -> tuple[Slots, Slots]:
        """Add a step of some slots. Return the rows that begin an episode, and those that end."""
        self._now = time.monotonic()
        self.returns[slots], begun, ended = kernels.advance_episodes(
            self.returns[slots], event.raw_reward, event.terminated, event.truncated, event.first
        )
        if begun.size:
            starting = slots[begun]
            self._begin(starting, since=self._tick)
            self._start_frames[starting], self._start_rows[starting] = frame, begun
        if begun.size < slots.size:
            for row in (~event.first).nonzero()[0].tolist():
                slot = slots.item(row)
                past = self._part(slot)
                past.rewards.append(float(event.raw_reward[row]))
                if not len(past.rewards) % (2 * _BLOCK) and not self._needs_rewards():
                    del past.rewards[:-_BLOCK]
                past.rows.append((frame, row))
                self._origin[slot] -= 1
        return begun, ended

    def restore(self, slot: int, record: Record) -> None:
        """Reopen a saved episode."""
        past = self._pasts[slot] = _Past(deque(maxlen=self._depth), list(record.columns["rewards"]))
        observations, infos = record.columns["observations"], record.columns["infos"]
        actions = list(record.columns["actions"])
        actions[:0] = [None] * (len(observations) - len(actions))
        for obs, action, info in zip(observations, actions, infos, strict=True):
            past.rows.append((Frame([obs], [action], [info], 1), 0))
        self._now = time.monotonic()
        self._since[slot], self._origin[slot] = self._tick, self._tick - record.steps
        self._began[slot] = self._now - record.seconds
        self.returns[slot], self.open[slot] = record.episode_return, True

    def totals(self, slots: Slots) -> State:
        """Return these open episodes as columns, without their steps."""
        seconds = self._now - self._began[slots]
        lengths, returns = self.lengths(slots), self.returns[slots]
        return {"slots": slots, "returns": returns, "lengths": lengths, "seconds": seconds}

    def restore_totals(self, totals: Mapping[str, Any]) -> None:
        """Reopen what `totals` gave."""
        slots, self._now = totals["slots"], time.monotonic()
        self._since[slots], self._origin[slots] = self._tick, self._tick - totals["lengths"]
        self._began[slots] = self._now - totals["seconds"]
        self._start_frames[slots] = None
        self.returns[slots], self.open[slots] = totals["returns"], True

    def lengths(self, slots: Slots) -> NDArray[np.int64]:
        return self._tick - self._origin[slots]

    def total(self, slot: int) -> float:
        return self.returns.item(slot)

    def length(self, slot: int) -> int:
        return self._tick - self._origin.item(slot)

    def duration(self, slot: int) -> float:
        return self._now - self._began.item(slot)

    def started(self, slot: int) -> bool:
        return True

    def span(self, slot: int, column: Column) -> int:
        if column == "rewards":
            return len(self._past(slot).rewards) + self._tick - self._first_reward(slot)
        held = self._tick - self._since.item(slot) + len(self._past(slot).rows)
        if self._depth is not None:
            held = min(held, self._depth)
        return max(held - 1, 0) if column == "actions" else held

    def item(self, slot: int, column: Column, back: int) -> Any:
        if column == "rewards":
            recent = self._tick - self._first_reward(slot)
            if back >= recent:
                return self._past(slot).rewards[recent - 1 - back]
            block, row = divmod(self._tick - 1 - back - self._oldest, _BLOCK)
            return self._blocks[block].item(row, slot)
        recent = self._tick - self._since.item(slot)
        if back < recent:
            return self._frames[-1 - back].read(column, slot)
        frame, row = self._past(slot).rows[recent - 1 - back]
        return frame.read(column, row)

    def items(self, slot: int, column: Column) -> Sequence[Any]:
        if column == "rewards":
            return self._past(slot).rewards + self._shared_rewards(slot, self._tick)
        latest = itertools.chain(self._shared_rows(slot), reversed(self._past(slot).rows))
        held = itertools.islice(latest, self.span(slot, column))
        return [frame.read(column, row) for frame, row in held][::-1]

    def missing(self, column: Column) -> str:
        return self._why

    def _begin(self, slots: Slots, since: int) -> None:
        self.open[slots] = True
        self._since[slots] = since
        self._origin[slots] = self._tick
        self._began[slots] = self._now
        if self._pasts:
            for slot in self._pasts.keys() & slots.tolist():
                del self._pasts[slot]

    def _past(self, slot: int) -> _Past:
        if slot not in self._pasts:
            past = self._pasts[slot] = _Past(deque(maxlen=self._depth))
            start = self._start_frames[slot]
            if start and self._since[slot] == self._origin[slot]:  # it was no whole-batch step
                past.rows.append((start, self._start_rows.item(slot)))
        return self._pasts[slot]

    def _part(self, slot: int) -> _Past:
        """Move all that the shared stores hold of this slot to its own past."""
        past = self._past(slot)
        if self._since.item(slot) < self._tick:
            past.rewards += self._shared_rewards(slot, self._tick)
            past.rows.extend(reversed(list(self._shared_rows(slot))))
            self._since[slot] = self._tick
        return past

    def _shared_rows(self, slot: int) -> Iterator[tuple[Frame, int]]:
        """Yield the whole-batch frames of this slot's episode, the latest first."""
        frames = itertools.islice(reversed(self._frames), self._tick - self._since.item(slot))
        return zip(frames, itertools.repeat(slot))

    def _first_reward(self, slot: int) -> int:
        return max(self._since.item(slot), self._origin.item(slot), self._oldest)

    def _shared_rewards(self, slot: int, until: int) -> list[float]:
        start, stop = self._first_reward(slot) - self._oldest, until - self._oldest
        rewards: list[float] = []
        for offset in range(start - start % _BLOCK, stop, _BLOCK):
            block = self._blocks[offset // _BLOCK]
            rewards += block[max(start - offset, 0) : stop - offset, slot].tolist()
        return rewards

    def _add_block(self) -> None:
        keeps_all, spare = self._needs_rewards(), None
        if not keeps_all and len(self._blocks) > 1:
            spare = self._blocks[0]
            self._oldest += _BLOCK * (len(self._blocks) - 1)
            del self._blocks[:-1]
            for slot, past in self._pasts.items():
                if self._since[slot] < self._oldest:  # or there would be a gap
                    past.rewards.clear()
        while self._blocks and keeps_all:
            end = self._oldest + _BLOCK
            stragglers = (self.open & (self._since < end)).nonzero()[0]
            if len(stragglers) > self.size // _STRAGGLERS:
                break
            for slot in stragglers.tolist():
                self._past(slot).rewards += self._shared_rewards(slot, end)
            self._oldest = end
            spare = self._blocks.pop(0)
        # New memory would cost each step of many slots some page faults.
        self._blocks.append(np.empty((_BLOCK, self.size)) if spare is None else spare)
        if self._depth is None:  # keep the frames only as far back as the oldest open episode
            needed = self._tick - self._since.min(initial=self._tick, where=self.open)
            while len(self._frames) > needed:
                self._frames.popleft()
