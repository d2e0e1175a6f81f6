"""A restored state waits for its owner, and training does not go on without that."""

import itertools
from contextlib import ExitStack

import gymnasium as gym
import numpy as np
import pytest

from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import FrameStack, MeanStdFilter, Pipeline
from rlbus.events import Bus, LearnEnd
from rlbus.handlers import Background, Checkpoint, CheckpointError, EarlyStop, Evaluate
from support.released_job import Counter
from support.runs import Corridor, Holder, result


def walk(env, steps):
    env.reset()
    for _ in range(steps):
        env.step(0)


def parts(directory):
    """Each takes a bus and a stack, and gives what tells whether it has its state."""

    def handler(bus, stack):
        bus.add(holder := Holder())
        return lambda: holder.state["value"]

    def late(bus, stack):
        bus.add(Background(counter := Counter()))
        return lambda: counter.count

    def environment(bus, stack, source="train"):
        pipeline = Pipeline([MeanStdFilter()])
        stack.enter_context(wrap(Corridor(), bus, pipeline, source=source))
        return lambda: pipeline[0].count

    def restore(bus, stack):
        path = bus.handlers[0].restore(directory)
        return lambda: path.name

    return {
        "Holder": handler,
        "Background(Counter)": late,
        "train": environment,
        "other": lambda bus, stack: environment(bus, stack, "other"),
        "restore": restore,
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    with Bus() as bus:
        for handler in (Holder("kept"), Background(Counter()), Checkpoint(directory)):
            bus.add(handler)
        with wrap(Corridor(), bus, Pipeline([MeanStdFilter()]), source="warm-up") as env:
            env.reset()
        for steps, source in enumerate(("train", "other"), 1):
            walk(wrap(Corridor(), bus, Pipeline([MeanStdFilter()]), source=source), steps)
        result(bus)
    return directory


@pytest.mark.parametrize("order", list(itertools.permutations(range(5)))[::11])
def test_the_order_of_restoring_adding_and_wrapping_does_not_matter(bus, saved, tmp_path, order):
    steps = list(parts(saved).values())
    bus.add(checkpoint := Checkpoint(tmp_path))
    with ExitStack() as stack:
        looks = {index: steps[index](bus, stack) for index in order}
        assert [looks[index]() for index in range(5)] == ["kept", 1, 2, 3, "checkpoint-000001"]
        bus.add(EarlyStop("x", patience=5))  # one that is new starts afresh
        result(bus, x=1)
    # A pipeline that the run was done with need not come again, and is not lost.
    assert Pipeline.load(checkpoint.latest, source="warm-up")[0].count == 1


@pytest.mark.parametrize("missing", ["Holder", "Background(Counter)", "train", "other"])
def test_unclaimed_state_stops_training_unless_it_is_optional(bus, saved, tmp_path, missing):
    bus.add(checkpoint := Checkpoint(tmp_path))
    with ExitStack() as stack:
        for name, step in parts(saved).items():
            if name != missing:
                step(bus, stack)
        for go_on in (lambda: bus.emit(LearnEnd()), lambda: result(bus)):
            with pytest.raises(CheckpointError) as caught:
                go_on()
            assert str(caught.value).endswith(f"restore or rlbus.run optional={[missing]}")
        assert checkpoint.latest is None
        checkpoint.restore(saved, optional=[missing])
        result(bus)
    assert checkpoint.latest is not None


@pytest.mark.parametrize("missing", ["critic", "user/"])
def test_weights_that_are_not_loaded_allow_playing_alone(bus, tmp_path, missing):
    objects = {"actor": Holder(1), "critic": Holder(2)}
    options = {"save": lambda folder: (folder / "w").touch(), "load": lambda folder: None}
    with Bus() as first:
        first.add(Checkpoint(tmp_path, objects=objects, **options))
        result(first)
    objects = {name: Holder() for name in objects if name != missing}
    bus.add(
        checkpoint := Checkpoint(
            tmp_path, objects=objects, **options if objects.keys() == {"actor"} else {}
        )
    )
    checkpoint.restore()
    with bus.run("play"), wrap(Corridor(), bus) as env:
        walk(env, 2), bus.request_stop("preempted", "signal")
    assert objects["actor"].state["value"] == 1
    for go_on in (checkpoint.save, lambda: result(bus)):
        with pytest.raises(CheckpointError, match=f"not restored: '{missing}'"):
            go_on()
    assert checkpoint.latest.name == "checkpoint-000001"


def test_an_optional_object_starts_afresh_once_and_is_then_restored(tmp_path):
    for names, expected in [
        (["actor"], [0]),
        (["actor", "new"], [1, 0]),
        (["actor", "new"], [2, 1]),
    ]:
        with Bus() as bus:
            objects = {name: Holder() for name in names}
            bus.add(checkpoint := Checkpoint(tmp_path, objects=objects))
            checkpoint.restore(optional="new")
            assert [one.state["value"] for one in objects.values()] == expected
            for one in objects.values():
                one.state["value"] += 1
            result(bus)


def test_a_late_rule_that_was_met_stops_the_run_and_a_refusal_loses_no_state(tmp_path):
    with Bus() as bus:
        bus.add(Checkpoint(tmp_path)), bus.add(EarlyStop("x", at_least=1)), bus.add(Holder(5))
        result(bus, x=1)
    with Bus() as bus:
        bus.add(checkpoint := Checkpoint(tmp_path))
        checkpoint.restore()
        with bus.run("again"):
            bus.add(EarlyStop("x", at_least=1))
            assert bus.stop_reason == "x is 1, at least 1"
            (unfit := Holder()).load_state_dict = lambda state: 1 / (state["value"] - 5)
            with pytest.raises(CheckpointError, match="Holder refused its state"):
                bus.add(unfit)
            bus.add(holder := Holder())
    assert holder.state["value"] == 5


@pytest.mark.parametrize("stages", [(0, 1, 2), (2,)], ids=["goes through", "jumps"])
def test_of_pipelines_in_turn_the_one_under_way_gets_the_state(tmp_path, stages):
    def job(stages, steps):
        with Bus() as bus:
            bus.add(checkpoint := Checkpoint(tmp_path))
            checkpoint.restore()
            for stage in stages:
                with wrap(Corridor(9), bus, pipeline := Pipeline([MeanStdFilter()])) as env:
                    if stage == 2 and steps:
                        env.reset()
                        before = pipeline[0].count
                        for _ in range(steps):
                            env.step(0)
                        result(bus)
        return before, pipeline[0].count

    assert job((0, 1, 2), 4) == (1, 5)
    assert job(stages, 2) == (6, 8)
    assert job((0, 1, 2), 1) == (9, 10)


@pytest.mark.parametrize("is_first", [False, True])
def test_other_spaces_do_not_wipe_a_restored_pipeline(bus, saved, tmp_path, is_first):
    bus.add(checkpoint := Checkpoint(tmp_path))
    pipeline, env = Pipeline([MeanStdFilter()]), Corridor()
    env.observation_space = gym.spaces.Box(-5, 5, (1,))
    steps = [lambda: bus.add(pipeline), lambda: checkpoint.restore(saved)]
    for step in steps if is_first else steps[::-1]:
        step()
    wrap(env, bus)
    assert pipeline[0].count == 2


def test_a_policy_that_had_no_pipeline_is_not_given_one(bus, tmp_path):
    with Bus() as first:
        first.add(Checkpoint(tmp_path, every=100))
        with first.run("raw"), wrap(Corridor(), first) as env:
            walk(env, 1), result(first)
    bus.add(checkpoint := Checkpoint(tmp_path))
    checkpoint.restore()
    with pytest.raises(CheckpointError, match=r"it has 0 pipeline\(s\) for source 'train'"):
        wrap(Corridor(), bus, Pipeline([FrameStack(2)]))


@pytest.mark.parametrize("is_view", [False, True])
def test_the_pipeline_that_only_evaluate_holds_is_saved_and_restored(tmp_path, is_view):
    for dataset in (np.float32([[1], [2], [6]]), None):
        pipeline = Pipeline([MeanStdFilter()])
        pipeline.setup(Corridor.observation_space, Corridor.action_space)
        if dataset is not None:
            pipeline.fit(dataset)
        with Bus() as bus:
            bus.add(checkpoint := Checkpoint(tmp_path))
            checkpoint.restore()
            given = pipeline.frozen() if is_view else pipeline
            bus.add(Evaluate(Corridor, lambda obs: 0, given, episodes=1))
            result(bus)
        for one in (pipeline, Pipeline.load(checkpoint.latest)):
            assert (one[0].count, one[0].mean[0]) == (3, 3)
