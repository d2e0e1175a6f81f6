"""What a pipeline holds is found, kept, and given back to the right owner."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from rlbus import connectors as c
from rlbus.connectors import Connector, ConnectorError, PerAgent, Pipeline, RunningStats
from rlbus.events import Bus, EnvStep
from rlbus.handlers import Checkpoint
from rlbus.utils.archive import read_archive, write_archive
from support.steps import box, ready, start, step

PARTS = Dict(pos=box(1), vel=box(1))


def test_an_edit_at_any_depth_reaches_the_spaces_above():
    inner, own = Pipeline(), Pipeline()
    outer = Pipeline([Pipeline([inner]), c.FrameStack(2)]).setup(box(4), Discrete(2))
    agents = Pipeline([PerAgent({"p": own}, {"a": "p"})]).setup(box(4), Discrete(2))
    inner.append(c.FrameStack(4))
    own.append(c.FrameStack(4))
    assert outer.observation_space.shape == outer.start(np.ones(4)).shape == (32,)
    assert agents.observation_space.shape == agents.start(np.ones(4), agent_id="a").shape == (16,)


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
        (lambda x: [c.ClipReward(limit=x), c.NormalizeReward()], 1, 2, "limit"),
    ],
)
def test_statistics_of_other_settings_are_refused(members, one, other, named):
    pipeline, wrong = ready(*members(one), obs=PARTS), ready(*members(other), obs=PARTS)
    pipeline.start({"pos": [5.0], "vel": [1.0]}), pipeline.observe({"pos": [1.0], "vel": [1.0]}, 1)
    with pytest.raises(ConnectorError, match=f"statistics were made with .*{named}="):
        wrong.load_state_dict(pipeline.state_dict())
    assert not any(part["count"] for part in wrong.get_statistics().values())


def test_settings_that_leave_the_statistics_alone_may_change():
    def make(keys, clip):
        return ready(c.MeanStdFilter(keys=keys, clip=clip), c.ClipReward(limit=clip), obs=PARTS)

    pipeline, other = make(["pos", "vel"], 1), make(["vel", "pos"], 2)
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
    data = read_archive(path, kind="pipeline", version=1)
    data["pipeline"]["params"]["connectors"][0]["params"]["num_frames"] = 2**20
    write_archive(path, data, kind="pipeline", version=1)
    with pytest.raises(ConnectorError, match=r"pipeline would make .* past the limit"):
        Pipeline.load(path)


@pytest.mark.parametrize("kind", [c.MeanStdFilter, lambda **keys: c.FrameStack(2, **keys)])
def test_an_action_mask_is_left_alone_or_warned_of(kind):
    space = Dict(observation=box(1), action_mask=Box(0, 1, (2,), np.int8))
    with pytest.warns(UserWarning, match=r"action_mask.*keys=\['observation'\]"):
        ready(kind(), obs=space)
    pipeline = ready(kind(keys=["observation"]), obs=space)
    obs = pipeline(EnvStep.start({"observation": [[3.0]], "action_mask": np.int8([[0, 1]])})).obs
    assert obs["action_mask"].tolist() == [[0, 1]] and obs["observation"].tolist() != [[3]]


def test_a_checkpoints_pipeline_loads_alone(tmp_path):
    with Bus() as bus:
        bus.add(checkpoint := Checkpoint(tmp_path))
        bus.add(pipeline := ready(c.MeanStdFilter()))
        pipeline(start(1, 3))
        path = checkpoint.save()
    loaded = Pipeline.load(path)
    assert (loaded[0].mean[0], loaded.training) == (2, False)
    with pytest.raises(ConnectorError, match=r"none for source 'eval', only for \['train'\]"):
        Pipeline.load(path, "eval")
    with pytest.raises(ConnectorError, match=r"Checkpoint\(folder\).best"):
        Pipeline.load(tmp_path)


@pytest.mark.parametrize("config", [{"env": "ale_py:ALE/Pong-v5"}, {"_is_atari": True}])
def test_rllibs_config_as_a_dict_is_known_as_atari(config):
    members = c.pipeline_from_config(config)
    assert [one.name for one in members] == ["ClipReward", "ConvertToNumpy", "ImmutableActions"]
