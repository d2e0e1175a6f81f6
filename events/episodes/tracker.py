"""The handler that turns step events into episode events."""

import warnings
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import Factory, asdict, define

from rlbus import kernels
from rlbus.events.bus.hooks import StreamHandler, local_only
from rlbus.events.bus.subscription import Priority
from rlbus.events.episodes.episode import Episode, keep_in, new_id
from rlbus.events.episodes.ledger import Frame, Ledger
from rlbus.events.episodes.saving import episode_state, reopened
from rlbus.events.episodes.stores import record_of
from rlbus.events.episodes.writer import EpisodeWriter
from rlbus.events.types.episode import (
    EpisodeAborted,
    EpisodeCreated,
    EpisodeEnd,
    EpisodeStart,
    EpisodeStep,
)
from rlbus.events.types.infos import SingleInfo
from rlbus.events.types.step import EnvReset, EnvStep, EpisodesEnded, together_on_host
from rlbus.utils.checks import check_count
from rlbus.utils.trees import copy_arrays, count_rows, take_rows
from rlbus.utils.types import Array, Slots, State

if TYPE_CHECKING:
    from rlbus.events.bus.bus import Bus

_ROUTINE_RESETS, _ROUTINE_SHARE = 10, 0.05
"""Aborts are routine once this many resets have aborted at least this share of the episodes."""


@define
class _Game:
    """The running totals of a multi-agent game."""

    id_: str = Factory(new_id)
    total: float = 0.0
    length: int = 0


class EpisodeTracker(StreamHandler):
    """Emits the episode events of one source. Adapters add one; add it yourself in your own loop.

    It builds an `Episode` only if a handler needs one, and warns once if resets routinely abort
    episodes. A step raises `ValueError` if a slot has no episode open, or its rows do not fit.

    Args:
        history: How many steps back an episode's observations, actions and infos reach. `None`
            keeps them all.
        env: What the episode events give as their `env`.
        copies: Whether to copy observations and actions. Pass `False` only if nothing reuses or
            edits the arrays that the steps hold.

    Raises:
        ValueError: `history` is no count, or, on `bus.add`, the source has a tracker already.
    """

    priority = Priority.TRACK
    """It runs last, so that episode events follow the step that causes them."""

    def __init__(self, history: int | None = 1, *, env: Any = None, copies: bool = True) -> None:
        self.history = None if history is None else check_count("history", history, 0)
        self.env = env
        self._copies = copies
        self._ledger = Ledger(self.history)
        self._writer = EpisodeWriter(None, env=env)  # by slot, the episodes that were built
        self._leaving: dict[int, Episode] = {}  # those whose last event is being emitted
        self._game: _Game | None = None
        self._has_agents = False
        self._ended = self._aborted = self._aborting_resets = 0
        self._may_warn = True

    def bind(self, bus: "Bus", source: str) -> None:
        """Take up a source, unless this tracker or that source is taken. `bus.add` calls this."""
        if self.bound_bus is not None:
            raise ValueError(f"this EpisodeTracker follows source {self.source!r} already")
        if any(isinstance(h, EpisodeTracker) and h.source == source for h in bus.handlers):
            raise ValueError(
                f"source {source!r} has a live environment or an EpisodeTracker already, and its "
                "episodes would be counted twice; close that one, or use another source"
            )
        super().bind(bus, source)
        self._writer.bus, self._writer.fields["source"] = bus, source

    def unbind(self) -> None:
        """Leave the bus. Cancelling the subscription calls this."""
        super().unbind()
        self._writer.bus = None

    @local_only
    def on_env_reset(self, event: EnvReset) -> None:
        """Abort these slots' open episodes, and create their next ones."""
        bus, writer, slots = self.bound_bus, self._writer, event.slots
        if bus is None:
            return
        if slots is None:
            slots, self._game = np.arange(self._ledger.size), None
        self._abort(slots)
        # A game's agents are not known before its reset, so their episodes are created after it.
        if not self._has_agents and bus.needs(EpisodeCreated, self.source):
            for slot in slots.tolist():
                if slot not in writer.episodes:
                    writer.open(slot, Episode(), env_index=slot)
                    writer.emit(EpisodeCreated, slot)
        writer.held.raise_first()

    @local_only
    def on_env_step(self, event: EnvStep) -> None:
        """Add the step to its slots' episodes, and emit the episode events that it causes."""
        bus, rows = self.bound_bus, len(event.first)
        if bus is None:
            return
        obs, action, info = event.raw_obs, event.action, event.info
        if count_rows(obs) != rows:
            raise ValueError(
                f"EpisodeTracker: reward has {rows} rows, but obs has {count_rows(obs)}"
            )
        if self._copies:  # environments and loops reuse their buffers
            obs, action = copy_arrays(obs), copy_arrays(action)
        info = copy_arrays([info] if isinstance(info, SingleInfo) else info) if info else None
        self._step(bus, event, Frame(obs, action, info, rows))
        self._writer.held.raise_first()

    def record(self, rewards: Array, terminated: Array, truncated: Array = None) -> None:
        """Take a whole rollout after the fact: move the clock, and end its episodes step by step.

        A slot begins its next episode on the row after an end, and episodes may span calls. From
        here on they hold rewards alone, and no `EnvStep` is emitted.

        Args:
            rewards: `(T, slots)` raw rewards, in any array library.
            terminated: `(T, slots)` flags.
            truncated: `(T, slots)` flags. By default none is set.

        Raises:
            ValueError: The shapes differ, or the slots are not those of the call before.
            RuntimeError: The tracker is on no bus.
        """
        bus, ledger = self.bound_bus, self._ledger
        if bus is None:
            raise RuntimeError("this EpisodeTracker is on no bus; pass it to bus.add")
        rewards, *flags = together_on_host([rewards], [terminated, truncated])
        rewards = np.asarray(rewards)
        flags = [np.zeros(rewards.shape, bool) if f is None else np.asarray(f, bool) for f in flags]
        shapes = [array.shape for array in (rewards, *flags)]
        if rewards.ndim != 2 or len(set(shapes)) > 1 or rewards.dtype.kind not in "fiub":
            raise ValueError(
                "EpisodeTracker: rewards, terminated and truncated must each be (T, slots) "
                f"numbers, found shapes {shapes} and rewards of {rewards.dtype}"
            )
        size = rewards.shape[1]
        if ledger.size not in (0, size):
            raise ValueError(f"EpisodeTracker: expected {ledger.size} slots, found {size}")
        if not ledger.size:
            ledger.resize(size)
        ledger.keep_rewards_only()
        frame = Frame(None, None, None, size)
        for reward, is_terminated, is_truncated in zip(rewards, *flags, strict=True):
            if not kernels.all_set(ledger.open):
                slots = (~ledger.open).nonzero()[0]
                start = EnvStep.start(slots, slots)  # any batch of as many rows will do
                self._step(bus, start, frame)
            step = EnvStep(
                obs=None, reward=reward, terminated=is_terminated, truncated=is_truncated
            )
            if self.source == "train":
                bus.clock.count_step(step)
            self._step(bus, step, frame)
        self._writer.held.raise_first()

    def close(self) -> None:
        """Abort the open episodes, and those that were created and never started."""
        if self.bound_bus is not None:
            self._abort(np.arange(self._ledger.size), closing=True)
            self._writer.abort_all(closing=True)
            self._game = None
        self._writer.held.raise_first()

    def state_dict(self) -> State:
        """Return the open episodes. Entries of their infos that cannot be stored are left out."""
        ledger, built = self._ledger, self._writer.episodes
        episodes = {
            slot: episode_state(built.get(slot) or Episode(), record_of(ledger, slot))
            for slot in ledger.open.nonzero()[0].tolist()
        }
        game = None if self._game is None else asdict(self._game)
        return {"slots": {"count": ledger.size, "episodes": episodes, "game": game}}

    def load_state_dict(self, state: Mapping[str, Any], *, slots: bool = True) -> None:
        """Reopen the saved episodes in place of the open ones. With `slots=False`, do nothing."""
        if not slots:
            return
        saved = state["slots"]
        ledger = Ledger(self.history)
        ledger.resize(saved["count"])
        episodes = {slot: reopened(data, ledger, slot) for slot, data in saved["episodes"].items()}
        game = None if saved["game"] is None else _Game(**saved["game"])
        self.close()
        for slot in list(self._writer.episodes):
            self._writer.drop(slot)
        for slot, episode in episodes.items():
            self._writer.open(slot, episode, env_index=slot)
        self._ledger, self._game = ledger, game
        self._has_agents |= game is not None

    def _step(self, bus: "Bus", event: EnvStep, frame: Frame) -> None:
        ledger = self._ledger
        if self._leaving:  # a handler of their last event has stepped or reset the environment
            self._release()
        if event.slots is None and len(event.first) == ledger.size and event.agent_ids is None:
            # Ordinarily the slots that start are exactly those that are not open.
            if kernels.any_equal(ledger.open, event.first):
                self._make_way(np.arange(ledger.size), event)
            begun, ended = ledger.add_all(event, frame)
        else:
            begun, ended = self._add_some(event, frame)
        if begun.size:
            self._announce_starts(bus, event, begun)
        if bus.needs(EpisodeStep, self.source):
            self._announce_steps(event)
        if ended.size:
            self._end(bus, event, ended)

    def _add_some(self, event: EnvStep, frame: Frame) -> tuple[Slots, Slots]:
        ledger, rows = self._ledger, len(event.first)
        slots = np.arange(rows) if event.slots is None else event.slots
        if event.slots is None and rows < ledger.size:
            if event.first.all():  # a new set of slots
                self._abort(np.arange(ledger.size))
                ledger.resize(rows)
            elif ledger.open[rows:].any():
                raise ValueError(
                    f"EpisodeTracker: expected {ledger.size} rows, found {rows}; "
                    "give `slots` for a step of some slots"
                )
        if rows and (size := slots.item(slots.argmax()) + 1) > ledger.size:
            ledger.resize(size)
        if kernels.any_equal(ledger.open[slots], event.first):
            self._make_way(slots, event)
        if event.agent_ids is not None:
            self._has_agents, self._game = True, self._game or _Game()
            self._game.total += float(event.raw_reward[~event.first].sum(dtype=float))
            self._game.length += event.env_steps or 0
        return ledger.add_some(event, frame, slots)

    def _make_way(self, slots: Slots, event: EnvStep) -> None:
        """Refuse a step of a slot that has no episode, and abort those that start again."""
        unstarted = slots[~(self._ledger.open[slots] | event.first)]
        if unstarted.size:
            raise ValueError(
                f"EpisodeTracker: slot {unstarted[0]} of source {self.source!r} stepped with no "
                "episode open; reset it, and emit its first observation with EnvStep.start"
            )
        self._abort(slots[event.first])

    def _announce_starts(self, bus: "Bus", event: EnvStep, rows: Slots) -> None:
        writer, source, agents = self._writer, self.source, event.agent_ids
        builds = (
            agents is not None
            or bus.needs(EpisodeStart, source)
            or bus.needs(EpisodeCreated, source)
        )
        if not (builds or writer.episodes):
            return
        for row, slot in zip(rows.tolist(), _slots_of(event, rows).tolist(), strict=True):
            episode = writer.episodes.get(slot)
            if episode is None and not builds:
                continue
            is_new = episode is None
            if episode is None:
                writer.open(slot, episode := Episode(), env_index=slot)
            if agents is not None and self._game is not None:
                episode.agent_id, episode.env_episode_id = agents[row], self._game.id_
            if event.policy_ids is not None:
                episode.policy_id = event.policy_ids[row]
            if is_new:
                writer.emit(EpisodeCreated, slot)
            keep_in(episode, self._ledger, slot)
            writer.emit(EpisodeStart, slot)

    def _announce_steps(self, event: EnvStep) -> None:
        rows = (~event.first).nonzero()[0]
        for row, slot in zip(rows.tolist(), _slots_of(event, rows).tolist(), strict=True):
            if not self._ledger.open[slot]:  # a handler has closed the environment
                continue
            episode = self._built(slot)
            episode.is_terminated = event.terminated.item(row)
            episode.is_truncated = event.truncated.item(row)
            self._writer.emit(
                EpisodeStep,
                slot,
                obs=take_rows(event.obs, row),
                raw_obs=take_rows(event.raw_obs, row),
                action=take_rows(event.action, row),
                policy_action=take_rows(event.policy_action, row),
                reward=float(event.reward[row]),
                raw_reward=float(event.raw_reward[row]),
            )

    def _end(self, bus: "Bus", event: EnvStep, rows: Slots) -> None:
        slots, game, batch = _slots_of(event, rows), None, None
        self._ledger.open[slots] = False
        self._ended += len(rows)
        if event.game_over:
            game, self._game = self._game, None
        # An episode that was built may hold custom data, which only its own event carries.
        built = self._writer.episodes
        singly = bus.needs(EpisodeEnd, self.source) or bool(built and built.keys() & slots.tolist())
        if bus.hears(EpisodesEnded, self.source):
            batch = self._batch(event, rows, slots, game)
        if singly:
            self._announce_ends(event, rows, slots, game, in_batch=batch is not None)
            self._release()
        if batch is not None:
            batch.announced = singly
            self._writer.send(batch)

    def _batch(
        self, event: EnvStep, rows: Slots, slots: Slots, game: _Game | None
    ) -> EpisodesEnded:
        batch = EpisodesEnded(
            slots=slots,
            returns=self._ledger.returns[slots],
            lengths=self._ledger.lengths(slots),
            terminated=event.terminated[rows],
            truncated=event.truncated[rows],
            source=self.source,
        )
        if event.agent_ids is not None:
            episodes = [self._writer.episodes.get(slot) or Episode() for slot in slots.tolist()]
            batch.agent_ids = [episode.agent_id for episode in episodes]
            batch.policy_ids = [episode.policy_id for episode in episodes]
        if game is not None:
            batch.game_return, batch.game_length = game.total, game.length
        return batch

    def _announce_ends(
        self, event: EnvStep, rows: Slots, slots: Slots, game: _Game | None, *, in_batch: bool
    ) -> None:
        ends = []
        for row, slot in zip(rows.tolist(), slots.tolist(), strict=True):
            episode = self._leaving[slot] = self._writer.drop(slot) or Episode()
            keep_in(episode, self._ledger, slot)
            episode.is_terminated = event.terminated.item(row)
            episode.is_truncated = event.truncated.item(row)
            ends.append(
                EpisodeEnd(
                    episode=episode,
                    env_index=slot,
                    env=self.env,
                    source=self.source,
                    more=True,
                    in_batch=in_batch,
                )
            )
        ends[-1].more = None
        if game is not None:
            ends[-1].game_return, ends[-1].game_length = game.total, game.length
        for end in ends:
            self._writer.send(end)

    def _abort(self, slots: Slots, *, closing: bool | None = None) -> None:
        bus, ledger, writer = self.bound_bus, self._ledger, self._writer
        slots = slots[slots < ledger.size]
        slots = slots[ledger.open[slots]]
        if bus is None or not slots.size:
            return
        if not closing:
            self._count_aborts(bus, int(np.count_nonzero(ledger.lengths(slots))))
        builds = (bus.needs if closing else bus.hears)(EpisodeAborted, self.source)
        for slot in slots.tolist():
            is_open, ledger.open[slot] = ledger.open[slot], False
            if is_open and (builds or slot in writer.episodes):
                self._leaving[slot] = self._built(slot)
                writer.finish(EpisodeAborted, slot, closing=closing)
                self._release()

    def _count_aborts(self, bus: "Bus", count: int) -> None:
        self._aborted += count
        self._aborting_resets += count > 0
        total = self._aborted + self._ended
        is_routine = (
            self._aborting_resets >= _ROUTINE_RESETS and self._aborted >= _ROUTINE_SHARE * total
        )
        is_read = bus.hears(EpisodeEnd, self.source) or bus.hears(EpisodesEnded, self.source)
        if is_routine and is_read and self._may_warn:
            self._may_warn = False
            with self._writer.held:  # a warning may be set to raise
                warnings.warn(
                    f"{self._aborted} of {total} episodes of source {self.source!r} were aborted "
                    "by a reset before they ended, so they are missing from every return and "
                    "length; put TimeLimit, and whatever else ends episodes, below rlbus's wrap",
                    stacklevel=2,
                )

    def _built(self, slot: int) -> Episode:
        episode = self._writer.episodes.get(slot)
        if episode is None:
            self._writer.open(slot, episode := Episode(), env_index=slot)
        keep_in(episode, self._ledger, slot)
        return episode

    def _release(self) -> None:
        """Their slots will be reused, so episodes that someone still holds get their own values."""
        references = {slot: weakref.ref(episode) for slot, episode in self._leaving.items()}
        self._leaving.clear()
        for slot, reference in references.items():
            if (kept := reference()) is not None:
                keep_in(kept, record_of(self._ledger, slot))


def _slots_of(event: EnvStep, rows: Slots) -> Slots:
    return rows if event.slots is None else event.slots[rows]
