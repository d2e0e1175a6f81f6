import csv

import pytest

from rlbus.traces import TraceError, TraceWarning, read_table

pytest.importorskip("pandas")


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
