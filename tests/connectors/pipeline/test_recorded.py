"""Learning from recorded episodes and actions."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from rlbus import connectors as c
from rlbus.connectors import Connector, ConnectorError, PerAgent, Pipeline
from rlbus.events import EnvAction
from support.libraries import STRICT, TORCH, on
from support.steps import assert_same, box, ready, start, step

RNG = np.random.default_rng(0)
EPISODES = [RNG.normal(3, 2, (n, 2)).astype(np.float32) for n in (*RNG.integers(1, 9, 70), 1, 9)]
ROWS = np.concatenate(EPISODES)


def assert_learnt(stats, rows):
    rows = np.asarray(rows, float).reshape(len(rows), -1)
    expected = len(rows), rows.mean(0), rows.var(0, ddof=1)
    assert_same((stats.count, stats.mean, stats.var), expected, 1e-5)


@pytest.mark.parametrize(
    "data",
    [
        lambda: ROWS,
        ROWS.tolist,
        lambda: iter(ROWS),
        lambda: EPISODES,
        lambda: (episode.tolist() for episode in EPISODES),
        lambda: ROWS[:, None],
    ],
)
def test_one_episode_or_many_give_the_statistics_of_all_rows(data):
    pipeline = ready(c.MeanStdFilter(), c.NormalizeReward(), obs=box(2))
    view = pipeline.frozen()
    assert pipeline.fit(data()) is pipeline
    assert_learnt(view[0].stats, ROWS)
    assert pipeline[1].count == 0


@pytest.mark.parametrize("kind", ["dict", "tuple"])
def test_nested_observations_come_by_column_or_by_row(kind):
    def nested(x, y):
        return {"x": x, "y": y} if kind == "dict" else (x, y)

    space = (Dict if kind == "dict" else Tuple)(nested(box(), box()))
    columns, rows = nested(*ROWS[:2].T), [nested(*row) for row in ROWS[:2]]
    for data, times in ((columns, 1), (rows, 1), ([columns] * 2, 2), ([rows] * 2, 2)):
        assert_learnt(ready(c.MeanStdFilter(), obs=space).fit(data)[0].stats, [*ROWS[:2]] * times)


def stacked(episode):
    return np.hstack([np.vstack([np.zeros((1, 2)), episode[:-1]]), episode])


def test_frames_cross_no_episode_and_the_live_ones_stay():
    pipeline = ready(c.FrameStack(2), c.MeanStdFilter(False, False), obs=box(2))
    pipeline.start([1.0, 2.0])
    pipeline.fit(EPISODES)
    assert_learnt(pipeline[1].stats, np.vstack([[0, 0, 1, 2], *map(stacked, EPISODES)]))
    assert_same(pipeline.observe([3.0, 4.0]), [1, 2, 3, 4])


@on(TORCH, STRICT)
def test_tensors_are_fitted_where_they_lie(library):
    pipeline = Pipeline([c.FrameStack(2), c.MeanStdFilter()], True).setup(box(2), Discrete(2))
    pipeline.fit([library(one) for one in EPISODES[:2]]).fit(library(EPISODES[2]))
    assert_learnt(pipeline[1].stats, np.vstack([stacked(one) for one in EPISODES[:3]]))


def test_actions_and_rewards_reach_the_connectors_that_need_them():
    members = c.PrevActionsPrevRewards(), c.Flatten(), c.MeanStdFilter(), c.NormalizeReward(0.5)
    pipeline = ready(*members, obs=box(2), act=box(1))
    actions, rewards = [one[1:, :1] * 2 for one in EPISODES], [one[1:, 1] for one in EPISODES]
    with pytest.raises(ConnectorError, match="needs the episode's actions"):
        pipeline.fit(EPISODES)
    with pytest.raises(ConnectorError, match="for each of the episodes"):
        pipeline.fit(EPISODES, actions, rewards[:-1])
    pipeline.fit(EPISODES, actions, rewards)
    rows, returns = [], []
    for episode in EPISODES:
        rows.append([*episode[0], 0, 0])
        total = 0.0
        for x, y in episode[1:]:
            rows.append([x, y, 2 * x, y])
            returns.append(total := total * 0.5 + y)
    assert_learnt(pipeline[2].stats, rows)
    assert_learnt(pipeline[3].stats, returns)


def test_a_users_own_state_is_learnt_by_its_policy_alone():
    class Total(Connector):
        total = 0.0

        def on_env_step(self, event):
            self.total += self.training * float(event.obs.sum())

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    teams = PerAgent({name: Pipeline([Total()]) for name in "ab"}, lambda agent: agent[0])
    teams.setup(box(1), Discrete(2)).fit([[[1], [2]], [[4]]], agent_id="b1")
    assert (teams["a"][0].total, teams["b"][0].total) == (0, 7)


def test_a_fit_that_fails_changes_nothing():
    pipeline = ready(c.MeanStdFilter())
    pipeline(start(1, 3)), pipeline(step(5, 7))
    for data, cause in (
        ([[[1.0]], [[np.nan]]], "finite"),
        (np.zeros((3, 2)), "shape"),
        ([], "found none"),
        (None, "found None"),
    ):
        with pytest.raises(ConnectorError, match=cause):
            pipeline.fit(data)
    assert_learnt(pipeline[0].stats, [1, 3, 5, 7])
    pipeline.training = False
    for unfit, cause in ((pipeline, "training = True"), (Pipeline([c.MeanStdFilter()]), "setup")):
        with pytest.raises(ConnectorError, match=cause):
            unfit.fit([[1.0]])


class Add(Connector):
    def on_env_action(self, event):
        event.action = event.action + 0.25

    def to_policy_actions(self, actions):
        return actions - 0.25


def test_recorded_actions_are_turned_into_the_policys():
    inner = Pipeline([c.NormalizeActions(), c.ClipActions()])
    pipeline = ready(c.FrameStack(2), Add(), inner, act=Box(0, 10, (1,)))
    chosen = pipeline.to_policy_actions([[0.0], [7.5], [10.0]])
    assert_same(chosen, [[-1.25], [0.25], [0.75]], 1e-6)
    assert_same(pipeline(EnvAction(action=chosen)).action, [[0], [7.5], [10]], 1e-6)
    teams = PerAgent({"a": Pipeline([Add()]), "b": Pipeline()}, lambda agent: agent)
    teams.setup(box(1), box())
    assert [teams.to_policy_actions([1.0], agent_id=agent) for agent in "ab"] == [0.75, 1]
    with pytest.raises(ConnectorError, match=r"expected shape \(2, 1\)"):
        pipeline.to_policy_actions([1.0, 2.0])


def test_a_connector_with_no_inverse_is_refused_by_name():
    class Twice(Add):
        def on_env_action(self, event):
            event.action = event.action * 2

    class Mine(Pipeline):
        on_env_action = Twice.on_env_action

    for member in (Twice(), Mine(), c.lambda_connector("Negate", np.negative, on="action")()):
        with pytest.raises(ConnectorError, match=f"{member.name} has no inverse"):
            ready(member, act=box(1)).to_policy_actions([[1.0]])
