"""The wrapper of a PettingZoo parallel environment: dicts by agent in, batches by slot out."""

import itertools
from collections.abc import Hashable, Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np
from attrs import define
from gymnasium import Space
from gymnasium.error import ResetNeeded
from pettingzoo.utils import BaseParallelWrapper
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

from rlbus.adapters.feed import ClosedOnExit, Feed, attached_pipelines
from rlbus.adapters.pettingzoo.agents import Agents, join_rows
from rlbus.connectors import Pipeline
from rlbus.connectors.spaces.layout import add_row_axis
from rlbus.events import Bus, EnvReset, EnvStep
from rlbus.events.bus.errors import HeldErrors
from rlbus.events.types.step import check_reward
from rlbus.utils.trees import copy_arrays, take_rows

ByAgent = dict[Any, Any]


@define
class _Row:
    """One agent's part of a step. Its arrays are batches of one."""

    agent: Hashable
    slot: int
    obs: Any
    info: Any = None
    first: bool = False
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    action: Any = None
    policy_action: Any = None
    repeated: bool = False


class BusParallelEnv(ClosedOnExit, BaseParallelWrapper):  # type: ignore[misc]
    """What `wrap` returns."""

    def __init__(
        self, env: Any, bus: Bus, pipeline: Pipeline | None, source: str, history: int | None
    ) -> None:
        super().__init__(env)
        possible = getattr(env, "possible_agents", ())
        # `seats` has each playing agent's slot, its last observation, and what it is `owed`: the
        # reward that it got on joining. `left` has those who left, while they are still reported.
        self._memory: dict[str, Any] = {"seats": {}, "left": {}}
        self._feed = Feed(
            bus,
            pipeline,
            env=env,
            observation_space={agent: env.observation_space(agent) for agent in possible} or None,
            action_space={agent: env.action_space(agent) for agent in possible} or None,
            num_envs=1,
            source=source,
            history=history,
            remember=self._memory.copy,
            recall=self._memory.update,
        )
        self._feed.leaving.callback(self._leave_game)
        self._agents = Agents(env, attached_pipelines(bus, source))

    def observation_space(self, agent: Hashable) -> Space[Any]:
        """Return the agent's observation space, after the pipeline."""
        return self._agents[agent].observation_space

    def action_space(self, agent: Hashable) -> Space[Any]:
        """Return the space of the agent's actions, before the pipeline."""
        return self._agents[agent].action_space

    # Without these two, the environment's own dicts would show through.
    @property
    def observation_spaces(self) -> ByAgent:
        """Each agent's `observation_space`."""
        return {agent: self.observation_space(agent) for agent in self._named_agents()}

    @property
    def action_spaces(self) -> ByAgent:
        """Each agent's `action_space`."""
        return {agent: self.action_space(agent) for agent in self._named_agents()}

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[ByAgent, ByAgent]:
        """Begin a game, and abort the episodes that are open."""
        self._feed.check_open()
        try:
            self._leave_game()
        finally:
            self._feed.bus.emit(EnvReset(source=self._feed.source))
        obs, infos = self.env.reset(seed=seed, options=options)
        self._agents.forget_game()
        rows = self._first_rows(list(self.env.agents), obs, infos)
        events = self._events(rows)
        self._seat(rows, {})
        self._emit(events)
        return self._observations(obs, events), infos

    def step(
        self, actions: Mapping[Any, Any], extras: Mapping[Any, Mapping[str, Any]] | None = None
    ) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """Step with the policy's actions. `extras` holds each agent's other outputs."""
        if not self._memory["seats"]:
            raise ResetNeeded("no game is running: call reset before step")
        self._feed.check_open()
        if not isinstance(actions, Mapping):
            raise TypeError(f"expected a dict of actions by agent, found {type(actions).__name__}")
        sent, acted = self._act(actions, extras, _turn_taker(self.env))
        obs, rewards, terminations, truncations, infos = result = self.env.step(sent)
        try:
            rows = self._rows(result, acted)
            _refuse_lost_rewards(rewards, rows)
            events = self._events(rows)
        except Exception:
            self._memory["seats"] = {}  # the game has moved on without its events
            raise
        owed = {agent: seat["owed"] for agent, seat in self._memory["seats"].items()}
        # One who is no longer reported has gone for good, so its next report is a return.
        reported = {*obs, *rewards, *terminations, *truncations}
        self._memory["left"] = {agent: True for agent in self._memory["left"] if agent in reported}
        self._seat(rows, rewards)
        transitions = [event for event in events if not event.first.any()]
        transitions[0].env_steps, transitions[-1].game_over = 1, not self._memory["seats"]
        self._emit(events)
        given = self._rewards(rewards, events, owed)
        return self._observations(obs, events), given, terminations, truncations, infos

    def close(self) -> None:
        """Abort the open episodes, leave the bus, and close the environment."""
        with closing(self.env):
            self._feed.close()

    def _named_agents(self) -> list[Hashable]:
        return list(getattr(self.env, "possible_agents", None) or self.env.agents)

    def _act(
        self, actions: Mapping[Any, Any], extras: Any, only: Hashable
    ) -> tuple[ByAgent, ByAgent]:
        """Return the environment's actions, and each agent's `action` and `policy_action` rows."""
        seats = self._memory["seats"]
        groups: dict[int, list[Hashable]] = {}
        for agent in seats:
            if actions.get(agent) is not None and only in (None, agent):
                groups.setdefault(self._agents.group(agent), []).append(agent)
        batches = []
        for agents in groups.values():  # all are checked before any is emitted
            rows = [self._agents[agent].actions.batch_of_one(actions[agent]) for agent in agents]
            others = None
            if extras is not None and any(agent in extras for agent in agents):
                if missing := [agent for agent in agents if agent not in extras]:
                    raise ValueError(f"extras has some of the agents {agents}, but not {missing}")
                others = join_rows([add_row_axis(extras[a]) for a in agents], agents, "extras")
            batches.append((agents, join_rows(rows, agents, "actions"), others))
        sent, acted = dict(actions), {}
        for agent in () if only is None else seats:  # those who wait
            acted[agent] = None, self._agents.blank_action(agent)
        for agents, chosen, others in batches:
            slots = [seats[agent]["slot"] for agent in agents]
            given = self._feed.act(chosen, others, slots, agents)
            for row, agent in enumerate(agents):
                acted[agent] = take_rows(given, [row]), take_rows(chosen, [row])
                if given is not chosen:
                    sent[agent] = take_rows(given, row)
        return sent, acted

    def _first_rows(self, agents: list[Hashable], obs: ByAgent, infos: ByAgent) -> list[_Row]:
        taken = {seat["slot"] for seat in self._memory["seats"].values()}
        free = (slot for slot in itertools.count() if slot not in taken)
        for agent in agents:
            if agent not in obs:
                raise RuntimeError(f"agent {agent!r} entered the game without an observation")
        return [
            _Row(agent, slot, self._batch(agent, obs), infos.get(agent), first=True)
            for agent, slot in zip(agents, free, strict=False)
        ]

    def _rows(self, result: tuple[ByAgent, ...], acted: ByAgent) -> list[_Row]:
        """Return the first rows of those who joined, and then the transitions."""
        obs, rewards, terminations, truncations, infos = result
        seats, left, present = self._memory["seats"], self._memory["left"], set(self.env.agents)
        done = {a for flags in (terminations, truncations) for a, flag in flags.items() if flag}
        joined = [
            agent
            for agent in dict.fromkeys([*self.env.agents, *obs])
            if agent not in seats and (agent not in left if agent in done else agent in present)
        ]
        rows = self._first_rows(joined, obs, infos)
        # One who joins and leaves at once gets a transition too, to hold its reward and flags.
        passing = {r.agent: {"slot": r.slot, "owed": 0.0} for r in rows if r.agent in done}
        for agent, seat in {**seats, **passing}.items():
            terminated = bool(terminations.get(agent))
            action, policy_action = acted.get(agent, (None, None))
            if agent in passing:
                policy_action = self._agents.blank_action(agent)
            row = _Row(
                agent,
                seat["slot"],
                self._batch(agent, obs) if agent in obs else seat["obs"],
                infos.get(agent),
                reward=seat["owed"] + check_reward(rewards.get(agent, 0.0)),
                terminated=terminated,
                truncated=bool(truncations.get(agent)) or not (terminated or agent in present),
                action=action,
                policy_action=policy_action,
                repeated=agent not in obs or agent in passing,
            )
            rows.append(row)
        return rows

    def _batch(self, agent: Hashable, obs: ByAgent) -> Any:
        return self._agents[agent].observations.batch_of_one(obs[agent])

    def _events(self, rows: list[_Row]) -> list[EnvStep]:
        # Rows without an action go apart from those with one, so that none has to be made up.
        groups: dict[Any, list[_Row]] = {}
        for row in rows:
            form = row.first, row.action is None, row.policy_action is None
            groups.setdefault((self._agents.group(row.agent), form), []).append(row)
        return [self._event(group) for group in groups.values()]

    def _event(self, rows: list[_Row]) -> EnvStep:
        agents, repeated = [row.agent for row in rows], [row.repeated for row in rows]
        return EnvStep(
            obs=join_rows([row.obs for row in rows], agents, "observations"),
            reward=[row.reward for row in rows],
            terminated=[row.terminated for row in rows],
            truncated=[row.truncated for row in rows],
            first=[row.first for row in rows],
            action=join_rows([row.action for row in rows], agents, "actions"),
            policy_action=join_rows([row.policy_action for row in rows], agents, "actions"),
            info=[row.info or {} for row in rows],
            slots=[row.slot for row in rows],
            agent_ids=agents,
            repeated=repeated if any(repeated) else None,
            env_steps=0,
            game_over=False,
            source=self._feed.source,
        )

    def _seat(self, rows: list[_Row], rewards: ByAgent) -> None:
        seats, left = self._memory["seats"], self._memory["left"]
        for row in rows:
            if row.terminated or row.truncated:
                del seats[row.agent]
                left[row.agent] = True
            else:
                owed = check_reward(rewards.get(row.agent, 0.0)) if row.first else 0.0
                seats[row.agent] = {"slot": row.slot, "obs": row.obs, "owed": owed}

    def _leave_game(self) -> None:
        """Pay those who joined on the last step, so that their aborted episodes hold the reward."""
        seats = self._memory["seats"]
        self._memory.update(seats={}, left={})
        blank = self._agents.blank_action
        unpaid = [
            _Row(agent, seat["slot"], seat["obs"], reward=seat["owed"], policy_action=blank(agent))
            for agent, seat in seats.items()
            if seat["owed"]
        ]
        for row in unpaid:
            row.repeated = True
        self._emit(self._events(unpaid))

    def _emit(self, events: Iterable[EnvStep]) -> None:
        """Emit every group, whatever a handler raises, so that no agent misses the step."""
        held = HeldErrors()
        for event in events:
            held.call(self._feed.bus.emit, event)
        held.raise_first()

    def _observations(self, obs: ByAgent, events: list[EnvStep]) -> ByAgent:
        # Those who left earlier have no row, and a raw observation must not pass for the policy's.
        gone = self._memory["left"] if self._agents.pipelines else ()
        given = {agent: value for agent, value in obs.items() if agent not in gone}
        for event in events:
            for row, agent in enumerate(event.agent_ids or ()):
                if agent in obs:
                    is_raw = event.obs is event.raw_obs
                    given[agent] = obs[agent] if is_raw else copy_arrays(take_rows(event.obs, row))
        return {agent: given[agent] for agent in obs if agent in given}

    def _rewards(self, rewards: ByAgent, events: list[EnvStep], owed: ByAgent) -> ByAgent:
        """Under a pipeline, a joiner's reward comes a step late, as that is when it is scaled."""
        given = dict(rewards)
        for event in events:
            for agent, reward in zip(event.agent_ids or (), event.reward.tolist(), strict=True):
                if self._agents.pipelines:
                    given[agent] = reward
                elif event.reward is not event.raw_reward and not event.first.any():
                    given[agent] = reward - owed.get(agent, 0.0)
        return given


def _refuse_lost_rewards(rewards: ByAgent, rows: list[_Row]) -> None:
    counted = {row.agent for row in rows}
    if lost := [a for a, reward in rewards.items() if a not in counted and np.any(reward)]:
        raise RuntimeError(
            f"{lost} got a reward while not in the game, so no return would hold it; pay an agent "
            "in the step in which it leaves, or keep it in env.agents until it is paid"
        )


def _turn_taker(env: Any) -> Hashable:
    """Return whose turn it is in a turn-based game, which drops the other agents' actions."""
    while isinstance(env, BaseParallelWrapper):
        env = env.env
    is_turn_based = isinstance(env, turn_based_aec_to_parallel_wrapper)
    return env.aec_env.agent_selection if is_turn_based else None
