"""Running a pipeline's members on an event, with the checks between them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.registry import is_stock
from rlbus.connectors.spaces.layout import Layout, action_rows
from rlbus.connectors.state.history import History
from rlbus.connectors.state.parts import find_parts
from rlbus.connectors.state.statistics import RunningStats
from rlbus.connectors.state.verdicts import read_together
from rlbus.events import EnvAction, EnvStep, StreamHandler
from rlbus.utils import arrays
from rlbus.utils.trees import count_rows, tensor_in
from rlbus.utils.types import Array

Call = Callable[[Any], Any]
Steps = list[tuple[Layout | None, Call]]

_UNSEEN = object()


class Plan:
    """The calls that a pipeline makes for each kind of event, worked out once."""

    def __init__(
        self, pipeline: Connector, steps: Steps, actions: list[Call], connectors: list[Connector]
    ) -> None:
        self.steps, self.actions = steps, actions
        self._name, self._keeps = pipeline.name, pipeline.keep_tensors
        self._example: Array = _UNSEEN  # of the observations so far, if they were tensors
        self._owners: dict[Any, Connector] = {
            part: owner
            for owner in connectors
            for part in find_parts(owner, (History, RunningStats)).values()
        }

    def run_step(self, event: EnvStep) -> None:
        obs, reward = event.obs, event.reward
        marks = [part.mark for part in self._owners]
        try:
            if self._keeps:
                self._check_kind(event)
                with read_together():
                    self._run_members(event)
            else:
                self._run_members(event)
        except Exception:
            # One bad row must not stay in any member's frames or statistics.
            event.obs, event.reward = obs, reward
            for (part, owner), mark in zip(self._owners.items(), marks, strict=True):
                # A view's statistics are not its own to take back.
                if owner.training or isinstance(part, History):
                    part.take_back(mark, event)
            raise

    def _run_members(self, event: EnvStep) -> None:
        for layout, call in self.steps:
            if layout is not None:
                event.obs = layout.fit(event.obs, len(event.first), self._keeps)
            call(event)

    def _check_kind(self, event: EnvStep) -> None:
        """Frames and statistics would follow, but a change in mid-episode is surely a mistake."""
        found = tensor_in(event.obs)
        arrays.refuse_traced(found)
        if self._example is not _UNSEEN:
            if arrays.alike(found, self._example):
                return
            is_stateful = any(isinstance(p, History) or c.training for p, c in self._owners.items())
            if is_stateful and not event.first.all():
                one, other = (np.zeros(0) if x is None else x for x in (self._example, found))
                arrays.require_alike(f"{self._name}: obs", one, other, ConnectorError)
        self._example = None if found is None else arrays.like(np.zeros(0, bool), found)


def step_calls(members: tuple[Connector, ...], taps: Mapping[int, Call]) -> Steps:
    """Pair each call with the layout to check before it, where observations are not known to fit.

    A user's connector is checked after it has run, and the library's own give what they declare.
    """
    calls: Steps = []
    fits = False
    for member in members:
        if id(member) in taps:
            calls.append((None, taps[id(member)]))
        if not member.hears("on_env_step"):
            continue
        call = member.on_env_step if is_stock(member) else _checked_step(member)
        if not member.needs_spaces:
            calls.append((None, call))
            fits = fits and not isinstance(member, StreamHandler)  # a pipeline checks for itself
        elif member.input_spaces is None:
            calls.append((None, _refusal(member)))
        else:
            layout = None if fits else Layout(member.input_spaces[0], f"{member.name}: obs")
            calls.append((layout, call))
            fits = True
    return calls


def _refusal(member: Connector) -> Call:
    def refuse(event: Any) -> None:
        raise ConnectorError(
            f"{member.name} does not know its spaces yet: pass the pipeline to wrap, or call "
            "pipeline.setup(observation_space, action_space)"
        )

    return refuse


def _call_hook(member: Connector, hook: Call, event: Any) -> None:
    result = hook(event)
    if result is not None and result is not event:
        raise ConnectorError(
            f"{member.name}: a hook assigns to the event's fields, and what it returns is not "
            f"used; found a returned {type(result).__name__}"
        )


def _checked_step(member: Connector) -> Call:
    layout = None
    if member.needs_spaces and member.input_spaces is not None:
        layout = Layout(member.observation_space, f"{member.name}: against its declared space, obs")

    def call(event: EnvStep) -> None:
        _call_hook(member, member.on_env_step, event)
        rows = len(event.first)
        if layout is not None:
            event.obs = layout.fit(event.obs, rows, member.keep_tensors)
        event.reward = np.asarray(arrays.to_host(event.reward))
        if event.reward.shape != (rows,):
            raise ConnectorError(
                f"{member.name}: expected it to give rewards of shape {(rows,)}, "
                f"found {event.reward.shape}"
            )
        if event.reward is not event.raw_reward and event.first.any():
            event.reward = np.where(event.first, 0, event.reward)

    return call


def action_call(member: Connector) -> Call:
    if member.needs_spaces and member.input_spaces is None:
        return _refusal(member)
    if is_stock(member) or member.input_spaces is None or isinstance(member, StreamHandler):
        return member.on_env_action
    taken = Layout(member.action_space, f"{member.name}: action")
    given = Layout(
        member.input_spaces[1], f"{member.name}: against the environment's space, action"
    )

    def call(event: EnvAction) -> None:
        leaves = taken.arrays(event.action, action_rows(event), member.keep_tensors)
        event.action = taken.join(leaves)
        _call_hook(member, member.on_env_action, event)
        event.action = given.fit(event.action, count_rows(leaves[0]), member.keep_tensors)

    return call
