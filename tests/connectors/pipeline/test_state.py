"""What a pipeline holds is found, kept, and given back to the right owner."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from rlbus import connectors as c
from rlbus.connectors import Connector, ConnectorError, PerAgent, Pipeline, RunningStats
from rlbus.events import Bus
from rlbus.handlers import Checkpoint
from rlbus.utils.archive import read_archive, write_archive
from support.steps import assert_same, box, ready, start, step

PARTS = Dict(pos=box(1), vel=box(1))


def test_an_edit_at_any_depth_reaches_the_spaces_above():
    inner, own = Pipeline(), Pipeline()
    outer = Pipeline([Pipeline([inner]), c.FrameStack(2)]).setup(box(4), Discrete(2))
    agents = Pipeline([PerAgent({"p": own}, {"a": "p"})]).setup(box(4), Discrete(2))
    inner.append(c.FrameStack(4))
    own.append(c.FrameStack(4))
    assert outer.observation_space.shape == outer.start(np.ones(4)).shape == (32,)
    assert agents.observation_space.shape == agents.start(np.ones(4), agent_id="a").shape == (16,)


class Scale(Connector):
    def __init__(self, factor):
        self.factor = factor

    def on_env_step(self, event):
        event.reward = event.reward * np.sum(self.factor)


class Hidden(Connector):
    def __init__(self, factor):
        self._factor = factor


class InContainers(Connector):
    def __init__(self):
        self.stats, self.setups = {"a": [RunningStats()]}, 0

    def setup(self, observation_space, action_space):
        self.setups += 1
        return super().setup(observation_space, action_space)

    def on_env_step(self, event):
        if self.training:
            self.stats["a"][0].update(event.obs)


def test_statistics_in_containers_are_saved_shared_and_pooled():
    pipeline, other = (
        ready(InContainers(), c.NormalizeActions()),
        ready(InContainers(), c.NormalizeActions()),
    )
    view, worker = pipeline.frozen(), pipeline.copy()
    pipeline(start(1, 3)), worker(start(8)), view(start(99))
    c.synchronize(pipeline, [worker])
    other.load_state_dict(pipeline.state_dict())
    assert [one[0].stats["a"][0].mean[0] for one in (pipeline, view, worker, other)] == [4] * 4
    assert pipeline[0].setups == 1


class Deep(Connector):
    """Holds one `RunningStats` twenty objects down, and another in a pipeline of its own."""

    def __init__(self):
        self.chain = SimpleNamespace(owner=self, found=RunningStats())
        for _ in range(20):
            self.chain = SimpleNamespace(inner=deque([self.chain]))
        self.helper = ready(c.MeanStdFilter())

    @property
    def deepest(self):
        link = self.chain
        while hasattr(link, "inner"):
            link = link.inner[0]
        return link.found

    def on_env_step(self, event):
        if self.training:
            self.deepest.update(event.obs)
        self.helper(event)


def test_statistics_are_found_at_any_depth():
    pipeline, other = ready(Deep()), ready(Deep())
    pipeline[0].around = pipeline
    view, worker = pipeline.frozen(), other.copy()
    pipeline(start(1, 3)), worker(start(8)), view(start(99))
    c.synchronize(pipeline, [worker])
    other.load_state_dict(pipeline.state_dict())
    for one in (pipeline, view, worker, other):
        assert (one[0].deepest.count, one[0].deepest.mean, one[0].helper[0].mean) == (3, 4, 4)
    assert len(pipeline.get_statistics()) == 2


def test_a_state_with_other_parts_is_refused():
    few, many = ready(InContainers()), ready(InContainers())
    many[0].stats["b"] = RunningStats()
    many[0].stats["b"].update([[1.0]])
    with pytest.raises(ConnectorError, match=r"the state has stats\['b'\], and this has none"):
        few.load_state_dict(many.state_dict())
    with pytest.raises(ConnectorError, match=r"the state has no stats\['b'\]"):
        many.load_state_dict(few.state_dict())
    with pytest.raises(ConnectorError, match="needs a newer rlbus"):
        few.load_state_dict({**few.state_dict(), "version": 99})


def test_serving_does_not_put_an_older_state_back():
    class Counts(Connector):
        count = 0

        def on_env_step(self, event):
            self.count += self.training

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    pipeline = ready(Counts())
    pipeline.start([0.0])
    for _ in range(800):
        pipeline(step(0))
    pipeline.observe([0.0])
    assert pipeline[0].count == 802


def test_what_was_frozen_is_frozen_again_and_nothing_is_thawed(tmp_path):
    def make():
        return ready(c.MeanStdFilter(), c.NormalizeReward())

    pipeline, resumed, still = make(), make(), make()
    pipeline[0].training = still.training = False
    for one in (resumed, still):
        one.load_state_dict(pipeline.state_dict())
    assert [one.training for one in (*resumed, *still)] == [False, True, False, False]
    pipeline.save(tmp_path / "p.npz")
    for frozen_by_rlbus in (Pipeline.load(tmp_path / "p.npz"), pipeline.frozen()):
        (fresh := make()).load_state_dict(frozen_by_rlbus.state_dict())
        assert fresh[0].training


@pytest.mark.parametrize(
    ("members", "one", "other", "named"),
    [
        (lambda x: [c.MeanStdFilter(keys=x)], ["pos"], ["vel"], "keys"),
        (lambda x: [c.Flatten(drop=x), c.MeanStdFilter()], ["pos"], ["vel"], "drop"),
        (lambda x: [Pipeline([c.NormalizeReward(x)])], 0.9, 0.99, "gamma"),
        (lambda x: [c.MeanStdFilter(demean=x)], True, False, "demean"),
        (lambda x: [c.MeanStdFilter(clip=x)], 1, 2, "clip"),
        (lambda x: [c.FrameStack(2, pad=x)], "zeros", "first", "pad"),
        (lambda x: [c.FrameStack(x)], 2, 3, "num_frames"),
        (lambda x: [Scale(x)], [1, 2], [2, 1], "factor"),
        (lambda x: [Scale(x)], np.zeros(999), np.eye(1, 999, 500)[0], "factor"),
        (lambda x: [Hidden(x)], 1, 2, "factor"),
        (lambda x: [c.ClipReward(limit=x), c.NormalizeReward()], 1, 2, "limit"),
    ],
)
def test_a_state_of_other_settings_are_refused(members, one, other, named):
    pipeline, wrong = ready(*members(one), obs=PARTS), ready(*members(other), obs=PARTS)
    pipeline.start({"pos": [5.0], "vel": [1.0]}), pipeline.observe({"pos": [1.0], "vel": [1.0]}, 1)
    with pytest.raises(ConnectorError, match=f"saved with {named}=.* build it"):
        wrong.load_state_dict(pipeline.state_dict())
    assert not any(part["count"] for part in wrong.get_statistics().values())


def test_a_setting_that_a_schedule_changed_is_restored():
    pipeline, resumed = (ready(Scale(1.0), c.ClipReward(limit=9)) for _ in range(2))
    pipeline[0].factor, pipeline[1].limit = 3.0, 5.0
    for _ in range(2):
        resumed.load_state_dict(pipeline.state_dict())
        assert_same(resumed(step(0, 0, reward=[1, 2])).reward, [3, 5])
        pipeline, resumed = resumed, ready(Scale(1.0), c.ClipReward(limit=9))


def test_a_setting_that_may_be_secret_is_compared_and_not_stored():
    state = ready(Hidden("hunter2hunter2")).state_dict()
    assert "hunter2" not in repr(state)
    with pytest.raises(ConnectorError, match="factor=text"):
        ready(Hidden("hunter3hunter3")).load_state_dict(state)


def test_equal_settings_may_be_spelt_in_other_ways():
    def make(keys, factor):
        return ready(c.MeanStdFilter(keys=keys), Scale(factor), Hidden(object()), obs=PARTS)

    pipeline, other = make(["pos", "vel"], [1, 2]), make(["vel", "pos"], np.float32([1, 2]))
    pipeline.start({"pos": [5.0], "vel": [1.0]})
    other.load_state_dict(pipeline.state_dict())
    assert other[0].mean == {"pos": 5, "vel": 1}


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
@pytest.mark.parametrize("low", [1, -np.inf])
def test_an_integer_boxs_infinite_bounds_come_back(tmp_path, dtype, low):
    ready(c.NormalizeActions(), act=Box(low, np.inf, (1,), dtype)).save(tmp_path / "p.npz")
    assert Pipeline.load(tmp_path / "p.npz").act([3]) == 3


@pytest.mark.thorough
def test_a_small_file_cannot_take_gigabytes(tmp_path):
    path = tmp_path / "p.npz"
    ready(*(c.FrameStack(1) for _ in range(200))).save(path)
    data = read_archive(path, kind="pipeline", version=2)
    data["pipeline"]["params"]["connectors"][0]["params"]["num_frames"] = 2**20
    write_archive(path, data, kind="pipeline", version=2)
    with pytest.raises(ConnectorError, match=r"pipeline would make .* past the limit"):
        Pipeline.load(path)


def test_a_checkpoints_pipeline_loads_alone(tmp_path):
    with Bus() as bus:
        bus.add(checkpoint := Checkpoint(tmp_path))
        bus.add(pipeline := ready(c.MeanStdFilter()))
        pipeline(start(1, 3))
        path = checkpoint.save()
    loaded = Pipeline.load(path)
    assert (loaded[0].mean[0], loaded.training) == (2, False)
    with pytest.raises(ConnectorError, match=r"none for source 'eval', only for \['train'\]"):
        Pipeline.load(path, source="eval")
    with pytest.raises(ConnectorError, match="source="):
        Pipeline.load(path, "eval")
    with pytest.raises(ConnectorError, match=r"Checkpoint\(folder\).best"):
        Pipeline.load(tmp_path)


@pytest.mark.parametrize("config", [{"env": "ale_py:ALE/Pong-v5"}, {"_is_atari": True}])
def test_rllibs_config_as_a_dict_is_known_as_atari(config):
    members = c.pipeline_from_config(config)
    assert [one.name for one in members] == ["ClipReward", "ConvertToNumpy", "ImmutableActions"]
