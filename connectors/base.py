"""The one protocol that every connector follows."""

import copy
import functools
import inspect
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.state.history import History
from rlbus.connectors.state.parts import find_parts
from rlbus.connectors.state.statistics import Moments, RunningStats
from rlbus.events import Bus, EnvAction, EnvStep, PostprocessTrajectory
from rlbus.utils.testing import difference
from rlbus.utils.types import Space, State, Tree

HOOKS = ("on_env_step", "on_env_action", "on_postprocess_trajectory")

# By id, and outside the connectors: a user's may be unhashable, or be copied with all that it has.
_HOLDERS: dict[int, weakref.WeakSet[Any]] = {}


class Connector:
    """Transforms steps, actions or trajectories. Override only what you need.

    A hook assigns new arrays to the event's fields; it never writes into the ones it was given.
    Keep per-slot values in a `History` that `setup` makes, and statistics in a `RunningStats`, as
    attributes or at any depth inside them, and the rest is done for you. Other state goes through
    `state_dict`, with whatever is per slot under the key `"slots"`. Views catch up with that at
    each reset.
    """

    observation_space: Any = None
    """The space of the observations that it gives. `setup` replaces it if they change."""
    action_space: Any = None
    """The space of the actions that it takes. `setup` replaces it if they change."""
    policy_action_space: Any = None
    """The space of `event.policy_action`, known by the time `setup` is called."""
    input_spaces: tuple[Any, Any] | None = None
    """The observation and action spaces on the environment's side, once a pipeline set it up."""
    needs_spaces: ClassVar[bool] = True
    """False lets it run before `setup`, and among agents whose spaces differ."""
    binding_settings: ClassVar[tuple[str, ...]] = ()
    """Attributes that a saved state must agree with, as it must with all of `config()`.

    A list among them counts as a set of keys, in any order.
    """
    changed_settings: frozenset[str] = frozenset()
    """The settings that were assigned after a pipeline set it up. Its state holds their values."""
    learns_from_rewards: ClassVar[bool] = False
    """Whether its statistics are of rewards, so that `fit` without any leaves them alone."""

    _keep_tensors = False
    _training = True

    @property
    def training(self) -> bool:
        """Whether it may update its statistics. Set it to `False` to freeze them."""
        return self._training

    @training.setter
    def training(self, training: bool) -> None:
        self._training = training

    @property
    def keep_tensors(self) -> bool:
        """Whether tensors reach it, and are to come out as tensors. Its pipeline sets this."""
        return self._keep_tensors

    @keep_tensors.setter
    def keep_tensors(self, keep: bool) -> None:
        self._keep_tensors = keep

    @property
    def name(self) -> str:
        """The name that its class is registered under, or else the class's own."""
        return str(vars(type(self)).get("_registered_as", type(self).__name__))

    @property
    def lookback(self) -> int:
        """How many earlier steps one output depends on."""
        return max((part.depth - 1 for part in find_parts(self, History).values()), default=0)

    @property
    def replay_needs(self) -> tuple[str, ...]:
        """Which of `"actions"`, `"rewards"` and `"extras"` its observations depend on."""
        return ()

    def setup(self, observation_space: Space, action_space: Space) -> Self:
        """Take one slot's spaces as they are on the environment's side, and declare its own."""
        self.observation_space, self.action_space = observation_space, action_space
        return self

    def on_env_step(self, event: EnvStep) -> None:
        """Replace `event.obs` or `event.reward`."""

    def on_env_action(self, event: EnvAction) -> None:
        """Replace `event.action`."""

    def on_postprocess_trajectory(self, event: PostprocessTrajectory) -> None:
        """Add columns to `event.postprocessed_batch`."""

    def to_policy_actions(self, actions: Tree) -> Tree:
        """Undo `on_env_action`: return the batch that it would turn into these actions.

        Raises:
            ConnectorError: It hears actions, and its class does not override this.
        """
        if self.hears("on_env_action"):
            raise ConnectorError(
                f"{self.name} has no inverse, so the policy's actions cannot be told from the "
                "environment's; give it a method to_policy_actions(actions)"
            )
        return actions

    def pure_form(self) -> Any:
        """Return it as a `PureForm`, for `to_module` and `functional`, or `None` if it has none."""
        return None

    def hears(self, hook: str) -> bool:
        """Tell whether a pipeline must call this hook: by default, if the class overrides it."""
        return getattr(type(self), hook) is not getattr(Connector, hook)

    def statistics_width(self, stats: RunningStats) -> int | None:
        """Return how many values a row one of its statistics must have, if that is known."""
        return None

    def config(self) -> dict[str, Any]:
        """Return the constructor's arguments: by default, the attributes of the same names."""
        if type(self).__init__ is object.__init__:
            return {}
        names = list(inspect.signature(type(self)).parameters)
        if missing := [name for name in names if not hasattr(self, name)]:
            raise ConnectorError(
                f"{self.name}: its argument {missing[0]!r} is not an attribute, so it cannot be "
                "rebuilt; store it under that name, or override config()"
            )
        return {name: copy.copy(getattr(self, name)) for name in names}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Connector":
        """Undo `config`."""
        return cls(**config)

    def state_dict(self) -> State:
        """Return everything that it has learnt or remembers, as plain data and arrays."""
        state: dict[str, Any] = {}
        if stats := find_parts(self, RunningStats):
            state["statistics"] = {name: part.state_dict() for name, part in stats.items()}
        if histories := find_parts(self, History):
            state["slots"] = {name: part.state_dict() for name, part in histories.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave.

        Raises:
            ConnectorError: It has other statistics or histories, or those of another shape.
        """
        statistics, saved = find_parts(self, RunningStats), state.get("statistics", {})
        for name in saved.keys() - statistics.keys():
            # One object was saved under each of its names, by older versions.
            if all(difference(saved[name], saved.get(other)) for other in statistics):
                raise ConnectorError(f"{self.name}: the state has {name}, and this has none")
        for name, stats in statistics.items():
            part = self._saved(saved, name)
            check_width(self, stats, Moments.from_data(part, self.name))
            stats.load_state_dict(part, self.name)
        for name, history in find_parts(self, History).items():
            history.load_state_dict(self._saved(state.get("slots", {}), name))

    def attach(self, bus: Bus) -> None:
        """Raise `TypeError`: a connector joins a bus in a pipeline."""
        raise TypeError(f"a connector joins a bus in a pipeline: Pipeline([{self.name}(...)])")

    def _saved(self, parts: Mapping[str, Any], name: str) -> Any:
        if name not in parts:
            raise ConnectorError(
                f"{self.name}: the state has no {name}. It is another connector's, or an older "
                "rlbus did not look that deep; to go on without it, override load_state_dict and "
                "fill it in from self.state_dict()"
            )
        return parts[name]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in setting_names(self):
            if self.input_spaces is not None:
                self.changed_settings |= {name}
            for pipeline in above(self):
                pipeline.version += 1

    def __repr__(self) -> str:
        try:
            settings = ", ".join(f"{key}={value!r}" for key, value in self.config().items())
        except ConnectorError:
            settings = "..."
        return f"{self.name}({settings})"


def setting_names(connector: Connector) -> frozenset[str]:
    """Return the attributes that are named as a constructor's argument, perhaps after a `_`."""
    cls: type = type(connector)
    return _arguments(cls)


@functools.lru_cache(maxsize=1024)
def _arguments(cls: type) -> frozenset[str]:
    constructors = [vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)]
    names = {name for one in constructors for name in inspect.signature(one).parameters}
    names -= {"self", *vars(Connector)}
    return frozenset(names | {f"_{name}" for name in names})


def holders(connector: Connector) -> weakref.WeakSet[Any]:
    """Return the pipelines that have it as a member. They keep this set up to date."""
    if id(connector) not in _HOLDERS:
        _HOLDERS[id(connector)] = weakref.WeakSet()
        weakref.finalize(connector, _HOLDERS.pop, id(connector), None)
    return _HOLDERS[id(connector)]


def above(connector: Connector) -> Iterator[Any]:
    """Yield the pipelines that hold it at any depth, each before those that hold it in turn."""
    for pipeline in list(_HOLDERS.get(id(connector), ())):
        yield pipeline
        yield from above(pipeline)


def check_width(owner: Connector, stats: RunningStats, moments: Moments) -> None:
    """Raise unless `moments` would suit the owner as the content of its `stats`."""
    width = owner.statistics_width(stats)
    if moments.samples and width not in (None, len(moments.mean)):
        raise ConnectorError(
            f"{owner.name}: expected statistics of {width} values, found {len(moments.mean)}"
        )
