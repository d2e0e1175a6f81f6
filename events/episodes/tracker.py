"""The handler that turns step events into episode events."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import ref

import numpy as np
from attrs import Factory, asdict, define

from rlbus.events.bus.dispatch import first_of
from rlbus.events.bus.hooks import StreamHandler
from rlbus.events.bus.subscription import Priority
from rlbus.events.episodes.episode import Episode, new_id
from rlbus.events.episodes.ledger import Ledger
from rlbus.events.episodes.stores import EMPTY, Record
from rlbus.events.types.episode import (
    EpisodeAborted,
    EpisodeCreated,
    EpisodeEnd,
    EpisodeEvent,
    EpisodeStart,
    EpisodeStep,
)
from rlbus.events.types.step import EnvReset, EnvStep, Slots, count_rows
from rlbus.utils.archive import storable
from rlbus.utils.trees import take_rows

if TYPE_CHECKING:
    from rlbus.events.bus.bus import Bus


@define
class _Game:
    """The running totals of a multi-agent game."""

    id_: str = Factory(new_id)
    total: float = 0.0
    length: int = 0


class EpisodeTracker(StreamHandler):
    """Emits the episode events of one source. Adapters add one; add it yourself in your own loop.

    `history` is how many steps back an episode's observations, actions and infos reach, and
    `None` keeps them all. `env` is passed on in each event.
    """

    priority = Priority.TRACK

    def __init__(self, history: int | None = 1, *, env: Any = None) -> None:
        if history is not None and (not isinstance(history, int | np.integer) or history < 0):
            raise ValueError(f"history must be a count of steps or None, found {history!r}")
        self.history = history
        self._env = env
        self._ledger = Ledger(history)
        # Only the episodes that some handler has seen; the others need no object.
        self._episodes: dict[int, Episode] = {}
        self._game: _Game | None = None
        self._has_agents = False
        self._error: BaseException | None = None

    def on_env_reset(self, event: EnvReset) -> None:
        bus, ledger = self._bus, self._ledger
        if bus is None or event.runner is not None:
            return
        if event.slots is None:
            slots, self._game = list(range(ledger.size)), None
        else:
            slots = event.slots.tolist()
        if 1 in ledger.open.tobytes():
            self._abort(slots)
        # A game's agents are not known before its reset, so their episodes are created after it.
        if not self._has_agents and bus.hears(EpisodeCreated, self.source):
            for slot in slots:
                if slot not in self._episodes:
                    self._episodes[slot] = Episode()
                    self._emit(EpisodeCreated, slot)
        if self._error is not None:
            self._raise()

    def on_env_step(self, event: EnvStep) -> None:
        bus, ledger = self._bus, self._ledger
        if bus is None or event.runner is not None:
            return
        first = event.first.tobytes()
        rows = len(first)
        obs = event.raw_obs
        if (len(obs) if type(obs) is np.ndarray and obs.ndim else count_rows(obs)) != rows:
            raise ValueError(
                f"EpisodeTracker: reward has {rows} rows, but obs has {count_rows(obs)}"
            )
        whole = event.slots is None and rows == ledger.size and event.agent_ids is None
        if not whole:
            self._record_some(event)
        elif 1 in first or 0 in ledger.open.tobytes():
            self._record_with_starts(event)
        else:
            ledger.record_all(event)
        if 1 in first:
            self._announce_starts(event, bus)
        if bus.hears(EpisodeStep, self.source):
            self._announce_steps(event)
        if 1 in event.terminated.tobytes() or 1 in event.truncated.tobytes():
            self._end(event, bus)
        if self._error is not None:
            self._raise()

    def close(self) -> None:
        """Abort the open episodes, and those that were created and never started."""
        if self._bus is not None:
            self._abort(list(range(self._ledger.size)))
            for slot in list(self._episodes):
                self._emit(EpisodeAborted, slot)
                del self._episodes[slot]
            self._game = None
        if self._error is not None:
            self._raise()

    def state_dict(self) -> dict[str, Any]:
        """Return the open episodes. Entries of their infos that cannot be stored are left out."""
        episodes = {}
        for slot in self._ledger.open.nonzero()[0].tolist():
            state = self._episode(slot).snapshot().__getstate__()
            record = state["_store"]
            infos = [
                {key: value for key, value in info.items() if storable(value)}
                for info in record.columns["infos"]
            ]
            episodes[slot] = {
                **{name.lstrip("_"): state[name] for name in _SAVED},
                "return": record.episode_return,
                "length": record.steps,
                "duration_s": record.seconds,
                **record.columns,
                "rewards": np.array(record.columns["rewards"], float),
                "infos": infos,
            }
        game = None if self._game is None else asdict(self._game)
        return {"slots": {"count": self._ledger.size, "episodes": episodes, "game": game}}

    def load_state_dict(self, state: Mapping[str, Any], *, slots: bool = True) -> None:
        """Reopen the saved episodes in place of the open ones. All of this state is per slot."""
        if not slots:
            return
        saved = state["slots"]
        ledger, episodes = Ledger(self.history), {}
        ledger.resize(saved["count"])
        for slot, data in saved["episodes"].items():
            columns: Any = {name: data[name] for name in ("observations", "actions", "infos")}
            columns["rewards"] = data["rewards"].tolist()
            record = Record(data["return"], data["length"], data["duration_s"], True, columns)
            ledger.restore(slot, record)
            episodes[slot] = episode = Episode()
            episode.__setstate__({name: data[name.lstrip("_")] for name in _SAVED})
            episode._store, episode._slot = ledger, slot
        game = None if saved["game"] is None else _Game(**saved["game"])
        self.close()
        self._ledger, self._episodes, self._game = ledger, episodes, game
        self._has_agents |= game is not None

    def _bind(self, bus: "Bus", source: str) -> None:
        if self._bus is not None:
            raise ValueError(f"this EpisodeTracker follows source {self.source!r} already")
        if any(isinstance(h, EpisodeTracker) and h.source == source for h in bus.handlers):
            raise ValueError(
                f"source {source!r} has a live environment or an EpisodeTracker already, and its "
                "episodes would be counted twice; close that one, or use another source"
            )
        super()._bind(bus, source)

    def _record_with_starts(self, event: EnvStep) -> None:
        ledger = self._ledger
        starts = event.first.nonzero()[0]
        # Ordinarily the slots that start are exactly those that are not open.
        if 1 in (ledger.open == event.first).tobytes():
            self._refuse_unstarted(np.arange(ledger.size), event)
            self._abort(starts.tolist())
        ledger.record_all(event)
        ledger.begin_all(starts)

    def _record_some(self, event: EnvStep) -> None:
        ledger, rows = self._ledger, len(event.first)
        slots = np.arange(rows) if event.slots is None else event.slots
        listed = slots.tolist()
        if event.slots is None and rows < ledger.size:
            if event.first.all():  # a new set of slots
                self._abort(list(range(ledger.size)))
                ledger.resize(rows)
            elif ledger.open[rows:].any():
                raise ValueError(
                    f"EpisodeTracker: expected {ledger.size} rows, found {rows}; "
                    "give `slots` for a step of some slots"
                )
        if rows and max(listed) >= ledger.size:
            ledger.resize(max(listed) + 1)
        self._refuse_unstarted(slots, event)
        self._abort(slots[event.first].tolist())
        ledger.record_some(event, listed)
        if event.agent_ids is not None:
            self._has_agents = True
            if self._game is None:
                self._game = _Game()
            self._game.total += float(event.raw_reward[~event.first].sum(dtype=float))
            self._game.length += event.env_steps or 0

    def _refuse_unstarted(self, slots: Slots, event: EnvStep) -> None:
        unstarted = slots[~(self._ledger.open[slots] | event.first)]
        if unstarted.size:
            raise ValueError(
                f"EpisodeTracker: slot {unstarted[0]} of source {self.source!r} stepped with no "
                "episode open; reset it, and emit its first observation with EnvStep.start"
            )

    def _announce_starts(self, event: EnvStep, bus: "Bus") -> None:
        hears_created = bus.hears(EpisodeCreated, self.source)
        hears_start = bus.hears(EpisodeStart, self.source)
        if not (hears_created or hears_start or self._episodes or event.agent_ids is not None):
            return
        for row, slot in _rows_and_slots(event, event.first):
            episode = self._episodes.get(slot)
            is_new = episode is None
            if episode is None:
                if not (hears_created or hears_start or event.agent_ids is not None):
                    continue
                episode = self._episodes[slot] = Episode()
            if event.agent_ids is not None and self._game is not None:
                episode.agent_id, episode._game_id = event.agent_ids[row], self._game.id_
            if event.policy_ids is not None:
                episode.policy_id = event.policy_ids[row]
            if is_new and hears_created:
                self._emit(EpisodeCreated, slot)
            episode._store, episode._slot = self._ledger, slot
            if hears_start:
                self._emit(EpisodeStart, slot)

    def _announce_steps(self, event: EnvStep) -> None:
        for row, slot in _rows_and_slots(event, ~event.first):
            episode = self._episode(slot)
            episode.is_terminated = event.terminated.item(row)
            episode.is_truncated = event.truncated.item(row)
            self._emit(
                EpisodeStep,
                slot,
                obs=take_rows(event.obs, row),
                raw_obs=take_rows(event.raw_obs, row),
                action=take_rows(event.action, row),
                policy_action=take_rows(event.policy_action, row),
                reward=float(event.reward[row]),
                raw_reward=float(event.raw_reward[row]),
            )

    def _end(self, event: EnvStep, bus: "Bus") -> None:
        ledger, episodes, source, env = self._ledger, self._episodes, self.source, self._env
        rows = ((event.terminated | event.truncated) > event.first).nonzero()[0]
        slots = rows if event.slots is None else event.slots[rows]
        ledger.open[slots] = False
        game = self._game
        if event.game_over:
            self._game = None
        heard = bus.hears(EpisodeEnd, source)
        if not (heard or episodes):
            return
        last = slots.item(-1) if game is not None and event.game_over and rows.size else -1
        flags = event.terminated[rows].tolist(), event.truncated[rows].tolist()
        # With thousands of slots this loop is most of what tracking costs. So it spells out
        # `_episode`, `_emit` and `_release`, and calls `__init__` itself, at half a class's cost.
        new, emit, fill_episode, fill_end = (
            object.__new__,
            bus.emit,
            Episode.__init__,
            EpisodeEnd.__init__,
        )
        for slot, terminated, truncated in zip(slots.tolist(), *flags):  # noqa: B905
            if slot in episodes:
                episode = episodes.pop(slot)
            else:
                fill_episode(episode := new(Episode))
                episode._store, episode._slot = ledger, slot
            episode.is_terminated, episode.is_truncated = terminated, truncated
            if heard:
                end = new(EpisodeEnd)
                fill_end(end, episode=episode, env_index=slot, env=env, source=source)
                if slot == last and game is not None:
                    end.game_return, end.game_length = game.total, game.length
                try:
                    emit(end)
                except BaseException as error:
                    self._error = first_of(self._error, error)
                del end
            reference = ref(episode)
            del episode
            if (kept := reference()) is not None:
                kept._store = kept._record()

    def _abort(self, slots: list[int]) -> None:
        ledger = self._ledger
        for slot in slots:
            if slot < ledger.size and ledger.open[slot]:
                self._episode(slot)
                ledger.open[slot] = False
                self._emit(EpisodeAborted, slot)
                self._release(slot)

    def _episode(self, slot: int) -> Episode:
        episode = self._episodes.get(slot)
        if episode is None:
            episode = self._episodes[slot] = Episode()
        if episode._store is EMPTY:
            episode._store, episode._slot = self._ledger, slot
        return episode

    def _release(self, slot: int) -> None:
        """The slot will be reused, so an episode that someone still holds gets its own values."""
        reference = ref(self._episodes.pop(slot))
        if (kept := reference()) is not None:
            kept._store = kept._record()

    def _emit(self, cls: type[EpisodeEvent], slot: int, **fields: Any) -> None:
        """Emit, and hold an error back until every row of the step is done."""
        bus, episode = self._bus, self._episodes.get(slot)
        if bus is not None and episode is not None and bus.hears(cls, self.source):
            event = cls(
                episode=episode, env_index=slot, env=self._env, source=self.source, **fields
            )
            try:
                bus.emit(event)
            except BaseException as error:
                self._error = first_of(self._error, error)

    def _raise(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error


_SAVED = ("_id", "_game_id", "_custom_data", "agent_id", "policy_id")


def _rows_and_slots(event: EnvStep, mask: Any) -> "zip[tuple[int, int]]":
    rows = mask.nonzero()[0]
    slots = rows if event.slots is None else event.slots[rows]
    return zip(rows.tolist(), slots.tolist(), strict=True)
