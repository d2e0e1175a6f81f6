"""Running a list of connectors on an event, with the checks between them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.registry import is_stock
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.history import History
from rlbus.connectors.state.statistics import RunningStats
from rlbus.events import EnvAction, EnvStep

Call = Callable[[Any], Any]


class Plan:
    """The calls that a pipeline makes for each kind of event, worked out once.

    Observations are checked where they come in and after each user's connector. The library's
    own connectors give what they declare, so nothing is checked between two of them.
    """

    def __init__(self, members: Sequence[Connector]) -> None:
        self.steps: list[tuple[Layout | None, Call, Connector]] = []
        self.actions = [_action_call(m) for m in members if m._hears("on_env_action")]
        checked = False
        for member in members:
            if not member._hears("on_env_step"):
                continue
            layout = None
            if member._needs_spaces and member._inputs is None:
                self.steps.append((None, _refusal(member), member))
                continue
            if member._needs_spaces and member._inputs is not None and not checked:
                layout = Layout(member._inputs[0], f"{member.name}: obs")
            call = member.on_env_step if is_stock(member) else _checked_step(member)
            self.steps.append((layout, call, member))
            # A nested pipeline checks for itself, and may be edited, so its output is not trusted.
            checked = (checked or member._needs_spaces) and not hasattr(member, "members")
        # The last member has no later one whose failure it would have to take back.
        self._stats = [s for _, _, m in self.steps[:-1] for s in _own_stats(m._walk())]

    def run_step(self, event: EnvStep) -> None:
        obs, reward = event.obs, event.reward
        before = [stats.moments for stats in self._stats] if self._stats else ()
        try:
            for layout, call, member in self.steps:  # noqa: B007
                if layout is not None:
                    event.obs = layout.fit(event.obs, len(reward))
                call(event)
        except Exception:
            # One bad row must not stay in an earlier member's frames or statistics.
            event.obs, event.reward = obs, reward
            live = {id(s) for _, _, m in self.steps for s in updating_stats(m)}
            for stats, moments in zip(self._stats, before, strict=True):
                if id(stats) in live:
                    stats.moments = moments
            pushed = True
            for _, _, other in self.steps:
                pushed = pushed and other is not member
                undo_history(other, event, pushed)
            raise


def _own_stats(connectors: Iterable[Connector]) -> list[RunningStats]:
    # Putting back a concurrent filter's statistics would also take out other threads' samples.
    alone = [c for c in connectors if not getattr(c, "_is_concurrent", False)]
    return [stats for connector in alone for stats in connector._parts(RunningStats).values()]


def updating_stats(member: Connector) -> list[RunningStats]:
    """Return the statistics that a failed step must put back."""
    return _own_stats(connector for connector in member._walk() if connector.training)


def undo_history(member: Connector, event: EnvStep, pushed: bool) -> None:
    for history in member._parts(History).values():
        history._undo(event, pushed)
    if hasattr(member, "_undo_members"):
        member._undo_members(event, pushed)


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
    if member._needs_spaces:
        layout = Layout(member.observation_space, f"{member.name}: against its declared space, obs")

    def call(event: EnvStep) -> None:
        _call_hook(member, member.on_env_step, event)
        rows = len(event.first)
        if layout is not None:
            event.obs = layout.fit(event.obs, rows)
        event.reward = np.asarray(event.reward)
        if event.reward.shape != (rows,):
            raise ConnectorError(
                f"{member.name}: expected it to give rewards of shape {(rows,)}, "
                f"found {event.reward.shape}"
            )
        if event.reward is not event.raw_reward and event.first.any():
            event.reward = np.where(event.first, 0, event.reward)

    return call


def _action_call(member: Connector) -> Call:
    if member._needs_spaces and member._inputs is None:
        return _refusal(member)
    if is_stock(member) or member._inputs is None:
        return member.on_env_action
    taken = Layout(member.action_space, f"{member.name}: action")
    given = Layout(member._inputs[1], f"{member.name}: against the environment's space, action")

    def call(event: EnvAction) -> None:
        leaves = taken.arrays(event.action, action_rows(event))
        event.action = taken.join(leaves)
        _call_hook(member, member.on_env_action, event)
        event.action = given.fit(event.action, len(leaves[0]))

    return call


def action_rows(event: EnvAction) -> int | None:
    """Return how many rows the action must have, if the event says."""
    return None if event.slots is None else len(event.slots)
