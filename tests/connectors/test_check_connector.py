import inspect

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rlbus import connectors as c
from rlbus.connectors import Connector, ConnectorError, Pipeline, check_connector
from support.steps import box

VIEWS = {
    "obs": c.ViewRequirement(shift="-2:0"),
    "actions": c.ViewRequirement(shift=[-2, -1]),
    "action": c.ViewRequirement("actions", -1),
    "rewards": c.ViewRequirement(shift=-1),
}
STOCK = [
    c.ClipActions(),
    c.ClipReward(sign=True),
    c.ClipReward(limit=1),
    c.ConcurrentMeanStdFilter(),
    c.ConvertToNumpy(),
    c.Flatten(),
    c.FrameStack(3),
    c.FrameStack(2, new_axis=True, pad="first"),
    c.GeneralAdvantageEstimation(0.9, 0.9),
    c.ImmutableActions(),
    c.MeanStdFilter(clip=0.3),
    c.NormalizeActions(),
    c.NormalizeReward(),
    c.PerAgent(
        {p: Pipeline([c.MeanStdFilter(), c.FrameStack(2)]) for p in (0, 1)}, lambda a: a % 2
    ),
    Pipeline([c.PrevActionsPrevRewards(), c.Flatten(per_key=True), c.MeanStdFilter(keys=["obs"])]),
    c.PrevActionsPrevRewards(2, 3),
    c.ReturnsToGo(0.9),
    c.SplitSequences(3),
    c.StateBuffer((np.zeros(2, np.float32), {"n": np.int64(3)})),
    c.Views(VIEWS),
]
NESTED = Dict(
    [
        ("z", Tuple([Discrete(3, start=2), Box(1, 2, (2, 1)), MultiBinary(2)])),
        ("a", MultiDiscrete([2, 3], start=[1, -4])),
        ("m", Box(3, 200, (2,), np.uint8)),
        ("s", Box(-5, -1, (), np.float64)),
    ]
)
SPACES = [Box(1, 2, (3,)), Discrete(4, start=1), pytest.param(NESTED, marks=pytest.mark.slow)]


@pytest.mark.parametrize("space", SPACES, ids=type)
@pytest.mark.parametrize("connector", STOCK, ids=lambda connector: connector.name)
def test_every_stock_connector_keeps_its_promises(connector, space):
    agents = [0, 1, 2] if isinstance(connector, c.PerAgent) else None
    check_connector(connector, space, space, agent_ids=agents)
    assert connector.observation_space is None  # only copies were used


def test_no_stock_connector_is_left_out():
    exported = {
        cls for _, cls in inspect.getmembers(c, inspect.isclass) if issubclass(cls, Connector)
    }
    assert exported - {Connector} == set(map(type, STOCK))


class OutOfBounds(Connector):
    def on_env_step(self, event):
        event.obs = event.obs + 5


class InPlace(Connector):
    def on_env_step(self, event):
        event.obs *= 0.5


class ReusesItsOutput(Connector):
    def __init__(self):
        self.buffer = np.zeros((3, 1), np.float32)

    def on_env_step(self, event):
        self.buffer[:] = event.obs
        event.obs = self.buffer


class MixesRows(Connector):
    def on_env_step(self, event):
        event.obs = event.obs - event.obs.min()


class Delay(Connector):
    clears = True

    def __init__(self):
        self.last = np.zeros((3, 1), np.float32)

    def on_env_step(self, event):
        slots = np.arange(3) if event.slots is None else event.slots
        if self.clears:
            self.last[slots[event.first]] = 0
        event.obs, self.last[slots] = self.last[slots], event.obs


class CrossesEpisodes(Delay):
    clears = False


class LearnsWhileFrozen(Connector):
    steps = 0

    def on_env_step(self, event):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}


class WritesIntoTheBatch(Connector):
    def on_postprocess_trajectory(self, event):
        event.postprocessed_batch["rewards"] *= 2


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (OutOfBounds, "declared space"),
        (InPlace, "wrote into an input"),
        (ReusesItsOutput, "earlier output"),
        (MixesRows, "alone"),
        (CrossesEpisodes, "earlier episode"),
        (Delay, "saving and loading"),
        (LearnsWhileFrozen, "while it was frozen"),
        (WritesIntoTheBatch, "column"),
    ],
)
def test_each_broken_promise_is_named(cls, message):
    with pytest.raises(ConnectorError, match=f"{cls.__name__}.*{message}"):
        check_connector(cls(), Box(0, 1, (1,)), box(1))
