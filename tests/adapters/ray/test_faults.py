"""Runners that die, hang or raise, on a real, local Ray."""

import os
import signal

import numpy as np
import pytest

pytest.importorskip("ray")

import ray

from rlbus.adapters.ray import RunnerError, RunnerGroup
from rlbus.events import (
    EnvRunnersRecreated,
    EpisodeAborted,
    EpisodeEnd,
    EpisodeStart,
    Event,
    SampleEnd,
)
from support import ray_parts as parts
from support.ray_parts import Annotate, Policy, Walk, at_step, die, make_pipeline, walks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def local_ray():
    ray.init(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False)
    yield
    ray.shutdown()


class Books:
    """Checks as it goes that each episode ends once, and that a loss leaves none open."""

    def __init__(self):
        self.open, self.closed, self.recreated = {}, [], []

    def on_episode_start(self, event):
        assert event.env_index not in self.open
        self.open[event.env_index] = event

    def on_episode_end(self, event):
        assert self.open.pop(event.env_index).episode is event.episode
        self.closed.append(event.episode)

    on_episode_aborted = on_episode_end

    def on_env_runners_recreated(self, event):
        assert not any(start.runner in event.env_runner_indices for start in self.open.values())
        self.recreated += event.env_runner_indices

    def check(self, bus, batches):
        assert not self.open
        assert sum(map(len, self.closed)) == bus.clock.steps == parts.count_steps(batches)
        assert sum(one.is_done for one in self.closed) == bus.clock.episodes
        assert bus.clock.episodes == parts.count_ends(batches)
        total = sum(batch["rewards"].sum() for batch in batches)
        assert sum(one.get_return() for one in self.closed) == total


def kill_from_outside(group, index):
    pid = group.foreach(parts.pid_of)[index]
    os.kill(pid, signal.SIGKILL)
    assert parts.eventually(lambda: not parts.is_running(pid))


def on_one(group, index, fn):
    group.foreach(lambda runner: fn(runner) if runner.index == index else None)


def test_kills_at_every_moment_leave_counts_and_statistics_exact(bus):
    rng, books, pipeline = np.random.default_rng(7), Books(), make_pipeline()
    bus.add(books)
    batches, victims, seeds = [], [], set()

    def arm(runner, moment, step):
        if moment == "stepping":
            at_step(runner, step, die)
        elif moment == "taking weights":
            runner.policy.set_weights = die
        else:
            runner.bus.subscribe(SampleEnd, die)

    moments = ["stepping", "stepping", "between rounds", "taking weights", "about to reply"]
    with RunnerGroup(
        bus, walks, Policy, pipeline, num_runners=2, make_handlers=Annotate, seed=1, max_restarts=5
    ) as group:
        for weights, moment in enumerate(rng.permutation(moments).tolist()):
            victim, step = int(rng.integers(2)), int(rng.integers(1, 8))
            victims.append(victim)
            if moment == "between rounds":
                kill_from_outside(group, victim)
            else:
                on_one(group, victim, lambda runner, m=moment, s=step: arm(runner, m, s))
            new = group.sample(12, weights)
            for batch in new:
                expected = (batch["obs"]["raw"][..., 0] + weights) % 3
                np.testing.assert_array_equal(batch["actions"], expected)
            batches += new
            assert books.recreated == victims
            assert bus.clock.steps == parts.count_steps(batches)
            parts.check_pooled(pipeline, batches)
            seeds.update(group.foreach(lambda runner: runner.seed))
        assert group.restarts == (victims.count(0), victims.count(1))
    assert len(victims) == 5 and len(seeds) == 6  # the first victim's seed was never read
    books.check(bus, batches)
    for episode in books.closed:
        assert episode.custom_data["seen"] == list(range(1, len(episode) + 1))


def test_a_replacement_has_the_weights_statistics_and_set_up(bus):
    pipeline, events = make_pipeline(), []
    with RunnerGroup(
        bus, lambda: walks(lengths=(50, 51)), Policy, pipeline, num_runners=1
    ) as group:
        bus.subscribe(EpisodeAborted, events.append)
        bus.subscribe(EnvRunnersRecreated, events.append)
        group.foreach(lambda runner: setattr(runner, "level", 3), repeat_on_restart=True)
        group.sample(20, weights=2)
        pipeline.training = False
        kill_from_outside(group, 0)
        assert group.foreach(
            lambda r: (r.restarts, r.level, r.policy.weights, r.pipeline[0].count)
        ) == [(1, 3, 2, 63)]
        assert [type(event) for event in events] == [EpisodeAborted] * 3 + [EnvRunnersRecreated]
        assert [len(event.episode) for event in events[:3]] == [20] * 3
        (batch,) = group.sample(1)
    mean, var = pipeline[0].mean["filtered"], pipeline[0].var["filtered"]
    expected = np.clip((batch["obs"]["raw"] - mean) / (np.sqrt(var) + 1e-6), -10, 10)
    np.testing.assert_allclose(batch["obs"]["filtered"], expected, atol=1e-6)


def test_a_loss_that_a_handler_finds_waits_for_its_turn(bus):
    books, pipeline = Books(), make_pipeline()
    bus.add(books)
    with RunnerGroup(bus, walks, Policy, pipeline, num_runners=2) as group:

        def kill_and_call(event):
            kill_from_outside(group, 1)
            assert group.foreach(lambda runner: runner.index) == [0, 1]

        bus.subscribe(EpisodeEnd, kill_and_call, once=True)
        batches = group.sample(20)
        assert books.recreated == [1]
        # Now runner 1 is lost while its reply waits for the replacement of runner 0.
        bus.subscribe(EnvRunnersRecreated, kill_and_call, once=True)
        kill_from_outside(group, 0)
        batches += group.sample(20)
    assert books.recreated == [1, 0, 1]
    books.check(bus, batches)
    parts.check_pooled(pipeline, batches)


def test_a_runner_that_hangs_is_replaced(bus, tmp_path):
    def make_env(runner):
        (tmp_path / str(runner.restarts)).write_text(str(os.getpid()))
        env = Walk()
        env.before_step = None if runner.restarts else parts.hang
        return env

    with RunnerGroup(bus, make_env, Policy, num_runners=1, timeout=2, max_restarts=99) as group:
        pid = int((tmp_path / "0").read_text())
        group.sample(5)
        assert group.restarts[0] >= 1
        assert bus.clock.steps == 5
        assert parts.eventually(lambda: not parts.is_running(pid))


def test_past_max_restarts_it_raises_with_the_last_cause(bus):
    def make_policy(runner):
        return parts.hang if runner.restarts else die

    group = RunnerGroup(bus, Walk, make_policy, num_runners=1, timeout=2, max_restarts=1)
    with pytest.raises(RunnerError, match=r"max_restarts=1\. The last cause: TimeoutError") as info:
        group.sample(5)
    assert isinstance(info.value.__cause__, TimeoutError)
    assert bus.clock.steps == 0
    assert parts.eventually(lambda: ray.available_resources().get("CPU") == 2)


def test_a_runner_that_dies_while_starting_counts_as_a_restart(bus):
    with pytest.raises(RunnerError, match=r"max_restarts=1\. The last cause: ActorDiedError"):
        RunnerGroup(bus, die, Policy, num_runners=1, max_restarts=1)


@pytest.mark.parametrize("part", ["environment", "policy", "handler"])
def test_an_exception_arrives_with_its_traceback_and_voids_the_round(bus, part, tmp_path):
    def faulty_part(*_):
        raise KeyError("no such level")

    def arm(runner):
        runner.bus.subscribe(Event, note_the_end)
        if part == "environment":
            at_step(runner, 4, faulty_part)
        elif part == "policy":
            runner.policy = faulty_part
        else:
            runner.bus.subscribe(EpisodeStart, faulty_part)

    def note_the_end(event):
        if hasattr(event, "status"):
            (tmp_path / "status").write_text(event.status)

    books, pipeline = Books(), make_pipeline()
    bus.add(books)
    group = RunnerGroup(bus, walks, Policy, pipeline, num_runners=2)
    pids, batches = group.foreach(parts.pid_of), group.sample(10)
    on_one(group, 1, arm)
    if part == "policy":  # the error must not wait for a runner that is still busy
        on_one(group, 0, lambda runner: at_step(runner, 1, parts.hang))
    with pytest.raises(RunnerError, match=r"(?s)^runner 1 .*in faulty_part.*no such level") as info:
        group.sample(10)
    assert (info.value.runner, type(info.value.__cause__)) == (1, KeyError)
    assert (tmp_path / "status").read_text() == "failed"
    books.check(bus, batches)
    parts.check_pooled(pipeline, batches)
    assert parts.eventually(lambda: not any(map(parts.is_running, pids)))
    with pytest.raises(RuntimeError, match="closed"):
        group.sample(1)


@pytest.mark.parametrize("when", ["building", "sampling"])
def test_ctrl_c_leaves_no_actor(bus, when, tmp_path):
    driver = os.getpid()

    def interrupt(*_):
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(driver, signal.SIGINT)
        parts.hang()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    make_policy = interrupt if when == "building" else lambda: interrupt
    try:
        with pytest.raises(KeyboardInterrupt):
            group = RunnerGroup(bus, Walk, make_policy, num_runners=1)
            group.sample(1)
    finally:
        signal.signal(signal.SIGINT, before)
    assert parts.eventually(lambda: not parts.is_running(int((tmp_path / "pid").read_text())))
    assert parts.eventually(lambda: ray.available_resources().get("CPU") == 2)
