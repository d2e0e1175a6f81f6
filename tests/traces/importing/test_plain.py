import json

import pytest

from rlbus.traces import read_trace

MONITOR = '#{"t_start": 100.0, "env_id": "Toy-v0"}\nr,l,t\n1.5,10,0.5\n'


def results(folder):
    lines = (line for path in sorted(folder.iterdir()) for line in read_trace(path, "train_result"))
    return [(line["step"], line["data"]["result"]) for line in lines]


@pytest.fixture
def written(tmp_path):
    def written(text, name="table.csv"):
        path = tmp_path / "logs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return written


@pytest.mark.parametrize(
    "text",
    [
        "step,score,loss\n1000,-1234.5,\n2000,0.25,3",
        "\ufeffStep;score;loss\r\n1.000;-1.234,5;\r\n;;\r\n2.000;0,25;3\r\n",
        'My run\n\n,step, score ,loss,\n0,"1,000","\N{MINUS SIGN}1,234.5",N/A,\n1,2e3,.25,3.0,\n',
        "# made today\nstep\tscore\tloss\n2000\t0.25\t3\nstep\tscore\tloss\n1000\t-1234.5\n",
        "step  score    loss  date\n1000  -1234.5  -     Monday\n2000  0.25     3     Friday\n",
    ],
)
def test_a_table_is_read_however_it_was_saved(written, imported, text):
    folder, (summary,) = imported(written(text))
    assert results(folder) == [(1000, {"score": -1234.5}), (2000, {"score": 0.25, "loss": 3})]
    assert (summary["status"], summary["config"]) == ("completed", {})


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("frame,x\n1,2", "no header that names 'step'"),
        ("step,x\n", "has no rows"),
        ("step,x,x\n1,2,3", "two columns named 'x'"),
        ("step,x\n1,2,3", "line 2: has 3 cells, for 2 columns"),
        ("step,x\n1,2\n2,1O\n3,4", "line 3: '1O' under 'x' is not a number"),
        ("step;x\n1;1,234", "line 2: '1,234' under 'x' may be 1234 or 1.234"),
        ("step,x\n0.5,2", "line 2: the step 0.5 is not a whole number"),
        ("step,x\n,2", "line 2: has no finite number under 'step'"),
        ("step,x\n1,2\n2,2\n1,3", "line 4: the steps start again"),
        ("step,x\n1,a", "no column of numbers"),
        ("step,x\n1,2".encode("utf-16"), "not text in UTF-8"),
        (MONITOR + "2.5,x,1\n", "line 4: has no numbers under r, l and t"),
    ],
)
def test_a_bad_table_is_refused_and_nothing_is_written(written, rlbus, tmp_path, text, error):
    paths = written("step,x\n1,2", "good.csv"), written(text, "bad/bad.csv")
    assert error in rlbus("import", *paths, "-o", tmp_path / "out", status=1).err
    assert not list((tmp_path / "out").iterdir())


def test_a_column_that_is_not_imported_is_named(written, rlbus, tmp_path):
    table = written("Step,Episode Return Mean,won\n1,5,10%\n2,6,20%")
    assert "the column 'won' is left out" in rlbus("import", table, "-o", tmp_path / "out").err
    assert results(tmp_path / "out")[-1] == (2, {"episode_return_mean": 6})


def test_a_secret_is_not_written(written, imported):
    folder, _ = imported(written("step,x\n1,2"), "--config=api_key=hunter2hunter2")
    assert {"hunter2" in path.read_text() for path in folder.iterdir()} == {False}


def test_columns_of_text_and_seeds_tell_a_tables_runs_apart(written, imported):
    rows = (f"{s},{a},{seed},{s * seed}" for s in (1, 2) for a in ("ppo", "dqn") for seed in (3, 4))
    _, summaries = imported(written("\n".join(["step,algo,seed,x", *rows])))
    found = sorted((one["run"], one["config"]["seed"], one["iterations"]) for one in summaries)
    assert found == [("dqn", 3, 2), ("dqn", 4, 2), ("ppo", 3, 2), ("ppo", 4, 2)]


@pytest.mark.slow
def test_folders_names_give_configs_that_compare_can_use(written, imported, rlbus, tmp_path):
    for algo, score in {"ppo": 9, "dqn": 1}.items():
        for seed in range(2):
            written(f"5 {score + seed}\n", f"{algo}_Lunar_Lander_{seed}_x7/curve.txt")
    logs, pattern = tmp_path / "logs", "--pattern={algo}_{task}_{seed}_{}"
    options = "--columns=step,episode_return_mean", "--config=lr=1e-3"
    folder, _ = imported(logs, pattern, *options)
    rlbus("import", logs, pattern, *options, "-o", folder)  # which replaces them
    best, other = json.loads(rlbus("compare", folder, "--json").out)
    assert best["config"] == {"run": "ppo", "algo": "ppo", "task": "Lunar_Lander", "lr": 0.001}
    assert (best["n"], best["mean"], other["mean"]) == (2, 9.5, 1.5)
    assert "--columns names" in rlbus("import", logs, "-o", folder, status=1).err
    error = rlbus("import", logs, "--pattern={a}-{b}", *options, "-o", folder, status=1).err
    assert "does not match 'dqn_Lunar_Lander_0_x7' or 'curve'" in error


def test_each_folder_is_a_run_and_a_cut_line_is_left_out(written, imported, tmp_path):
    written(MONITOR + "2.5,20,3.0\n99,9", "a/monitor/0.monitor.csv")
    written(MONITOR.replace("100.0", "101.0").replace("1.5", "7"), "a/monitor/1.monitor.csv")
    written("step,x\n1,2", "a/notes.csv")
    written(MONITOR, "b/monitor.csv")
    written(MONITOR.rpartition("1.5")[0], "empty/monitor.csv")
    _, (a, b) = imported(tmp_path / "logs")
    assert (a["run"], a["steps"], a["duration_s"], b["steps"]) == ("logs/a", 40, 3, 10)
    lines = read_trace(a["file"], "episodes_ended")
    assert [line["data"]["returns"] for line in lines] == [[1.5], [7], [2.5]]
