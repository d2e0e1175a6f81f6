"""The pipeline: connectors in a row, as a handler, as a function and as a file."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Self, SupportsIndex, TypeVar, overload
from weakref import WeakValueDictionary

from gymnasium import Space

from rlbus.connectors import pickling, registry
from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline import pickles, saving, twins, wiring
from rlbus.connectors.pipeline.node import (
    Branch,
    Node,
    check_tree,
    checked_members,
    connectors_in,
    hold,
    labelled,
    lineage,
    node_of,
    outline,
    router_of,
    statistics_of,
    walk,
)
from rlbus.connectors.pipeline.plan import Plan
from rlbus.connectors.pipeline.serving import ServedEpisodes
from rlbus.connectors.pipeline.states import binding_settings, check_settings, load_state, state_of
from rlbus.connectors.pipeline.windows import Replayed, Windows, replay_windows
from rlbus.connectors.state import pooling
from rlbus.connectors.state.history import History
from rlbus.connectors.state.parts import find_parts
from rlbus.events import (
    Bus,
    EnvAction,
    EnvironmentCreated,
    EnvStep,
    PostprocessTrajectory,
    Priority,
)
from rlbus.events.bus.hooks import local_only
from rlbus.utils.checks import check_flag
from rlbus.utils.types import Array, Spaces, StrPath, Tree

C = TypeVar("C", bound=Connector)
E = TypeVar("E", EnvStep, EnvAction, PostprocessTrajectory, EnvironmentCreated)
Key = int | str | type[Connector]

_ATTACHED: "WeakValueDictionary[int, Pipeline]" = WeakValueDictionary()


@registry.stock
class Pipeline(Branch):
    """Runs its members in list order, on steps, actions and trajectories alike.

    >>> from gymnasium.spaces import Box, Discrete
    >>> from rlbus.connectors import FrameStack
    >>> pipeline = Pipeline([FrameStack(3)]).setup(Box(0, 9, (1,)), Discrete(2))
    >>> pipeline.start([1.0]), pipeline.observe([2.0])
    (array([0., 0., 1.], dtype=float32), array([0., 1., 2.], dtype=float32))

    Args:
        connectors: Its members. A pipeline may be one.
        keep_tensors: Whether observations, actions and trajectory columns come out in the library,
            and on the device, that they came in. Otherwise tensors become NumPy arrays.

    Raises:
        TypeError: A member is no connector, or has a hook that would never be called.
        ConnectorError: One object is in it twice.
    """

    priority = Priority.CONNECT
    needs_spaces: ClassVar[bool] = False

    def __init__(self, connectors: Iterable[Connector] = (), keep_tensors: bool = False) -> None:
        self._node = Node()
        self._keep_tensors = check_flag("keep_tensors", keep_tensors, error=ConnectorError)
        hold(self, checked_members(self, connectors))
        check_tree(self)

    @property
    def members(self) -> tuple[Connector, ...]:
        """Its own connectors and pipelines, in order."""
        return self._node.members

    def connectors(self) -> list[Connector]:
        """Return the connectors at every depth, without the pipelines that hold them."""
        return connectors_in(self)

    @property
    def training(self) -> bool:
        """Whether any member may update its statistics. Setting it sets every member's."""
        return any(member.training for member in self.members) if self.members else self._training

    @training.setter
    def training(self, training: bool) -> None:
        if training:
            self._refuse_view("train")
        self._training, self._node.is_frozen_by_load = training, False
        for member in self.members:
            member.training = training

    @property
    def keep_tensors(self) -> bool:
        """Whether tensors come out as tensors. Setting it sets every member's."""
        return self._keep_tensors

    @keep_tensors.setter
    def keep_tensors(self, keep: bool) -> None:
        self._keep_tensors = check_flag("keep_tensors", keep, error=ConnectorError)
        for member in self.members:
            member.keep_tensors = keep
        self._node.plan = self._node.replayer = None
        if self._node.served is not None:
            self._node.served.view.keep_tensors = keep

    @property
    def is_view(self) -> bool:
        """Whether `frozen()` made it."""
        return self._node.origin is not None

    @property
    def transforms_actions(self) -> bool:
        """Whether any member, or a subclass itself, hears actions."""
        is_overridden = type(self).on_env_action is not Pipeline.on_env_action
        return is_overridden or bool((self._node.plan or self._planned()).actions)

    @property
    def lookback(self) -> int:
        """How many earlier steps one output depends on: what `replay` needs after a cut."""
        return sum(member.lookback for member in self.members)

    def hears(self, hook: str) -> bool:
        return hook != "on_env_action" or self.transforms_actions

    def policy_for(self, agent_id: Hashable) -> Hashable:
        """Return the agent's policy under this pipeline's `PerAgent`, or `None` without one."""
        router = router_of(self)
        return None if router is None else router.policy_for(agent_id)

    def setup(self, observation_space: Spaces, action_space: Spaces) -> Self:
        """Take one slot's spaces, or plain dicts of them by agent, and check the whole chain.

        Afterwards `observation_space` and `action_space` are the policy's. Members whose spaces
        stay the same keep their state.

        Raises:
            ConnectorError: A member cannot take the spaces that reach it. Nothing changes.
        """
        for space in (observation_space, action_space):
            parts = list(space.values()) if isinstance(space, dict) else [space]
            if not parts or not all(isinstance(part, Space) for part in parts):
                raise ConnectorError(f"{self.name}: expected a gymnasium space, found {space!r}")
        before = self.input_spaces
        wiring.configure(self, observation_space, action_space)
        if before != self.input_spaces:
            self._node.served = None
        return self

    def setup_agent(
        self, agent_id: Hashable, observation_space: Space[Any], action_space: Space[Any]
    ) -> tuple[Space[Any], Space[Any]]:
        """Take one agent's spaces, whenever it joins, and return its policy's."""
        known = wiring.raw_spaces(self, agent_id)
        if known is None:
            obs, act = self.input_spaces or ({}, {})
            wiring.configure(
                self, obs | {agent_id: observation_space}, act | {agent_id: action_space}
            )
        elif known != (observation_space, action_space):
            if router_of(self) is None and not any(one.needs_spaces for one in walk(self)):
                return observation_space, action_space
            raise ConnectorError(
                f"{self.name}: expected agent {agent_id!r} to have the spaces {known}, found "
                f"{(observation_space, action_space)}; map it to a policy of its own with PerAgent"
            )
        return wiring.policy_spaces(self, agent_id)

    def __call__(self, event: E) -> E:
        """Transform an event with no bus, and return it."""
        if isinstance(event, EnvStep):
            self.on_env_step(event)
        elif isinstance(event, EnvAction):
            self.on_env_action(event)
        elif isinstance(event, PostprocessTrajectory):
            self.on_postprocess_trajectory(event)
        elif isinstance(event, EnvironmentCreated):
            self.on_environment_created(event)
        else:
            raise TypeError(
                "expected an EnvStep, EnvAction or PostprocessTrajectory, found "
                f"{type(event).__name__}; bare values go to start, observe and act"
            )
        return event

    @local_only
    def on_env_step(self, event: EnvStep) -> None:
        node = self._node
        if node.origin is not None and _is_reset(event):
            twins.follow(self)
        (node.plan or self._planned()).run_step(event)

    @local_only
    def on_env_action(self, event: EnvAction) -> None:
        for call in (self._node.plan or self._planned()).actions:
            call(event)

    def on_postprocess_trajectory(self, event: PostprocessTrajectory) -> None:
        for member in self.members:
            member.on_postprocess_trajectory(event)

    def on_environment_created(self, event: EnvironmentCreated) -> None:
        """Set itself up for the event's spaces, and tell the event the policy's."""
        if event.observation_space is None:
            return
        self.setup(event.policy_observation_space, event.action_space)
        event.policy_observation_space = self.observation_space
        if self.input_spaces is not None and self.action_space != self.input_spaces[1]:
            if event.policy_action_space is not event.action_space:
                raise ConnectorError(
                    f"two pipelines change the action space of source {event.source!r}; "
                    "join them, as in Pipeline([first, second])"
                )
            event.policy_action_space = self.action_space

    def frozen(self) -> Self:
        """Return a view, with its own history, that follows the statistics without updating."""
        return twins.frozen_view(self)

    def copy(self) -> Self:
        """Return an independent twin for a worker: these statistics, and no per-slot history."""
        twin = twins.twin_of(self, is_view=False)
        twin.collect_new_statistics()
        return twin

    @property
    def is_updating(self) -> bool:
        """Whether some member has statistics that are not frozen."""
        return any(owner.training for owner, _ in statistics_of(self).values())

    def start(self, obs: Tree, *, agent_id: Hashable = None) -> Tree:
        """Begin a served episode with one bare observation, and return what the policy gets."""
        with self._serving() as served:
            return served.step(obs, 0.0, True, agent_id)

    def observe(self, obs: Tree, reward: float = 0.0, *, agent_id: Hashable = None) -> Tree:
        """Take the served episode's next observation, and return what the policy gets."""
        with self._serving() as served:
            return served.step(obs, reward, False, agent_id)

    def act(
        self, action: Tree, extras: Mapping[str, Tree] | None = None, *, agent_id: Hashable = None
    ) -> Tree:
        """Take the policy's bare action, and return what the environment gets."""
        with self._serving() as served:
            return served.act(action, extras, agent_id)

    def replay(
        self,
        observations: Tree,
        actions: Tree = None,
        rewards: Array = None,
        lookback: int = 0,
        *,
        extras: Tree = None,
        agent_id: Hashable = None,
    ) -> Tree:
        """Return one episode's raw observations as the policy would see them now, a row each.

        `actions[t]` (the policy's), `rewards[t]` (raw) and `extras[t]` lead from observation `t`
        to the next. The first `lookback` observations are history only: after a cut, give
        `pipeline.lookback` of them, or all since the episode's start. Nothing is updated.
        """
        served = ServedEpisodes(self.frozen())
        return served.replay(observations, actions, rewards, extras, lookback, agent_id)

    def replay_batch(
        self,
        observations: Tree,
        actions: Tree = None,
        rewards: Array = None,
        *,
        first: Array = None,
        lookback: int = 0,
        extras: Tree = None,
        agent_id: Hashable = None,
    ) -> Replayed:
        """Do `replay` for many windows out of a buffer at once. Nothing is updated.

        Args:
            observations: `(B, T, ...)` raw observations. A window's first counts as a start.
            actions: `(B, T - 1, ...)`, the policy's. Needed if a connector shows them.
            rewards: `(B, T - 1)`, raw.
            first: `(B, T)`, set where an episode starts inside a window.
            lookback: How many observations of each window are history only.
            extras: `(B, T - 1, ...)`, the policy's other outputs, for a `StateBuffer`.
            agent_id: Whose windows they are, under `PerAgent`.

        Returns:
            `.obs` of `(B, T - lookback, ...)`, and `.rewards` of `(B, T - 1 - lookback)` or `None`.

        Raises:
            ConnectorError: The shapes do not fit, or a connector needs what was not given.
        """
        windows = Windows(observations, actions, rewards, extras, first)
        return replay_windows(self, windows, lookback, agent_id)

    def save(self, path: StrPath) -> None:
        """Write the members, settings, spaces and statistics to one file, whole or not at all.

        Raises:
            ConnectorError: A member is not registered, or its settings or state cannot be stored.
        """
        saving.save(self, path)

    @classmethod
    def load(
        cls,
        path: StrPath,
        training: bool | str = False,
        *,
        source: str = "train",
        keep_tensors: bool | None = None,
    ) -> "Pipeline":
        """Read a saved pipeline, or a checkpoint's. It needs no environment and no bus.

        Args:
            path: A file that `save` wrote, or the folder of one checkpoint.
            training: Whether it goes on updating its statistics. Text here is taken as `source`.
            source: Whose pipeline to take from a checkpoint.
            keep_tensors: As for the constructor. By default, as it was saved.

        Raises:
            ConnectorError: The file is damaged, or names a connector that is not registered.
        """
        if isinstance(training, str):
            return cls.load(path, source=training, keep_tensors=keep_tensors)
        pipeline = saving.load(saving.file_at(path, source), cls)
        pipeline.training = training
        node_of(pipeline).is_frozen_by_load = not training
        if keep_tensors is not None:
            pipeline.keep_tensors = keep_tensors
        return pipeline

    def config(self) -> dict[str, Any]:
        """Return the members and their settings as plain JSON data."""
        config = {"connectors": [registry.describe(member) for member in self.members]}
        return {**config, "keep_tensors": True} if self.keep_tensors else config

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Pipeline":
        """Build a pipeline from what `config()` gave."""
        if isinstance(config, Mapping) and "pipelines" in config:
            built = registry.get_connector("PerAgent", **config)
            assert isinstance(built, Pipeline)
            return built
        if not isinstance(config, Mapping) or set(config) - {"keep_tensors"} != {"connectors"}:
            raise ConnectorError(f"expected {{'connectors': [...]}}, found {config!r:.200}")
        entries = config["connectors"]
        pipeline = cls([e if isinstance(e, Connector) else registry.build(e) for e in entries])
        if config.get("keep_tensors"):
            pipeline.keep_tensors = config["keep_tensors"]
        return pipeline

    def state_dict(self) -> dict[str, Any]:
        """Return the spaces, statistics and per-slot history, for exact resumption."""
        state, served = state_of(self, slots=True), self._node.served
        if served is not None:
            state["serving"] = {"agents": list(served.slots), **state_of(served.view, slots=True)}
        if settings := binding_settings(self):
            state["settings"] = settings
        frozen = [path for path, connector in labelled(self) if not connector.training]
        if frozen and not (self.is_view or self._node.is_frozen_by_load):
            state["frozen"] = frozen
        return state

    def load_state_dict(self, state: Mapping[str, Any], *, slots: bool = True) -> None:
        """Undo `state_dict`. What was frozen then is frozen again, and nothing is thawed.

        With `slots=False` the present history stays.

        Raises:
            ConnectorError: It is the state of other members, spaces or settings. Nothing changes.
        """
        self._refuse_view("load a state into")
        try:
            _restore(self.copy(), state, slots)
        except (KeyError, TypeError, AttributeError) as error:
            raise ConnectorError(f"{self.name}: not a pipeline's state ({error!r})") from error
        _restore(self, state, slots)

    def get_statistics(self) -> dict[str, dict[str, Any]]:
        """Return each member's `count`, `mean` and `squares` (the summed squared deviations)."""
        return {key: stats.moments.to_data() for key, (_, stats) in statistics_of(self).items()}

    def set_statistics(self, statistics: pooling.Data) -> None:
        """Take on another's `get_statistics()`, keeping the samples not collected yet."""
        self._refuse_view("set the statistics of")
        for stats, (pooled,) in pooling.parse(self, [statistics]):
            stats.adopt(pooled)

    def collect_new_statistics(self) -> dict[str, dict[str, Any]]:
        """Return, once, what this worker has seen since the last call."""
        self._refuse_view("collect from")
        return {key: stats.take_new().to_data() for key, (_, stats) in statistics_of(self).items()}

    def merge_statistics(self, collected: Iterable[pooling.Data]) -> None:
        """Add what workers have collected. If any of it does not fit, nothing changes."""
        self._refuse_view("merge into")
        for stats, parts in pooling.parse(self, collected):
            pooling.merge(stats, parts)

    def attach(self, bus: Bus) -> None:
        """Unlike a lone connector, a pipeline may join a bus."""

    @property
    def outlives_subscription(self) -> bool:
        return not self.is_view

    def bind(self, bus: Bus, source: str) -> None:
        # Only members without per-slot state, such as a filter, can serve two streams at once.
        mine = {id(one) for one in walk(self) if isinstance(one, Branch) or _looks_back(one)}
        for other in list(_ATTACHED.values()):
            for node in walk(other):
                if id(node) in mine:
                    raise ConnectorError(
                        f"this {node.name} is attached to source {other.source!r} already, and two "
                        "streams would mix their frames; attach pipeline.frozen() to evaluate or "
                        "pipeline.copy() for another worker, or close the other wrapper or bus"
                    )
        super().bind(bus, source)
        _ATTACHED[id(self)] = self

    def unbind(self) -> None:
        super().unbind()
        _ATTACHED.pop(id(self), None)

    def __len__(self) -> int:
        return len(self.members)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Connector]:
        return iter(self.members)

    @overload
    def __getitem__(self, key: type[C]) -> C: ...
    @overload
    def __getitem__(self, key: int | str) -> Any: ...
    def __getitem__(self, key: Key) -> Any:
        """Return one member, by position, name or class."""
        return self.members[self._index(key)]

    def append(self, connector: Connector) -> None:
        """Add a member at the end. Every edit reaches the spaces of the pipelines around this one.

        Raises:
            ConnectorError: The spaces would not fit, or would change under an attached policy.
        """
        self._edit([*self.members, connector])

    def prepend(self, connector: Connector) -> None:
        """Add a member at the start. It raises as `append` does."""
        self._edit([connector, *self.members])

    def insert_before(self, key: Key, connector: Connector) -> None:
        """Add a member before the one with this position, name or class."""
        index = self._index(key)
        self._edit([*self.members[:index], connector, *self.members[index:]])

    def insert_after(self, key: Key, connector: Connector) -> None:
        """Add a member after the one with this position, name or class."""
        index = self._index(key) + 1
        self._edit([*self.members[:index], connector, *self.members[index:]])

    def remove(self, key: Key) -> Connector:
        """Take a member out, and return it."""
        index = self._index(key)
        removed = self.members[index]
        self._edit([*self.members[:index], *self.members[index + 1 :]])
        return removed

    def __str__(self) -> str:
        return "\n".join(outline(self))

    def __repr__(self) -> str:
        return f"{self.name}({list(self.members)}{', keep_tensors=True' * self.keep_tensors})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return pickling.reduced(self, self.__getstate__())

    def __getstate__(self) -> dict[str, Any]:
        return pickles.to_data(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._node = Node()
        pickles.fill(self, state)

    def _index(self, key: Any) -> int:
        places = range(len(self.members))
        if isinstance(key, int):
            found = [key % len(places)] if -len(places) <= key < len(places) else []
        elif isinstance(key, type):
            found = [i for i in places if isinstance(self.members[i], key)]
        else:
            found = [
                i
                for i, member in enumerate(self.members)
                if key is member or key in (member.name, type(member).__name__)
            ]
        if len(found) == 1:
            return found[0]
        wanted = key.__name__ if isinstance(key, type) else repr(key)
        if found:
            raise ConnectorError(f"{wanted} matches the members at {found}; give a position")
        raise ConnectorError(f"no member {wanted} among {[m.name for m in self.members]}")

    def _edit(self, members: list[Connector]) -> None:
        self._refuse_view("edit")
        if self._node.router is not None:
            raise ConnectorError(
                "PerAgent: edit one policy's pipeline, as in per_agent[policy].append"
            )
        was_training = self.training
        wiring.edit(self, checked_members(self, members))
        for node in map(node_of, lineage(self)):
            node.edits, node.served = node.edits + 1, None
        if not was_training:
            self.training = False

    def _planned(self) -> Plan:
        self._node.plan = Plan(self)
        return self._node.plan

    def _refuse_view(self, doing: str) -> None:
        if self.is_view:
            raise ConnectorError(f"cannot {doing} a frozen view; use the pipeline that it follows")

    @contextmanager
    def _serving(self) -> Iterator[ServedEpisodes]:
        """Lend the members' state to the view that has the served history, and take it back."""
        served = _served(self)
        pairs = list(zip(self.connectors(), connectors_in(served.view), strict=False))
        for connector, twin in pairs:
            twin.training = connector.training
            if not self.is_view:
                twins.pass_on(connector, twin)
        yield served
        for connector, twin in pairs:
            if connector.training:
                twins.pass_on(twin, connector)


def _served(pipeline: Pipeline) -> ServedEpisodes:
    node = node_of(pipeline)
    node.served = node.served or ServedEpisodes(twins.twin_of(pipeline, is_view=True))
    return node.served


def _restore(pipeline: Pipeline, state: Mapping[str, Any], slots: bool) -> None:
    if slots:
        node_of(pipeline).served = None
    load_state(pipeline, state, slots)
    check_settings(pipeline, state.get("settings", {}))
    for path, connector in labelled(pipeline):
        if path in state.get("frozen", ()):
            connector.training = False
    if slots and "serving" in state:
        served = _served(pipeline)
        load_state(served.view, state["serving"], slots=True)
        served.slots = {agent: slot for slot, agent in enumerate(state["serving"]["agents"])}


def _looks_back(connector: Connector) -> bool:
    return bool(find_parts(connector, History)) or connector.lookback > 0


def _is_reset(event: EnvStep) -> bool:
    """Tell whether every slot, or a group of agents, begins an episode."""
    return (event.slots is None or event.agent_ids is not None) and bool(event.first.all())
