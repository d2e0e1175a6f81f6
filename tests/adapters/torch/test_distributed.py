"""Two gloo ranks on loopback. The scenes that they play are in `support.ranks`."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from rlbus.adapters.torch.distributed import Distributed
from rlbus.handlers import Checkpoint, CheckpointError, Metrics
from rlbus.traces import read_rollouts, read_trace, replay
from support.paths import with_support
from support.runs import Holder, result

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {**os.environ, "PYTHONPATH": with_support(), "OMP_NUM_THREADS": "1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    ranks = [
        subprocess.Popen([sys.executable, "-m", "support.ranks", rank, folder], env=environment)
        for rank in "01"
    ]
    try:  # a rank that hung would wait for 600 s
        assert [rank.wait(240) for rank in ranks] == [0, -signal.SIGKILL]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return folder


@pytest.fixture
def scene(folder):
    def outcomes(name):
        return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob(f"{name}-?.pickle"))]

    return outcomes


def joined(outcomes, key):
    return [value for outcome in outcomes for value in outcome[key]]


def assert_statistics_of(values, first, second):
    np.testing.assert_equal(first["statistics"], second["statistics"])  # to the last bit
    count, mean, var = first["statistics"]
    assert count == len(values)
    np.testing.assert_allclose(mean, np.mean(values, 0), rtol=1e-12)
    np.testing.assert_allclose(var, np.var(values, 0, ddof=1), rtol=1e-11)


def test_every_rank_has_the_clock_and_statistics_of_all(scene):
    first, second = both = scene("train")
    assert first["clock"] == second["clock"] == (31 * 5, len(joined(both, "returns")), 3)
    assert_statistics_of(joined(both, "given"), first, second)


def test_every_rank_sees_the_same_figures(scene):
    first, second = scene("train")
    assert first["results"] == second["results"]
    for number, figures in enumerate(first["results"], 1):
        returns = [3, 6] * (10 * number // 3) + [77, 84, 91] * (10 * number // 7)
        assert figures["episode_return_mean"] == pytest.approx(np.mean(returns))
        assert (figures["episode_return_min"], figures["episode_return_max"]) == (3, 91)
        assert (figures["loss"], figures["updates"]) == (3, 4 * number)
        assert figures["evaluation/episode_return_mean"] == 10
        assert figures["steps_per_second"] > 0


def test_a_small_window_holds_the_latest_episodes_of_every_rank(scene):
    first, second = scene("fill_a_small_window")
    assert first["results"] == second["results"]
    # Steps 42, 39, 36 and 35: the last of them brings the window from 9 episodes to 12.
    latest = [3, 6] * 3 + [77, 84, 91] * 2
    assert first["results"][0]["episode_return_mean"] == pytest.approx(np.mean(latest))


def test_the_rollouts_of_all_ranks_are_one_runs(scene, folder):
    for first, second, steps, restored in scene("roll_out"):
        assert (first["episode_return_mean"], "groups/flat" in first) == (7, False)
        assert second["groups/flat"] == 0
        # Both ranks' steps of the first pooling, and so far only its own of the second.
        assert (steps, restored) == (10 + 3000, None)
    found = [one["reason"] or one["return"] for one in read_rollouts(folder / "rollouts.jsonl")]
    assert found == [*range(5), None, *range(10, 15), None, None, "OSError"]


def test_one_ranks_request_stops_all_at_the_same_result(scene):
    for outcome in scene("train"):
        assert (outcome["stop"], outcome["stops seen"]) == ("rank 1 has had enough", [False] * 3)
    assert scene("stop_at_once") == [True, True]


def test_rank_0_alone_writes(folder):
    assert [path.name for path in folder.glob("trace-*") if path.stat().st_size] == [
        "trace-0.jsonl"
    ]
    assert [path.name for path in folder.glob("saved-*")] == ["saved-0"]
    lines = list(read_trace(folder / "trace-0.jsonl"))
    assert [line["step"] for line in lines if line["event"] == "train_result"] == [50, 100, 150]
    (end,) = (line for line in lines if line["event"] == "algorithm_end")
    assert (end["step"], end["data"]["status"]) == (155, "stopped")


def test_the_trace_holds_every_rank_s_episodes(folder, scene):
    ends = [
        e for e in read_trace(folder / "trace-0.jsonl", "episode_end") if e["source"] == "train"
    ]
    for rank, outcome in enumerate(scene("train")):
        returns = [end["data"]["episode"]["return"] for end in ends if end["rank"] == rank]
        assert sorted(returns) == sorted(outcome["returns"])
    # Rank 0's end on steps 3, 6 and 9, and rank 1's on step 7.
    assert [end["rank"] for end in ends[:9]] == [0, 0, 0, 0, 1, 1, 1, 0, 0]


def test_the_trace_scores_as_metrics_did(folder, scene, bus):
    bus.add(metrics := Metrics(window=10))
    replay(folder / "window.jsonl", bus)
    (result,) = scene("fill_a_small_window")[0]["results"]
    assert metrics.peek("episode_return_mean") == pytest.approx(result["episode_return_mean"])


@pytest.mark.parametrize("name", ["resume", "resume_on_two_disks"])
def test_a_restore_reaches_all_ranks(scene, name):
    if name == "resume_on_two_disks" and sys.platform != "linux":
        pytest.skip("needs /proc")
    before, (first, second) = scene("train"), scene(name)
    everything = [*before, first, second]
    for key in ("weight", "draw"):
        assert [first[key], second[key]] == [before[0][key], before[1][key]]
    assert first["steps then"] == second["steps then"] == 155
    assert first["clock"] == second["clock"] == (205, len(joined(everything, "returns")), 4)
    assert_statistics_of(joined(everything, "given"), first, second)
    (figures,) = first["results"]
    assert [figures] == second["results"] and figures["updates"] == 14
    assert figures["episode_return_mean"] == pytest.approx(np.mean(joined(everything, "returns")))
    assert first["draw"] != second["draw"]
    assert (first["path"] == second["path"]) == (name == "resume")
    assert Path(first["path"]).name == Path(second["path"]).name


def test_each_rank_gets_its_own_objects_and_a_zero_optimiser_goes_on_alike(scene):
    before = scene("train_sharded")
    assert [path for _, path in before] == [Path("sharded/checkpoint-000002"), None]
    assert scene("resume_sharded") == [
        (before[rank][0], {rank}, 200_000, f"of rank {rank}") for rank in (0, 1)
    ]


def test_what_is_equal_on_all_ranks_is_stored_once(folder):
    checkpoint = folder / "sharded" / "checkpoint-000001"
    assert [path.name for path in (checkpoint / "ranks/1/objects").iterdir()] == ["mixed.npz"]
    assert (checkpoint / "ranks/1/objects/mixed.npz").stat().st_size < 8000 + 2000


def test_one_process_can_serve_what_ranks_wrote_and_not_train_on_their_own_objects(
    bus, folder, tmp_path
):
    model = torch.nn.Sequential(*[torch.nn.Linear(300, 300) for _ in "ab"])
    optimizer = torch.optim.Adam(model.parameters())
    objects = {"model": model, "optimizer": optimizer, "mixed": Holder()}
    bus.add(Holder())
    bus.add(checkpoint := Checkpoint(tmp_path, objects=objects))
    checkpoint.restore(folder / "sharded")
    assert [int(optimizer.state[one]["step"]) for one in model.parameters()] == [1] * 4
    with pytest.raises(CheckpointError, match=r"restored: 'mixed' .*run on 2 ranks, and not 1\)\."):
        result(bus)
    checkpoint.restore(folder / "sharded", optional=["mixed"])
    result(bus)


def test_statistics_that_every_rank_loaded_count_once(scene):
    both = scene("start_from_a_file")
    assert_statistics_of([[1, -1], [2, -2], [6, -6], *joined(both, "given")], *both)


def test_values_are_gathered_on_all_ranks_or_on_the_first(scene):
    both = [{"rank": 0}, {"rank": 1}]
    assert scene("gather") == [(both, [10, 11]), (both, [])]


def test_a_restore_that_fails_on_one_rank_fails_on_all(scene):
    first, second = scene("refuse_a_restore")
    assert second.startswith("CheckpointError")
    assert first.startswith("RuntimeError: Distributed: a restore failed on rank 1 with")


def test_ranks_out_of_step_are_told_so(scene):
    first, second = scene("fall_out_of_step")
    assert "rank 0 is at the end of the run" in first and "rank 1 is at a result" in first
    assert "rank 1 is at a result" in second and "rank 0 is at the end of the run" in second


@pytest.mark.parametrize("name", ["fail_and_live_on", "fall_silent", "get_killed"])
def test_the_loss_of_a_rank_is_an_error_on_the_other(scene, name):
    assert scene(name)[0].startswith("RuntimeError: Distributed: another rank has died")


def test_mistakes_are_named(bus):
    with pytest.raises(ValueError, match="timeout"):
        Distributed(timeout=0)
    with pytest.raises(RuntimeError, match="init_process_group first"):
        bus.add(Distributed())
    bus.request_stop("it is an ordinary bus still")
    assert bus.stop_requested and bus.rank == 0
