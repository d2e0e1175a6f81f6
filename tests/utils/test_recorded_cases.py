"""The cases in rllib_cases.json are outputs recorded from RLlib 2.61."""

import json
from pathlib import Path

import numpy as np
import pytest

from rlbus import utils

CASES = json.loads((Path(__file__).parent / "rllib_cases.json").read_text())["cases"]


def cases(kind):
    found = [pytest.param(case, id=case["name"]) for case in CASES if case["kind"] == kind]
    assert found
    return pytest.mark.parametrize("case", found)


def assert_close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@cases("schedule")
def test_schedule(case):
    params = dict(case["params"])
    schedule = getattr(utils, params.pop("type") + "Schedule")(**params)
    assert_close([schedule(t) for t in case["input"]], case["expected"])
    assert_close([schedule.value(t) for t in case["input"]], case["expected"])


@cases("numpy")
def test_numeric_helper(case):
    params = dict(case["params"])
    arrays = {name: np.array(value) for name, value in case["input"].items()}
    found = getattr(utils, params.pop("fn"))(**arrays, **params)
    if isinstance(found, tuple):
        for name, value in zip(("outputs", "c", "h"), (found[0], *found[1]), strict=True):
            assert_close(value, case["expected"][name])
    else:
        assert_close(found, case["expected"])


@cases("constants")
def test_constants(case):
    assert {name: getattr(utils, name) for name in case["expected"]} == case["expected"]
