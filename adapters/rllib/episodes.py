"""Whole episodes with raw values, from the episode hooks of one environment of a runner."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from rlbus.adapters.rllib.tap import Raw
from rlbus.events import Bus, Episode, EpisodeCreated, EpisodeEnd, EpisodeStart, EpisodeStep
from rlbus.events.episodes.writer import EpisodeWriter

_FRAME = "episode_frame_number"


class Game:
    """One of RLlib's episodes. A single agent is the agent `None` of a game of its own.

    `fields` go into every event. If a handler raises, the hook's other events are still emitted.
    An Atari game spans several of RLlib's episodes if those end on a lost life.
    """

    def __init__(
        self, bus: Bus, id_: str, history: int | None, is_multi_agent: bool, fields: dict[str, Any]
    ) -> None:
        self._bus, self._id, self._source = bus, id_, fields["source"]
        self._is_multi_agent = is_multi_agent
        self.is_counted = self._source == "train"
        self._writer = EpisodeWriter(bus, history=history, keeper="bus_callback", **fields)
        self._joined: set[Hashable] = set()
        # Agents that take turns: what each did and earned since its last observation.
        self._actions: dict[Hashable, Any] = {}
        self._owed: dict[Hashable, float] = defaultdict(float)
        self._total, self._length, self._is_over = 0.0, 0, False
        self._frame: int | None = None  # an Atari emulator's, with its lives
        self._lives, self._lost_a_life = 0, False

    @property
    def may_outlast_reset(self) -> bool:
        """Under `EpisodicLifeEnv` a reset goes on with the game, which only `goes_on` can tell."""
        return self._frame is not None and not self._is_over

    def goes_on(self, raw: Raw, points: float | None) -> bool:
        """Tell whether a reset has left the game running. If so, the `points` won in it count."""
        if points is None:  # it ended in there, and the info may be of before the real reset
            return False
        if self._frame is not None and raw.info.get(_FRAME, 0) > self._frame:
            self._lost_a_life = False
            self._owed[None] += points
            return True
        if self._lost_a_life:  # and that did end the game
            self._writer.episodes[None].is_terminated = True
            self._bus.clock.advance(episodes=int(self.is_counted))
        return False

    def create(self) -> None:
        if not self._is_multi_agent:  # a game's agents are not known before its reset
            self._writer.open(None, Episode(self._id))
            self._writer.emit(EpisodeCreated, None)
            self._writer.held.raise_first()

    def start(self, raw: Raw, theirs: Any) -> None:
        self._read_emulator(raw)
        raw = self._by_agent(raw)
        for agent in raw.obs:
            self._join(agent, raw, theirs)
        self._writer.held.raise_first()

    def step(self, raw: Raw, theirs: Any) -> None:
        self._read_emulator(raw)
        if self._lost_a_life:
            raw = raw._replace(terminated=False)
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
        for agent, episode in self._writer.episodes.items():
            own = _flags(raw, agent)
            episode.is_terminated, episode.is_truncated = own if any(own) else ending
            if agent in raw.obs or episode.is_done:
                stepped[agent] = self._record(agent, episode, raw)
        if self.is_counted:
            self._bus.clock.advance(1, int(self._is_over), agent_steps=len(stepped))
        if self._bus.hears(EpisodeStep, self._source):
            for agent, values in stepped.items():
                self._writer.emit(EpisodeStep, agent, **_as_recorded(theirs, agent, values))
        if not self._is_over:
            self._end_done()
            for agent in raw.obs:
                if agent not in self._joined and not any(_flags(raw, agent)):
                    self._join(agent, raw, theirs)
        self._writer.held.raise_first()

    def count_dropped(self, raw: Raw) -> None:
        """Count, as RLlib does, the last step of an episode that it is about to drop."""
        if self.may_outlast_reset:
            self._owed[None] += float(raw.reward)
        if self.is_counted and self._joined:
            raw = self._by_agent(raw)
            ends = any(_flags(raw, "__all__"))  # only its multi-agent runner counts such an end
            self._bus.clock.advance(1, int(ends), agent_steps=len(raw.obs))

    def close(self) -> None:
        """End the episodes that are done, and abort the others."""
        self._end_done()
        self._writer.abort_all()
        self._writer.held.raise_first()

    def _read_emulator(self, raw: Raw) -> None:
        if _FRAME in raw.info and "lives" in raw.info:
            before, self._lives, self._frame = self._lives, raw.info["lives"], raw.info[_FRAME]
            self._lost_a_life = bool(raw.terminated and 0 < self._lives < before)

    def _by_agent(self, raw: Raw) -> Raw:
        return raw if self._is_multi_agent else Raw(*({None: value} for value in raw))

    def _join(self, agent: Hashable, raw: Raw, theirs: Any) -> None:
        if self._is_multi_agent:
            policy_of = getattr(theirs, "module_for", None) or theirs.policy_for  # new, old stack
            self._writer.open(agent, Episode(None, agent, self._id, policy_of(agent)))
            self._writer.emit(EpisodeCreated, agent)
        self._joined.add(agent)
        self._writer.start(agent, raw.obs[agent], raw.info.get(agent, {}))
        self._writer.emit(EpisodeStart, agent)

    def _record(self, agent: Hashable, episode: Episode, raw: Raw) -> dict[str, Any]:
        # An agent may end without a last observation; like RLlib, repeat the one before.
        obs = raw.obs[agent] if agent in raw.obs else episode.get_observations(-1)
        action, reward = self._actions.pop(agent, None), self._owed.pop(agent, 0.0)
        self._writer.add_step(agent, obs, action, reward, raw.info.get(agent, {}))
        if episode.is_done and not self._is_multi_agent:
            self._writer.take_report(agent, raw.info.get(agent, {}))
        return {"raw_obs": obs, "action": action, "raw_reward": reward}

    def _end_done(self) -> None:
        episodes = self._writer.episodes
        for agent in [agent for agent, episode in episodes.items() if episode.is_done]:
            is_last = self._is_multi_agent and self._is_over and len(episodes) == 1
            totals = {"game_return": self._total, "game_length": self._length} if is_last else {}
            self._writer.finish(EpisodeEnd, agent, **totals)


def _flags(raw: Raw, agent: Hashable) -> tuple[bool, bool]:
    return bool(raw.terminated.get(agent)), bool(raw.truncated.get(agent))


def _as_recorded(theirs: Any, agent: Hashable, raw: dict[str, Any]) -> dict[str, Any]:
    """Add the step as RLlib's episode has it by now. The old stack's has no getters."""
    if hasattr(theirs, "agent_episodes"):
        theirs = theirs.agent_episodes.get(agent)
    if not hasattr(theirs, "get_rewards") or not len(theirs):
        return {**raw, "obs": raw["raw_obs"], "reward": raw["raw_reward"]}
    return {
        **raw,
        "obs": theirs.get_observations(-1),
        "reward": float(theirs.get_rewards(-1)),
        "policy_action": theirs.get_actions(-1),
    }
