"""Evaluating, serving and replaying all give what a step through the pipeline gives."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlbus import connectors as c
from rlbus.connectors import Connector, PerAgent, Pipeline
from rlbus.events import EnvAction
from support.steps import assert_same, box, ready, start, step


class Scale(Connector):
    def __init__(self, factor):
        self.factor, self.shift = factor, 0.0

    def on_env_step(self, event):
        event.obs = event.obs * self.factor + self.shift


def firsts(pipeline, view):
    replayed = pipeline.replay([[1.0]])[0]
    seen = view(start(1)).obs[0], pipeline.start([1.0]), view.start([1.0]), replayed
    return [float(one[-1]) for one in (pipeline(start(1)).obs[0], *seen)]


@pytest.mark.parametrize(
    "change",
    [
        lambda scale: setattr(scale, "factor", 3.0),
        lambda scale: scale.factor.fill(3),
        lambda scale: setattr(scale, "shift", 2.0),
    ],
    ids=["assigned", "in place", "no argument"],
)
def test_every_kind_of_use_follows_a_change(change):
    scale = Scale(np.ones(1))
    pipeline = ready(Pipeline([scale]), c.FrameStack(2))
    view = pipeline.frozen()
    assert firsts(pipeline, view) == [1] * 5
    change(scale)
    assert firsts(pipeline, view) == [3] * 5


def test_an_assigned_setting_is_followed_in_mid_episode_and_the_frames_stay():
    pipeline = ready(Scale(1.0), c.FrameStack(2), c.ClipReward(limit=1))
    view, version = pipeline.frozen(), pipeline.version
    view(start(1)), pipeline.start([1.0]), pipeline(start(7))
    assert pipeline.version == version
    pipeline[0].factor, pipeline[2].limit = 3.0, 2.0
    assert pipeline.version > version
    event = view(step(2, reward=[9]))
    assert_same((event.obs[0], event.reward[0], pipeline.observe([2.0])), ([1, 6], 2, [1, 6]))


def test_a_view_keeps_a_setting_of_its_own():
    pipeline = ready(Scale(1.0), c.ClipReward(limit=1))
    view = pipeline.frozen()
    view[0].factor, view[0].shift = 5.0, 1.0
    pipeline[1].limit, pipeline[0].shift = 2.0, 9.0
    assert view(start(1)).obs == view.frozen()(start(1)).obs == 6


def test_a_view_keeps_what_it_worked_out_for_its_own_spaces():
    class Highest(Connector):
        def setup(self, observation_space, action_space):
            self.high = action_space.high

        def on_env_action(self, event):
            event.action = self.high[None]

    pipeline = ready(Highest(), act=Box(0, 1, (1,)))
    view = pipeline.frozen()
    pipeline.setup(box(1), Box(0, 5, (1,)))
    view(start(0))
    assert view(EnvAction(action=np.zeros((1, 1)))).action == 1
    assert pipeline.act([0.0]) == 5


def test_serving_follows_the_spaces_that_an_edit_above_gives():
    inner = Pipeline([c.FrameStack(2)])
    outer = ready(inner)
    inner.start([1.0])
    outer.prepend(c.FrameStack(2))
    assert_same(inner.start([1.0, 2.0]), [0, 0, 1, 2])


def test_an_agent_that_joins_later_is_served_beside_the_others():
    policies = {"a": Pipeline([c.FrameStack(2)]), "b": Pipeline([c.Flatten()])}
    pipeline = PerAgent(policies, lambda agent: agent[0])
    pipeline.setup_agent("a1", box(1), Discrete(2))
    pipeline.start([1.0], agent_id="a1")
    pipeline.setup_agent("b1", Discrete(3), Discrete(2))
    assert_same(pipeline.start(2, agent_id="b1"), [0, 0, 1])
    assert_same(pipeline.observe([2.0], agent_id="a1"), [1, 2])


def test_tensors_are_kept_by_default_unless_someone_asked_for_numpy():
    def keeps(pipeline):
        pipeline.expect_tensors()
        assert all(one.keep_tensors == pipeline.keep_tensors for one in pipeline.walk())
        return pipeline.keep_tensors

    stock = Pipeline([Pipeline([c.MeanStdFilter()])])
    assert keeps(stock.frozen()) and not stock.keep_tensors and keeps(stock)
    assert not keeps(Pipeline([c.MeanStdFilter()], keep_tensors=False).frozen())
    assert not keeps(Pipeline([Pipeline([], keep_tensors=False)]))
    assert not keeps(Pipeline([Scale(2)]))


def test_a_property_or_a_method_that_is_named_as_an_argument_is_left_alone():
    class Bounded(Connector):
        def __init__(self, factor, clip):
            self._factor, self._clip = factor, clip

        @property
        def factor(self):
            return self._factor * 1.0

        def clip(self, obs):
            return obs.clip(max=self._clip)

        def on_env_step(self, event):
            event.obs = self.clip(event.obs * self.factor)

    pipeline = ready(Bounded(2, 9))
    view = pipeline.frozen()
    assert firsts(pipeline, view) == [2] * 5
    pipeline[0]._factor, pipeline[0]._clip = 7, 5
    assert firsts(pipeline, view) == [5] * 5
