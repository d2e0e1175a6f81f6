"""The one protocol that every connector follows."""

import copy
import inspect
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.state.history import History
from rlbus.connectors.state.parts import find_parts
from rlbus.connectors.state.statistics import Moments, RunningStats
from rlbus.events import Bus, EnvAction, EnvStep, PostprocessTrajectory
from rlbus.utils.types import Space, State

HOOKS = ("on_env_step", "on_env_action", "on_postprocess_trajectory")


class Connector:
    """Transforms steps, actions or trajectories. Override only what you need.

    A hook assigns new arrays to the event's fields; it never writes into the ones it was given.
    Keep per-slot values in a `History` and statistics in a `RunningStats`, as attributes or inside
    containers, and the rest is done for you. Other state goes through `state_dict`, with whatever
    is per slot under the key `"slots"`.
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
    """The attributes that decide what its own statistics, or a later connector's, are of.

    A saved state is refused if it was made with other values of these.
    """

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
            ConnectorError: Its statistics or its history are of another shape.
        """
        for name, stats in find_parts(self, RunningStats).items():
            if (saved := self._saved(state, "statistics", name)) is not None:
                check_width(self, stats, Moments.from_data(saved, self.name))
                stats.load_state_dict(saved, self.name)
        for name, history in find_parts(self, History).items():
            if (saved := self._saved(state, "slots", name)) is not None:
                history.load_state_dict(saved)

    def attach(self, bus: Bus) -> None:
        """Raise `TypeError`: a connector joins a bus in a pipeline."""
        raise TypeError(f"a connector joins a bus in a pipeline: Pipeline([{self.name}(...)])")

    def _saved(self, state: Mapping[str, Any], kind: str, name: str) -> Any:
        if name.isidentifier() or name in state.get(kind, ()):
            return state[kind][name]
        # Version 0.1 saved only what was an attribute itself.
        warnings.warn(f"{self.name}: the state has no {name}, so that stays as it is", stacklevel=2)
        return None

    def __repr__(self) -> str:
        try:
            settings = ", ".join(f"{key}={value!r}" for key, value in self.config().items())
        except ConnectorError:
            settings = "..."
        return f"{self.name}({settings})"


def check_width(owner: Connector, stats: RunningStats, moments: Moments) -> None:
    """Raise unless `moments` would suit the owner as the content of its `stats`."""
    width = owner.statistics_width(stats)
    if moments.samples and width not in (None, len(moments.mean)):
        raise ConnectorError(
            f"{owner.name}: expected statistics of {width} values, found {len(moments.mean)}"
        )
