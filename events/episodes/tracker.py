"""The handler that turns step events into episode events."""

import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from attrs import Factory, asdict, define

from rlbus import kernels
from rlbus.events.bus.bus import Bus
from rlbus.events.bus.hooks import StreamHandler
from rlbus.events.bus.subscription import Priority
from rlbus.events.episodes.episode import Episode, keep_in, new_id
from rlbus.events.episodes.ledger import Frame, Ledger
from rlbus.events.episodes.recording import recorded_steps
from rlbus.events.episodes.reports import Reporter
from rlbus.events.episodes.saving import episode_state, reopened
from rlbus.events.episodes.stores import Record, record_of
from rlbus.events.episodes.writer import EpisodeWriter
from rlbus.events.types.endings import EpisodesAborted, EpisodesEnded
from rlbus.events.types.episode import (
    EpisodeAborted,
    EpisodeCreated,
    EpisodeEnd,
    EpisodeEvent,
    EpisodeStart,
    EpisodeStep,
)
from rlbus.events.types.infos import SingleInfo
from rlbus.events.types.step import EnvReset, EnvStep, StepRecorded
from rlbus.utils.checks import check_count
from rlbus.utils.trees import copy_arrays, count_rows, take_rows
from rlbus.utils.types import Array, Info, Slots, State

E = TypeVar("E", bound=EpisodeEvent)

_SINGLY = (EpisodeEnd, EpisodeStep, EpisodeStart, EpisodeCreated, EpisodeAborted)


@define
class _Game:
    """The running totals of a multi-agent game."""

    id_: str = Factory(new_id)
    total: float = 0.0
    length: int = 0


class EpisodeTracker(StreamHandler):
    """Emits the episode events of one source. Adapters add one; add it yourself in your own loop.

    An open episode is a row of totals, and an `Episode` is built only if a handler needs one. A
    step raises `ValueError` if a slot has no episode open, or its rows do not fit.

    If an episode's last `info` has `["episode"]["r"]`, as from `Monitor` or
    `RecordEpisodeStatistics`, that is its return. In an environment that reports so, a termination
    with no report is a lost life, and the episode goes on through the reset.

    Args:
        history: How many steps back an episode's observations, actions and infos reach. `None`
            keeps them all.
        env: What the episode events give as their `env`.
        copies: Whether to copy observations and actions. Pass `False` only if nothing reuses or
            edits the arrays that the steps hold.

    Attributes:
        expects_reports: Whether the environment reports its episodes. With `None`, each slot's
            first report shows it, and the lives before that count as episodes. With `False`, no
            report is read.

    Raises:
        TypeError: `history` is no count.
        ValueError: It is negative, or, on `bus.add`, the source has a tracker already.
    """

    priority = Priority.TRACK
    """It runs last, so that episode events follow the step that causes them."""

    hears_relayed = False
    """A relayed step has been tracked where it happened."""

    def __init__(self, history: int | None = 1, *, env: Any = None, copies: bool = True) -> None:
        self.history = None if history is None else check_count("history", history, 0)
        self.env = env
        self._copies = copies
        self._ledger = Ledger(self.history, self._needs_steps)
        self._writer = EpisodeWriter(None, env=env)  # by slot, the episodes that were built
        self._leaving: dict[int, Episode] = {}  # those whose last event is being emitted
        self._game: _Game | None = None
        self._has_agents = False
        self.expects_reports: bool | None = None
        self._reporter = Reporter()
        self._between_lives: dict[int, Record] = {}
        self._pieces: set[int] = set()
        self._whole_at: object = None  # the restore after which the open episodes are whole

    def bind(self, bus: Bus, source: str) -> None:
        """Take up a source, unless this tracker or that source is taken. `bus.add` calls this."""
        if self.bound_bus is not None:
            raise ValueError(f"this EpisodeTracker follows source {self.source!r} already")
        if any(isinstance(h, EpisodeTracker) and h.source == source for h in bus.handlers):
            raise ValueError(
                f"source {source!r} has a live environment or an EpisodeTracker already, and its "
                "episodes would be counted twice; close that one, or use another source"
            )
        super().bind(bus, source)
        bus.clock.has_environment |= source == "train"
        self._writer.bus, self._writer.fields["source"] = bus, source

    def unbind(self) -> None:
        """Leave the bus. Cancelling the subscription calls this."""
        super().unbind()
        self._writer.bus = None

    def on_env_reset(self, event: EnvReset) -> None:
        """Abort these slots' open episodes, and create their next ones."""
        bus, writer, slots = self.bound_bus, self._writer, event.slots
        if bus is None:
            return
        if slots is None:
            slots, self._game = np.arange(self._ledger.size), None
        self._abort(slots)
        # A game's agents are not known before its reset, so their episodes are created after it.
        if not self._has_agents and bus.hears(EpisodeCreated, self.source):
            for slot in slots.tolist():
                if slot not in writer.episodes and slot not in self._between_lives:
                    writer.open(slot, Episode(), env_index=slot)
                    writer.emit(EpisodeCreated, slot)
        writer.held.raise_first()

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
        if isinstance(action, str | bytes):
            raise ValueError(f"EpisodeTracker: action must be a batch, such as [{action!r:.40}]")
        if self._copies:  # environments and loops reuse their buffers
            obs, action = copy_arrays(obs), copy_arrays(action)
        info = copy_arrays([info] if isinstance(info, SingleInfo) else info) if info else None
        self._step(bus, event, Frame(obs, action, info, rows))
        self._writer.held.raise_first()

    def mark_pieces(self, slots: Array = None) -> None:
        """Say that these slots' open episodes, by default all, began before their first step here.

        A piece of an episode has no return, so each is aborted when it ends.
        """
        is_open = self._ledger.open
        chosen = is_open.nonzero()[0] if slots is None else np.asarray(slots, np.intp)
        self._pieces.update(chosen[is_open[chosen]].tolist())

    def under_way(self) -> Slots:
        """Return the slots whose open episodes have taken a step."""
        slots = self._ledger.open.nonzero()[0]
        between_lives = np.array(sorted(self._between_lives), np.intp)
        return np.union1d(slots[self._ledger.lengths(slots) > 0], between_lives)

    def record(
        self,
        rewards: Array,
        terminated: Array,
        truncated: Array = None,
        *,
        first: Array = None,
        info: Info = None,
        slots: Array = None,
    ) -> None:
        """Take a whole rollout after the fact: move the clock, and end its episodes step by step.

        A slot begins its next episode on the row after an end, and episodes may span calls. From
        here on they hold rewards alone, and no `EnvStep` is emitted. After a restore without
        `slots=True`, each slot's first episode is taken to be a piece of one.

        Args:
            rewards: `(T, slots)` raw rewards, in any array library.
            terminated: `(T, slots)` flags.
            truncated: `(T, slots)` flags. By default none is set.
            first: `(T, slots)` flags of the rows that are a reset, and no transition.
            info: A dict of `(T, slots)` columns, for `StepRecorded`.
            slots: The slot of each column. By default, all in order.

        Raises:
            ValueError: The shapes differ, or the slots are not those of the call before.
            RuntimeError: The tracker is on no bus.
        """
        bus, ledger = self.bound_bus, self._ledger
        if bus is None:
            raise RuntimeError("this EpisodeTracker is on no bus; pass it to bus.add")
        common: dict[str, Any] = {"slots": slots, "source": self.source}
        size, steps = recorded_steps(rewards, terminated, truncated, first, info, **common)
        if slots is None and ledger.size not in (0, size):
            raise ValueError(f"EpisodeTracker: expected {ledger.size} slots, found {size}")
        if size > ledger.size:
            ledger.resize(size)
        ledger.keep_rewards_only()
        frame = Frame(None, None, None, size)
        if steps and self._is_just_restored(bus):
            self._start_unopened(bus, np.arange(size), frame)
            self.mark_pieces()
        for step in steps:
            if not kernels.all_set(ledger.open):
                self._start_unopened(bus, _slots_of(step, (~step.first).nonzero()[0]), frame)
            if self.source == "train":
                bus.clock.count_step(step)
            if info is not None:
                self._writer.send(StepRecorded(first=step.first, info=step.info, **common))
            self._step(bus, step, frame)
        self._writer.held.raise_first()

    def close(self) -> None:
        """Abort the open episodes, and those that were created and never started."""
        if self.bound_bus is not None:
            self._abort(np.arange(self._ledger.size), closing=True)
            self._writer.abort_all(closing=True)
            self._game, self._between_lives = None, {}
        self._writer.held.raise_first()

    def state_dict(self) -> State:
        """Return the open episodes. Entries of their infos that cannot be stored are left out."""
        ledger, built = self._ledger, self._writer.episodes
        slots = ledger.open.nonzero()[0]
        # One that nobody needs singly is saved as its totals.
        is_whole = np.isin(slots, list(built)) | self._needs_steps()
        records = {slot: record_of(ledger, slot) for slot in slots[is_whole].tolist()}
        episodes = {
            slot: episode_state(built.get(slot) or Episode(), record)
            for slot, record in (records | self._between_lives).items()
        }
        saved = {
            "count": ledger.size,
            "episodes": episodes,
            "totals": ledger.totals(slots[~is_whole]),
            "pieces": sorted(self._pieces),
            "between_lives": sorted(self._between_lives),
            "reporter": self._reporter.state_dict(),
            "game": None if self._game is None else asdict(self._game),
        }
        return {"slots": saved}

    def load_state_dict(self, state: Mapping[str, Any], *, slots: bool = True) -> None:
        """Reopen the saved episodes in place of the open ones. With `slots=False`, do nothing."""
        if not slots:
            return
        saved = state["slots"]
        ledger = Ledger(self.history, self._needs_steps)
        ledger.resize(saved["count"])
        episodes = {slot: reopened(data, ledger, slot) for slot, data in saved["episodes"].items()}
        if saved["totals"] is not None:
            ledger.restore_totals(saved["totals"])
        between_lives = {slot: record_of(ledger, slot) for slot in saved["between_lives"]}
        ledger.open[list(between_lives)] = False
        game = None if saved["game"] is None else _Game(**saved["game"])
        self.close()
        for slot in list(self._writer.episodes):
            self._writer.drop(slot)
        for slot, episode in episodes.items():
            self._writer.open(slot, episode, env_index=slot)
        self._ledger, self._game = ledger, game
        self._has_agents |= game is not None
        self._pieces, self._between_lives = set(saved["pieces"]), between_lives
        self._reporter = Reporter(**saved["reporter"])
        self._whole_at = self.bound_bus and self.bound_bus.clock.restored

    def _needs_steps(self) -> bool:
        bus = self.bound_bus
        if self.history is None or bus is None:
            return True
        return any(bus.reads_steps(one, self.source) for one in _SINGLY)

    def _is_just_restored(self, bus: Bus) -> bool:
        restored, known = bus.clock.restored, self._whole_at
        self._whole_at = restored
        if restored is None or restored is known or self.source != "train":
            return False
        return bool(0 < restored["steps"] == bus.clock.steps)

    def _start_unopened(self, bus: Bus, slots: Slots, frame: Frame) -> None:
        if (slots := slots[~self._ledger.open[slots]]).size:
            self._step(bus, EnvStep.start(slots, slots), frame)  # any batch of as many rows will do

    def _step(self, bus: Bus, event: EnvStep, frame: Frame) -> None:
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
        if begun.size and self._between_lives:
            begun = self._go_on_with_games(event, begun)
        if begun.size:
            self._announce_starts(bus, event, begun)
        if bus.hears(EpisodeStep, self.source):
            self._announce_steps(event)
        if ended.size:
            ledger.open[_slots_of(event, ended)] = False
            ended = self._whole_among(bus, event, ended)
        if ended.size:
            self._end(bus, event, ended)

    def _go_on_with_games(self, event: EnvStep, rows: Slots) -> Slots:
        """Reopen the episodes that only lost a life, and return the rows that begin a new one."""
        slots = _slots_of(event, rows)
        goes_on = np.isin(slots, list(self._between_lives))
        for slot in slots[goes_on].tolist():
            self._ledger.restore(slot, self._between_lives.pop(slot))
            if slot in self._writer.episodes:
                self._writer.episodes[slot].is_terminated = False
        new: Slots = rows[~goes_on]
        return new

    def _whole_among(self, bus: Bus, event: EnvStep, rows: Slots) -> Slots:
        """Take the environment's own returns, set lives and pieces aside, and return the rest."""
        if self._pieces:
            is_piece = np.isin(slots := _slots_of(event, rows), list(self._pieces))
            self._tell_aborted(bus, slots[is_piece], closing=True, reason="a piece of an episode")
            rows = rows[~is_piece]
        verdict = self._reporter.judge(event, rows, self._ledger, self.expects_reports)
        if verdict is None:
            return rows
        slots = _slots_of(event, rows)
        for slot in slots[verdict.is_life].tolist():
            self._between_lives[slot] = record_of(self._ledger, slot)
        if self.source == "train":  # the clock saw only the flags
            bus.clock.episodes -= int(verdict.is_life.sum())
        self._tell_aborted(bus, slots[verdict.is_unknown])
        if verdict.error is not None:
            self._writer.held.keep(verdict.error)
        whole: Slots = rows[~(verdict.is_life | verdict.is_unknown)]
        return whole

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

    def _announce_starts(self, bus: Bus, event: EnvStep, rows: Slots) -> None:
        writer, source, agents = self._writer, self.source, event.agent_ids
        builds = (
            agents is not None
            or bus.hears(EpisodeStart, source)
            or bus.hears(EpisodeCreated, source)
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

    def _end(self, bus: Bus, event: EnvStep, rows: Slots) -> None:
        slots, game = _slots_of(event, rows), None
        if event.game_over:
            game, self._game = self._game, None
        singly = self._wants_singly(bus, EpisodeEnd, slots)
        if not (singly or bus.hears(EpisodesEnded, self.source)):
            return
        batch = EpisodesEnded(
            **self._totals(slots),
            terminated=event.terminated[rows],
            truncated=event.truncated[rows],
        )
        if game is not None:
            batch.game_return, batch.game_length = game.total, game.length
        if singly:
            self._build_ends(batch, has_agents=event.agent_ids is not None)
        self._writer.send(batch)
        del batch  # or its episodes would count as kept
        self._release()

    def _build_ends(self, batch: EpisodesEnded, *, has_agents: bool) -> None:
        ends = batch.events = self._last_events(EpisodeEnd, batch.slots)
        for row, end in enumerate(ends):
            end.episode.is_terminated = batch.terminated.item(row)
            end.episode.is_truncated = batch.truncated.item(row)
        ends[-1].game_return, ends[-1].game_length = batch.game_return, batch.game_length
        if has_agents:
            batch.agent_ids = [end.episode.agent_id for end in ends]
            batch.policy_ids = [end.episode.policy_id for end in ends]

    def _abort(self, slots: Slots, *, closing: bool | None = None) -> None:
        bus, ledger = self.bound_bus, self._ledger
        slots = slots[slots < ledger.size]
        slots = slots[ledger.open[slots]]
        ledger.open[slots] = False
        if bus is not None:
            self._tell_aborted(bus, slots, closing=closing)

    def _tell_aborted(self, bus: Bus, slots: Slots, **why: Any) -> None:
        if not slots.size:
            return
        self._pieces.difference_update(slots.tolist())
        self._reporter.forget(slots)
        batch = EpisodesAborted(**self._totals(slots), **why)
        if self._wants_singly(bus, EpisodeAborted, slots):
            batch.events = self._last_events(EpisodeAborted, slots, **why)
            if self._has_agents:
                batch.game_id = batch.events[0].episode.env_episode_id
        self._writer.send(batch)
        del batch
        self._release()

    def _totals(self, slots: Slots) -> dict[str, Any]:
        returns, lengths = self._ledger.returns[slots], self._ledger.lengths(slots)
        return {"slots": slots, "returns": returns, "lengths": lengths, "source": self.source}

    def _wants_singly(self, bus: Bus, cls: type[EpisodeEvent], slots: Slots) -> bool:
        """An episode that was built may hold custom data, or be waited for by a handler."""
        built = self._writer.episodes
        return bus.hears(cls, self.source) or bool(built and built.keys() & slots.tolist())

    def _last_events(self, cls: type[E], slots: Slots, **fields: Any) -> list[E]:
        events = []
        for slot in slots.tolist():
            episode = self._leaving[slot] = self._writer.drop(slot) or Episode()
            keep_in(episode, self._ledger, slot)
            events.append(
                cls(episode=episode, env_index=slot, env=self.env, source=self.source, **fields)
            )
        return events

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
