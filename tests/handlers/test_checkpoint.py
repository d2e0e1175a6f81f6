import errno
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

from rlbus.adapters.gymnasium import wrap
from rlbus.checkpoints import read_checkpoint
from rlbus.checkpoints.directory import describe_checkpoint, list_checkpoints
from rlbus.checkpoints.format import read_manifest
from rlbus.connectors import ClipReward, FrameStack, MeanStdFilter, Pipeline
from rlbus.events import Bus, CheckpointLoaded, CheckpointSaved, EnvStep, EpisodeStart, SampleStart
from rlbus.handlers import (
    ApplySchedule,
    Checkpoint,
    CheckpointError,
    EarlyStop,
    Evaluate,
    Metrics,
    Recorder,
    StopAfter,
    StopOnNaN,
)
from rlbus.utils import check
from rlbus.utils.archive import write_archive
from support.runs import Corridor, Holder, corridors, result

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FORMAT_1 = Path(__file__).parents[1] / "formats" / "v1" / "checkpoint"


def serials(directory):
    return [int(path.name[-6:]) for path in sorted(directory.iterdir()) if path.is_dir()]


def make_pipeline():
    return Pipeline([MeanStdFilter(), FrameStack(2)])


def add_handlers(bus, directory, **options):
    options.setdefault("load", lambda folder: None)
    options.setdefault("save", lambda folder: (folder / "w.txt").write_text("weights"))
    checkpoint, stop = Checkpoint(directory, best="x", **options), EarlyStop("x", patience=9)
    for handler in (checkpoint, stop, Metrics()):
        bus.add(handler)
    return checkpoint, stop


def first_life(directory):
    """Observes 0 1 2 3, then 0 1, and leaves that second episode open."""
    with Bus() as bus:
        add_handlers(bus, directory)
        with bus.run("first"), wrap(corridors(3), bus, make_pipeline()) as envs:
            envs.reset()
            for _ in range(5):
                envs.step([0])
            result(bus, x=5), result(bus, x=4)


@pytest.fixture
def saved(tmp_path):
    first_life(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("before_wrap", [False, True])
@pytest.mark.parametrize("origin", ["now", "format 1"])
def test_restoring_with_another_number_of_environments(bus, saved, before_wrap, origin):
    loaded, pipeline, recorder = [], make_pipeline(), Recorder()
    checkpoint, stop = add_handlers(
        bus, saved, load=lambda f: loaded.append((f / "w.txt").read_text())
    )
    bus.add(recorder)
    path = None if origin == "now" else FORMAT_1
    found = checkpoint.restore(path) if before_wrap else None
    with wrap(corridors(3, 3), bus, pipeline) as envs:
        found = found or checkpoint.restore(path)
        assert found == (path or saved / "checkpoint-000002")
        assert (pipeline[0].count, pipeline[0].mean) == (6, pytest.approx(7 / 6))
        assert envs.reset()[0][:, 0].tolist() == [0, 0]  # no frame from the old episode
    assert (bus.clock.steps, bus.clock.episodes, bus.clock.iterations) == (4, 1, 2)
    assert (stop.best, stop.waited, loaded) == (5, 1, ["weights"])
    assert [e.path for e in recorder.events if isinstance(e, CheckpointLoaded)] == [found]
    assert bus.handlers[2].peek("episode_return_mean") == 3


@pytest.mark.parametrize("before_wrap", [False, True])
def test_with_slots_the_open_episode_and_its_frames_go_on(bus, saved, before_wrap):
    raw = corridors(3)
    raw.reset(), raw.step([0])
    checkpoint, _ = add_handlers(bus, saved)
    if before_wrap:
        checkpoint.restore(slots=True)
    with wrap(raw, bus, make_pipeline()) as envs:
        if not before_wrap:
            checkpoint.restore(slots=True)
        previous = envs.step([0])[0][0, 0]
        envs.step([0])
    seen = [0, 1, 2, 3, 0, 1]
    assert previous == pytest.approx((1 - np.mean(seen)) / np.std(seen, ddof=1), rel=1e-4)
    assert bus.clock.episodes == 2 and result(bus, x=0)["episode_return_min"] == 3


def test_state_that_still_waits_for_its_environment_goes_into_new_checkpoints(bus, saved):
    def states(path):
        found = read_checkpoint(path, slots=True)
        return [found.handlers, found.pipelines, found.slots, found.pipeline_files]

    bus.add(checkpoint := Checkpoint(saved, keep=1, load=lambda folder: None))
    before = states(checkpoint.restore(slots=True))
    check(states(checkpoint.save()), before, atol=0, rtol=0)
    with pytest.raises(CheckpointError, match=r"not restored: 'EarlyStop.*'Metrics.*'train'"):
        result(bus, x=0)


def test_a_pipeline_added_by_hand_gets_its_state_before_the_first_step(bus, saved):
    add_handlers(bus, saved)[0].restore()
    bus.add(pipeline := make_pipeline().setup(Corridor.observation_space, Corridor.action_space))
    bus.emit(EnvStep.start(np.zeros((1, 1), np.float32)))
    assert pipeline[0].count == 7


@pytest.mark.parametrize("pipeline", [None, Pipeline([ClipReward(sign=True)])])
def test_a_wrap_that_does_not_fit_the_restored_state_raises(bus, saved, pipeline):
    add_handlers(bus, saved)[0].restore()
    with pytest.raises(CheckpointError, match=r"checkpoint-000002: .*[pP]ipeline"):
        wrap(corridors(3), bus, pipeline)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def fail(folder):
    raise RuntimeError("the user's load failed")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda bus, path: flip(path / "state.npz"), "'state.npz' is not as it was"),
        (lambda bus, path: flip(path / "user/w.txt"), "'user/w.txt' is not as it was"),
        (lambda bus, path: flip(path / "manifest.npz"), "manifest.npz"),
        (lambda bus, path: (path / "user/w.txt").unlink(), "'user/w.txt' is missing"),
        (lambda bus, path: (path / "manifest.npz").write_bytes(b""), "empty"),
        (
            lambda bus, path: write_archive(
                path / "manifest.npz", {}, kind="checkpoint", version=3
            ),
            "newer",
        ),
        (
            lambda bus, path: write_archive(
                path / "manifest.npz", [], kind="checkpoint", version=1
            ),
            "no valid",
        ),
        (lambda bus, path: None, "expected the per-slot state of 2"),
    ],
)
def test_a_refused_restore_changes_nothing(bus, saved, spoil, cause):
    checkpoint, stop = add_handlers(bus, saved, load=fail)
    with wrap(corridors(3, 3), bus, pipeline := make_pipeline()) as envs:
        envs.reset(), envs.step([0, 0])
        before = pipeline.state_dict()
        spoil(bus, checkpoint.latest)
        with pytest.raises(CheckpointError, match=cause) as caught:
            checkpoint.restore(slots=True)
        check(pipeline.state_dict(), before, atol=0, rtol=0)
    assert str(checkpoint.latest) in str(caught.value)
    assert (bus.clock.steps, stop.best, bus.handlers[2].peek()) == (2, None, {})


def test_a_failing_load_undoes_the_rest(bus, tmp_path):
    bus.add(holder := Holder(1))
    bus.add(checkpoint := Checkpoint(tmp_path, load=fail))
    with wrap(Corridor(), bus, pipeline := make_pipeline()) as env:
        checkpoint.save()
        env.reset(), env.step(0), holder.state.update(value=2)
        with pytest.raises(RuntimeError, match="user's load"):
            checkpoint.restore()
    assert (holder.state, bus.clock.steps, pipeline[0].count) == ({"value": 2}, 1, 2)


def test_states_are_matched_whatever_the_order(tmp_path):
    for metrics in ("ab", "ba"):
        with Bus() as bus:
            stops = {metric: EarlyStop(metric, patience=5) for metric in metrics}
            for handler in (*stops.values(), checkpoint := Checkpoint(tmp_path)):
                bus.add(handler)
            if not checkpoint.restore():
                result(bus, a=1, b=2)
            assert (stops["a"].best, stops["b"].best) == (1, 2)


def test_handlers_that_cannot_be_told_apart_are_refused(bus, tmp_path):
    twins = Holder(), Holder()
    for handler in (*twins, checkpoint := Checkpoint(tmp_path)):
        bus.add(handler)
    with pytest.raises(CheckpointError, match=r"2 Holder .* state_key"), bus.run("run"):
        pytest.fail("the run began")
    twins[0].state_key = twins[1].state_key = "alike"
    checkpoint.save()
    twins[0].state["value"] = 1
    with pytest.raises(CheckpointError, match="state_key"):
        checkpoint.save()


def test_pruning_keeps_the_last_and_the_best_across_a_resume(tmp_path):
    for scores, kept in [([3, 1, math.nan, 1, 2], [2, 4, 5]), ([5, 5], [2, 6, 7]), ([0], [7, 8])]:
        with Bus() as bus:
            bus.add(checkpoint := Checkpoint(tmp_path, keep=2, best="a/x", mode="min"))
            checkpoint.restore()
            for score in scores:
                result(bus, a={"x": score})
        assert serials(tmp_path) == kept
    assert checkpoint.best == checkpoint.latest == tmp_path / "checkpoint-000008"
    assert Checkpoint(tmp_path, best="a/x", mode="min").best_score == 0


def test_going_back_to_an_older_checkpoint_keeps_a_later_best(bus, tmp_path):
    bus.add(checkpoint := Checkpoint(tmp_path, keep=2, best="x"))
    result(bus, x=1), result(bus, x=9)
    checkpoint.restore(tmp_path / "checkpoint-000001")
    for _ in range(3):
        result(bus, x=2)
    assert serials(tmp_path) == [2, 4, 5] and checkpoint.best_score == 9


def test_pruning_leaves_what_is_not_its_own(bus, saved):
    (saved / "checkpoint-000007").mkdir()
    (saved / "notes.txt").touch()
    shutil.copytree(saved / "checkpoint-000001", saved / "checkpoint-000001-mine")
    before = set(saved.iterdir())
    (saved / ".checkpoint-000008.0123abcd.tmp").mkdir()
    with Bus() as first:  # as 0.2.0 let a second run do
        first.add(Checkpoint(saved.parent / "other"))
        result(first)
    (saved.parent / "other" / "checkpoint-000001").rename(saved / "checkpoint-000008")
    bus.add(checkpoint := Checkpoint(saved, keep=1))
    checkpoint.restore()
    result(bus), result(bus)
    assert set(saved.iterdir()) == before | {saved / "checkpoint-000010", saved / ".lock"}
    assert checkpoint.best is None


def test_it_saves_when_due_on_a_new_best_and_at_the_end_but_not_on_failure(tmp_path):
    saves = []
    for scores in ([1, 0, 0, 0], [0, 0, 2, 0]):
        with Bus() as bus:
            bus.add(checkpoint := Checkpoint(tmp_path, every=3, best="x"))
            bus.subscribe(
                CheckpointSaved, lambda event, bus=bus: saves.append(bus.clock.iterations)
            )
            with bus.run("run"):
                assert (checkpoint.restore() is None) == (not saves)
                for score in scores:
                    result(bus, x=score)
            with pytest.raises(KeyError), bus.run("fails"):
                raise KeyError
    assert saves == [1, 3, 4, 6, 7, 8]


@pytest.mark.parametrize("odd", [object(), threading.Lock()])
def test_an_open_episode_that_cannot_be_stored_only_prevents_an_exact_restore(bus, tmp_path, odd):
    bus.add(checkpoint := Checkpoint(tmp_path))
    bus.subscribe(EpisodeStart, lambda event: event.episode.custom_data.update(odd=odd))
    with wrap(Corridor(), bus) as env:
        env.reset()
        assert checkpoint.save() == checkpoint.restore()
        with pytest.raises(CheckpointError, match=f"only with slots=False.*{type(odd).__name__}"):
            checkpoint.restore(slots=True)


def test_slots_are_refused_if_the_environment_stepped_and_closed_before_the_save(bus, tmp_path):
    bus.add(checkpoint := Checkpoint(tmp_path))
    with bus.run("run"), wrap(Corridor(), bus) as env:
        env.reset(), result(bus), env.step(0)
    with pytest.raises(CheckpointError, match="had been closed"):
        checkpoint.restore(slots=True)


def test_a_state_that_would_need_pickle_is_named(bus, tmp_path):
    bus.add(Holder(object()))
    bus.add(Checkpoint(tmp_path))
    with pytest.raises(CheckpointError, match=r"Holder\[0\].value has type object"):
        result(bus)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_names_the_path_and_leaves_the_older_ones(bus, saved):
    def save(folder):
        (folder / "w.txt").symlink_to("/dev/full")
        (folder / "w.txt").write_text("weights")

    checkpoint, _ = add_handlers(bus, saved, keep=1, save=save, load=lambda folder: None)
    checkpoint.restore()
    with pytest.raises(OSError, match="checkpoint-000003") as caught:
        checkpoint.save()
    assert caught.value.errno == errno.ENOSPC and serials(saved) == [1, 2]


@pytest.mark.thorough
def test_a_read_only_folder_names_the_path_and_leaves_the_older_ones():
    code = """
import os, sys
from rlbus.events import Bus
from rlbus.handlers import Checkpoint
bus = Bus()
bus.add(checkpoint := Checkpoint(sys.argv[1], keep=1))
checkpoint.save()
os.chmod(sys.argv[1], 0o555)
if os.geteuid() == 0:  # root may write anywhere
    os.seteuid(65534)
try:
    checkpoint.save()
except PermissionError as error:
    print(error)
"""
    with tempfile.TemporaryDirectory() as folder:
        output = subprocess.check_output([sys.executable, "-c", code, folder], text=True)
        assert f"{folder}/checkpoint-000002" in output and serials(Path(folder)) == [1]


def test_a_runs_folder_stands_for_the_checkpoints_in_it(saved):
    directory = saved.rename(saved.with_name("checkpoints"))
    assert describe_checkpoint(directory.parent) == describe_checkpoint(directory)


def test_describing(saved):
    found = describe_checkpoint(saved)
    assert found["checkpoints"] == [path.name for path in list_checkpoints(saved)]
    assert (found["run"], found["clock"]["steps"], found["pipelines"]) == ("first", 4, ["train"])
    assert found["handlers"] == ["EarlyStop(max x)", "Metrics(train)"]
    assert found["user_files"] == {"w.txt": 7}
    assert [(best["value"], Path(best["path"]).name) for best in found["best"]] == [
        (5, "checkpoint-000001")
    ]
    assert describe_checkpoint(FORMAT_1)["clock"] == read_manifest(FORMAT_1)["clock"]
    for path in (saved / "nowhere", saved / "checkpoint-000001" / "user"):
        with pytest.raises(CheckpointError, match="is not a checkpoint"):
            describe_checkpoint(path)


def shuffled_job(directory, seed, iterations):
    """Runs until `iterations`, from the directory's checkpoint if there is one."""
    with Bus() as bus:
        pipeline, policy, results = make_pipeline(), {}, []
        checkpoint = Checkpoint(directory, every=2, best="evaluation/episode_return_mean")
        handlers = [
            checkpoint,
            Metrics(3),
            Evaluate(lambda: Corridor(2, policy["rate"]), lambda obs: 0, pipeline, every=2),
            ApplySchedule(lambda steps: -abs(steps - 20), lambda v: policy.update(rate=v)),
            EarlyStop("evaluation/episode_return_mean", patience=2),
            EarlyStop("episode_return_mean", patience=50),
            StopAfter(iterations=iterations),
            StopOnNaN(),
        ]
        random.Random(seed).shuffle(handlers)
        for handler in handlers:
            bus.add(handler)
        checkpoint.restore()
        with bus.run("job"), wrap(corridors(2, 3), bus, pipeline) as envs:
            while not bus.stop_requested:
                bus.emit(SampleStart())
                envs.reset()
                for _ in range(4):
                    envs.step([0, 0])
                results.append(result(bus))
                del results[-1]["steps_per_second"]
    return results, bus.stop_reason, checkpoint.best_score, pipeline.get_statistics()


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(1, 13))
def test_any_order_before_and_after_a_resume_gives_the_same_run(tmp_path, seed):
    results, reason, best, statistics = shuffled_job(tmp_path / "whole", 0, 99)
    assert (len(results), best) == (8, -4) and "has not improved in 2" in reason
    before = shuffled_job(tmp_path / "parts", seed, 2 + seed % 6)[0]
    after, *rest = shuffled_job(tmp_path / "parts", -seed - 100, 99)
    check([before + after, *rest], [results, reason, best, statistics], atol=0, rtol=0)


def test_a_failing_load_also_undoes_a_pipeline_that_is_not_set_up_yet(bus, saved):
    checkpoint, _ = add_handlers(bus, saved, load=fail)
    bus.add(pipeline := make_pipeline())
    with pytest.raises(RuntimeError, match="user's load"):
        checkpoint.restore()
    with wrap(corridors(3), bus) as envs:
        envs.reset()
    assert pipeline[0].count == 1


def test_the_state_still_waits_after_a_wrap_that_did_not_fit(bus, saved):
    checkpoint, _ = add_handlers(bus, saved)
    checkpoint.restore()
    with pytest.raises(CheckpointError):
        wrap(corridors(3), bus, Pipeline([ClipReward(sign=True)]))
    with wrap(corridors(3), bus, pipeline := make_pipeline()):
        assert pipeline[0].count == 6
        assert describe_checkpoint(checkpoint.save())["pipelines"] == ["train"]
