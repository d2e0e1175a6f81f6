"""Pooling the statistics of several pipelines, exactly, by sending only what is new."""

import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from rlbus.connectors.base import Connector, check_width
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.node import Branch, node_of, statistics_of, walk
from rlbus.connectors.pipeline.wiring import learn_spaces
from rlbus.connectors.state.statistics import NOTHING, Moments, RunningStats

if TYPE_CHECKING:
    from rlbus.connectors.pipeline.pipeline import Pipeline

Data = Mapping[str, Mapping[str, Any]]


def parse(pipeline: "Pipeline", batch: Iterable[Data]) -> list[tuple[RunningStats, list[Moments]]]:
    """Check statistics from elsewhere against the pipeline, and pair them with its own."""
    found = statistics_of(pipeline)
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
    new = functools.reduce(Moments.plus, parts, NOTHING)
    with stats.lock:
        stats.take_new()
        pooled = stats.moments.plus(new)
        stats.adopt(pooled)
    return pooled


def synchronize(local: "Pipeline", workers: Iterable["Pipeline"]) -> None:
    """Merge what each worker has seen since last time into `local`, and give all the result.

    Pipelines that differ in members, settings or spaces are refused before anything changes.
    """
    workers = list(workers)
    if local.is_view:
        raise ConnectorError("cannot synchronize into a frozen view; use the pipeline it follows")
    nodes = list(walk(local))
    spaces = [node.input_spaces for node in nodes]
    for number, worker in enumerate(workers):
        theirs = list(walk(worker))
        expected, got = _outline(nodes), _outline(theirs)
        if expected != got:
            raise ConnectorError(f"synchronize: worker {number} must be {expected}, found {got}")
        for index, node in enumerate(theirs):
            if isinstance(node, Branch) or node.input_spaces is None:
                continue
            spaces[index] = spaces[index] or node.input_spaces
            if node.input_spaces != spaces[index]:
                raise ConnectorError(
                    f"synchronize: {node.name} of worker {number} must have the spaces "
                    f"{spaces[index]}, found {node.input_spaces}"
                )
    found = [statistics_of(worker) for worker in workers]
    groups = []
    for key, (owner, stats) in statistics_of(local).items():
        # Views and concurrent filters share one object, whose samples must count once.
        others = {id(theirs[key][1]): theirs[key][1] for theirs in found}
        others.pop(id(stats), None)
        _check_widths(key, owner, stats, [other.moments for other in others.values()])
        groups.append((stats, others.values()))
    for worker in workers:
        learn_spaces(local, worker)
    for stats, group in groups:
        known = stats.moments
        pooled = merge(stats, [other.take_new(known) for other in group])
        for other in group:
            other.adopt(pooled)


def _outline(nodes: list[Connector]) -> list[str]:
    return [
        str(node_of(node).labels()) if isinstance(node, Branch) else _settings(node)
        for node in nodes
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
