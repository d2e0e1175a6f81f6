"""The spaces of a simulator that does not declare them."""

import numpy as np
from gymnasium import spaces

from rlbus.connectors import ConnectorError, Pipeline
from rlbus.connectors.spaces.derived import unbounded
from rlbus.utils import arrays
from rlbus.utils.trees import rebuild
from rlbus.utils.types import Array, Space, Tree

# A pipeline is set up with both spaces, also when none of its members looks at actions.
UNKNOWN = spaces.Box(-np.inf, np.inf, ())


def spaces_for(pipeline: Pipeline, *given: Space | None) -> list[Space | None]:
    """Fill in the spaces that were not given."""
    known = pipeline.input_spaces or (None, None)
    obs, action = (old if new is None else new for new, old in zip(given, known, strict=True))
    if action is None:
        for one in pipeline.connectors():
            if one.needs_spaces and one.hears("on_env_action"):
                raise ConnectorError(f"{one.name} works on actions, so Stream needs action_space")
    return [obs, UNKNOWN if action is None else action]


def space_of_rows(batch: Tree) -> Space:
    """Return boxes with no bounds, in the form of one row."""
    space: Space = rebuild(batch, _box_of_rows, spaces.Dict, spaces.Tuple)
    return space


def _box_of_rows(batch: Array) -> Space:
    if not arrays.is_array(batch) or arrays.dtype_of(batch).kind not in "fiub":
        raise ConnectorError(
            f"Stream needs observation_space, as it cannot tell one from {arrays.describe(batch)}"
        )
    return unbounded(tuple(batch.shape[1:]), arrays.dtype_of(batch))
