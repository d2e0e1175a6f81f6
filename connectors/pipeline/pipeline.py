"""The pipeline: connectors in a row, as a handler, as a function and as a file."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, Self, SupportsIndex, TypeVar, overload

from rlbus.connectors import pickling, registry, upgrades
from rlbus.connectors.base import Connector, above
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline import fitting, pooling, saving
from rlbus.connectors.pipeline.composite import Composite, load_state, state_of
from rlbus.connectors.pipeline.episodes import Episode, Windows, as_batch, one_window
from rlbus.connectors.pipeline.replaying import Replayed, Replayer
from rlbus.connectors.pipeline.serving import ServedEpisodes, layouts_of
from rlbus.connectors.pipeline.views import Follower, frozen_view, twin_of
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state import settings
from rlbus.connectors.state.history import History
from rlbus.connectors.state.parts import find_parts
from rlbus.events import (
    Bus,
    EnvAction,
    EnvironmentCreated,
    EnvStep,
    PostprocessTrajectory,
    Priority,
    StepEvent,
)
from rlbus.utils.checks import check_flag
from rlbus.utils.trees import take_rows
from rlbus.utils.types import Array, StrPath, Tree

C = TypeVar("C", bound=Connector)
E = TypeVar("E", EnvStep, EnvAction, PostprocessTrajectory, EnvironmentCreated)
Key = int | str | type[Connector]

# A pickle has these under names of their own, or not at all.
_NOT_PICKLED = {
    *("_members", "_training", "_keep_tensors", "_outer_action_space", "origin", "_served"),
    *("version", "_plan", "_taps", "_follower", "_replayers", "bound_bus"),
}


@registry.stock
class Pipeline(Composite):
    """Runs its members in list order, on steps, actions and trajectories alike.

    `wrap` puts it on a bus. For step events of your own, call `bus.add(pipeline)`, or with no bus
    `pipeline(event)`. A wrong shape or dtype is a `ConnectorError` that names the member. A step
    that fails leaves nothing in the frames or statistics, unless a `ConcurrentMeanStdFilter` had
    accepted it.

    >>> from gymnasium.spaces import Box, Discrete
    >>> from rlbus.connectors import FrameStack
    >>> pipeline = Pipeline([FrameStack(3)]).setup(Box(0, 9, (1,)), Discrete(2))
    >>> pipeline.start([1.0]), pipeline.observe([2.0])
    (array([0., 0., 1.], dtype=float32), array([0., 1., 2.], dtype=float32))

    Args:
        connectors: Its members. A pipeline may be one.
        keep_tensors: Whether observations, actions and trajectory columns come out in the library,
            and on the device, that they came in. With `False`, tensors become NumPy arrays. By
            default they stay on an environment of tensors, if all the connectors are stock ones.

    Raises:
        TypeError: A member is no connector, or has a hook that would never be called.
        ConnectorError: One object is in it twice.
    """

    priority = Priority.CONNECT
    hears_relayed = {StepEvent: False}

    _follower: Follower | None = None
    _served: ServedEpisodes | None = None

    @property
    def transforms_actions(self) -> bool:
        """Whether any member, or a subclass itself, hears actions."""
        is_overridden = type(self).on_env_action is not Pipeline.on_env_action
        return is_overridden or bool((self._plan or self._planned()).actions)

    def hears(self, hook: str) -> bool:
        return hook != "on_env_action" or self.transforms_actions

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

    def on_env_step(self, event: EnvStep) -> None:
        if self._follower is not None:
            self._follower.follow(self, _is_reset(event))
        (self._plan or self._planned()).run_step(event)

    def on_env_action(self, event: EnvAction) -> None:
        if self._follower is not None:
            self._follower.follow(self, is_reset=False)
        for call in (self._plan or self._planned()).actions:
            call(event)

    def on_postprocess_trajectory(self, event: PostprocessTrajectory) -> None:
        if self._follower is not None:
            self._follower.follow(self, is_reset=False)
        super().on_postprocess_trajectory(event)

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

    def expect_tensors(self) -> None:
        """Turn `keep_tensors` on by default. An adapter calls this if its observations are tensors.

        It stays off if it was set to `False`, or if a user's own connector may need NumPy arrays.
        """
        may_keep = (
            registry.is_stock(one) and not getattr(one, "_wants_numpy", False)
            for one in self.walk()
        )
        if not self.keep_tensors and all(may_keep):
            self.keep_tensors = True

    def frozen(self) -> Self:
        """Return a view, with its own history, that follows the statistics without updating."""
        view: Self = frozen_view(self)
        if self.origin is not None:  # this is a view too, and may be behind
            view._catch_up(self.origin)
        return view

    def copy(self) -> Self:
        """Return an independent twin for a worker: these statistics, and no per-slot history."""
        twin = twin_of(self, is_view=False)
        twin.collect_new_statistics()
        return twin

    @property
    def is_updating(self) -> bool:
        """Whether some member has statistics that are not frozen."""
        return any(owner.training for owner, _ in self.running_stats().values())

    def start(self, obs: Tree, *, agent_id: Hashable = None) -> Tree:
        """Begin a served episode with one bare observation, and return what the policy gets."""
        return self._serving().step(obs, 0.0, True, agent_id)

    def observe(self, obs: Tree, reward: float = 0.0, *, agent_id: Hashable = None) -> Tree:
        """Take the served episode's next observation, and return what the policy gets."""
        return self._serving().step(obs, reward, False, agent_id)

    def act(
        self, action: Tree, extras: Mapping[str, Tree] | None = None, *, agent_id: Hashable = None
    ) -> Tree:
        """Take the policy's bare action, and return what the environment gets."""
        return self._serving().act(action, extras, agent_id)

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
        episode = Episode(observations, actions, rewards, extras)
        window = one_window(episode, layouts_of(self, agent_id), self.keep_tensors, "replay")
        return take_rows(self._replay(window, lookback, agent_id, "replay").obs, 0)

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
            observations: `(B, T, ...)` raw observations.
            actions: `(B, T - 1, ...)`, the policy's. Needed if a connector shows them.
            rewards: `(B, T - 1)`, raw.
            first: `(B, T)`, set where an episode starts.
            lookback: How many observations of each window are history only. It may be less than
                `pipeline.lookback` only if `first` shows that no more history exists.
            extras: `(B, T - 1, ...)`, the policy's other outputs, for a `StateBuffer`.
            agent_id: Whose windows they are, under `PerAgent`.

        Returns:
            `.obs` of `(B, T - lookback, ...)`, and `.rewards` of `(B, T - 1 - lookback)` or `None`.

        Raises:
            ConnectorError: The shapes do not fit, or a connector needs a column or earlier steps
                that were not given.
        """
        windows = Windows(observations, actions, rewards, extras, first)
        return self._replay(windows, lookback, agent_id, "replay_batch")

    def fit(
        self,
        observations: Tree,
        actions: Tree = None,
        rewards: Array = None,
        *,
        extras: Tree = None,
        agent_id: Hashable = None,
    ) -> Self:
        """Learn statistics from recorded episodes, on top of those it has. It needs no bus.

        >>> from gymnasium.spaces import Box, Discrete
        >>> from rlbus.connectors import MeanStdFilter
        >>> pipeline = Pipeline([MeanStdFilter()]).setup(Box(0, 9, (1,)), Discrete(2))
        >>> pipeline.fit([[[1.0], [2.0]], [[6.0]]])["MeanStdFilter"].mean
        array([3.])

        Args:
            observations: One episode's raw observations, as for `replay`, or a list or an iterator
                of such. No history crosses from one episode to the next.
            actions: The policy's, for each episode, if a connector shows them.
            rewards: Raw, for each episode. Without them, `NormalizeReward` learns nothing.
            extras: The policy's other outputs, for each episode, for a `StateBuffer`.
            agent_id: Whose episodes they are, under `PerAgent`.

        Raises:
            ConnectorError: It is frozen or has no spaces yet, or a value does not fit. Nothing
                changes.
        """
        self._refuse_view("fit")
        if not self.training:
            raise ConnectorError("cannot fit a frozen pipeline; set pipeline.training = True")
        fitting.fit(self, Episode(observations, actions, rewards, extras), agent_id)
        return self

    def to_policy_actions(self, actions: Tree, *, agent_id: Hashable = None) -> Tree:
        """Return the actions that the policy must give for the environment to get these.

        Args:
            actions: A batch or a list of recorded actions, as the environment got them.
            agent_id: Whose they are, under `PerAgent`.

        Raises:
            ConnectorError: They do not fit the environment's space, or a connector has no inverse.
        """
        if self._follower is not None:
            self._follower.follow(self, is_reset=False)
        layout = Layout(self.spaces_of(agent_id)[0][1], "to_policy_actions: actions")
        batch = as_batch(actions, layout, self.keep_tensors)
        actions = layout.join(layout.arrays(batch, None, self.keep_tensors))
        _refuse_inherited_inverse(self)
        for member in reversed(self._members_for(agent_id)):
            if isinstance(member, Pipeline):
                actions = member.to_policy_actions(actions, agent_id=agent_id)
            else:
                _refuse_inherited_inverse(member)
                actions = member.to_policy_actions(actions)
        return actions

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
        training: bool = False,
        *,
        source: str = "train",
        keep_tensors: bool | None = None,
    ) -> "Pipeline":
        """Read a saved pipeline, or a checkpoint's. It needs no environment and no bus.

        The file's member `manifest` holds UTF-8 JSON with `kind` (`"pipeline"`), `format` (2) and
        `data`, which names the other members, the arrays. So that a small file cannot take all the
        memory, it may unpack to 1 GiB, with a manifest of 64 MiB and 10,000 connectors. Of one
        observation, a connector may make 67,108,864 values, and the pipeline 128 MiB plus 32 times
        its size.

        Args:
            path: A file that `save` wrote, or the folder of one checkpoint.
            training: Whether it goes on updating its statistics.
            source: Whose pipeline to take from a checkpoint.
            keep_tensors: As for the constructor. By default, as it was saved.

        Raises:
            ConnectorError: The file is damaged or past a limit, or names a connector that is not
                registered.
        """
        training = check_flag("training (a source goes in source=)", training, error=ConnectorError)
        pipeline: Pipeline = saving.load(saving.file_at(path, source), cls)
        pipeline.collect_new_statistics()  # many workers may load one file, and it is news to none
        pipeline.training, pipeline._is_frozen_by_load = training, not training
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
        served, connectors = self._served, list(self.labelled())
        serving = None
        if served is not None and served.can_go_on():
            serving = {"agents": list(served.slots), **state_of(served.view, slots=True)}
        is_choice = not (self.is_view or self._is_frozen_by_load)
        return {
            "version": upgrades.STATE_FORMAT,
            **self._state(slots=True),
            "serving": serving,
            "settings": settings.fixed_settings(connectors),
            "changed": settings.changed_settings(connectors),
            "frozen": [path for path, one in connectors if is_choice and not one.training],
        }

    def load_state_dict(self, state: Mapping[str, Any], *, slots: bool = True) -> None:
        """Undo `state_dict`. What was frozen then is frozen again, and nothing is thawed.

        Each connector must be built with the settings that it was saved with. One that was
        assigned during the run, as by a schedule, gets its saved value. With `slots=False` the
        present history stays.

        Raises:
            ConnectorError: It is the state of other members, spaces or settings. Nothing changes.
        """
        self._refuse_view("load a state into")
        trial: Pipeline = self.copy()
        try:
            state = upgrades.upgrade_state(state, trial)
            trial._restore(state, slots)
        except (KeyError, TypeError, AttributeError) as error:
            raise ConnectorError(f"{self.name}: not a pipeline's state ({error!r})") from error
        self._restore(state, slots)

    def get_statistics(self) -> dict[str, dict[str, Any]]:
        """Return each member's `count`, `mean` and `squares` (the summed squared deviations)."""
        return {key: stats.moments.to_data() for key, (_, stats) in self.running_stats().items()}

    def set_statistics(self, statistics: pooling.Data) -> None:
        """Take on another's `get_statistics()`, keeping the samples not collected yet."""
        self._refuse_view("set the statistics of")
        for stats, (pooled,) in pooling.parse(self, [statistics]):
            stats.adopt(pooled)

    def collect_new_statistics(self) -> dict[str, dict[str, Any]]:
        """Return, once, what this worker has seen or merged since the last call."""
        self._refuse_view("collect from")
        return {key: stats.take_new().to_data() for key, (_, stats) in self.running_stats().items()}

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
        for one in self.walk():
            around = (one, *above(one)) if isinstance(one, Composite) or _looks_back(one) else ()
            for other in around:
                if isinstance(other, Composite) and other.bound_bus is not None:
                    raise ConnectorError(
                        f"this {one.name} is attached to source {other.source!r} already, and two "
                        "streams would mix their frames; attach pipeline.frozen() to evaluate or "
                        "pipeline.copy() for another worker, or close the other wrapper or bus"
                    )
        super().bind(bus, source)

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

    def __repr__(self) -> str:
        return f"{self.name}({list(self.members)}{', keep_tensors=True' * self.keep_tensors})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return pickling.reduced(self, self.__getstate__())

    def __getstate__(self) -> dict[str, Any]:
        served, follower = self._served, self._follower
        if follower is not None:
            follower.follow(self, is_reset=False)
        data = {
            "members": self.members,
            "attributes": {k: v for k, v in vars(self).items() if k not in _NOT_PICKLED},
            "training": self._training,
            "keep_tensors": self.keep_tensors,
            "outer_action_space": self._outer_action_space,
            "origin": self.origin,
            "is_behind": follower is not None and follower.is_behind,
            "served": (served.view, served.slots) if served and served.can_go_on() else None,
        }
        return pickling.stamped(data)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._fill(upgrades.upgrade_pickle(state, self))

    def _fill(self, data: Mapping[str, Any]) -> None:
        vars(self).update(data["attributes"])
        self._training, self._keep_tensors = data["training"], data["keep_tensors"]
        self._outer_action_space, self.origin = data["outer_action_space"], data["origin"]
        self._hold(data["members"])
        if self.origin is not None:
            self._follower = Follower(self, self.origin, data["is_behind"])
        if data["served"]:
            self._served = ServedEpisodes(self, *data["served"])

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
        was_training = self.training
        self._replace(self._checked(members))
        if not was_training:
            self.training = False

    def _catch_up(self, origin: Any) -> None:
        assert self._follower is not None
        self._follower.follow(self, is_reset=True)
        self.learn_from(origin)

    def _serving(self) -> ServedEpisodes:
        if self._served is None or not self._served.can_go_on():
            self._served = ServedEpisodes(self, twin_of(self, is_view=True), {})
        return self._served

    def _replay(self, windows: Windows, lookback: int, agent_id: Hashable, owner: str) -> Replayed:
        # A view costs more than a batch, so it is kept. While in use it is taken out, for threads.
        kept = vars(self).setdefault("_replayers", {})
        policy, versions = self.policy_for(agent_id), (self.version, (self.origin or self).version)
        replayer, made_at = kept.pop(policy, (None, None))
        if made_at != versions:
            replayer = Replayer(self.frozen(), agent_id)
        replayer.agent_id = agent_id
        replayed: Replayed = replayer.replay(windows, lookback, owner)
        if replayer.is_all_stock:  # a user's connector may hold a model, which changes unseen
            kept[policy] = replayer, versions
        return replayed

    def _restore(self, state: Mapping[str, Any], slots: bool) -> None:
        connectors = list(self.labelled())
        settings.assign_settings(connectors, state["changed"])
        try:
            self._load(state, slots)
        finally:  # a setting that differs also explains a state that does not fit
            settings.check_settings(connectors, state["settings"])
        for path, connector in connectors:
            if path in state["frozen"]:
                connector.training = False
        if slots:
            self._served = None
        if slots and state["serving"] is not None:
            served = self._serving()
            load_state(served.view, state["serving"], slots=True)
            served.slots = {agent: slot for slot, agent in enumerate(state["serving"]["agents"])}


def _refuse_inherited_inverse(connector: Connector) -> None:
    """It would not undo an `on_env_action` that a subclass has overridden."""
    for names in map(vars, type(connector).__mro__):
        if "to_policy_actions" in names:
            return
        if "on_env_action" in names:
            Connector.to_policy_actions(connector, None)  # which raises, if it hears actions


def _looks_back(connector: Connector) -> bool:
    return bool(find_parts(connector, History)) or connector.lookback > 0


def _is_reset(event: EnvStep) -> bool:
    """Tell whether every slot, or a group of agents, begins an episode."""
    return (event.slots is None or event.agent_ids is not None) and bool(event.first.all())
