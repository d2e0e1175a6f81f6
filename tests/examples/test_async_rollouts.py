import asyncio
import runpy
from pathlib import Path

import pytest

from rlbus.traces import read_rollouts, read_trace

EXAMPLE = Path(__file__).parents[2] / "examples" / "async_rollouts.py"


@pytest.mark.slow
def test_it_learns_through_failures_until_its_groups_are_flat(tmp_path):
    asyncio.run(runpy.run_path(str(EXAMPLE))["main"](tmp_path))
    lines = read_trace(tmp_path / "trace.jsonl", "train_result")
    first, *_, last = (line["data"]["result"] for line in lines)
    assert first["episode_return_mean"] < 0.3 < 0.9 < last["episode_return_mean"]
    assert first["groups/flat"] < last["groups/flat"]
    outcomes = {(one["return"], one["reason"]) for one in read_rollouts(tmp_path)}
    assert outcomes == {(0, None), (1, None), (None, None), (None, "TimeoutError")}
