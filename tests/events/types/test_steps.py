import attrs
import numpy as np
import pytest

from rlbus.events import EnvAction, EnvStep, TrainResult
from support.libraries import tensor_libraries
from support.steps import start, step


def test_raw_values_are_set_on_construction():
    event, action = step(1, 2), EnvAction(action=np.ones(2))
    assert event.raw_obs is event.obs
    assert event.raw_reward is event.reward
    assert action.policy_action is action.action
    assert event.first.tolist() == [False, False]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reward": 1.0}, "batch of one"),
        ({"reward": np.ones((2, 1))}, r"\(2, 1\)"),
        ({"terminated": [True]}, r"2 rows.*terminated.*\(1,\)"),
        ({"truncated": np.zeros(3, bool)}, "truncated"),
        ({"slots": [0]}, "2 rows.*1"),
        ({"slots": [1, 1]}, "once"),
        ({"slots": [True, False]}, "not a mask"),
        ({"slots": [0, -1]}, "from 0"),
        ({"slots": [0, 10**12]}, "from 0"),
        ({"agent_ids": ["a"]}, "agent_ids"),
    ],
)
def test_a_malformed_step_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        step(1, 2, **fields)


def test_info_for_drops_masks_and_filler():
    info = {
        "x": np.array([7, 0]),
        "_x": np.array([True, False]),
        "lives": np.array([3, 2]),
        "deep": {"y": np.array([0.0, 0.5]), "_y": np.array([False, True])},
        "_deep": np.array([False, True]),
    }
    event = step(1, 2, info=info)
    assert event.info_for(0) == {"x": 7, "lives": 3}
    assert event.info_for(1) == {"lives": 2, "deep": {"y": 0.5}}
    assert step(1, 2, info=[{"a": 1}, {}]).info_for(0) == {"a": 1}
    assert step(1).info_for(0) == {}


def test_the_clock_counts_train_transitions_before_handlers_run(bus):
    seen = []
    bus.emit(start(0, 0, 0))
    bus.emit(step(1, 1, 1, terminated=[1, 0, 0], truncated=[1, 1, 0]))
    bus.subscribe(EnvStep, lambda _: seen.append(bus.clock.steps), priority=1e9)
    bus.emit(step(0, 0, 2, first=[1, 1, 0], terminated=[1, 0, 0]))
    for uncounted in ({"source": "eval"}, {"runner": 0}):
        bus.emit(step(1, terminated=[True], **uncounted))
        bus.emit(TrainResult(**uncounted))
    bus.relay(TrainResult())
    bus.emit(TrainResult())
    clock = bus.clock
    assert (seen[0], clock.steps, clock.episodes, clock.iterations) == (4, 4, 2, 1)


def test_the_clock_counts_a_games_own_steps(bus):
    bus.emit(start(0, 0, agent_ids="ab"))
    bus.emit(step(1, 1, agent_ids="ab", terminated=[1, 0]))
    bus.emit(step(2, slots=[1], agent_ids="b", terminated=[1]))
    assert (bus.clock.steps, bus.clock.agent_steps, bus.clock.episodes) == (2, 3, 1)


def test_the_clock_does_not_go_back(bus):
    with pytest.raises(ValueError, match="negative"):
        bus.clock.advance(steps=3, episodes=-1)
    assert bus.clock.steps == 0


def test_a_subclass_of_a_step_keeps_the_defaults():
    @attrs.define(kw_only=True)
    class CostlyStep(EnvStep):
        cost: float

    event = CostlyStep(obs=np.zeros((2, 1)), reward=[1, 2], cost=3.0)
    assert event.terminated.tolist() == [False, False] and event.raw_obs is event.obs


@tensor_libraries
def test_tensors_come_to_the_host_but_observations_and_infos_stay(library):
    costs = library([0.5, 1.5], np.float32)
    event = EnvStep(
        obs=costs,
        reward=costs,
        terminated=library([False, True]),
        slots=library([4, 7]),
        info={"cost": costs},
    )
    on_host = [event.reward.tolist(), event.terminated.tolist(), event.slots.tolist()]
    assert on_host == [[0.5, 1.5], [False, True], [4, 7]] and event.obs is costs
    assert float(event.info_for(1)["cost"]) == 1.5
