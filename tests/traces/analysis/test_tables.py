import csv
import random

import pytest

from rlbus.events import Bus, EpisodesEnded, TrainResult
from rlbus.handlers import Checkpoint, Trace
from rlbus.traces import TraceError, TraceWarning, read_table

pd = pytest.importorskip("pandas")


def test_files_folders_and_globs_give_one_frame_with_the_config(trial):
    trial({"lr": 0.1, "net": {"width": 8}}, 1, 2)
    folder = trial({"lr": 0.2}, 5, end="failed")
    for paths in (folder, folder / "*.jsonl", sorted(folder.iterdir())):
        frame = read_table(paths)
        found = frame[["config/lr", "step", "loss"]].to_numpy().tolist()
        assert found == [[0.1, 10, -1], [0.1, 20, -2], [0.2, 10, -5]]
        assert frame["config/net/width"].count() == 2 and frame["trace"].nunique() == 2
    assert read_table(folder, "episodes")["return"].tolist() == [1, 2, 5]


def test_undone_work_is_left_out(resumed):
    assert read_table(resumed)["loss"].tolist() == [0.5, 0.25]
    assert read_table(resumed, "episodes", source="eval")["return"].tolist() == [10, 20, 12]


def test_long_and_ragged_results_give_what_pandas_makes_of_them(tmp_path):
    rng, kept = random.Random(0), []

    def draw(number):
        rare = rng.choice([{}] * 5 + [{"score": rng.random()}, {"note": "a", "maybe": None}])
        mixed = rng.random() if number < 300 else number
        return {"loss": rng.random(), "count": number, "mixed": mixed, "flag": number > 5} | rare

    for _ in range(2):
        with Bus() as bus:
            bus.add(Trace(tmp_path / "trace.jsonl"))
            bus.add(checkpoint := Checkpoint(tmp_path / "saved", every=400))
            checkpoint.restore()
            with pytest.raises(KeyboardInterrupt), bus.run("long"):
                undone = 0 if kept else 200
                for _ in range(400):
                    kept.append(bus.emit(TrainResult(result=draw(len(kept)))).result)
                for _ in range(undone):
                    bus.emit(TrainResult(result={"count": 0.5, "undone": 1.0}))
                raise KeyboardInterrupt
    found, expected = read_table(tmp_path / "trace.jsonl"), pd.DataFrame(kept)
    pd.testing.assert_frame_equal(found[expected.columns], expected)
    assert "undone" not in found and found["iteration"].tolist() == list(range(1, 801))


def test_the_export_of_a_folder_has_the_same_columns_and_rows(trial, rlbus, tmp_path):
    trial({"lr": 0.1}, 1, 2)
    folder = trial({"lr": 0.2}, 5)
    rlbus("export", folder, "--to", "csv", "--table", "results", "-o", tmp_path / "all.csv")
    with open(tmp_path / "all.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == list(read_table(folder))
    assert [(row["config/lr"], row["loss"]) for row in rows] == [
        ("0.1", "-1"),
        ("0.1", "-2"),
        ("0.2", "-5"),
    ]


def test_a_trace_with_no_rows_is_named(trial):
    folder = trial({})
    with pytest.raises(TraceError, match=r"000\.jsonl has no results"):
        read_table(folder)
    with pytest.warns(TraceWarning, match=r"000\.jsonl has no results"):
        assert len(read_table(trial({}, 1))) == 1


def test_each_row_says_how_its_run_ended(trial):
    trial({}, 1, status=7)
    trial({}, 2, end="killed")
    frame = read_table(trial({}, 3, end="failed"))
    assert frame["status"].tolist() == ["completed", "unfinished", "failed"]
    assert frame["result/status"][0] == 7


def test_the_table_of_runs_has_the_scores_that_compare_uses(trial, rlbus, tmp_path):
    trial({"lr": 1}, 1, 3, 50)
    trial({"lr": 2}, 8, end="nan")
    folder = trial({"lr": 3}, 4, 6)
    frame = read_table(folder, "runs")
    found = frame[["config/lr", "score", "step", "steps"]].to_numpy().tolist()
    assert found == [[1, 2, 20, 30], [2, 8, 10, 10], [3, 5, 20, 20]]
    assert frame["left_out"].dropna().to_dict() == {1: "stopped on NaN"}
    assert read_table(folder, "runs", metric="loss", at="end", score="mean")["score"][0] == -18
    rlbus("export", folder, "--to=csv", "--table=runs", "-o", tmp_path / "runs.csv")
    with open(tmp_path / "runs.csv", newline="") as file:
        assert [row["score"] for row in csv.DictReader(file)] == ["2.0", "8.0", "5.0"]
    for options in ({"metric": "loss"}, {"table": "runs", "at": "soon"}):
        with pytest.raises(ValueError, match=r"go with table='runs'|expected at to be"):
            read_table(folder, **options)


def test_a_batch_gives_its_custom_numbers(process, path):
    flags = {"terminated": [True] * 2, "truncated": [False] * 2}
    with process(episodes="batched") as loop:
        ends = {"slots": [0, 1], "returns": [1, 2], "lengths": [3, 4], "custom": {"a/b": [None, 5]}}
        loop.bus.emit(EpisodesEnded(**ends, **flags))
    assert read_table(path, "episodes")["custom/a/b"].dropna().to_dict() == {1: 5}


def test_a_cut_result_is_told_of(trial):
    folder = trial({}, 1, text="x" * 100_000)
    with pytest.warns(TraceWarning, match="lacks what was cut .* data.result.text in 1 line"):
        read_table(folder)


def test_an_empty_result_is_a_row(process, path):
    with process() as loop:
        loop.iterate(1)
    assert read_table(path)["step"].tolist() == [10]
