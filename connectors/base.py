"""The one protocol that every connector follows."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self, TypeVar

from gymnasium import Space

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.history import History
from rlbus.connectors.state.statistics import RunningStats
from rlbus.events import Bus, EnvAction, EnvStep, PostprocessTrajectory

T = TypeVar("T")

HOOKS = ("on_env_step", "on_env_action", "on_postprocess_trajectory")


class Connector:
    """Transforms steps, actions or trajectories. Override only what you need.

    A hook assigns new arrays to the event's fields; it never writes into the ones it was given.
    Keep per-slot values in a `History` attribute and statistics in a `RunningStats` attribute,
    and the rest is done for you. Other state goes through `state_dict`, with whatever is per slot
    under the key `"slots"`.
    """

    observation_space: Any = None
    """The space of the observations that it gives. `setup` replaces it if they change."""
    action_space: Any = None
    """The space of the actions that it takes. `setup` replaces it if they change."""
    policy_action_space: Any = None
    """The space of `event.policy_action`, known by the time `setup` is called."""

    _training = True
    _inputs: tuple[Any, Any] | None = None  # the environment's side of the two spaces
    _needs_spaces: ClassVar[bool] = True

    @property
    def training(self) -> bool:
        """Whether it may update its statistics. Set it to `False` to freeze them."""
        return self._training

    @training.setter
    def training(self, training: bool) -> None:
        self._training = training

    @property
    def name(self) -> str:
        """The name that its class is registered under, or else the class's own."""
        return str(vars(type(self)).get("_registered_as", type(self).__name__))

    @property
    def lookback(self) -> int:
        """How many earlier steps one output depends on."""
        return max((history.depth - 1 for history in self._parts(History).values()), default=0)

    def setup(self, observation_space: Any, action_space: Any) -> Self:
        """Take one slot's spaces as they are on the environment's side, and declare its own."""
        self.observation_space, self.action_space = observation_space, action_space
        return self

    def on_env_step(self, event: EnvStep) -> None:
        """Replace `event.obs` or `event.reward`."""

    def on_env_action(self, event: EnvAction) -> None:
        """Replace `event.action`."""

    def on_postprocess_trajectory(self, event: PostprocessTrajectory) -> None:
        """Add columns to `event.postprocessed_batch`."""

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

    def state_dict(self) -> dict[str, Any]:
        """Return everything that it has learnt or remembers, as plain data and arrays."""
        state: dict[str, Any] = {}
        if stats := self._parts(RunningStats):
            state["statistics"] = {name: part.state_dict() for name, part in stats.items()}
        if histories := self._parts(History):
            state["slots"] = {name: part.state_dict() for name, part in histories.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, stats in self._parts(RunningStats).items():
            stats.load_state_dict(state["statistics"][name], self.name)
        for name, history in self._parts(History).items():
            history.load_state_dict(state["slots"][name])

    def attach(self, bus: Bus) -> None:
        raise TypeError(f"a connector joins a bus in a pipeline: Pipeline([{self.name}(...)])")

    def __repr__(self) -> str:
        try:
            settings = ", ".join(f"{key}={value!r}" for key, value in self.config().items())
        except ConnectorError:
            settings = "..."
        return f"{self.name}({settings})"

    # What follows is how a pipeline handles a member. A pipeline, as a member, overrides it.

    def _parts(self, kind: type[T]) -> dict[str, T]:
        return {name: part for name, part in vars(self).items() if isinstance(part, kind)}

    def _hears(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Connector, hook)

    def _walk(self) -> Iterator["Connector"]:
        yield self

    def _preview(self, obs: Any, act: Any, policy_act: Any) -> tuple[Any, Any]:
        """Return the spaces that `_configure` would give, and change nothing."""
        trial = copy.copy(self)
        trial._configure(obs, act, policy_act)
        return trial.observation_space, trial.action_space

    def _configure(self, obs: Any, act: Any, policy_act: Any) -> None:
        if self._needs_spaces:
            obs, act, policy_act = (one_space(s, self.name) for s in (obs, act, policy_act))
        if self._inputs == (obs, act) and self.policy_action_space == policy_act:
            return
        self.observation_space, self.action_space = obs, act
        self.policy_action_space = policy_act
        self.setup(obs, act)
        self._inputs = obs, act

    def _check_features(self, stats: RunningStats, features: int) -> None:
        """Raise unless `stats` can hold so many values a row."""

    def _view(self) -> Self:
        """Return a twin that shares the statistics, and has a history of its own."""
        shared: dict[int, Any] = {id(self._inputs): self._inputs}
        for part in vars(self).values():
            if isinstance(part, History):
                shared[id(part)] = part._emptied()
            elif isinstance(part, RunningStats | Space | Layout):
                shared[id(part)] = part
        return copy.deepcopy(self, shared)

    def _follow(self, origin: "Connector") -> None:
        """Catch up with whatever a user's connector has learnt outside its `RunningStats`."""
        if type(self).state_dict is not Connector.state_dict:
            self._load(copy.deepcopy(origin.state_dict()), slots=False)

    def _state(self, slots: bool) -> dict[str, Any]:
        return {key: part for key, part in self.state_dict().items() if slots or key != "slots"}

    def _load(self, state: Mapping[str, Any], slots: bool) -> None:
        if not slots:
            present = self.state_dict()
            state = {key: part for key, part in state.items() if key != "slots"}
            if "slots" in present:
                state = {**state, "slots": present["slots"]}
        self.load_state_dict(state)


def one_space(space: Any, who: str) -> Any:
    """Return the space that all agents share, given one space or a dict of them."""
    if not isinstance(space, dict):
        return space
    (first, shared), *others = space.items()
    for other, different in others:
        if different != shared:
            raise ConnectorError(
                f"{who}: expected one space for all, found {shared} for {first!r} and {different} "
                f"for {other!r}; give each policy its own pipeline with PerAgent"
            )
    return shared
