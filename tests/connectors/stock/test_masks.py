"""An action mask passes filters and stacks unchanged, unless `keys` names it."""

import ast
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, MultiBinary

from rlbus import connectors as c
from rlbus.connectors import ConnectorError, Pipeline
from support.masked_cases import CASES, MASKED, Stack, go_on
from support.steps import assert_same, box, ready

OBS = {"observation": [1.0, 2.0], "action_mask": np.int8([1, 0, 1])}


@pytest.mark.parametrize("keys", [None, ["obs"]])
def test_a_mask_is_left_alone_at_any_depth(keys):
    members = c.MeanStdFilter(), c.PrevActionsPrevRewards(0, 1), c.FrameStack(2, keys=keys)
    pipeline = ready(*members, obs=MASKED)
    assert pipeline.observation_space["obs"]["action_mask"] == MASKED["action_mask"]
    pipeline.start({"observation": [3.0, 4.0], "action_mask": np.int8([0, 1, 1])})
    seen = pipeline.observe(OBS)["obs"]
    assert_same(
        seen, {"observation": [0, 0, -(0.5**0.5), -(0.5**0.5)], "action_mask": [1, 0, 1]}, 1e-5
    )
    assert seen["action_mask"].dtype == np.int8


def test_keys_can_name_a_mask_at_any_depth():
    stack = c.FrameStack(2, keys=["agent", "action_mask"])
    seen = ready(stack, obs=Dict(agent=MASKED)).start({"agent": OBS})
    assert_same(seen["agent"], {"observation": [0, 0, 1, 2], "action_mask": [0, 0, 0, 1, 0, 1]})
    seen = ready(c.MeanStdFilter(keys=["action_mask"]), obs=MASKED).start(OBS)
    assert_same(seen, {"observation": [1, 2], "action_mask": [0, 0, 0]})
    with pytest.raises(ConnectorError, match=r"keys among \['x'\]"):
        ready(c.FrameStack(2, keys=["action_mask"]), obs=Dict(x=box(1)))


def test_a_mask_alone_passes():
    pipeline = ready(c.MeanStdFilter(), c.FrameStack(2), obs=Dict(action_masks=MultiBinary(2)))
    assert_same(pipeline.start({"action_masks": [1, 0]}), {"action_masks": [1, 0]})


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("release", ["v1", "v2"])
def test_what_was_stored_with_its_masks_changed_gives_what_it_gave(release, name, tmp_path):
    c.register_connector("Stack", Stack)
    folder, (space, members) = (
        Path(__file__).parents[2] / "formats" / release / "masks",
        CASES[name],
    )
    stored = pickle.loads((folder / f"{name}.pickle").read_bytes())
    opened = Pipeline.load(folder / f"{name}.npz", training=True), pickle.loads(stored["pickle"])
    for pipeline in opened:
        pipeline.save(tmp_path / "again.npz")
        for one in (Pipeline.load(tmp_path / "again.npz", training=True), pipeline):
            assert_same(go_on(one, space), stored["expected"], 1e-6)

    # A script that is unchanged is told which keys to write, and they work.
    connectors = members()
    for connector in connectors:
        with pytest.raises(ConnectorError, match=r"saved with keys=.*action_mask") as refusal:
            Pipeline(connectors).copy().load_state_dict(stored["state"])
        connector.keys = ast.literal_eval(re.search(r"keys=(\[.*?\])", str(refusal.value))[1])
    (pipeline := Pipeline(connectors).setup(space, Discrete(3))).load_state_dict(stored["state"])
    assert_same(go_on(pipeline, space), stored["expected"], 1e-6)
