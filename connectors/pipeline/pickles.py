"""A pipeline as the versioned data that its pickle holds."""

import importlib
from typing import Any

from rlbus.connectors import pickling
from rlbus.connectors.pipeline.node import Branch, hold, node_of, walk
from rlbus.connectors.pipeline.policies import PolicyRouter
from rlbus.connectors.pipeline.serving import ServedEpisodes

_NOT_ATTRIBUTES = ("_node", "_training", "_keep_tensors", "bound_bus")


def to_data(pipeline: Branch) -> dict[str, Any]:
    node, own = node_of(pipeline), vars(pipeline)
    data = {
        "members": node.members,
        "attributes": {name: value for name, value in own.items() if name not in _NOT_ATTRIBUTES},
        "training": own.get("_training", True),
        "keep_tensors": pipeline.keep_tensors,
        "outer_action_space": node.outer_action_space,
        "router": node.router and node.router.to_data(),
        "origin": node.origin,
        "edits": node.edits,
        "served": node.served and (node.served.view, node.served.slots),
    }
    return pickling.stamped(data)


def fill(pipeline: Branch, data: dict[str, Any]) -> None:
    """Undo `to_data`, into a pipeline with an empty node."""
    if pickling.format_of(data) == 1:
        data = importlib.import_module("rlbus.connectors.migration").pipeline_data(data)
    vars(pipeline).update(
        data["attributes"], _training=data["training"], _keep_tensors=data["keep_tensors"]
    )
    node = node_of(pipeline)
    node.outer_action_space, node.edits = data["outer_action_space"], data["edits"]
    node.router = data["router"] and PolicyRouter.from_data(data["router"])
    node.origin = data["origin"]
    hold(pipeline, data["members"])
    # A view shares its origin's router. A served view is filled before its origin, others after.
    if node.origin is not None and "_node" in vars(node.origin):
        node.router = node_of(node.origin).router
    if data["served"]:
        view, slots = data["served"]
        node.served = ServedEpisodes(view)
        node.served.slots = dict(slots)
        for mine, twin in zip(walk(pipeline), walk(view), strict=False):
            if isinstance(mine, Branch) and isinstance(twin, Branch):
                node_of(twin).router = node_of(mine).router
