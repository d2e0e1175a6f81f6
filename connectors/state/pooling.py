"""Pooling the statistics of several pipelines, exactly, by sending only what is new."""

import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.members import Members
from rlbus.connectors.state.statistics import NOTHING, Moments, RunningStats

if TYPE_CHECKING:
    from rlbus.connectors.pipeline.pipeline import Pipeline

Data = Mapping[str, Mapping[str, Any]]


def find(connector: Connector, path: str = "") -> dict[str, tuple[Connector, RunningStats]]:
    """Return every `RunningStats` with its owner, by a key such as `"0:MeanStdFilter.stats"`."""
    if not isinstance(connector, Members):
        parts = connector._parts(RunningStats)
        return {f"{path}.{name}": (connector, stats) for name, stats in parts.items()}
    found = {}
    for label, member in zip(connector._labels(), connector.members, strict=True):
        found.update(find(member, f"{path}/{label}" if path else label))
    return found


def parse(pipeline: "Pipeline", batch: Iterable[Data]) -> list[tuple[RunningStats, list[Moments]]]:
    """Check statistics from elsewhere against the pipeline, and pair them with its own."""
    found = find(pipeline)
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
        stats._take_new()
        pooled = stats.moments.plus(new)
        stats._adopt(pooled)
    return pooled


def synchronize(local: "Pipeline", workers: Iterable["Pipeline"]) -> None:
    """Merge what each worker has seen since last time into `local`, and give all the result.

    Pipelines that differ in members, settings or spaces are refused before anything changes.
    """
    workers = list(workers)
    local._refuse_view("synchronize into")
    nodes = list(local._walk())
    spaces = [node._inputs for node in nodes]
    for number, worker in enumerate(workers):
        theirs = list(worker._walk())
        expected, got = _outline(nodes), _outline(theirs)
        if expected != got:
            raise ConnectorError(f"synchronize: worker {number} must be {expected}, found {got}")
        for index, node in enumerate(theirs):
            if isinstance(node, Members) or node._inputs is None:
                continue
            spaces[index] = spaces[index] or node._inputs
            if node._inputs != spaces[index]:
                raise ConnectorError(
                    f"synchronize: {node.name} of worker {number} must have the spaces "
                    f"{spaces[index]}, found {node._inputs}"
                )
    found = [find(worker) for worker in workers]
    groups = []
    for key, (owner, stats) in find(local).items():
        # Views and concurrent filters share one object, whose samples must count once.
        others = {id(theirs[key][1]): theirs[key][1] for theirs in found}
        others.pop(id(stats), None)
        _check_widths(key, owner, stats, [other.moments for other in others.values()])
        groups.append((stats, others.values()))
    for worker in workers:
        local._learn_spaces(worker)
    for stats, group in groups:
        known = stats.moments
        pooled = merge(stats, [other._take_new(known) for other in group])
        for other in group:
            other._adopt(pooled)


def _outline(nodes: list[Connector]) -> list[str]:
    return [str(node._labels()) if isinstance(node, Members) else _settings(node) for node in nodes]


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
    for width in widths:
        owner._check_features(stats, width)
