"""Named views of earlier observations, actions and rewards, as RLlib's view requirements."""

import numbers
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np
from attrs import field, frozen
from gymnasium import spaces

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pure.batches import Fitter
from rlbus.connectors.pure.form import PureCall, PureForm
from rlbus.connectors.pure.window import Window, memory_of
from rlbus.connectors.registry import stock
from rlbus.connectors.spaces.derived import check_size, repeated, unbounded, with_zero
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.history import History
from rlbus.connectors.stock.action_memory import RemembersActions
from rlbus.connectors.stock.base import constant_like, shown_rewards
from rlbus.events import EnvStep
from rlbus.utils import arrays
from rlbus.utils.trees import map_leaves
from rlbus.utils.types import Space

# The newest shift that exists while acting: the action and reward at 0 are still to come.
_NEWEST = {"obs": 0, "actions": -1, "rewards": -1}
_MAX_OFFSETS = 2**16
_RANGE = re.compile(r"\s*([+-]?\d+)\s*:\s*([+-]?\d+)\s*(?::\s*\+?(0*[1-9]\d*)\s*)?")


def _offsets(shift: Any) -> tuple[int, ...]:
    listed = shift if isinstance(shift, list | tuple | range | np.ndarray) else [shift]
    if isinstance(shift, str) and (match := _RANGE.fullmatch(shift)):
        listed = range(int(match[1]), int(match[2]) + 1, int(match[3] or 1))
    if len(listed) > _MAX_OFFSETS:
        raise ConnectorError(f"ViewRequirement: expected at most {_MAX_OFFSETS:,} offsets")
    if not len(listed) or not all(isinstance(offset, numbers.Integral) for offset in listed):
        raise ConnectorError(
            "ViewRequirement: shift must be an integer, a list of them, or a rising range 'a:b' "
            f"or 'a:b:step', found {shift!r}"
        )
    return tuple(map(int, listed))


@frozen
class ViewRequirement:
    """A column (by default the view's own name) at some offsets from the present step.

    Both ends of a range are included. One offset gives no time axis.

    >>> ViewRequirement("obs", "-4:0:2").offsets
    (-4, -2, 0)

    Attributes:
        data_col: `"obs"`, `"actions"` or `"rewards"`.
        shift: An offset, a list of them, or a range `"a:b"` or `"a:b:step"`.
        offsets: All the offsets that `shift` names.

    Raises:
        ConnectorError: `shift` is none of those.
    """

    data_col: str | None = None
    shift: int | str | Sequence[int] = 0
    offsets: tuple[int, ...] = field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "offsets", _offsets(self.shift))


@stock
class Views(RemembersActions):
    """Gives a dict of views over `"obs"`, `"actions"` (the policy's) and `"rewards"`.

    Before an episode's start, observations repeat its first one; actions and rewards are 0.

    Args:
        views: A `ViewRequirement`, or a dict of its arguments, for each key of the output.

    Raises:
        ConnectorError: A view names another column, or a step that is still to come.
    """

    binding_settings: ClassVar[tuple[str, ...]] = ("columns",)
    _fixed_by_setup: ClassVar[tuple[str, ...]] = ("views",)

    def __init__(self, views: Mapping[str, ViewRequirement | Mapping[str, Any]]) -> None:
        if not isinstance(views, Mapping) or not views:
            raise ConnectorError(f"Views: expected a dict of ViewRequirements, found {views!r}")
        self.views = {
            name: view if isinstance(view, ViewRequirement) else ViewRequirement(**view)
            for name, view in views.items()
        }
        self._depths: dict[str, int] = {}
        for name, view in self.views.items():
            column = view.data_col or name
            if column not in _NEWEST:
                raise ConnectorError(
                    f"Views[{name!r}]: data_col must be one of {list(_NEWEST)}, found {column!r}"
                )
            if max(view.offsets) > _NEWEST[column]:
                raise ConnectorError(
                    f"Views[{name!r}]: while acting, {column} are known up to shift "
                    f"{_NEWEST[column]}, found {max(view.offsets)}"
                )
            depth = _NEWEST[column] - min(view.offsets) + 1
            self._depths[column] = max(self._depths.get(column, 0), depth)

    @property
    def columns(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The column and the offsets of each view."""
        return {name: (view.data_col or name, view.offsets) for name, view in self.views.items()}

    @property
    def replay_needs(self) -> tuple[str, ...]:
        return tuple(column for column in self._depths if column != "obs")

    @property
    def lookback(self) -> int:
        return -min(min(view.offsets) for view in self.views.values())

    def config(self) -> dict[str, Any]:
        views = self.views.items()
        return {"views": {k: {"data_col": v.data_col, "shift": list(v.offsets)} for k, v in views}}

    def setup(self, observation_space: Space, action_space: Space) -> Self:
        super().setup(observation_space, action_space)
        layouts = {}
        for column, depth in self._depths.items():
            if column == "actions":
                layout = self._track_actions()
                space = layout.join_spaces([with_zero(leaf) for leaf in layout.leaves])
            else:
                space = observation_space if column == "obs" else unbounded(())
            layouts[column] = layout = Layout(space, f"{self.name}: {column}").require_arrays()
            check_size(self.name, depth * sum(int(np.prod(leaf.shape)) for leaf in layout.leaves))
            history = History(layout.zeros(), depth, repeat_first=column == "obs", owner=self.name)
            setattr(self, column, history)
        parts, self._picks = [], {}
        for name, view in self.views.items():
            column, count = view.data_col or name, len(view.offsets)
            leaves = layouts[column].leaves
            places = np.array(view.offsets) - _NEWEST[column] - 1
            if count > 1:
                leaves = [repeated(self.name, leaf, count, None) for leaf in leaves]
            parts.append((name, layouts[column].join_spaces(leaves)))
            self._picks[name] = column, places if count > 1 else places[0]
        self.observation_space = spaces.Dict(parts)
        return self

    def on_env_step(self, event: EnvStep) -> None:
        values = {"obs": event.obs}
        if "rewards" in self._depths:
            values["rewards"] = shown_rewards(event)
        if "actions" in self._depths:
            values["actions"] = self._last_actions(event)
            self._forget_actions(values["actions"], event)
        windows = {col: getattr(self, col).push(values[col], event) for col in self._depths}
        event.obs = {name: _pick(windows[col], at) for name, (col, at) in self._picks.items()}

    def pure_form(self) -> PureForm:
        assert self.input_spaces is not None
        layouts = {
            "obs": Layout(self.input_spaces[0], f"{self.name}: obs"),
            "rewards": Layout(unbounded(()), f"{self.name}: rewards"),
        }
        if "actions" in self._depths:
            layouts["actions"] = self._actions
        return _PureViews(self, self._depths, layouts)


class _PureViews(PureForm):
    def __init__(self, owner: Views, depths: dict[str, int], layouts: dict[str, Layout]) -> None:
        self._views, self._layouts = owner.columns, layouts
        self._windows = {
            column: [
                Window(f"{column} {index}", leaf, depth, repeat_first=column == "obs")
                for index, leaf in enumerate(layouts[column].leaves)
            ]
            for column, depth in depths.items()
        }
        self._fit, self._chosen = None, {}
        if "actions" in depths:
            self._fit = Fitter(layouts["actions"])
            self._chosen = {f"chosen {i}": leaf for i, leaf in enumerate(layouts["actions"].leaves)}
        self.memory = {**self._chosen, **memory_of(chain(*self._windows.values()))}

    def act(self, call: PureCall) -> None:
        if self._fit is not None:
            call.memory.update(zip(self._chosen, self._fit(call, call.policy_action), strict=True))

    def step(self, call: PureCall) -> None:
        newest = {
            "obs": self._layouts["obs"].split(call.obs),
            "actions": [call.memory[name] for name in self._chosen],
            "rewards": [call.reward],
        }
        pushed = {
            column: [
                one.push(call, leaf) for one, leaf in zip(windows, newest[column], strict=True)
            ]
            for column, windows in self._windows.items()
        }
        call.obs = {}
        for name, (column, offsets) in self._views.items():
            places = [offset - _NEWEST[column] - 1 for offset in offsets]
            picks = [[window[:, place, ...] for place in places] for window in pushed[column]]
            leaves = [call.xp.stack(one, axis=1) if len(places) > 1 else one[0] for one in picks]
            call.obs[name] = self._layouts[column].join(leaves)


def _pick(window: Any, places: Any) -> Any:
    def pick(leaf: Any) -> Any:
        if np.ndim(places):
            places_beside = constant_like(places % leaf.shape[1], leaf)
            return arrays.namespace(leaf).take(leaf, places_beside, axis=1)
        return arrays.copy(leaf[:, int(places), ...])

    return map_leaves(pick, window)
