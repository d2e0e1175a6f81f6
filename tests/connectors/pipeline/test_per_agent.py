import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlbus import connectors as c
from rlbus.connectors import ConnectorError, PerAgent, Pipeline
from rlbus.events import (
    EnvAction,
    EnvironmentCreated,
    EnvStep,
    EpisodeStep,
    EpisodeTracker,
    PostprocessTrajectory,
)
from support.steps import assert_same, box, start, step


def teams():
    members = {team: Pipeline([c.MeanStdFilter(destd=False), c.FrameStack(2)]) for team in "rb"}
    return PerAgent(members, lambda agent: agent[0]).setup(box(1), Discrete(2))


def test_a_policy_shares_statistics_and_each_agent_keeps_its_history():
    pipeline = teams()
    assert_same(
        pipeline(start(1, 50, 3, agent_ids=["r1", "b1", "r2"])).obs, [[0, -1], [0, 0], [0, 1]]
    )
    event = pipeline(step(5, 54, slots=[2, 1], agent_ids=["r2", "b1"], terminated=[1, 0]))
    assert_same(event.obs, [[1, 2], [0, 2]])
    assert event.policy_ids == ["r", "b"]
    assert_same(pipeline(start(7, slots=[2], agent_ids=["r3"])).obs, [[0, 3]])
    assert (pipeline["r"][0].count, pipeline["b"][0].count) == (4, 2)


def test_a_bad_row_in_one_policy_changes_no_other():
    pipeline, clean = teams(), teams()
    for one in (pipeline, clean):
        one(start(1, 2, agent_ids=["r1", "b1"]))
    with pytest.raises(ConnectorError, match="agent 'b1'"):
        pipeline(step(3, np.nan, agent_ids=["r1", "b1"]))
    assert_same(*(one(step(4, 5, agent_ids=["r1", "b1"])).obs for one in (pipeline, clean)))


@pytest.mark.parametrize("nest", [False, True])
def test_policies_with_different_spaces_join_save_and_serve(nest, tmp_path):
    policies = {
        "walk": Pipeline([c.FrameStack(2)]),
        7: Pipeline([c.Flatten(), c.NormalizeActions()]),
    }
    pipeline = PerAgent(policies, lambda agent: "walk" if agent[0] == "w" else 7)
    pipeline = Pipeline([pipeline, c.ClipReward(sign=True)]) if nest else pipeline
    pipeline.setup({"w1": box(1)}, {"w1": Discrete(2)})
    assert pipeline.setup_agent(("f", 1), Discrete(3), Box(0, 4, ())) == (box(3), Box(-1, 1, ()))
    assert pipeline.setup_agent("w2", box(1), Discrete(2)) == (box(2), Discrete(2))
    with pytest.raises(ConnectorError, match="'w3'"):
        pipeline.setup_agent("w3", box(5), Discrete(2))
    assert pipeline(EnvAction(action=np.array([0.5]), slots=[1], agent_ids=[("f", 1)])).action == [
        3
    ]
    pipeline.save(tmp_path / "p.npz")
    loaded = Pipeline.load(tmp_path / "p.npz")
    loaded.start([1], agent_id="w1")
    loaded.start([5], agent_id="w2")
    assert_same(loaded.start(2, agent_id=("f", 1)), [0, 0, 1])
    assert_same(loaded.observe([2], agent_id="w1"), [1, 2])
    assert_same(loaded.replay([[3], [4]], agent_id="w2"), [[0, 3], [3, 4]])
    with pytest.raises(ConnectorError, match=r"'w9'.*mapping"):
        loaded.start([1], agent_id="w9")
    (loaded[0] if nest else loaded).mapping = lambda agent: "walk"
    assert_same(loaded.start([1], agent_id="w9"), [0, 1])
    assert Pipeline.from_config(json.loads(json.dumps(pipeline.config()))).policy_for(("f", 1)) == 7


def test_one_event_cannot_hold_two_forms_of_output():
    pipeline = PerAgent({"x": Pipeline([c.FrameStack(2)]), "y": Pipeline()}, {"a": "x", "b": "y"})
    assert pipeline.setup(box(1), Discrete(2)).observation_space == {"x": box(2), "y": box(1)}
    with pytest.raises(ConnectorError, match="separate event"):
        pipeline(start(1, 2, agent_ids="ab"))


def test_different_spaces_without_per_agent_point_to_it():
    with pytest.raises(ConnectorError, match="PerAgent"):
        Pipeline([c.Flatten()]).setup({"a": box(1), "b": box(2)}, Discrete(2))


def test_a_mapping_is_asked_once_and_must_name_a_policy():
    answers = iter("xyz")
    pipeline = PerAgent({"x": Pipeline(), "y": Pipeline()}, lambda agent: next(answers))
    assert [p.policy_for(a) for p in (pipeline, pipeline.frozen()) for a in "ab"] == list("xyxy")
    with pytest.raises(ConnectorError, match="found 'z'"):
        pipeline.policy_for("c")
    with pytest.raises(ConnectorError, match="agent_ids"):
        pipeline(start(1))


def test_a_view_changes_nothing_and_a_state_resumes():
    pipeline = teams()
    pipeline(start(1, 3, agent_ids=["r1", "r2"]))
    assert_same(pipeline.frozen()(start(9, agent_ids=["r1"])).obs, [[0, 7]])
    resumed = teams()
    resumed.load_state_dict(pipeline.state_dict())
    assert_same(resumed(step(4, 4, agent_ids=["r1", "r2"])).obs, [[-1, 1], [1, 1]])


def test_trajectories_go_to_their_policy():
    policies = {"x": Pipeline([c.ReturnsToGo(0.5)]), "y": Pipeline([c.ReturnsToGo(1)])}
    pipeline = PerAgent(policies, {"a": "x"})
    batch = dict.fromkeys(("terminated", "truncated", "first"), np.zeros((2, 1), bool))
    batch["rewards"] = np.ones((2, 1))
    for address, total in (({"agent_id": "a"}, 1.5), ({"policy_id": "y"}, 2)):
        pipeline(PostprocessTrajectory(postprocessed_batch=batch, **address))
        assert batch["returns_to_go"][0, 0] == total
    with pytest.raises(ConnectorError, match="policy_id"):
        pipeline(PostprocessTrajectory(postprocessed_batch=batch))


@pytest.mark.parametrize("agent_ids", [None, ["a"]])
def test_step_hooks_see_the_same_values_for_one_agent_or_many(bus, agent_ids):
    inner = Pipeline([c.lambda_connector("TimesTen", lambda obs: obs * 10)()])
    bus.add(PerAgent({"p": inner}, {"a": "p"}) if agent_ids else inner)
    bus.add(EpisodeTracker())
    seen = []
    bus.subscribe(EpisodeStep, seen.append)
    bus.emit(EnvironmentCreated(observation_space=box(1), action_space=Discrete(2)))
    bus.emit(EnvStep.start(np.ones((1, 1)), agent_ids=agent_ids))
    bus.emit(step(2, agent_ids=agent_ids))
    (event,) = seen
    assert (event.obs, event.raw_obs, event.episode.get_observations(-1)) == (20, 2, 2)
    assert event.episode.policy_id == (agent_ids and "p")
