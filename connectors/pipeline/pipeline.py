"""The pipeline: connectors in a row, as a handler, a function, a server and a file."""

import copy
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

from gymnasium import Space

from rlbus.connectors import registry
from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline import saving
from rlbus.connectors.pipeline.composite import Composite
from rlbus.connectors.pipeline.serving import Server
from rlbus.connectors.state import pooling
from rlbus.connectors.state.history import History
from rlbus.connectors.state.statistics import RunningStats
from rlbus.events import (
    Bus,
    EnvAction,
    EnvironmentCreated,
    EnvStep,
    PostprocessTrajectory,
    Priority,
    StreamHandler,
)
from rlbus.utils.files import StrPath

E = TypeVar("E", EnvStep, EnvAction, PostprocessTrajectory, EnvironmentCreated)

_ATTACHED: "WeakValueDictionary[int, Pipeline]" = WeakValueDictionary()


@registry.stock
class Pipeline(Composite, StreamHandler):
    """Runs its members in list order, on steps, actions and trajectories alike.

    >>> from gymnasium.spaces import Box, Discrete
    >>> from rlbus.connectors import FrameStack
    >>> pipeline = Pipeline([FrameStack(3)]).setup(Box(0, 9, (1,)), Discrete(2))
    >>> pipeline.start([1.0]), pipeline.observe([2.0])
    (array([0., 0., 1.], dtype=float32), array([0., 1., 2.], dtype=float32))
    """

    priority = Priority.CONNECT
    _server: Server | None = None

    def setup(self, observation_space: Any, action_space: Any) -> Self:
        """Take one slot's spaces, or plain dicts of them by agent, and check the whole chain.

        Afterwards `observation_space` and `action_space` are the policy's. Members whose spaces
        stay the same keep their state.
        """
        for space in (observation_space, action_space):
            parts = list(space.values()) if isinstance(space, dict) else [space]
            if not parts or not all(isinstance(part, Space) for part in parts):
                raise ConnectorError(f"{self.name}: expected a gymnasium space, found {space!r}")
        before = self._inputs
        self._configure(observation_space, action_space, None)
        if before != self._inputs:
            self._server = None
        return self

    def setup_agent(
        self, agent_id: Hashable, observation_space: Space[Any], action_space: Space[Any]
    ) -> tuple[Space[Any], Space[Any]]:
        """Take one agent's spaces, whenever it joins, and return its policy's."""
        known = self._raw_spaces(agent_id)
        if known is None:
            obs, act = self._inputs or ({}, {})
            self._configure(
                {**obs, agent_id: observation_space}, {**act, agent_id: action_space}, None
            )
        elif known != (observation_space, action_space):
            if self._router() is None and not any(node._needs_spaces for node in self._walk()):
                return observation_space, action_space
            raise ConnectorError(
                f"{self.name}: expected agent {agent_id!r} to have the spaces {known}, found "
                f"{(observation_space, action_space)}; map it to a policy of its own with PerAgent"
            )
        return self._own(self.observation_space, agent_id), self._own(self.action_space, agent_id)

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

    def on_environment_created(self, event: EnvironmentCreated) -> None:
        if event.observation_space is None:
            return
        self.setup(event.policy_observation_space, event.action_space)
        event.policy_observation_space = self.observation_space
        if self._inputs is not None and self.action_space != self._inputs[1]:
            if event.policy_action_space is not event.action_space:
                raise ConnectorError(
                    f"two pipelines change the action space of source {event.source!r}; "
                    "join them, as in Pipeline([first, second])"
                )
            event.policy_action_space = self.action_space

    def frozen(self) -> Self:
        """Return a view, with its own history, that follows the statistics without updating."""
        view = self._view()
        view.training = False
        return view

    def copy(self) -> Self:
        """Return an independent twin for a worker: these statistics, and no per-slot history."""
        twin = self._view()
        for node in twin._walk():
            if isinstance(node, Composite):
                node._origin, node._followed = None, ()
        twin = copy.deepcopy(twin)
        twin.collect_new_statistics()
        return twin

    @property
    def is_updating(self) -> bool:
        """Whether some member has statistics that are not frozen."""
        return any(node.training and node._parts(RunningStats) for node in self._walk())

    def start(self, obs: Any, *, agent_id: Hashable = None) -> Any:
        """Begin a served episode with one bare observation, and return what the policy gets."""
        return self._serve_step(obs, 0.0, True, agent_id)

    def observe(self, obs: Any, reward: float = 0.0, *, agent_id: Hashable = None) -> Any:
        """Take the served episode's next observation, and return what the policy gets."""
        return self._serve_step(obs, reward, False, agent_id)

    def act(
        self, action: Any, extras: Mapping[str, Any] | None = None, *, agent_id: Hashable = None
    ) -> Any:
        """Take the policy's bare action, and return what the environment gets."""
        return self._serving().act(action, extras, agent_id)

    def replay(
        self,
        observations: Any,
        actions: Any = None,
        rewards: Any = None,
        lookback: int = 0,
        *,
        extras: Any = None,
        agent_id: Hashable = None,
    ) -> Any:
        """Return one episode's raw observations as the policy would see them now, a row each.

        `actions[t]` (the policy's), `rewards[t]` (raw) and `extras[t]` lead from observation `t`
        to the next. The first `lookback` observations are history only: after a cut, give
        `pipeline.lookback` of them, or all since the episode's start. Nothing is updated.
        """
        server = Server(self.frozen())
        return server.replay(observations, actions, rewards, extras, lookback, agent_id)

    def save(self, path: StrPath) -> None:
        """Write the members, settings, spaces and statistics to one file, whole or not at all."""
        saving.save(self, path)

    @classmethod
    def load(cls, path: StrPath, training: bool = False) -> "Pipeline":
        """Read a saved pipeline. It needs no environment, and is frozen unless `training`."""
        pipeline = saving.load(path, cls)
        pipeline.training = training
        return pipeline

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Pipeline":
        """Build a pipeline from what `config()` gave."""
        if isinstance(config, Mapping) and "pipelines" in config:
            built = registry.get_connector("PerAgent", **config)
            assert isinstance(built, Pipeline)
            return built
        if not isinstance(config, Mapping) or list(config) != ["connectors"]:
            raise ConnectorError(f"expected {{'connectors': [...]}}, found {config!r:.200}")
        entries = config["connectors"]
        return cls([e if isinstance(e, Connector) else registry.build(e) for e in entries])

    def state_dict(self) -> dict[str, Any]:
        """Return the spaces, statistics and per-slot history, for exact resumption."""
        state = self._state(slots=True)
        if self._server is not None:
            agents = list(self._server.slots)
            state["serving"] = {"agents": agents, **self._server.view._state(slots=True)}
        return state

    def load_state_dict(self, state: Mapping[str, Any], *, slots: bool = True) -> None:
        """Undo `state_dict`, or change nothing. With `slots=False` the present history stays."""
        self._refuse_view("load a state into")
        try:
            self.copy()._restore(state, slots)
        except (KeyError, TypeError, AttributeError) as error:
            raise ConnectorError(f"{self.name}: not a pipeline's state ({error!r})") from error
        self._restore(state, slots)

    def get_statistics(self) -> dict[str, dict[str, Any]]:
        """Return each member's `count`, `mean` and `squares` (the summed squared deviations)."""
        return {key: stats.moments.to_data() for key, (_, stats) in pooling.find(self).items()}

    def set_statistics(self, statistics: pooling.Data) -> None:
        """Take on another's `get_statistics()`, keeping the samples not collected yet."""
        self._refuse_view("set the statistics of")
        for stats, (pooled,) in pooling.parse(self, [statistics]):
            stats._adopt(pooled)

    def collect_new_statistics(self) -> dict[str, dict[str, Any]]:
        """Return, once, what this worker has seen since the last call."""
        self._refuse_view("collect from")
        return {key: stats._take_new().to_data() for key, (_, stats) in pooling.find(self).items()}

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

    def _bind(self, bus: Bus, source: str) -> None:
        # Only members without per-slot state, such as a filter, can serve two streams at once.
        mine = {id(n): n for n in self._walk() if isinstance(n, Composite) or _looks_back(n)}
        for other in list(_ATTACHED.values()):
            for node in other._walk():
                if id(node) in mine:
                    raise ConnectorError(
                        f"this {node.name} is attached to source {other.source!r} already, and two "
                        "streams would mix their frames; attach pipeline.frozen() to evaluate or "
                        "pipeline.copy() for another worker, or close the other wrapper or bus"
                    )
        super()._bind(bus, source)
        _ATTACHED[id(self)] = self

    def _unbind(self) -> None:
        super()._unbind()
        _ATTACHED.pop(id(self), None)

    def _edit(self, members: list[Connector]) -> None:
        self._refuse_view("edit")
        checked = self._checked(members)
        if self._inputs is not None:
            trial = copy.copy(self)
            trial.members = checked
            spaces = trial._preview(*self._inputs, self._outer_action_space)
            if self._bus is not None and spaces != (self.observation_space, self.action_space):
                raise ConnectorError(
                    f"the policy on source {self.source!r} expects "
                    f"{(self.observation_space, self.action_space)}, and this edit would give "
                    f"{spaces}; edit the pipeline before attaching it"
                )
        was_training = self.training
        self.members, self._plan, self._server = checked, None, None
        if not was_training:
            self.training = False
        if self._inputs is not None:
            self._configure(*self._inputs, self._outer_action_space)

    def _view(self) -> Self:
        view = super()._view()
        view._server = None
        return view

    def _restore(self, state: Mapping[str, Any], slots: bool) -> None:
        if slots:
            self._server = None
        self._load(state, slots)
        if slots and "serving" in state:
            server = self._serving()
            server.view._load(state["serving"], slots=True)
            server.slots = {agent: slot for slot, agent in enumerate(state["serving"]["agents"])}

    def _serving(self) -> Server:
        if self._server is None:
            self._server = Server(self._view())
        for twin, node in zip(self._server.view._walk(), self._walk(), strict=False):
            twin._training = node._training
        return self._server

    def _serve_step(self, obs: Any, reward: float, first: bool, agent_id: Hashable) -> Any:
        server = self._serving()
        result = server.step(obs, reward, first, agent_id)
        if self._bus is None and self._origin is None:
            for node, twin in zip(self._walk(), server.view._walk(), strict=False):
                if node.training and not isinstance(node, Composite):
                    node._follow(twin)  # what a user's connector has learnt from being served
        return result

    def _served_spaces(self, agent_id: Hashable) -> tuple[Space[Any], Space[Any]]:
        if self._inputs is None and self._origin is not None:
            self._learn_spaces(self._origin)
        raw = self._raw_spaces(agent_id)
        if raw is None:
            raise ConnectorError(
                f"{self.name} does not know its spaces yet: call "
                "pipeline.setup(observation_space, action_space)"
            )
        return raw[0], self._own(self.action_space, agent_id)

    def _raw_spaces(self, agent_id: Hashable) -> tuple[Space[Any], Space[Any]] | None:
        """Return the environment's spaces for this agent's policy, if they are known."""
        if self._inputs is None:
            return None
        policy = self.policy_for(agent_id)
        found = []
        for space in self._inputs:
            if isinstance(space, dict):
                peers = (peer for peer in space if self.policy_for(peer) == policy)
                space = space.get(agent_id if agent_id in space else next(peers, None))
            found.append(space)
        return None if found[0] is None else (found[0], found[1])

    def _own(self, space: Any, agent_id: Hashable) -> Any:
        """Pick an agent's space from one of the policy's, which may be a dict by policy."""
        if not isinstance(space, dict):
            return space
        if self._router() is not None:
            return space[self.policy_for(agent_id)]
        return space.get(agent_id, next(iter(space.values())))


def _looks_back(connector: Connector) -> bool:
    return bool(connector._parts(History)) or connector.lookback > 0
