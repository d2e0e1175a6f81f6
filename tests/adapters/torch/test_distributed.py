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

from rlbus.adapters.torch.distributed import Distributed
from rlbus.traces import read_trace
from support.paths import with_support

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {**os.environ, "PYTHONPATH": with_support(), "OMP_NUM_THREADS": "1"}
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
    for number, result in enumerate(first["results"], 1):
        returns = [3, 6] * (10 * number // 3) + [77, 84, 91] * (10 * number // 7)
        assert result["episode_return_mean"] == pytest.approx(np.mean(returns))
        assert (result["episode_return_min"], result["episode_return_max"]) == (3, 91)
        assert (result["loss"], result["updates"]) == (3, 4 * number)
        assert result["evaluation/episode_return_mean"] == 10
        assert result["steps_per_second"] > 0


def test_a_small_window_holds_the_latest_episodes_of_every_rank(scene):
    first, second = scene("fill_a_small_window")
    assert first["results"] == second["results"]
    # Steps 42, 39, 36 and 35: the last of them brings the window from 9 episodes to 12.
    latest = [3, 6] * 3 + [77, 84, 91] * 2
    assert first["results"][0]["episode_return_mean"] == pytest.approx(np.mean(latest))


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


@pytest.mark.parametrize("name", ["resume", "resume_on_two_disks"])
def test_a_restore_reaches_all_ranks(scene, name):
    if name == "resume_on_two_disks" and sys.platform != "linux":
        pytest.skip("needs /proc")
    before, (first, second) = scene("train"), scene(name)
    everything = [*before, first, second]
    assert first["weight"] == second["weight"] == before[0]["weight"]
    assert first["steps then"] == second["steps then"] == 155
    assert first["clock"] == second["clock"] == (205, len(joined(everything, "returns")), 4)
    assert_statistics_of(joined(everything, "given"), first, second)
    (result,) = first["results"]
    assert [result] == second["results"] and result["updates"] == 14
    assert result["episode_return_mean"] == pytest.approx(np.mean(joined(everything, "returns")))
    assert first["draw"] != second["draw"]
    assert (first["path"] == second["path"]) == (name == "resume")
    assert Path(first["path"]).name == Path(second["path"]).name


def test_statistics_that_every_rank_loaded_count_once(scene):
    both = scene("start_from_a_file")
    assert_statistics_of([[1, -1], [2, -2], [6, -6], *joined(both, "given")], *both)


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
