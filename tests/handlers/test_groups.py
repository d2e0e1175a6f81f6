import math
from contextlib import ExitStack

import numpy as np
import pytest

from rlbus.events import CheckpointLoaded, TrainResult, rollout
from rlbus.handlers import EarlyStop, Groups
from support.rollouts import figures, play


@pytest.fixture(autouse=True)
def groups(bus):
    bus.add(Groups())


def test_the_shares_are_of_the_rollouts_since_the_last_result(bus):
    assert figures(bus) == figures(bus) == {}
    play(bus, 1, 1, 1, version=2)
    play(bus, 0, version=0, truncated=True)
    play(bus, None, None, version=1, truncated=True)
    play(bus, 1, 1, version=0, truncated=True, error=OSError())
    play(bus, None, source="eval")
    assert figures(bus) == {
        "rollouts/failed": 2 / 8,
        "rollouts/truncated": 3 / 6,
        "rollouts/unscored": 2 / 6,
        "rollouts/lag": (2 + 1 + 1) / 6,
    }
    play(bus, 1, error=OSError())
    again = bus.emit(TrainResult()).result
    assert again == {"rollouts/failed": 1}
    assert bus.emit(TrainResult(result=again)).result == {}


@pytest.mark.parametrize("version", [None, "latest", 500])
def test_a_version_that_is_not_the_clocks_gives_no_lag(bus, version):
    play(bus, 1, version=version)
    assert "rollouts/lag" not in figures(bus)


def test_flat_groups_are_told_by_their_returns_and_by_each_score(bus):
    play(bus, {"a": 1, "b": 0}, {"a": 0, "b": 1}, group="equal sums")
    play(bus, {"a": 0.1, "b": 0.2}, {"a": 0.3, "b": 0}, group="equal but for rounding")
    play(bus, {"a": 1, "b": 0}, {"a": 1, "b": None}, {"a": None}, group="some unscored")
    play(bus, {"a": 1, "b": 0}, {"a": 1, "b": 5}, group=("a", "tuple"))
    play(bus, {"a": 7}, group="some unscored", error=OSError())
    play(bus, {"a": 1}, None, group="nothing to compare")
    play(bus, {"a": 1}, {"a": 1})
    assert figures(bus, "groups/") == {
        "groups/flat": 3 / 4,
        "groups/flat/a": 2 / 4,
        "groups/flat/b": 0,
    }


def test_a_group_counts_once_when_none_of_its_rollouts_is_open(bus):
    with ExitStack() as stack:
        late = stack.enter_context(rollout(bus, group="slow"))
        play(bus, 1, 1, group="slow")
        play(bus, 2, 2, group="quick")
        assert figures(bus)["groups/flat"] == 1
        assert figures(bus) == {}
        late.scores["judge"] = 0
    assert figures(bus)["groups/flat"] == 0
    play(bus, 5, 5, group="slow")  # an id may be used again
    assert figures(bus)["groups/flat"] == 1


def test_the_correlation_is_within_groups(bus):
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 20, (6, 5))
    totals = rng.normal(size=(6, 5)) + 0.1 * tokens
    hardness = np.arange(6)[:, None]  # long tasks are the hard ones, yet longer answers do better
    tokens, totals = tokens + 1000 * hardness, totals - 100 * hardness
    for group, row in np.ndindex(6, 5):
        play(bus, totals[group, row], tokens=tokens[group, row], group=group)
    play(bus, math.inf, 0, group="has no mean")
    centred = [(one - one.mean(1, keepdims=True)).ravel() for one in (tokens, totals)]
    assert figures(bus)["groups/length_correlation"] == pytest.approx(np.corrcoef(*centred)[0, 1])
    for length in (1, 2, 4):
        play(bus, 0.1, tokens=length, group=0)
    assert "groups/length_correlation" not in figures(bus)  # NaN would stop the run


def test_a_restore_forgets_what_it_undid(bus):
    play(bus, 1, 1, group=0)
    bus.emit(CheckpointLoaded())
    assert figures(bus) == {}


def test_a_stop_rule_waits_for_the_first_group_and_there_is_one_groups(bus):
    bus.add(EarlyStop("groups/flat", at_least=1))
    for _ in range(12):
        bus.emit(TrainResult())
    play(bus, 1, 1, group=0)
    bus.emit(TrainResult())
    assert bus.stop_requested
    with pytest.raises(ValueError, match="has a Groups already"):
        bus.add(Groups())
