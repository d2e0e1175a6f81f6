"""Whole episodes with raw values, from the episode hooks of one environment of a runner."""

import time
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from rlbus.adapters.rllib.tap import Raw
from rlbus.events import (
    Bus,
    Episode,
    EpisodeAborted,
    EpisodeCreated,
    EpisodeEnd,
    EpisodeEvent,
    EpisodeStart,
    EpisodeStep,
)
from rlbus.events.bus.dispatch import first_of
from rlbus.events.episodes.stores import Journal


class _Values(Journal):
    """The values of one episode. RLlib's cuts do not touch them."""

    def __init__(self, history: int | None, obs: Any, info: Any) -> None:
        super().__init__(history, "bus_callback")
        self.extend((0.0, 0, 0.0), ([obs], [], [], [info]))
        self._began = time.monotonic()

    def add(self, obs: Any, info: Any, action: Any, reward: float) -> None:
        totals = self.episode_return + reward, self.steps + 1, time.monotonic() - self._began
        self.extend(totals, ([obs], [action], [reward], [info]))


class Game:
    """One of RLlib's episodes. A single agent is the agent `None` of a game of its own.

    `fields` go into every event. If a handler raises, the hook's other events are still emitted.
    """

    def __init__(
        self, bus: Bus, id_: str, history: int | None, is_multi_agent: bool, fields: dict[str, Any]
    ) -> None:
        self._bus, self._id, self._history = bus, id_, history
        self._is_multi_agent = is_multi_agent
        self._fields = fields
        self._episodes: dict[Hashable, Episode] = {}  # those whose end has not been emitted
        self._values: dict[Hashable, _Values] = {}
        # Agents that take turns: what each did and earned since its last observation.
        self._actions: dict[Hashable, Any] = {}
        self._owed: dict[Hashable, float] = defaultdict(float)
        self._total, self._length, self._is_over = 0.0, 0, False
        self._error: BaseException | None = None

    def create(self) -> None:
        if not self._is_multi_agent:  # a game's agents are not known before its reset
            self._episodes[None] = Episode(self._id)
            self._emit(EpisodeCreated, None)
            self._raise()

    def start(self, raw: Raw, theirs: Any) -> None:
        raw = self._by_agent(raw)
        for agent in raw.obs:
            self._join(agent, raw, theirs)
        self._raise()

    def step(self, raw: Raw, theirs: Any) -> None:
        raw = self._by_agent(raw)
        self._actions.update(raw.action)
        for agent, reward in raw.reward.items():
            self._owed[agent] += float(reward)
            self._total += float(reward)
        self._length += 1
        ending = _flags(raw, "__all__" if self._is_multi_agent else None)
        if not any(ending) and hasattr(theirs, "agent_episodes"):
            ending = bool(theirs.is_terminated), bool(theirs.is_truncated)  # the last agent left
        self._is_over = any(ending)
        stepped = {}
        for agent, episode in self._episodes.items():
            own = _flags(raw, agent)
            episode.is_terminated, episode.is_truncated = own if any(own) else ending
            if agent in raw.obs or episode.is_done:
                stepped[agent] = self._record(agent, raw)
        if self._fields["source"] == "train":
            self._bus.clock.advance(1, int(self._is_over), agent_steps=len(stepped))
        if self._bus.hears(EpisodeStep, self._fields["source"]):
            for agent, values in stepped.items():
                self._emit(EpisodeStep, agent, **values, **_as_recorded(theirs, agent, values))
        if not self._is_over:
            self._end_done()
            for agent in raw.obs:
                if agent not in self._values and not any(_flags(raw, agent)):
                    self._join(agent, raw, theirs)
        self._raise()

    def close(self) -> None:
        """End the episodes that are done, and abort the others."""
        self._end_done()
        for agent in list(self._episodes):
            self._emit(EpisodeAborted, agent)
            del self._episodes[agent]
        self._raise()

    def _by_agent(self, raw: Raw) -> Raw:
        return raw if self._is_multi_agent else Raw(*({None: value} for value in raw))

    def _join(self, agent: Hashable, raw: Raw, theirs: Any) -> None:
        if self._is_multi_agent:
            policy_of = getattr(theirs, "module_for", None) or theirs.policy_for  # new, old stack
            self._episodes[agent] = Episode(None, agent, self._id, policy_of(agent))
            self._emit(EpisodeCreated, agent)
        values = _Values(self._history, raw.obs[agent], raw.info.get(agent, {}))
        self._episodes[agent]._store = self._values[agent] = values
        self._emit(EpisodeStart, agent)

    def _record(self, agent: Hashable, raw: Raw) -> dict[str, Any]:
        values = self._values[agent]
        # An agent may end without a last observation; like RLlib, repeat the one before.
        obs = raw.obs[agent] if agent in raw.obs else values.item(0, "observations", 0)
        action, reward = self._actions.pop(agent, None), self._owed.pop(agent, 0.0)
        values.add(obs, raw.info.get(agent, {}), action, reward)
        return {"raw_obs": obs, "action": action, "raw_reward": reward}

    def _end_done(self) -> None:
        for agent in [agent for agent, episode in self._episodes.items() if episode.is_done]:
            if self._is_multi_agent and self._is_over and len(self._episodes) == 1:
                self._emit(EpisodeEnd, agent, game_return=self._total, game_length=self._length)
            else:
                self._emit(EpisodeEnd, agent)
            del self._episodes[agent]

    def _emit(self, cls: type[EpisodeEvent], agent: Hashable, **fields: Any) -> None:
        if self._bus.hears(cls, self._fields["source"]):
            try:
                self._bus.emit(cls(episode=self._episodes[agent], **self._fields, **fields))
            except BaseException as error:
                self._error = first_of(self._error, error)

    def _raise(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error


def _flags(raw: Raw, agent: Hashable) -> tuple[bool, bool]:
    return bool(raw.terminated.get(agent)), bool(raw.truncated.get(agent))


def _as_recorded(theirs: Any, agent: Hashable, raw: dict[str, Any]) -> dict[str, Any]:
    """Return the step as RLlib's episode has it by now. The old stack's has no getters."""
    if hasattr(theirs, "agent_episodes"):
        theirs = theirs.agent_episodes.get(agent)
    if not hasattr(theirs, "get_rewards") or not len(theirs):
        return {"obs": raw["raw_obs"], "reward": raw["raw_reward"]}
    return {
        "obs": theirs.get_observations(-1),
        "reward": float(theirs.get_rewards(-1)),
        "policy_action": theirs.get_actions(-1),
    }
