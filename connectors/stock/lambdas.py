"""Connectors made from plain functions."""

import functools
import types
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self, get_args

import gymnasium
import numpy as np

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.registry import register_connector
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.verdicts import refuse_where
from rlbus.events import EnvAction, EnvStep
from rlbus.utils import arrays
from rlbus.utils.trees import copy_arrays, count_rows
from rlbus.utils.types import Space

Target = Literal["obs", "reward", "action", "step"]

_REMEDY = (
    "It does not fit the declared space: give lambda_connector a space= that maps the old space to "
    "the new one"
)


class Lambda(Connector):
    """The base of the classes that `lambda_connector` makes."""

    _fn: Callable[[Any], Any]
    _space: Callable[[Any], Any] | None
    _on: ClassVar[Target]

    def setup(self, observation_space: Space, action_space: Space) -> Self:
        super().setup(observation_space, action_space)
        known = action_space if self._on == "action" else observation_space
        space = self._space
        mapped = known if space is None else space(known)
        if not isinstance(mapped, gymnasium.Space):
            raise ConnectorError(f"{self.name}: expected space= to give a space, found {mapped!r}")
        if self._on == "action":
            self.action_space, taken, given = mapped, mapped, known
        else:
            self.observation_space, taken, given = mapped, known, mapped
        self._taken = Layout(taken, f"{self.name}: input")
        self._given = Layout(given, f"{self.name}: output")
        return self

    @property
    def target(self) -> Target:
        """What its function gets."""
        return self._on

    def hears(self, hook: str) -> bool:
        return hook == ("on_env_action" if self._on == "action" else "on_env_step")

    def on_env_step(self, event: EnvStep) -> None:
        fn, obs = self._fn, event.obs
        # `fn` gets copies, so that one which works in place cannot change the raw values.
        if self._on == "reward":
            event.reward = fn(event.reward.copy())
            return
        event.obs = copy_arrays(obs)
        if self._on == "obs":
            event.obs = fn(event.obs)
        else:
            event.reward = event.reward.copy()
            result = fn(event)
            if not isinstance(result, EnvStep):
                raise ConnectorError(
                    f"{self.name}: expected its function to return the event, "
                    f"found {type(result).__name__}"
                )
            event.obs, event.reward = result.obs, result.reward
        event.obs = self._fitted(obs, event.obs, len(event.first))

    def on_env_action(self, event: EnvAction) -> None:
        output = self._fn(copy_arrays(event.action))
        event.action = self._fitted(event.action, output, count_rows(event.action))

    def _fitted(self, before: Any, output: Any, rows: int) -> Any:
        try:
            output = self._given.fit(output, rows, self.keep_tensors)
        except ConnectorError as error:
            raise ConnectorError(f"{error}. {_REMEDY}") from None
        if arrays.is_tensor(strays := self._given.strays(output)) or strays:
            # Many environments stray outside their own bounds, which is not the function's fault.
            refuse_where(
                strays & ~arrays.like(self._taken.strays(before), strays),
                lambda: (
                    f"{self._given.what}: expected values within {self._given.space}, "
                    f"found some outside. {_REMEDY}"
                ),
            )
        return output


def lambda_connector(
    name: str,
    fn: Callable[[Any], Any],
    on: Target = "obs",
    space: Callable[[Any], Any] | None = None,
    *,
    replace: bool = False,
) -> type[Connector]:
    """Register and return a connector class that puts each batch through `fn`.

    >>> Halve = lambda_connector("Halve", lambda reward: reward / 2, on="reward")
    >>> Halve()
    Halve()

    Args:
        name: The name under which it is saved and loaded.
        fn: Takes a batch and returns one. It gets copies, so it may work in place.
        on: What it gets: `"obs"`, `"reward"`, `"action"`, or with `"step"` the whole event.
        space: Maps the space on the environment's side to that on the policy's, for actions too.
        replace: Whether to take a name that another function has.

    Raises:
        ConnectorError: `on` is none of those, or the name is taken.
        TypeError: `fn` or `space` is no function.
    """
    if on not in get_args(Target):
        raise ConnectorError(f"{name}: on must be one of {get_args(Target)}, found {on!r}")
    if not callable(fn) or not (space is None or callable(space)):
        raise TypeError(f"{name}: fn and space must be functions, found {fn!r} and {space!r}")
    if on == "reward" and space is not None:
        raise ConnectorError(f"{name}: rewards have no space to map")
    body: dict[str, Any] = {
        "_fn": staticmethod(fn),
        "_space": None if space is None else staticmethod(space),
        "_on": on,
        "needs_spaces": on != "reward",
        "_definition": (on, _fingerprint(fn), _fingerprint(space)),
    }
    if on == "reward":
        body["setup"] = Connector.setup
    return register_connector(name, type(name, (Lambda,), body), replace=replace)


def _fingerprint(value: Any, depth: int = 0) -> Any:
    """Return something equal for a function and for the same one defined again."""

    def each(values: Any) -> list[Any]:
        return [_fingerprint(item, depth + 1) for item in values]

    if depth > 8:
        return None
    if isinstance(value, types.FunctionType):
        if "<" not in value.__qualname__:  # a top-level name means one function, even if edited
            return value.__module__, value.__qualname__
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        keywords = (value.__kwdefaults__ or {}).values()
        return each([value.__code__, *(value.__defaults__ or ()), *keywords, *cells])
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, each(value.co_consts)
    if isinstance(value, functools.partial):
        return each([value.func, *value.args, *value.keywords, *value.keywords.values()])
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    return repr(value)
