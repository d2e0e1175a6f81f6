"""What the wrappers of 0.1 and 0.2.0 stored, as the state of the `Stream` that each now has."""

import numpy as np

from rlbus.utils.trees import with_rows
from rlbus.utils.types import State


def upgrade_wrapper(state: State) -> State:
    """Format 1 did not name the wrapper, but each kind had keys of its own."""
    count, old = state["slots"]["num_envs"], state["slots"]["memory"]
    due, raw, adapter = None, None, {}
    if "seats" in old:  # a game, which is stored as it was
        return state
    if "last" in old:  # a bare stream
        raw = old["last"]
        due = None if raw is None else np.zeros(count, bool)
        if old["began"] is not None:
            raw = with_rows(raw, old["began"], old["first"])
    elif "due" in old:  # gymnasium's vector
        due, raw = old["due"], old["raw"]
        adapter = {"obs": old["obs"], "doubtful": old["doubtful"]}
    elif "ended" in old:  # gymnasium's single environment
        due = np.array([old["ended"]]) if old["began"] else None
    elif old["followed"].any():  # Stable-Baselines3
        due = ~old["followed"]
    memory = {"due": due, "due_in_record": None, "raw": raw, "adapter": adapter}
    return {"slots": {"num_envs": count, "memory": memory}}
