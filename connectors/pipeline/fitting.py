"""Learning a pipeline's statistics from recorded episodes."""

import itertools
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.composite import Composite, load_state, state_of
from rlbus.connectors.pipeline.episodes import Episode, Windows, is_one_episode, one_window
from rlbus.connectors.pipeline.replaying import Replayer
from rlbus.connectors.pipeline.serving import layouts_of
from rlbus.connectors.pipeline.views import twin_of
from rlbus.connectors.spaces.layout import Layout
from rlbus.utils import arrays
from rlbus.utils.trees import map_leaves, take_rows
from rlbus.utils.types import Tree

_SIDE_BY_SIDE = 64  # episodes, where each step depends on the one before


def fit(pipeline: Composite, given: Episode, agent_id: Hashable) -> None:
    """Let a copy learn from all the episodes, and only then give the pipeline what it learnt."""
    layouts, twin = layouts_of(pipeline, agent_id), twin_of(pipeline, is_view=False)
    pairs = zip(pipeline.connectors(agent_id), twin.connectors(agent_id), strict=True)
    learners = [
        (connector, learner)
        for connector, learner in pairs
        if connector.training and (given.rewards is not None or not connector.learns_from_rewards)
    ]
    replayer = Replayer(twin, agent_id)
    windows = (
        one_window(episode, layouts, pipeline.keep_tensors, "fit")
        for episode in _episodes(given, layouts[0])
    )
    # A discounted return runs along the episode, so it is learnt step by step.
    at_once = None if any(one.learns_from_rewards for one, _ in learners) else replayer.at_once
    size = _SIDE_BY_SIDE if replayer.is_all_stock and at_once is None else 1
    while group := list(itertools.islice(windows, size)):
        for window in group:
            replayer.check_needs(window, "fit")
        if at_once is not None:
            at_once.run(group[0], 0)
        else:
            _side_by_side(replayer, group)
    for connector, learner in learners:
        load_state(connector, state_of(learner, slots=False), slots=False)


def _episodes(given: Episode, layout: Layout) -> Iterator[Episode]:
    observations = given.observations
    if not isinstance(observations, Iterable):
        raise ConnectorError(f"fit: expected observations, found {observations!r:.80}")
    if isinstance(observations, Iterator):
        head = list(itertools.islice(observations, 1))
        observations = itertools.chain(head, observations)
        if is_one_episode(head, layout):
            observations = list(observations)
    if not isinstance(observations, Iterator) and is_one_episode(observations, layout):
        yield given._replace(observations=observations)
        return
    columns = {name: one for name, one in given._asdict().items() if one is not None}
    for row in itertools.zip_longest(*(columns | {"observations": observations}).values()):
        if any(part is None for part in row):
            raise ConnectorError(f"fit: expected {', '.join(columns)} for each of the episodes")
        yield given._replace(**dict(zip(columns, row, strict=True)))


def _side_by_side(replayer: Replayer, episodes: list[Windows]) -> None:
    """Give each episode a slot, the longest first, so that those still running are a prefix."""
    episodes = sorted(episodes, key=lambda one: -one.first.size)
    lengths = np.array([one.first.size for one in episodes])
    starts = np.cumsum(lengths) - lengths
    columns = Windows(*zip(*episodes, strict=True))
    obs, actions, extras = map(_joined, (columns.observations, columns.actions, columns.extras))
    rewards = np.concatenate([one.rewards_before()[0] for one in episodes])
    for t in range(lengths[0]):
        slots = np.flatnonzero(lengths > t)
        rows = starts[slots] + t
        before = rows - slots - 1  # each episode has one action fewer than it has observations
        action, extra = (take_rows(one, before) if t else None for one in (actions, extras))
        first, named = np.full(len(slots), t == 0), slots if replayer.is_all_stock else None
        replayer.step(take_rows(obs, rows), action, rewards[rows], extra, first, named)


def _joined(windows: Iterable[Tree]) -> Tree:
    windows = [one for one in windows if one is not None]
    if not windows:
        return None
    return map_leaves(lambda *parts: arrays.concat([part[0, ...] for part in parts]), *windows)
