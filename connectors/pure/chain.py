"""A pipeline's pure forms in a row, for any array library."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.per_agent import PerAgent
from rlbus.connectors.pipeline.pipeline import Pipeline
from rlbus.connectors.pure.batches import Fitter, fits_float32
from rlbus.connectors.pure.form import PureCall, PureForm
from rlbus.connectors.pure.sums import Sums
from rlbus.connectors.registry import is_stock
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.statistics import Moments

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
)
_HOOKS = ("on_env_step", "on_env_action")

ByStage = dict[str, dict[str, Any]]
"""Values by a stage's label, and then by the names that its form gave them."""


class Kept(NamedTuple):
    """What the forms keep between calls."""

    statistics: ByStage
    memory: ByStage


class Stage(NamedTuple):
    label: str
    connector: Connector
    form: PureForm
    training: bool

    def run(self, hook: str, call: PureCall, constants: ByStage, kept: Kept) -> Kept:
        label, (statistics, memory) = self.label, kept
        call.training, call.constants = self.training, constants.get(label, {})
        call.statistics, call.memory = dict(statistics.get(label, {})), dict(memory.get(label, {}))
        reward = call.reward
        getattr(self.form, hook)(call)
        if call.reward is not reward:
            call.reward = call.xp.where(call.first, 0.0, call.reward)
        if call.statistics:
            statistics = {**statistics, label: call.statistics}
        if call.memory:
            memory = {**memory, label: _like(call, label, memory.get(label, {}))}
        return Kept(statistics, memory)


class Chain:
    """The forms of a pipeline's connectors, as they are now. The caller keeps all arrays.

    Args:
        pipeline: One that is set up.
        owner: The name that errors begin with.
        to_deploy: Whether to freeze it, and leave rewards alone unless the policy is shown them.

    Raises:
        ConnectorError: A connector has no pure form, no spaces, or is frozen with no statistics.
    """

    def __init__(self, pipeline: Pipeline, owner: str, *, to_deploy: bool = False) -> None:
        connectors = _connectors(pipeline, owner)
        if to_deploy:
            connectors = _connectors(pipeline.frozen(), owner)
        self.stages = [
            Stage(f"{index}:{one.name}", one, _form(one, owner), one.training)
            for index, one in enumerate(connectors)
        ]
        if to_deploy:
            readers = [i for i, one in enumerate(connectors) if "rewards" in one.replay_needs]
            self.stages = [
                stage
                for i, stage in enumerate(self.stages)
                if not stage.form.changes_only_rewards or i < max(readers, default=0)
            ]
        for _, one, form, training in self.stages:
            if not training and not all(stats.count for stats in form.statistics.values()):
                raise ConnectorError(f"{owner}: {one.name} has no statistics; train or load it")
        assert pipeline.input_spaces is not None
        self.fit = Fitter(Layout(pipeline.input_spaces[0], f"{owner}: obs"))

    def needing(self, *columns: str) -> list[str]:
        """Name the connectors that show the policy one of these, as `replay_needs` has them."""
        connectors = (stage.connector for stage in self.stages)
        return [one.name for one in connectors if set(columns) & set(one.replay_needs)]

    def declared(self, kind: str) -> ByStage:
        """Return the forms' `"constants"`, `"memory"` or `"statistics"`."""
        found = {stage.label: dict(getattr(stage.form, kind)) for stage in self.stages}
        return {label: values for label, values in found.items() if values}

    def statistics(self, has_float64: bool) -> ByStage:
        """Return the present statistics in NumPy `Sums`, of float32 where that loses nothing."""
        is_wide = has_float64 and not all(map(fits_float32, self.fit.layout.leaves))
        return {
            label: {name: _sums(label, stats.moments, is_wide) for name, stats in named.items()}
            for label, named in self.declared("statistics").items()
        }

    def run(self, hook: str, call: PureCall, constants: ByStage, kept: Kept) -> Kept:
        """Call each form's `"step"` or `"act"`, and return what they keep afterwards."""
        for stage in self.stages:
            kept = stage.run(hook, call, constants, kept)
        return kept


def _connectors(pipeline: Pipeline, owner: str) -> list[Connector]:
    """Return the connectors that work on steps or actions, at every depth."""
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"{owner}: expected a Pipeline, found {pipeline!r:.80}")
    connectors = list(_walk(pipeline, owner))
    if pipeline.input_spaces is None:
        raise ConnectorError(
            f"{owner}: the pipeline does not know its spaces; call "
            "pipeline.setup(observation_space, action_space) first"
        )
    return connectors


def _walk(pipeline: Pipeline, owner: str) -> Iterator[Connector]:
    if isinstance(pipeline, PerAgent):
        raise ConnectorError(f"{owner}: PerAgent serves several policies; pass per_agent[policy]")
    if any(getattr(type(pipeline), hook) is not getattr(Pipeline, hook) for hook in _HOOKS):
        raise ConnectorError(
            f"{owner}: {pipeline.name} is not a stock connector, as it overrides a pipeline's "
            "hook; move that work into a connector that has a pure_form"
        )
    for member in pipeline.members:
        if isinstance(member, Pipeline):
            yield from _walk(member, owner)
        elif any(map(member.hears, _HOOKS)):
            yield member


def _form(connector: Connector, owner: str) -> PureForm:
    # An inherited form would leave out whatever a subclass has changed.
    classes = type(connector).__mro__
    giver = next(cls for cls in classes if "pure_form" in vars(cls))
    below = classes[: classes.index(giver)]
    is_changed = any(hook in vars(cls) for cls in below for hook in _HOOKS)
    is_changed |= giver.__module__.startswith("rlbus.")  # stock hooks call methods of their own
    form = connector.pure_form() if is_stock(connector) or not is_changed else None
    if not isinstance(form, PureForm):
        raise ConnectorError(
            f"{owner}: {connector.name} is not a stock connector, and has no pure form of its own; "
            "give its class a pure_form method that returns a PureForm, or take it out of the "
            "pipeline and do its work in the policy"
        )
    return form


def _sums(label: str, moments: Moments, is_wide: bool) -> Sums:
    largest = max(np.abs(moments.mean).max(), moments.squares.max())
    if not is_wide and largest > np.finfo(np.float32).max:
        raise ConnectorError(f"{label}: its statistics are too large for float32")
    return Sums.of(moments, np.float64 if is_wide else np.float32)


def _like(call: PureCall, label: str, before: Mapping[str, Any]) -> dict[str, Any]:
    """Return a form's new memory in the dtypes of the old, since a loop's state cannot change."""
    for name, new in call.memory.items():
        if name not in before or new.shape != before[name].shape:
            expected = {key: tuple(old.shape) for key, old in before.items()}
            raise ConnectorError(
                f"{label}: expected the memory that its form declares, {expected}, "
                f"found {name!r} of shape {tuple(new.shape)}"
            )
    return {name: call.xp.astype(call.memory[name], old.dtype) for name, old in before.items()}
