import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text

from rlbus import connectors as c
from rlbus.connectors import Connector, ConnectorError, Pipeline
from rlbus.events import Bus, EnvAction, EnvironmentCreated, EnvStep
from support.steps import assert_same, box, ready, start, step


class Peak(Connector):
    """A user's connector that keeps its own statistic."""

    peak = 1.0

    def on_env_step(self, event):
        if self.training:
            self.peak = max(self.peak, float(event.obs.max()))
        event.obs = event.obs / self.peak

    def state_dict(self):
        return {"peak": self.peak}

    def load_state_dict(self, state):
        self.peak = state["peak"]


class Buttons(Connector):
    """Changes both spaces, and needs a flat observation to do so."""

    def setup(self, observation_space, action_space):
        self.observation_space = box(observation_space.shape[0])
        self.action_space = Discrete(2)
        self.ends = np.stack([action_space.low, action_space.high])

    def on_env_step(self, event):
        pass

    def on_env_action(self, event):
        event.action = self.ends[event.action]


def test_a_bus_sets_the_pipeline_up_and_runs_it_first(bus):
    pipeline, seen = Pipeline([c.FrameStack(2), c.NormalizeActions()]), []
    bus.subscribe(EnvStep, lambda event: seen.append((event.obs, event.raw_obs)), priority=99)
    bus.add(pipeline)
    bus.emit(EnvironmentCreated(observation_space=Box(1, 5, (1,)), action_space=Box(0, 10, (1,))))
    assert (pipeline.observation_space, pipeline.action_space) == (
        Box(0, 5, (2,)),
        Box(-1, 1, (1,)),
    )
    bus.emit(start(3))
    bus.emit(start(4, source="eval"))
    assert_same(seen, [([[0, 3]], [[3]]), ([[4]], [[4]])])
    event = bus.emit(EnvAction(action=np.array([[0.5]])))
    assert_same((event.action, event.policy_action), ([[7.5]], [[0.5]]))


def test_action_spaces_chain_backwards_while_observation_spaces_chain_forwards():
    members = c.PrevActionsPrevRewards(1, 0), c.Flatten(), Buttons(), c.NormalizeActions()
    pipeline = ready(*members, obs=Dict({"x": box(1)}), act=Box(0, 10, (1,)))
    assert (pipeline.observation_space, pipeline.action_space) == (box(3), Discrete(2))
    pipeline.start({"x": [0]})
    assert pipeline.act(1) == [10]
    assert_same(pipeline.observe({"x": [4]}), [4, 0, 1])


def test_setting_up_again_keeps_the_statistics_or_refuses():
    pipeline = ready(c.MeanStdFilter(), c.FrameStack(2))
    pipeline(start(1, 3))
    assert pipeline.setup(box(1), Discrete(2)) is pipeline
    with pytest.raises(ConnectorError, match=r"MeanStdFilter.* 1 values.*found 2"):
        pipeline.setup(box(2), Discrete(2))
    assert (pipeline[0].count, pipeline.observation_space.shape) == (2, (2,))
    assert pipeline(step(2, 2)).obs[1, 0] == pytest.approx(0.70711, abs=1e-4)


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (EnvStep(obs=np.zeros((2, 3), np.uint8), reward=[0, 0]), r"\(2, 1\).*found \(2, 3\)"),
        (EnvStep(obs=np.zeros((3, 1), np.uint8), reward=[0, 0]), r"2 rows.*found \(3, 1\)"),
        (EnvStep(obs=np.full((2, 1), 0.5), reward=[0, 0]), "uint8, found float64"),
        (EnvStep(obs=np.full((2, 1), 300), reward=[0, 0]), "uint8, found int64"),
        (EnvStep(obs=np.full((2, 1), "a"), reward=[0, 0]), "uint8, found dtype <U1"),
        (EnvStep(obs={"x": np.zeros((2, 1))}, reward=[0, 0]), "uint8, found dict"),
        (EnvStep(obs=np.zeros((1, 1), np.uint8), reward=[0]), "expected 2 rows, found 1"),
        (EnvStep(obs=np.zeros((3, 1), np.uint8), reward=[0] * 3), "expected 2 rows, found 3"),
    ],
)
def test_a_wrong_batch_names_the_member_and_both_values(event, message):
    pipeline = ready(c.FrameStack(2), obs=Box(0, 255, (1,), np.uint8))
    pipeline(EnvStep.start(np.array([[1], [2]], np.uint8)))
    with pytest.raises(ConnectorError, match=f"FrameStack.*{message}"):
        pipeline(event)
    assert_same(pipeline(EnvStep(obs=np.array([[3], [4]]), reward=[0, 0])).obs, [[1, 3], [2, 4]])


def test_a_pipeline_without_spaces_says_so():
    pipeline = Pipeline([c.FrameStack(2)])
    for use in (lambda: pipeline(start(1)), lambda: pipeline.start([1])):
        with pytest.raises(ConnectorError, match="setup"):
            use()


def test_a_frozen_view_follows_the_statistics_with_its_own_history():
    pipeline = ready(c.MeanStdFilter(destd=False), c.FrameStack(2))
    view = pipeline.frozen()
    pipeline(start(1, 3))
    assert_same(view(start(7)).obs, [[0, 5]])
    assert_same(pipeline(step(4, 4)).obs, [[-1, 1], [1, 1]])
    assert_same(view(step(7)).obs, [[5, 4]])
    assert pipeline[0].count == 4
    for change in (
        lambda: setattr(view, "training", True),
        lambda: view.load_state_dict(pipeline.state_dict()),
        lambda: view.append(c.Flatten()),
    ):
        with pytest.raises(ConnectorError, match="frozen view"):
            change()


def test_a_view_follows_a_users_own_state_and_later_edits():
    pipeline = ready(Peak())
    view = pipeline.frozen()
    pipeline(start(4))
    assert (view.start([8.0]), view(start(8)).obs, pipeline[0].peak) == (2, 2, 4)
    pipeline.start([16.0])
    assert pipeline[0].peak == 16
    pipeline.append(c.FrameStack(2))
    assert_same(view(start(8)).obs, [[0, 0.5]])
    assert_same(view.start([8.0]), [0, 0.5])


def test_a_view_of_many_agents_follows_a_users_own_state():
    pipeline = c.PerAgent({"p": Pipeline([Peak()])}, {"a": "p"}).setup(box(1), Discrete(2))
    view = pipeline.frozen()
    pipeline(start(4, agent_ids="a"))
    assert view(start(8, agent_ids="a")).obs == 2


def test_serving_keeps_its_own_history_and_updates_until_frozen():
    pipeline = ready(c.FrameStack(2), c.MeanStdFilter(demean=False, destd=False))
    pipeline(start(1))
    assert_same(pipeline.start([5]), [0, 5])
    assert_same(pipeline(step(2)).obs, [[1, 2]])
    pipeline.training = False
    assert_same(pipeline.observe([6]), [5, 6])
    assert (pipeline[1].count, pipeline.is_updating) == (3, False)


def test_state_resumes_exactly_even_before_set_up():
    def make():
        return Pipeline([c.MeanStdFilter(), Pipeline([c.FrameStack(3)]), c.NormalizeReward()])

    pipeline, resumed = make().setup(box(1), Discrete(2)), make()
    pipeline(start(1, 2))
    pipeline(step(3, 5, reward=[1, 4], terminated=[0, 1]))
    pipeline.start([9])
    state = pipeline.state_dict()
    resumed.load_state_dict(state)
    assert_same(resumed.state_dict(), state)
    one, other = (p(step(4, 0, first=[0, 1])) for p in (pipeline, resumed))
    assert_same((one.obs, one.reward), (other.obs, other.reward))
    assert_same(pipeline.observe([2]), resumed.observe([2]))


def test_a_state_without_slots_suits_another_number_of_environments():
    old, new = (ready(c.FrameStack(2), c.MeanStdFilter(False, False)) for _ in range(2))
    old(start(1, 2, 3))
    new(start(7))
    new.load_state_dict(old.state_dict(), slots=False)
    assert_same(new(step(8)).obs, [[7, 8]])
    assert new[1].count == 4


@pytest.mark.parametrize(
    "other",
    [
        ready(c.MeanStdFilter()),
        ready(c.MeanStdFilter(), c.FrameStack(3)),
        ready(c.MeanStdFilter(), c.FrameStack(2), obs=box(1, 1)),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(other):
    pipeline = ready(c.MeanStdFilter(), c.FrameStack(2))
    pipeline(start(1, 2))
    before = pipeline.state_dict()
    for state in (other.state_dict(), {"weights": 1}):
        with pytest.raises(ConnectorError):
            pipeline.load_state_dict(state)
    assert_same(pipeline.state_dict(), before)


def test_members_are_found_and_edited():
    stack = c.FrameStack(2)
    pipeline = ready(stack)
    pipeline.prepend(c.MeanStdFilter())
    pipeline.append(c.FrameStack(3))
    pipeline.insert_before("MeanStdFilter", c.Flatten())
    pipeline.insert_after(c.MeanStdFilter, c.ClipActions())
    names = ["Flatten", "MeanStdFilter", "ClipActions", "FrameStack", "FrameStack"]
    assert [member.name for member in pipeline] == names
    assert pipeline.observation_space.shape == (6,)
    with pytest.raises(ConnectorError, match=r"\[3, 4\]"):
        pipeline["FrameStack"]
    pipeline.remove(-1)
    assert pipeline["FrameStack"] is pipeline[c.FrameStack] is pipeline[3] is stack
    assert pipeline.start([1]).shape == (2,)


def test_an_edit_that_cannot_work_changes_nothing():
    pipeline = ready(c.MeanStdFilter())
    pipeline(start(1, 2))
    with pytest.raises(ConnectorError, match="no member 'Nope'"):
        pipeline.insert_before("Nope", c.Flatten())
    with pytest.raises(ConnectorError, match="statistics"):
        pipeline.prepend(c.FrameStack(2))
    with pytest.raises(ConnectorError, match="twice"):
        pipeline.append(pipeline[0])
    with Bus() as bus, bus.add(pipeline), pytest.raises(ConnectorError, match="before attaching"):
        pipeline.append(c.FrameStack(2))
    assert (len(pipeline), pipeline.start([1]).shape) == (1, (1,))


def test_a_pipeline_is_attached_to_one_source_at_a_time(bus):
    pipeline = Pipeline([c.FrameStack(2)])
    with bus.add(pipeline):
        for twice in (pipeline, Pipeline([pipeline]), Pipeline([pipeline[0]])):
            with pytest.raises(ConnectorError, match=r"frozen\(\)"):
                Bus().add(twice, source="eval")
        bus.add(pipeline.frozen(), source="eval").cancel()
    assert bus.handlers == (pipeline,)
    bus.add(pipeline, source="other")
    assert (bus.handlers, pipeline.source) == ((pipeline,), "other")


@pytest.mark.parametrize(
    "options", [{"when": bool}, {"every": 2}, {"once": True}, {"on_error": "log"}]
)
def test_a_pipeline_refuses_to_skip_steps(bus, options):
    with pytest.raises(TypeError, match="every step"):
        bus.add(Pipeline([]), **options)


def test_mistakes_in_a_users_connector_are_named(bus):
    class Misspelt(Connector):
        def on_env_steps(self, event):
            pass

    class Returns(Connector):
        def on_env_step(self, event):
            return event.obs * 2

    class Undeclared(Connector):
        def on_env_step(self, event):
            event.obs = np.tile(event.obs, 2)

    with pytest.raises(TypeError, match="on_env_step"):
        Pipeline([Misspelt()])
    with pytest.raises(TypeError, match=r"Pipeline\(\[Peak"):
        bus.add(Peak())
    with pytest.raises(ConnectorError, match=r"Returns.*assigns"):
        ready(Returns())(start(1))
    with pytest.raises(ConnectorError, match=r"Undeclared.*declared space.*\(1, 2\)"):
        ready(Undeclared())(start(1))


def test_leaves_that_are_not_arrays_pass_a_filter():
    pipeline = ready(c.MeanStdFilter(), obs=Dict({"task": Text(9), "x": box(1)}))
    assert_same(pipeline.start({"task": "go", "x": [4]}), {"task": "go", "x": [0]})
    with pytest.raises(ConnectorError, match=r"FrameStack: obs\['task'\].*Text"):
        pipeline.append(c.FrameStack(2))


def test_config_is_json_and_rebuilds_the_pipeline():
    views = c.Views({"obs": c.ViewRequirement(shift="-1:0")})
    state = c.StateBuffer({"h": (np.zeros(2, np.float32), np.ones((1, 1), np.int8))})
    pipeline = Pipeline([c.MeanStdFilter(clip=np.float32(2)), Pipeline([views, state])])
    rebuilt = Pipeline.from_config(json.loads(json.dumps(pipeline.config(), allow_nan=False)))
    assert rebuilt.config() == pipeline.config()
    spaces = [p.setup(box(1), Discrete(2)).observation_space for p in (pipeline, rebuilt)]
    assert spaces[0] == spaces[1]
    assert c.get_connector("FrameStack", num_frames=3).num_frames == 3
    with pytest.raises(ConnectorError, match="frames"):
        c.get_connector("FrameStack", frames=3)


def test_print_shows_what_each_member_takes_and_gives():
    text = str(ready(c.FrameStack(2), c.NormalizeActions(), obs=Box(0, 1, (3,)), act=Box(0, 4, ())))
    assert "obs     Box(0, 1, (3,), float32) -> Box(0, 1, (6,), float32)" in text
    assert "action  Box(-1, 1, (), float32) -> Box(0, 4, (), float32)" in text


def test_replay_says_what_it_lacks():
    pipeline = ready(c.PrevActionsPrevRewards())
    obs = np.zeros((4, 1))
    with pytest.raises(ConnectorError, match="needs the episode's rewards"):
        pipeline.replay(obs, [0, 0, 0])
    with pytest.raises(ConnectorError, match=r"expected 3 actions.*found 2"):
        pipeline.replay(obs, [0, 0], [0, 0, 0])
    with pytest.raises(ConnectorError, match="lookback=4"):
        pipeline.replay(obs, lookback=4)


def test_a_history_never_cuts_text():
    history = c.History(np.array("    "), 2)
    assert history.push(np.array(["left"]), start(0)).tolist() == [["    ", "left"]]
    with pytest.raises(ConnectorError, match="text would be cut"):
        history.push(np.array(["right"]), step(0))


@pytest.mark.slow
@pytest.mark.parametrize("keep", [False, True])
def test_under_jit_it_says_what_to_use(keep):
    jax = pytest.importorskip("jax")
    members = [c.MeanStdFilter(), c.FrameStack(2), c.NormalizeActions()]
    pipeline = Pipeline(members, keep).setup(box(1), Box(0, 4, (1,)))
    for use in (
        lambda x: pipeline(EnvStep.start(x)).obs,
        lambda x: pipeline(EnvStep(obs=x, reward=x[0])).obs,
        lambda x: pipeline(EnvAction(action=x)).action,
        lambda x: pipeline.start(x[0]),
        lambda x: pipeline.act(x[0]),
        lambda x: pipeline.replay(x),
    ):
        with pytest.raises(TypeError, match=r"rlbus\.adapters\.jax\.functional\(pipeline\)"):
            jax.jit(use)(np.ones((1, 1), np.float32))
    assert pipeline[0].count == 0
