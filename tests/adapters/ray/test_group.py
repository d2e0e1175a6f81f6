"""The runner group on a real, local Ray: what it does when all goes well, and what it refuses."""

import os
import threading
from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("ray")

import ray

from rlbus.adapters.ray import RunnerError, RunnerGroup
from rlbus.connectors import (
    ClipReward,
    Connector,
    ConnectorError,
    GeneralAdvantageEstimation,
    MeanStdFilter,
    Pipeline,
)
from rlbus.events import (
    EnvironmentCreated,
    EnvStep,
    EpisodeAborted,
    EpisodeEnd,
    EpisodeEvent,
    EpisodeStep,
    Event,
    PostprocessTrajectory,
    SampleEnd,
    SampleStart,
)
from support import ray_parts as parts
from support.ray_parts import Annotate, Milestone, Policy, Walk, make_pipeline, walks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def local_ray():
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    yield
    ray.shutdown()


def record(bus, cls=Event):
    events = []
    bus.subscribe(cls, events.append)
    return events


def test_one_bus_hears_every_runner_and_counts_once(bus):
    events, pipeline, batches = record(bus), make_pipeline(), []
    clocks = []
    bus.subscribe(EpisodeEnd, lambda event: clocks.append(bus.clock.steps))
    with RunnerGroup(
        bus, walks, Policy, pipeline, num_runners=2, make_handlers=lambda: [Annotate()]
    ) as group:
        assert (group.num_envs, group.action_space) == (6, Walk.action_space)
        assert group.observation_space["filtered"].dtype == np.float32
        for weights, effective in ((None, 0), (1, 1), (None, 1), (ray.put(2), 2)):
            new = group.sample(15, weights)
            assert isinstance(events[-1], SampleEnd) and events[-1].samples is new
            for batch in new:
                expected = (batch["obs"]["raw"][..., 0] + effective) % 3
                np.testing.assert_array_equal(batch["actions"], expected)
                assert batch["rewards"].flags.writeable
            batches += new
            parts.check_pooled(pipeline, batches)
        count = pipeline[0].count
        assert group.foreach(lambda runner: (runner.index, runner.pipeline[0].count)) == [
            (0, count),
            (1, count),
        ]
    assert ray.is_initialized()
    assert bus.clock.steps == parts.count_steps(batches)
    assert bus.clock.episodes == parts.count_ends(batches)
    own = [type(event) for event in events if event.runner is None]
    assert own == [EnvironmentCreated] + [SampleStart, SampleEnd] * 4
    assert not any(isinstance(event, EnvStep | EpisodeStep) for event in events)

    lives = defaultdict(list)
    for event in events:
        if isinstance(event, EpisodeEvent):
            assert event.env_index // 3 == event.runner
            lives[event.episode].append(type(event).__name__[7:])
    for episode, life in lives.items():
        assert life == ["Created", "Start", "End" if episode.is_done else "Aborted"]
        assert episode.custom_data["seen"] == list(range(1, len(episode) + 1))
    assert sum(map(len, lives)) == bus.clock.steps
    assert sum(one.get_return() for one in lives) == sum(b["rewards"].sum() for b in batches)
    milestones = [event for event in events if isinstance(event, Milestone)]
    assert len(milestones) == bus.clock.episodes

    # The clock at each ending is that of one vector environment of six slots.
    def joined(name):
        return np.vstack([np.hstack([b[name] for b in batches[i : i + 2]]) for i in (0, 2, 4, 6)])

    steps = (~joined("first")).sum(1).cumsum()
    assert clocks == steps[(joined("terminated") | joined("truncated")).nonzero()[0]].tolist()


def test_step_events_come_on_request(bus):
    steps, transitions, pipeline = record(bus, EnvStep), record(bus, EpisodeStep), make_pipeline()
    with RunnerGroup(bus, Walk, Policy, pipeline, num_runners=2, step_events=True) as group:
        batches = group.sample(20)
    assert len(transitions) == bus.clock.steps == 40
    parts.check_pooled(pipeline, batches)
    for runner, batch in enumerate(batches):
        moved = [step for step in steps if step.runner == runner and not step.first[0]]
        assert {tuple(step.slots) for step in moved} == {(runner,)}
        relayed = [step.obs["filtered"] for step in moved]
        np.testing.assert_array_equal(relayed, batch["next_obs"]["filtered"])


def test_unheard_steps_and_unshared_state_are_refused(bus):
    class Peak(Connector):
        def state_dict(self):
            return {"peak": 0.0}

    added = bus.add(Annotate())
    with pytest.raises(ConnectorError, match=r"each runner's Peak would keep its own \['peak'\]"):
        RunnerGroup(bus, Walk, Policy, Pipeline([peak := Peak()]), num_runners=1)
    peak.training = False
    with RunnerGroup(bus, Walk, Policy, Pipeline([peak]), num_runners=1) as group:
        with pytest.raises(ValueError, match=r"Annotate.on_episode_step .* step_events="):
            group.sample(1)
        added.cancel()
        group.sample(1)
        assert bus.clock.steps == 1


def test_the_drivers_pipeline_rules_the_runners(bus):
    class Critic(Policy):
        def value(self, obs):
            return np.full(len(obs["raw"]), 0.5)

    pipeline = make_pipeline()
    pipeline.append(GeneralAdvantageEstimation(1.0, 0.0, standardize=False))
    with RunnerGroup(bus, walks, Critic, pipeline, num_runners=1) as group:
        (early,) = group.sample(10)
        bus.emit(PostprocessTrajectory(postprocessed_batch=early))
        expected = (early["rewards"] - 0.5 * early["terminated"]) * ~early["first"]
        np.testing.assert_array_equal(early["advantages"], expected)

        saved = pipeline.state_dict()
        group.sample(10)
        pipeline.load_state_dict(saved, slots=False)
        pipeline.training = False
        (batch,) = group.sample(10)
        parts.check_pooled(pipeline, [early])
        mean, var = pipeline[MeanStdFilter].mean["filtered"], pipeline[0].var["filtered"]
        expected = (batch["next_obs"]["raw"] - mean) / (np.sqrt(var) + 1e-6)
        np.testing.assert_allclose(batch["next_obs"]["filtered"], expected, atol=1e-6)

        pipeline[MeanStdFilter].destd = False
        after = group.sample(10)[0]["next_obs"]
        np.testing.assert_allclose(after["filtered"], np.clip(after["raw"] - mean, -10, 10), 1e-5)

        pipeline.training, count = True, pipeline[0].count
        group.sample(10)
        assert pipeline[0].count == count + 30

        pipeline.append(ClipReward(sign=True))
        with pytest.raises(ConnectorError, match="edited after"):
            group.sample(1)
    assert pipeline in bus.handlers


def test_a_seed_repeats_a_run_and_no_two_runners_share_one(bus):
    def random_policy(runner):
        return lambda obs: (runner.env.action_space.sample() + np.random.randint(3)) % 3

    def play():
        with RunnerGroup(bus, Walk, random_policy, num_runners=2, seed=5) as group:
            return group.sample(30)

    first = play()
    np.testing.assert_equal(play(), first)
    assert not np.array_equal(first[0]["actions"], first[1]["actions"])
    assert not np.isin(first[0]["obs"]["raw"][..., 2], first[1]["obs"]["raw"][..., 2]).any()


def test_weights_are_pickled_once_and_bad_calls_change_nothing(bus):
    pickled = []

    class Weights:
        def __reduce__(self):
            pickled.append(self)
            return int, (1,)

    with RunnerGroup(bus, Walk, Policy, num_runners=2) as group:
        with pytest.raises(TypeError, match="weights cannot be sent"):
            group.sample(1, {"lock": threading.Lock()})
        with pytest.raises(ValueError, match="steps must be an integer of at least 1"):
            group.sample(0)
        with pytest.raises(RunnerError, match=r"(?s)runner 1 raised.*ZeroDivisionError"):
            group.foreach(lambda runner: 1 / (1 - runner.index))
        with pytest.raises(RunnerError, match="the result of fn cannot be sent"):
            group.foreach(lambda runner: runner.bus)
        assert bus.clock.steps == 0
        group.sample(1, Weights())
        assert len(pickled) == 1
        assert group.foreach(lambda runner: runner.policy.weights) == [1, 1]
        group.foreach(lambda runner: runner.index and runner.bus.request_stop("enough"))
        group.sample(1)
        assert bus.stop_reason == "enough"
    with pytest.raises(RuntimeError, match="closed"):
        group.sample(1)


def test_a_failing_driver_handler_loses_no_other_event(bus):
    ends = record(bus, EpisodeEnd)
    with RunnerGroup(bus, lambda: Walk((2, 3)), lambda: lambda obs: 0, num_runners=2) as group:
        with pytest.raises(TypeError, match="no set_weights"):
            group.sample(1, weights=1)
        bus.subscribe(EpisodeEnd, lambda event: group.sample(1), priority=-1, once=True)
        with pytest.raises(RuntimeError, match="cannot sample while a round is under way"):
            group.sample(10)
        assert (len(ends), bus.clock.episodes, bus.clock.steps) == (10, 10, 20)
        group.sample(2)
    assert (len(ends), bus.clock.steps) == (12, 24)


def test_closing_ends_the_runners_own_runs_and_processes(bus, tmp_path):
    class Farewell:
        def on_episode_aborted(self, event):
            event.episode.custom_data["farewell"] = True

        def on_algorithm_end(self, event):
            (tmp_path / "status").write_text(event.status)

    aborted = record(bus, EpisodeAborted)
    with RunnerGroup(bus, Walk, Policy, num_runners=1, make_handlers=Farewell) as group:
        group.sample(1)
        (pid,) = group.foreach(parts.pid_of)
    assert [event.episode.custom_data for event in aborted] == [{"farewell": True}]
    assert (tmp_path / "status").read_text() == "completed"
    assert pid != os.getpid()
    assert parts.eventually(lambda: not parts.is_running(pid))


@pytest.mark.parametrize("name", ["make_env", "make_policy", "make_handlers"])
def test_what_cannot_be_sent_is_named(bus, name):
    guard = threading.Lock()
    factories = {"make_env": Walk, "make_policy": Policy, name: lambda: guard}
    with pytest.raises(TypeError, match=f"{name} cannot be sent .*guard"):
        RunnerGroup(bus, num_runners=1, **factories)


def test_what_a_runner_cannot_load_or_build_is_named(bus):
    pipeline = make_pipeline()

    class Unloadable:
        def __reduce__(self):
            return __import__, ("a_module_that_runners_lack",)

        def __call__(self):
            pass

    with pytest.raises(RunnerError, match=r"make_policy cannot be loaded.*that_runners_lack"):
        RunnerGroup(bus, Walk, Unloadable(), pipeline, num_runners=1)
    with pytest.raises(RunnerError, match="runner 1 must have the spaces of runner 0"):
        RunnerGroup(
            bus,
            lambda runner: gym.make("CartPole-v1") if runner.index else Walk(),
            Policy,
            num_runners=2,
        )
    bus.add(pipeline)  # the failed group has let go of it


def test_too_many_runners_is_an_error(bus):
    with pytest.raises(RunnerError, match=r"room for 2 runners .* 3 were asked for"):
        RunnerGroup(bus, Walk, Policy, num_runners=3)
    with pytest.raises(RunnerError, match=r"room for 0 runners .*'GPU': 99"):
        RunnerGroup(bus, Walk, Policy, num_runners=1, runner_options={"num_gpus": 99})
    with (
        RunnerGroup(bus, Walk, Policy, num_runners=1, runner_options={"num_cpus": 2}),
        pytest.raises(RunnerError, match=r"start_timeout=0.5 s: it needs \{'CPU': 1\}"),
    ):
        RunnerGroup(bus, Walk, Policy, num_runners=1, start_timeout=0.5)
    assert parts.eventually(lambda: ray.available_resources().get("CPU") == 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_runners": 0}, ValueError, "num_runners must be an integer of at least 1"),
        ({"num_runners": 1.5}, TypeError, "num_runners must be an integer"),
        ({"seed": -1}, ValueError, "seed must be an integer of at least 0"),
        ({"timeout": float("nan")}, ValueError, "timeout must be a number above 0"),
        ({"step_events": [EpisodeEnd]}, TypeError, "step_events must be"),
        ({"make_handlers": [Annotate()]}, TypeError, "make_handlers must be a function"),
        ({"pipeline": [MeanStdFilter()]}, TypeError, "must be a Pipeline"),
        ({"runner_options": {"max_restarts": 1}}, ValueError, "cannot set"),
        ({"runner_options": {"cpus": 1}}, ValueError, "cpus"),
    ],
)
def test_bad_arguments(bus, options, error, message):
    with pytest.raises(error, match=message):
        RunnerGroup(bus, Walk, Policy, **{"num_runners": 1, **options})
