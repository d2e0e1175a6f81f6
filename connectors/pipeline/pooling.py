"""Pooling the statistics of several pipelines, exactly, by sending only what is new."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from rlbus.connectors.base import Connector, check_width
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.composite import Composite, state_of
from rlbus.connectors.state.statistics import NOTHING, Moments, RunningStats
from rlbus.utils.testing import difference

Data = Mapping[str, Mapping[str, Any]]


def parse(pipeline: Composite, batch: Iterable[Data]) -> list[tuple[RunningStats, list[Moments]]]:
    """Check statistics from elsewhere against the pipeline, and pair them with its own."""
    found = pipeline.running_stats()
    parsed: dict[str, list[Moments]] = {key: [] for key in found}
    for data in batch:
        if data.keys() != found.keys():
            raise ConnectorError(f"expected statistics for {list(found)}, found {list(data)}")
        for key, moments in parsed.items():
            moments.append(Moments.from_data(data[key], key))
    for key, (owner, stats) in found.items():
        _check_widths(key, owner, stats, parsed[key])
    return [(stats, parsed[key]) for key, (_, stats) in found.items()]


def merge(stats: RunningStats, parts: Iterable[Moments]) -> Moments:
    # The parts are pooled first, so the large total is rounded once.
    return stats.merge(functools.reduce(Moments.plus, parts, NOTHING))


def synchronize(local: Composite, workers: Iterable[Composite]) -> None:
    """Merge what each worker has seen since last time into `local`, and give all the result.

    Raises:
        ConnectorError: The pipelines differ in members, settings or spaces, or in what a connector
            has learnt outside a `RunningStats`; or a worker has merged workers of its own.
            Nothing changes.
    """
    workers = list(workers)
    if local.is_view:
        raise ConnectorError("cannot synchronize into a frozen view; use the pipeline it follows")
    nodes = list(local.walk())
    spaces = [node.input_spaces for node in nodes]
    for number, worker in enumerate(workers):
        theirs = list(worker.walk())
        expected, got = _outline(nodes), _outline(theirs)
        if expected != got:
            raise ConnectorError(f"synchronize: worker {number} must be {expected}, found {got}")
        for index, node in enumerate(theirs):
            if isinstance(node, Composite) or node.input_spaces is None:
                continue
            _check_other_state(nodes[index], node)
            spaces[index] = spaces[index] or node.input_spaces
            if node.input_spaces != spaces[index]:
                raise ConnectorError(
                    f"synchronize: {node.name} of worker {number} must have the spaces "
                    f"{spaces[index]}, found {node.input_spaces}"
                )
    found = [worker.running_stats() for worker in workers]
    groups = []
    for key, (owner, stats) in local.running_stats().items():
        # Views and concurrent filters share one object, whose samples must count once.
        others = {id(theirs[key][1]): theirs[key][1] for theirs in found}
        others.pop(id(stats), None)
        _check_widths(key, owner, stats, [other.moments for other in others.values()])
        if not all(other.may_work_for(stats) for other in others.values()):
            raise ConnectorError(
                f"synchronize: a worker's {key} holds samples of other workers, which this "
                "pipeline may or may not have; give all the workers to one call"
            )
        groups.append((stats, others.values()))
    for worker in workers:
        for mine, other in zip(nodes, worker.walk(), strict=True):
            if isinstance(mine, Composite) and isinstance(other, Composite):
                mine.learn_from(other)
    for stats, group in groups:
        known = stats.moments
        pooled = merge(stats, [one.take_new(known) for one in group])
        for one in group:
            one.adopt(pooled)


def _check_other_state(local: Connector, worker: Connector) -> None:
    if worker.training and type(worker).state_dict is not Connector.state_dict:
        mine, theirs = ({**state_of(one, False), "statistics": None} for one in (local, worker))
        if found := difference(theirs, mine, at="a worker's state"):
            raise ConnectorError(
                f"synchronize: {worker.name} learns what cannot be pooled ({found}); keep that in "
                "a RunningStats, or pool only the statistics with merge_statistics"
            )


def _outline(nodes: list[Connector]) -> list[str]:
    return [
        str(node.labels()) if isinstance(node, Composite) else _settings(node) for node in nodes
    ]


def _settings(connector: Connector) -> str:
    try:
        config = connector.config()
    except ConnectorError:
        return connector.name
    # Only plain settings compare across processes; the text of other objects holds an address.
    plain = (int, float, str, list, dict, type(None))
    return f"{connector.name}({ {k: v for k, v in config.items() if isinstance(v, plain)} })"


def _check_widths(key: str, owner: Connector, stats: RunningStats, parts: list[Moments]) -> None:
    widths = {len(moments.mean) for moments in (stats.moments, *parts) if moments.samples}
    if len(widths) > 1:
        raise ConnectorError(f"{key}: expected statistics of one width, found {sorted(widths)}")
    for moments in parts:
        check_width(owner, stats, moments)
