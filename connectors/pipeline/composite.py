"""A list of connectors that acts as one: their spaces, their state and their views."""

import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from rlbus.connectors import registry
from rlbus.connectors.base import Connector, one_space
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.members import Members, checked_members
from rlbus.connectors.pipeline.plan import Plan, undo_history
from rlbus.connectors.spaces import chain
from rlbus.connectors.spaces.derived import brief, space_from_data, space_to_data
from rlbus.connectors.spaces.layout import Layout
from rlbus.events import EnvAction, EnvStep, PostprocessTrajectory


class Composite(Members, Connector):
    """What `Pipeline` is as a member of another pipeline."""

    _needs_spaces: ClassVar[bool] = False
    _routes_agents: ClassVar[bool] = False

    def __init__(self, connectors: Iterable[Connector] = ()) -> None:
        self.members = self._checked(connectors)
        self._plan: Plan | None = None
        self._origin: Self | None = None  # what a view follows
        self._followed: tuple[Connector, ...] = ()  # the origin's members that a view was made from
        self._outer_action_space: Any = None  # the policy's, if this is inside another pipeline

    @property
    def training(self) -> bool:
        """Whether any member may update its statistics. Setting it sets every member's."""
        return any(member.training for member in self.members) if self.members else self._training

    @training.setter
    def training(self, training: bool) -> None:
        if training:
            self._refuse_view("train")
        self._training = training
        for member in self.members:
            member.training = training

    @property
    def is_view(self) -> bool:
        """Whether `frozen()` made it."""
        return self._origin is not None

    @property
    def transforms_actions(self) -> bool:
        """Whether any member hears actions."""
        return bool((self._plan or self._planned()).actions)

    @property
    def lookback(self) -> int:
        """How many earlier steps one output depends on: what `replay` needs after a cut."""
        return sum(member.lookback for member in self.members)

    def policy_for(self, agent_id: Hashable) -> Hashable:
        """Return the agent's policy under this pipeline's `PerAgent`, or `None` without one."""
        router = self._router()
        return None if router is None else router.policy_for(agent_id)

    def on_env_step(self, event: EnvStep) -> None:
        if event.runner is not None:  # relayed, so its own runner has transformed it
            return
        if self._origin is not None and _is_reset(event):
            self._follow(self._origin)
        (self._plan or self._planned()).run_step(event)

    def on_env_action(self, event: EnvAction) -> None:
        if event.runner is None:
            for call in (self._plan or self._planned()).actions:
                call(event)

    def on_postprocess_trajectory(self, event: PostprocessTrajectory) -> None:
        for member in self.members:
            member.on_postprocess_trajectory(event)

    def config(self) -> dict[str, Any]:
        """Return the members and their settings as plain JSON data."""
        return {"connectors": [registry.describe(member) for member in self.members]}

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def __repr__(self) -> str:
        return f"{self.name}({list(self.members)})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plan": None, "_bus": None}

    def _planned(self) -> Plan:
        self._plan = Plan(self.members)
        return self._plan

    def _checked(self, connectors: Iterable[Connector]) -> tuple[Connector, ...]:
        members = checked_members(connectors)
        nodes = [self, *(node for member in members for node in member._walk())]
        if sum(node is self for node in nodes) > 1:
            raise ConnectorError("a pipeline cannot be its own member")
        if sum(isinstance(node, Composite) and node._routes_agents for node in nodes) > 1:
            raise ConnectorError("a pipeline can hold one PerAgent; join their pipelines")
        return members

    def _refuse_view(self, doing: str) -> None:
        if self._origin is not None:
            raise ConnectorError(f"cannot {doing} a frozen view; use the pipeline that it follows")

    def _router(self) -> "Composite | None":
        routers = (n for n in self._walk() if isinstance(n, Composite) and n._routes_agents)
        return next(routers, None)

    def _walk(self) -> Iterator[Connector]:
        yield self
        for member in self.members:
            yield from member._walk()

    def _undo_members(self, event: EnvStep, pushed: bool) -> None:
        for member in self.members:
            undo_history(member, event, pushed)

    def _preview(self, obs: Any, act: Any, policy_act: Any) -> tuple[Any, Any]:
        return chain.resolve(self.members, obs, act, policy_act)[1:]

    def _configure(self, obs: Any, act: Any, policy_act: Any) -> None:
        if self._router() is None and any(node._needs_spaces for node in self._walk()):
            obs, act = one_space(obs, self.name), one_space(act, self.name)
        resolved = chain.resolve(self.members, obs, act, policy_act)
        self._outer_action_space = policy_act
        self.policy_action_space = resolved.action_space if policy_act is None else policy_act
        for member, inputs in zip(self.members, resolved.inputs, strict=True):
            member._configure(*inputs, self.policy_action_space)
        self.observation_space, self.action_space = resolved[1:]
        self._inputs, self._plan = (obs, act), None

    def _learn_spaces(self, other: "Composite") -> None:
        """Take from an equal pipeline the spaces that this one has not met yet."""
        if self._inputs is None and other._inputs is not None:
            self._configure(*other._inputs, other._outer_action_space)
        for mine, theirs in zip(self.members, other.members, strict=True):
            if isinstance(mine, Composite) and isinstance(theirs, Composite):
                mine._learn_spaces(theirs)

    def _view(self) -> Self:
        view = copy.copy(self)
        view.members = tuple(member._view() for member in self.members)
        view._origin = self._origin or self
        view._followed = self._followed if self.is_view else self.members
        return view

    def _follow(self, origin: Connector) -> None:
        assert isinstance(origin, Composite)
        if origin.members != self._followed:  # it has been edited
            self.members = tuple(member._view() for member in origin.members)
            self._followed, self._plan = origin.members, None
            self.training = False
            if self._inputs is not None:
                self._configure(*self._inputs, self._outer_action_space)
        for mine, theirs in zip(self.members, origin.members, strict=True):
            if not isinstance(mine, Composite):  # those follow for themselves
                mine._follow(theirs)

    def _state(self, slots: bool) -> dict[str, Any]:
        spaces = None
        if self._inputs is not None:
            spaces = [space_to_data(space) for space in (*self._inputs, self._outer_action_space)]
        states = [member._state(slots) for member in self.members]
        return {"spaces": spaces, "members": dict(zip(self._labels(), states, strict=True))}

    def _load(self, state: Mapping[str, Any], slots: bool) -> None:
        if list(state["members"]) != self._labels():
            raise ConnectorError(
                f"{self.name}: expected the state of {self._labels()}, "
                f"found that of {list(state['members'])}"
            )
        if state["spaces"] is not None:
            obs, act, policy_act = map(space_from_data, state["spaces"])
            if self._inputs is None:
                self._configure(obs, act, policy_act)
            elif not isinstance(obs, dict) and _shapes(obs) != _shapes(self._inputs[0]):
                raise ConnectorError(
                    f"{self.name}: expected the state for observations of "
                    f"{brief(self._inputs[0])}, found that for {brief(obs)}"
                )
        for member, part in zip(self.members, state["members"].values(), strict=True):
            # A member that was saved before it had its spaces has no history to give.
            member._load(part, slots and (isinstance(member, Composite) or "slots" in part))
        self._plan = None

    def _lines(self) -> list[str]:
        lines = [self.name + ("" if self.training else " (frozen)")]
        for label, member in zip(self._labels(), self.members, strict=True):
            head, *rest = member._lines() if isinstance(member, Composite) else _describe(member)
            lines += [f"  {label.rpartition(':')[0]}: {head}", *(f"     {line}" for line in rest)]
        return lines


def _is_reset(event: EnvStep) -> bool:
    """Tell whether every slot, or a group of agents, begins an episode."""
    return (event.slots is None or event.agent_ids is not None) and 0 not in event.first.tobytes()


def _describe(member: Connector) -> list[str]:
    lines = [repr(member)]
    if member._inputs is not None and member._hears("on_env_step"):
        lines.append(f"obs     {brief(member._inputs[0])} -> {brief(member.observation_space)}")
    if member._inputs is not None and member._hears("on_env_action"):
        lines.append(f"action  {brief(member.action_space)} -> {brief(member._inputs[1])}")
    return lines


def _shapes(space: Any) -> Any:
    """Return what must agree for saved statistics to mean the same: all but the bounds."""
    if isinstance(space, dict):
        space = next(iter(space.values()))
    layout = Layout(space, "Pipeline")
    return layout.paths, [leaf.shape for leaf in layout.leaves]
