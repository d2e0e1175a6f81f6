"""The pipelines that releases 0.1 and 0.2.0 stored, in `formats/v1` and `formats/v2`.

Each ran `trained`, pickled the result, and stored what `go_on` then gave. 0.2.0 also wrote each
pipeline's file and state, and pickled `edited`. So a change to a function or a class here parts it
from the fixtures.
"""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from rlbus import connectors as c
from rlbus.connectors import Connector, History, Pipeline, RunningStats
from rlbus.events import EnvAction, EnvStep, PostprocessTrajectory

OBS = Dict({"pos": Box(-9, 9, (2,)), "gear": Discrete(3)})
ACT = Box(0, 4, (1,))
AGENTS = ["a1", "b1", "a2"]


class Drift(Connector):
    """A user's connector with all three kinds of state."""

    def __init__(self, gain=2.0):
        self.gain, self.stats, self.steps = gain, RunningStats(), 0

    def setup(self, observation_space, action_space):
        self.observation_space = Box(-np.inf, np.inf, observation_space.shape)
        self.frames = History(np.zeros(observation_space.shape, np.float32), 2)
        return self

    def on_env_step(self, event):
        if self.training:
            self.stats.update(event.obs)
            self.steps += 1
        frames = self.frames.push(event.obs, event)
        event.obs = (frames[:, 0] - self.stats.mean) * self.gain + self.steps

    def state_dict(self):
        return {**super().state_dict(), "steps": self.steps}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.steps = state["steps"]


class Damped(c.MeanStdFilter):
    """A user's subclass of a stock connector."""

    def __init__(self, factor):
        super().__init__(clip=3)
        self.factor = factor

    def setup(self, observation_space, action_space):
        self._calls = 0
        return super().setup(observation_space, action_space)

    def on_env_step(self, event):
        super().on_env_step(event)
        self._calls += 1
        event.obs = event.obs * (self.factor / self._calls)


def lambdas():
    wide = Box(-np.inf, np.inf, (5,))
    return [
        c.Flatten(),
        c.lambda_connector("Old obs", lambda obs: obs * 3, space=lambda _: wide)(),
        c.lambda_connector("Old reward", lambda reward: reward + 1, on="reward")(),
        c.lambda_connector("Old step", lambda event: event, on="step")(),
        c.lambda_connector("Old action", lambda action: action / 2, on="action")(),
    ]


def defined_in_a_script():
    class Local(c.FrameStack):
        def setup(self, observation_space, action_space):
            self.sums = History(np.float32(0), 2)
            return super().setup(observation_space, action_space)

        def on_env_step(self, event):
            event.reward = self.sums.push(event.reward, event).sum(axis=1)
            super().on_env_step(event)

    class Mine(Pipeline):
        pass

    return [c.Flatten(), Mine([Local(2)])]


def teams():
    policies = {name: Pipeline([c.MeanStdFilter(), c.FrameStack(2)]) for name in "ab"}
    return c.PerAgent(policies, {agent: agent[0] for agent in AGENTS})


VIEWS = {
    "obs": c.ViewRequirement(shift="-2:0"),
    "actions": c.ViewRequirement(shift=[-2, -1]),
    "rewards": c.ViewRequirement(shift=-1),
}
CASES = {
    "filters": lambda: [
        c.MeanStdFilter(keys=["pos"], clip=2),
        c.Flatten(),
        c.ConcurrentMeanStdFilter(destd=False),
    ],
    "frames": lambda: [c.FrameStack(3, pad="first"), c.Flatten(per_key=True), c.FrameStack(2)],
    "rewards": lambda: [c.ClipReward(limit=1), c.NormalizeReward(0.9), c.ClipReward(sign=False)],
    "actions": lambda: [
        c.ConvertToNumpy(),
        c.NormalizeActions(),
        c.ClipActions(),
        c.ImmutableActions(),
    ],
    "prev_actions": lambda: [c.PrevActionsPrevRewards(2, 3), c.NormalizeActions()],
    "views": lambda: [c.Views(VIEWS)],
    "state": lambda: [c.StateBuffer({"h": np.ones(2, np.float32)})],
    "trajectories": lambda: [
        c.GeneralAdvantageEstimation(0.9, 0.8),
        c.ReturnsToGo(0.5),
        c.SplitSequences(2),
    ],
    "nested": lambda: [Pipeline([c.Flatten(), Pipeline([c.MeanStdFilter()])]), c.FrameStack(2)],
    "per_agent": teams,
    "nested_per_agent": lambda: [teams(), c.NormalizeReward()],
    "own": lambda: [c.Flatten(), Drift(), Damped(0.5)],
    "lambdas": lambdas,
    "script": defined_in_a_script,
}
BY_VALUE = ("lambdas", "script")  # only cloudpickle can write these


def play(pipeline, seed, steps, begin):
    rng, outputs = np.random.default_rng(seed), []
    for t in range(steps):
        chosen = rng.uniform(0, 1, (3, 1)).astype(np.float32)
        extras = {"state": {"h": rng.uniform(size=(3, 2)).astype(np.float32)}}
        sent = pipeline(EnvAction(action=chosen, extras=extras, agent_ids=AGENTS)).action
        first = np.array([False, t == 2, False]) | (begin and t == 0)
        event = EnvStep(
            obs={"pos": rng.uniform(-9, 9, (3, 2)).astype(np.float32), "gear": np.arange(3)},
            reward=rng.uniform(-2, 2, 3) * ~first,
            terminated=[False, t == 1, False],
            first=first,
            agent_ids=AGENTS,
        )
        pipeline(event)
        outputs.append((np.array(sent), event.obs, event.reward))
    return outputs


def serve(pipeline, value, begin=False):
    obs = {"pos": [value, -value], "gear": 1}
    if begin:
        return pipeline.start(obs, agent_id="a1")
    pipeline.act([0.25], {"state": {"h": np.full(2, value, np.float32)}}, agent_id="a1")
    return pipeline.observe(obs, 0.5, agent_id="a1")


def build(make):
    made = make()
    return made if isinstance(made, Pipeline) else Pipeline(made)


def trained(make):
    """A pipeline in mid-episode that has also been served, its view, a frozen copy, a new one."""
    pipeline = build(make).setup(OBS, ACT)
    play(pipeline, 0, 4, begin=True)
    view = pipeline.frozen()
    play(view, 1, 4, begin=True)
    serve(pipeline, 1.0, begin=True)
    still = pipeline.copy()
    still.training = False
    return {"pipeline": pipeline, "view": view, "still": still, "new": build(make)}


def edited():
    """A pipeline that keeps tensors, a view from before its last edit, and one from after."""
    pipeline = Pipeline([c.Flatten(), Pipeline([c.MeanStdFilter()])], keep_tensors=True)
    play(pipeline.setup(OBS, ACT), 0, 4, begin=True)
    behind = pipeline.frozen()
    pipeline[1].append(c.FrameStack(2))
    return {"pipeline": pipeline, "behind": behind, "abreast": pipeline.frozen()}


def resume(pipeline):
    """What a pipeline gives once it has the state of a `trained` one."""
    return serve(pipeline, 2.0), play(pipeline, 2, 3, begin=False), pipeline.get_statistics()


def deploy(pipeline):
    """What a pipeline gives once it is loaded from a `trained` one's file."""
    return serve(pipeline, 1.0, begin=True), serve(pipeline, 2.0), pipeline.get_statistics()


def go_on(held):
    pipeline = held["pipeline"]
    seen = {"served": serve(pipeline, 2.0), "steps": play(pipeline, 2, 3, begin=False)}
    seen["view"] = play(held["view"], 3, 2, begin=False)
    seen["still"] = play(held["still"], 4, 2, begin=True)
    seen["new"] = play(held["new"].setup(OBS, ACT), 5, 2, begin=True)
    seen["statistics"] = {name: one.get_statistics() for name, one in held.items()}
    seen["flags"] = {name: (one.training, one.is_view) for name, one in held.items()}
    batch = dict.fromkeys(("terminated", "truncated", "first"), np.zeros((3, 1), bool))
    batch |= dict.fromkeys(("rewards", "values", "next_values"), np.arange(3.0)[:, None])
    pipeline(PostprocessTrajectory(postprocessed_batch=batch, agent_id="a1"))
    return {**seen, "batch": batch}


c.register_connector("Drift", Drift)
c.register_connector("Damped", Damped)
