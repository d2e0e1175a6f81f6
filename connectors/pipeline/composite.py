"""A connector that has members: how they run, get their spaces, and give their state."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from gymnasium import Space

from rlbus.connectors.base import HOOKS, Connector, above, holders
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.plan import Call, Plan, Steps, action_call, step_calls
from rlbus.connectors.pipeline.wiring import Wiring, any_one, either
from rlbus.connectors.spaces.derived import (
    brief,
    one_space,
    sized_together,
    space_from_data,
    space_to_data,
)
from rlbus.connectors.spaces.gymnax import as_gymnasium
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.parts import find_parts
from rlbus.connectors.state.statistics import RunningStats
from rlbus.events import (
    EnvStep,
    PostprocessTrajectory,
    StreamHandler,
    event_name,
    hooks_of,
)
from rlbus.utils.checks import check_flag
from rlbus.utils.types import Spaces, State

MAX_CONNECTORS = 10_000


class Composite(Connector, StreamHandler):
    """Connectors in a row. Views, serving, replaying and files are built on this class.

    `Pipeline` offers those as methods, and so is the one to use.
    """

    needs_spaces: ClassVar[bool] = False
    version = 0
    """Rises with each edit, change of spaces and assignment to a setting, at any depth."""
    origin: "Composite | None" = None
    """The pipeline that it follows, if it is a view."""

    _members: tuple[Connector, ...] = ()
    _plan: Plan | None = None
    _taps: Mapping[int, Call] = {}  # by the id of a member
    _outer_action_space: Any = None  # the policy's, if this is inside another pipeline
    _wants_numpy = False  # whether `keep_tensors` is off by choice
    _is_frozen_by_load = False  # which is no choice of the user's, so its state omits it

    def __init__(
        self, connectors: Iterable[Connector] = (), keep_tensors: bool | None = None
    ) -> None:
        if keep_tensors is not None:
            self.keep_tensors = keep_tensors
        self._hold(self._checked(connectors))
        self._check_tree()

    @property
    def members(self) -> tuple[Connector, ...]:
        """Its own connectors and pipelines, in order."""
        return self._members

    def walk(self) -> Iterator[Connector]:
        """Yield it and all that it holds, each pipeline before its members."""
        yield self
        for member in self._members:
            yield from member.walk() if isinstance(member, Composite) else (member,)

    def connectors(self, agent_id: Hashable = None) -> list[Connector]:
        """Return the connectors at every depth, or only those that one agent's rows pass."""
        found: list[Connector] = []
        for member in self._members_for(agent_id):
            found += member.connectors(agent_id) if isinstance(member, Composite) else [member]
        return found

    def labels(self) -> list[str]:
        """Return the names that its members have in a state, such as `"0:FrameStack"`."""
        return [f"{index}:{member.name}" for index, member in enumerate(self._members)]

    def labelled(self) -> Iterator[tuple[str, Connector]]:
        """Yield the connectors at every depth, by paths like `"0:Pipeline/1:FrameStack"`."""
        for label, member in zip(self.labels(), self._members, strict=True):
            if isinstance(member, Composite):
                yield from ((f"{label}/{path}", one) for path, one in member.labelled())
            else:
                yield label, member

    def running_stats(self) -> dict[str, tuple[Connector, RunningStats]]:
        """Return each `RunningStats` once, with its owner, by the keys of `get_statistics`."""
        found: dict[int, tuple[str, Connector, RunningStats]] = {}
        for path, owner in self.labelled():
            for name, stats in find_parts(owner, RunningStats).items():
                found.setdefault(id(stats), (f"{path}.{name}", owner, stats))
        return {key: (owner, stats) for key, owner, stats in found.values()}

    @property
    def per_agent(self) -> Self | None:
        """The `PerAgent` that it is or holds, at any depth, or `None`."""
        found: Any = (one.per_agent for one in self._members if isinstance(one, Composite))
        return next(filter(None, found), None)

    def policy_for(self, agent_id: Hashable) -> Hashable:
        """Return the agent's policy under this pipeline's `PerAgent`, or `None` without one."""
        return None if (per_agent := self.per_agent) is None else per_agent.policy_for(agent_id)

    @property
    def is_view(self) -> bool:
        """Whether `frozen()` made it."""
        return self.origin is not None

    @property
    def training(self) -> bool:
        """Whether any member may update its statistics. Setting it sets every member's."""
        return any(member.training for member in self.members) if self.members else self._training

    @training.setter
    def training(self, training: bool) -> None:
        if training:
            self._refuse_view("train")
        self._training, self._is_frozen_by_load = training, False
        for member in self.members:
            member.training = training

    @property
    def keep_tensors(self) -> bool:
        """Whether tensors come out as tensors. Setting it sets every member's."""
        return self._keep_tensors

    @keep_tensors.setter
    def keep_tensors(self, keep: bool) -> None:
        self._keep_tensors = check_flag("keep_tensors", keep, error=ConnectorError)
        self._wants_numpy = not keep
        for member in self.members:
            member.keep_tensors = keep
        self._changed()

    @property
    def lookback(self) -> int:
        """How many earlier steps one output depends on: what `replay` needs after a cut."""
        return sum(member.lookback for member in self.members)

    def on_postprocess_trajectory(self, event: PostprocessTrajectory) -> None:
        for member in self.members:
            member.on_postprocess_trajectory(event)

    def tap_before(self, connector: Connector, fn: Callable[[EnvStep], object] | None) -> None:
        """Show `fn` each step as it reaches this connector, at any depth. `None` ends that."""
        for member in self._members:
            if member is connector:
                others = {key: tap for key, tap in self._taps.items() if key != id(member)}
                self._taps = others if fn is None else {**others, id(member): fn}
                self._changed()
            elif isinstance(member, Composite):
                member.tap_before(connector, fn)

    def setup(self, observation_space: Spaces, action_space: Spaces) -> Self:
        """Take one slot's spaces, or plain dicts of them by agent, and check the whole chain.

        Afterwards `observation_space` and `action_space` are the policy's. Members whose spaces
        stay the same keep their state.

        Raises:
            ConnectorError: A member cannot take the spaces that reach it. Nothing changes.
        """
        observation_space, action_space = map(as_gymnasium, (observation_space, action_space))
        for space in (observation_space, action_space):
            parts = list(space.values()) if isinstance(space, dict) else [space]
            if not parts or not all(isinstance(part, Space) for part in parts):
                raise ConnectorError(f"{self.name}: expected a gymnasium space, found {space!r}")
        self._configure(observation_space, action_space)
        return self

    def setup_agent(
        self, agent_id: Hashable, observation_space: Space[Any], action_space: Space[Any]
    ) -> tuple[Space[Any], Space[Any]]:
        """Take one agent's spaces, whenever it joins, and return its policy's."""
        known = self._raw_spaces(agent_id)
        if known is None:
            obs, act = self.input_spaces or ({}, {})
            self._configure(obs | {agent_id: observation_space}, act | {agent_id: action_space})
        elif known != (observation_space, action_space):
            if self.per_agent is None and not self._has_use_for_spaces():
                return observation_space, action_space
            raise ConnectorError(
                f"{self.name}: expected agent {agent_id!r} to have the spaces {known}, found "
                f"{(observation_space, action_space)}; map it to a policy of its own with PerAgent"
            )
        return self.spaces_of(agent_id)[1]

    def spaces_of(self, agent_id: Hashable = None) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
        """Return an agent's observation and action spaces: the environment's, and the policy's.

        Raises:
            ConnectorError: They are not known yet.
        """
        raw = self._raw_spaces(agent_id)
        if raw is None:
            raise ConnectorError(
                f"{self.name} does not know its spaces yet: call "
                "pipeline.setup(observation_space, action_space)"
            )
        key = agent_id if self.per_agent is None else self.policy_for(agent_id)
        obs, act = (s.get(key, any_one(s)) if isinstance(s, dict) else s for s in _given(self))
        return raw, (obs, act)

    def learn_from(self, other: Self) -> None:
        """Take from an equal pipeline the spaces, and the agents, that this one has not met."""
        mine, theirs, inner = self.input_spaces, other.input_spaces, self.per_agent
        if inner is not None and inner is not self and other.per_agent is not None:
            inner.learn_from(other.per_agent)
        if theirs is not None and mine is None:
            self._configure(*theirs, other._outer_action_space)
        elif theirs is not None and mine is not None and isinstance(theirs[0], dict):
            for agent, obs in theirs[0].items():
                if self._raw_spaces(agent) is None:
                    self.setup_agent(agent, obs, other.spaces_of(agent)[0][1])

    def _members_for(self, agent_id: Hashable) -> tuple[Connector, ...]:
        return self._members

    def _refuse_view(self, doing: str) -> None:
        if self.is_view:
            raise ConnectorError(f"cannot {doing} a frozen view; use the pipeline that it follows")

    def _changed(self) -> None:
        for pipeline in (self, *above(self)):
            vars(pipeline).update(version=pipeline.version + 1, _plan=None)

    def _planned(self) -> Plan:
        self._plan = Plan(self, *self._calls(), self.connectors())
        return self._plan

    def _calls(self) -> tuple[Steps, list[Call]]:
        actions = [action_call(one) for one in self._members if one.hears("on_env_action")]
        return step_calls(self._members, self._taps), actions

    def _checked(self, connectors: Iterable[Any]) -> tuple[Connector, ...]:
        """Return the connectors, unless one cannot be a member of this pipeline."""
        if isinstance(connectors, Connector) or not isinstance(connectors, Iterable):
            raise TypeError(f"expected a list of connectors, found {connectors!r}")
        members = tuple(connectors)
        for member in members:
            if not isinstance(member, Connector):
                hint = f": pass {member.__name__}(...)" if isinstance(member, type) else ""
                raise TypeError(f"expected a Connector, found {member!r}{hint}")
            if isinstance(member, Composite):
                if any(one is self for one in member.walk()):
                    raise ConnectorError("a pipeline cannot be its own member")
            elif unheard := {f"on_{event_name(cls)}" for cls in hooks_of(member)} - set(HOOKS):
                raise TypeError(
                    f"{member.name}.{min(unheard)} would never be called: a connector's hooks are "
                    f"{', '.join(HOOKS)}"
                )
        return members

    def _check_tree(self) -> None:
        seen: set[int] = set()
        for one in self.walk():
            if id(one) in seen:
                raise ConnectorError(f"one {one.name} object is in the pipeline twice; make two")
            seen.add(id(one))
        if len(seen) > MAX_CONNECTORS:
            raise ConnectorError(
                f"{len(seen):,} connectors are past the limit of {MAX_CONNECTORS:,}"
            )
        if sum(isinstance(one, Composite) and one.per_agent is one for one in self.walk()) > 1:
            raise ConnectorError("a pipeline can hold one PerAgent; join their pipelines")

    def _hold(self, members: Iterable[Connector]) -> None:
        before, self._members = self._members, tuple(members)
        for member in before:
            holders(member).discard(self)
        for member in self._members:
            holders(member).add(self)
            if self.keep_tensors or not isinstance(member, Composite):  # a pipeline keeps its own
                member.keep_tensors = self.keep_tensors
        self._changed()

    def _replace(self, members: Iterable[Connector]) -> None:
        """Take other members, and give the pipelines around this one the spaces that follow."""
        around: list[Composite] = [self, *above(self)]
        before = self._members
        attached = [(one, _given(one)) for one in around if one.bound_bus and one.input_spaces]
        self._hold(members)
        try:
            with Wiring().all_or_nothing() as wiring:
                for one in around:
                    one._check_tree()  # noqa: SLF001
                for one in around:
                    one._wire_again(wiring)  # noqa: SLF001
                for one, expected in attached:
                    if _given(one) != expected and not one.is_view:
                        raise ConnectorError(
                            f"the policy on source {one.source!r} expects {expected}, and this "
                            f"edit would give {_given(one)}; edit the pipeline before attaching it"
                        )
        except BaseException:
            self._hold(before)
            raise

    def _has_use_for_spaces(self) -> bool:
        return any(one.needs_spaces for one in self.walk())

    def _raw_spaces(self, agent_id: Hashable) -> tuple[Any, Any] | None:
        """Return the environment's spaces for this agent's policy, if they are known."""
        if self.input_spaces is None:
            return None
        policy, found = self.policy_for(agent_id), []
        for space in self.input_spaces:
            if isinstance(space, dict):
                peers = (peer for peer in space if self.policy_for(peer) == policy)
                space = space.get(agent_id if agent_id in space else next(peers, None))
            found.append(space)
        return None if found[0] is None else (found[0], found[1])

    def _configure(self, obs: Any, act: Any, policy_act: Any = None) -> None:
        with Wiring().all_or_nothing() as wiring:
            self._wire_whole(wiring, obs, act, policy_act)

    def _wire_again(self, wiring: Wiring) -> None:
        if self.input_spaces and not any(outer.input_spaces for outer in holders(self)):
            self._wire_whole(wiring, *self.input_spaces, self._outer_action_space)

    def _wire_whole(self, wiring: Wiring, obs: Any, act: Any, policy_act: Any) -> None:
        with sized_together(obs):
            self._wire(wiring, obs, act, policy_act)
        for owner, stats in self.running_stats().values():
            if (width := owner.statistics_width(stats)) is not None:
                stats.check_width(width, owner.name)

    def _wire(self, wiring: Wiring, obs: Any, act: Any, policy_act: Any) -> None:
        wiring.remember(self)
        if self.per_agent is None and self._has_use_for_spaces():
            obs, act = one_space(obs, self.name), one_space(act, self.name)
        self.observation_space, self.action_space = self._wire_members(wiring, obs, act, policy_act)
        self.policy_action_space = either(policy_act, self.action_space)
        self.input_spaces, self._outer_action_space = (obs, act), policy_act
        self._changed()

    def _wire_members(self, wiring: Wiring, obs: Any, act: Any, policy_act: Any) -> tuple[Any, Any]:
        """Set the members up, and return the spaces that the policy then has.

        Observation spaces chain forwards and action spaces backwards, but `setup` takes both. So
        the connectors that hear actions are asked first, with a guess at their observations, and
        again if it was wrong. Every other `setup` runs once, unless an action space changes.
        """
        for _ in range(len(self._members) + 1):
            actions = self._actions_along(wiring, obs, act, policy_act)
            given, chosen, unsettled = obs, either(policy_act, actions[0]), []
            for member, taken, sent in zip(self._members, actions, actions[1:], strict=False):
                wire(member, wiring, given, sent, chosen)
                given = member.observation_space
                if member.action_space not in (taken, any_one(taken)):
                    unsettled.append(member)
            if not unsettled:
                return given, actions[0]
        raise ConnectorError(
            f"{unsettled[-1].name}: it declares another action space, but has no on_env_action, "
            "or declares a different one each time"
        )

    def _actions_along(self, wiring: Wiring, obs: Any, act: Any, policy_act: Any) -> list[Any]:
        """Return the action space that each member takes, and last the environment's."""
        actions = [act]
        for member in reversed(self._members):
            actions.append(taken_by(member, wiring, obs, actions[-1], policy_act))
        return actions[::-1]

    def _taken(self, wiring: Wiring, obs: Any, act: Any, policy_act: Any) -> Any:
        return self._actions_along(wiring, obs, act, policy_act)[0]

    def _state(self, slots: bool) -> State:
        spaces = self.input_spaces and (*self.input_spaces, self._outer_action_space)
        states = [state_of(member, slots) for member in self._members]
        return {
            "spaces": spaces and list(map(space_to_data, spaces)),
            "members": dict(zip(self.labels(), states, strict=True)),
        }

    def _load(self, state: Mapping[str, Any], slots: bool) -> None:
        if list(state["members"]) != self.labels():
            raise ConnectorError(
                f"{self.name}: expected the state of {self.labels()}, "
                f"found that of {list(state['members'])}"
            )
        if state["spaces"] is not None:
            obs, act, policy_act = map(space_from_data, state["spaces"])
            if self.input_spaces is None:
                self._configure(obs, act, policy_act)
            elif not isinstance(obs, dict) and _shapes(obs) != _shapes(self.input_spaces[0]):
                raise ConnectorError(
                    f"{self.name}: expected the state for observations of "
                    f"{brief(self.input_spaces[0])}, found that for {brief(obs)}"
                )
        for member, part in zip(self._members, state["members"].values(), strict=True):
            load_state(member, part, slots)
        self._changed()

    def __str__(self) -> str:
        lines = [self.name + ("" if self.training else " (frozen)")]
        for label, member in zip(self.labels(), self._members, strict=True):
            head, *rest = _outline(member)
            lines += [f"  {label.rpartition(':')[0]}: {head}", *(f"     {line}" for line in rest)]
        return "\n".join(lines)


def wire(member: Connector, wiring: Wiring, obs: Any, act: Any, policy_act: Any) -> None:
    """Give a member these spaces on the environment's side."""
    if isinstance(member, Composite):
        return member._wire(wiring, obs, act, policy_act)  # noqa: SLF001
    return wiring.set_up(member, obs, act, policy_act)


def taken_by(member: Connector, wiring: Wiring, obs: Any, act: Any, policy_act: Any) -> Any:
    """Return the action space that a member takes in order to give `act`."""
    if not isinstance(member, Composite):
        return wiring.taken_by(member, obs, act, policy_act)
    if member.input_spaces and wiring.has_met(member) and member.input_spaces[1] == act:
        return member.action_space
    return member._taken(wiring, obs, act, policy_act)  # noqa: SLF001


def state_of(connector: Connector, slots: bool) -> State:
    """Return what a member has learnt, and with `slots` what it remembers for each slot."""
    if isinstance(connector, Composite):
        return connector._state(slots)  # noqa: SLF001
    return {key: part for key, part in connector.state_dict().items() if slots or key != "slots"}


def load_state(connector: Connector, state: Mapping[str, Any], slots: bool) -> None:
    """Undo `state_of`. Without `slots`, what it remembers for each slot stays."""
    if isinstance(connector, Composite):
        return connector._load(state, slots)  # noqa: SLF001
    # One that was saved before it had its spaces has no history to give.
    if not slots or "slots" not in state:
        present = connector.state_dict()
        state = {key: part for key, part in state.items() if key != "slots"}
        if "slots" in present:
            state["slots"] = present["slots"]
    return connector.load_state_dict(state)


def _given(connector: Connector) -> tuple[Any, Any]:
    return connector.observation_space, connector.action_space


def _shapes(space: Any) -> Any:
    """Return what must agree for saved statistics to mean the same: all but the bounds."""
    layout = Layout(any_one(space), "Pipeline")
    return layout.paths, [leaf.shape for leaf in layout.leaves]


def _outline(connector: Connector) -> list[str]:
    if isinstance(connector, Composite):
        return str(connector).split("\n")
    lines = [repr(connector)]
    if connector.input_spaces is not None:
        obs, act = connector.input_spaces
        if connector.hears("on_env_step"):
            lines.append(f"obs     {brief(obs)} -> {brief(connector.observation_space)}")
        if connector.hears("on_env_action"):
            lines.append(f"action  {brief(connector.action_space)} -> {brief(act)}")
    return lines
