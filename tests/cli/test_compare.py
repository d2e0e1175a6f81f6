import csv
import io
import json
import math

import pytest

from rlbus.cli.labels import config_labels, distinctive
from rlbus.events import EpisodesAborted, TrainResult

pytestmark = pytest.mark.slow

# Student's sleep data, for which R's t.test gives t = -1.8608, df = 17.776 and p = 0.07939.
FIRST = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
SECOND = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]


@pytest.fixture
def sweep(trial):
    def sweep(scores_by_rate):
        for rate, scores in scores_by_rate.items():
            for seed, score in enumerate(scores):
                folder = trial({"lr": rate, "seed": seed, "net": {"width": 8}}, score)
        return folder

    return sweep


@pytest.fixture
def figures(rlbus):
    return lambda *args: json.loads(rlbus("compare", *args, "--json").out)


def test_the_figures_are_the_textbook_ones(sweep, figures, rlbus):
    folder = sweep({0.1: FIRST, 0.2: SECOND})
    best, other = figures(folder)
    assert best == {
        "config": {"lr": 0.2, "net/width": 8},
        "n": 10,
        "mean": pytest.approx(2.33),
        "low": pytest.approx(0.8976775),
        "high": pytest.approx(3.7623225),
        "iqm": pytest.approx((0.8 + 1.1 + 1.6 + 1.9 + 3.4 + 4.4) / 6),
        "p_value": None,
        "p_adjusted": None,
        "step": 10,
    }
    assert (other["mean"], other["p_value"]) == pytest.approx((0.75, 0.07939), abs=1e-5)
    assert "but the difference from lr=0.1 could be chance" in rlbus("compare", folder).out


def test_a_clear_lead_is_called_one(sweep, rlbus):
    printed = rlbus("compare", sweep({0.1: [1, 2, 3], 0.2: [101, 102, 103]})).out
    assert "lr=0.2 has the highest mean, and its lead over lr=0.1 is unlikely to be" in printed
    assert printed.splitlines()[1].split()[:6] == ["lr=0.2", "3", "102", "99.52", "to", "104.5"]


def test_a_score_is_the_last_hundred_episodes_or_the_last_value(trial, figures):
    folder = trial({"lr": 1}, *range(130))
    trial({"lr": 2}, 5)
    assert [row["mean"] for row in figures(folder, "--at=end")] == [79.5, 5]
    assert [row["mean"] for row in figures(folder, "--at=end", "--metric=loss")] == [-5, -129]
    assert figures(folder, "--at=end", "--metric=loss", "--mode=min")[0]["config"] == {"lr": 1}


@pytest.mark.parametrize(
    ("end", "why"),
    [
        ("failed", "failed"),
        ("killed", "unfinished"),
        ("nan", "stopped on NaN"),
        ("signal", "stopped by a signal"),
    ],
)
def test_a_broken_run_is_counted_and_not_averaged(trial, rlbus, end, why):
    for seed, score in enumerate([1, 3]):
        trial({"seed": seed}, score)
    folder = trial({"seed": 2}, 1000, end=end)
    printed = rlbus("compare", folder, "--json")
    assert [(row["n"], row["mean"]) for row in json.loads(printed.out)] == [(2, 2)]
    for text in (printed.err, rlbus("compare", folder).out):
        assert f"1 of 3 runs (1 {why})" in text
        assert f"002.jsonl): {why} at step 10, scoring 1,000" in text


def test_a_configuration_with_no_score_comes_last(trial, figures):
    trial({"lr": 1}, 1000, end="failed")
    trial({"lr": 2})
    folder = trial({"lr": 3}, -5)
    assert [(row["n"], row["mean"]) for row in figures(folder)] == [(1, -5), (0, None), (0, None)]


def test_one_run_has_no_interval_and_equal_scores_no_test(sweep, figures, rlbus):
    folder = sweep({0.1: [0.1, 0.1, 0.1], 0.2: [0.1, 0.1, 0.1], 0.3: [0]})
    rows = figures(folder)
    assert [row["p_value"] for row in rows] == [None] * 3
    assert (rows[2]["low"], rows[2]["high"]) == (None, None)
    assert "tie for the best mean" in rlbus("compare", folder).out


def test_by_groups_on_the_named_keys_alone(trial, figures, rlbus):
    for seed in range(4):
        folder = trial({"lr": seed % 2, "seed": seed, "job": 70 + seed}, seed)
    assert "they differ in lr, job. Name the keys that matter" in rlbus("compare", folder).out
    rows = figures(folder, "--by", "lr")
    assert [(row["config"], row["mean"]) for row in rows] == [({"lr": 1}, 2), ({"lr": 0}, 1)]


def test_equal_settings_group_and_unequal_ones_do_not(trial, figures):
    for value in (1, 1.0, True, "1", math.nan, math.nan, None, math.inf):
        folder = trial({"x": value}, 0)
    found = [(row["config"]["x"], row["n"]) for row in figures(folder)]
    assert found == [(1, 2), (True, 1), ("1", 1), ("nan", 2), (None, 1), ("inf", 1)]


def test_different_experiments_are_not_pooled_in_silence(trial, figures, rlbus):
    for name in ("ppo", "dqn"):
        trial(None, len(name), name=name)
        folder = trial({"seed": 0}, 1, name=name)
    assert [row["config"] for row in figures(folder)] == [{"run": "ppo"}, {"run": "dqn"}]
    assert [row["n"] for row in figures(folder, "--by", "run")] == [2, 2]
    assert "ppo has 2 runs with one seed" in rlbus("compare", trial({"seed": 0}, 1)).out


def test_a_misspelt_key_gets_the_nearest(trial, rlbus):
    folder = trial({"lr": 1}, 1)
    assert "the nearest is 'lr'" in rlbus("compare", folder, "--by", "lrr", status=1).err
    assert "the nearest is 'loss'" in rlbus("compare", folder, "--metric", "los", status=1).err


def test_text_stays_text_in_the_terminal(trial, rlbus):
    trial({"x": "\x1b[2J"}, 1)
    printed = rlbus("compare", trial({"x": "a\nb"}, 1, end="failed")).out
    assert ("\x1b" in printed, "a\nb" in printed) == (False, False)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["long-name-lr0.001-end", "long-name-lr0.01-end"], ["lr0.001", "lr0.01"]),
        (["rate=3e-4/x", "rate=3e-5/x"], ["3e-4", "3e-5"]),
        (["shift -1 each", "shift -2 each"], ["-1", "-2"]),
        (["a/b", "a/b/c"], ["b", "b/c"]),
    ],
)
def test_labels_keep_what_differs(texts, expected):
    assert distinctive(texts, 0) == expected


def test_a_run_without_a_name_is_labelled_so(trial, process, rlbus):
    folder = trial({}, 1)
    with process(folder / "bare.jsonl") as loop:
        loop.iterate(5)
    printed = rlbus("compare", folder).out
    assert "(no name)" in printed and "ppo" in printed and "null" not in printed


@pytest.fixture
def benchmark(trial):
    """b loses both tasks, but has more of its runs in the one whose scores are large."""
    scores = {
        "a": {"small": [8, 9, 10, 9], "large": [9000, 10_000], "extra": [1, 2]},
        "b": {"small": [0, 2], "large": [5000, 6000, 7000, 6000]},
    }
    for name, tasks in scores.items():
        for task, values in tasks.items():
            for seed, value in enumerate(values):
                config = {"env_id": task, "horizon": len(task) + (task == "large"), "seed": seed}
                folder = trial(config, *[value] * (1 + (task == "large")), name=name)
    return folder


def test_tasks_are_normalised_and_weigh_the_same(benchmark, figures, rlbus):
    a, b = figures(benchmark)
    # Normalised, a has 0.8, 0.9, 1, 0.9 and 0.8, 1; b has 0, 0.2 and 0, 0.2, 0.4, 0.2.
    assert (a["config"], a["n"], a["step"], a["p_better"]) == ({"run": "a"}, 6, None, None)
    assert (a["mean"], b["mean"], b["p_better"]) == pytest.approx((0.9, 0.15, 1))
    assert b["p_adjusted"] == b["p_value"] < 0.01
    assert 0.8 <= a["iqm_low"] < a["iqm"] < a["iqm_high"] <= 1 and b["iqm_high"] < 0.4
    # Two runs that are 1000 apart have a standard error of 500, and Student's t is 12.7062.
    large = {"n": 2, "mean": 9500, "low": 3146.9, "high": 15_853.1, "step": 20}
    assert a["tasks"]["large"] == pytest.approx(large, abs=0.1)
    assert (a["tasks"]["extra"]["mean"], b["tasks"]["small"]["step"]) == (1.5, 10)
    printed = rlbus("compare", benchmark).out
    assert "no score there: extra." in printed and "(steps 10 to 20)" in printed
    assert "Ignored in grouping the runs: horizon, seed." in printed
    assert figures(benchmark, "--by=run", "--by=env_id", "--task=env_id") == [a, b]
    lowest = figures(benchmark, "--mode=min")
    assert (lowest[0]["config"], lowest[1]["p_better"]) == ({"run": "b"}, 1)


def test_a_table_gives_each_tasks_range(benchmark, figures, rlbus, tmp_path):
    table = tmp_path / "ranges.csv"
    table.write_text("Task;Low;High\nsmall;-10;10\nlarge;0;19.000,0\n")
    best = figures(benchmark, "--normalize", table)[0]
    assert best["mean"] == pytest.approx((0.95 + 0.5) / 2)
    for text, error in {
        "task,low,high\nsmall,0,1\nLarge,0,1": "the task 'large'; the nearest is 'Large'",
        "task,low,high\nsmall,1,1": "line 2: low must be below high",
        "task,low,high\nsmall,0,1\nsmall,0,2": "line 3: the task 'small' has another row",
        "task,low,high\nsmall,0,": "line 2: has no finite number under 'high'",
        "game,random,human\nsmall,0,1": "no header that names 'task', 'low', 'high'",
    }.items():
        table.write_text(text)
        assert error in rlbus("compare", benchmark, "--normalize", table, status=1).err


def test_configurations_with_no_task_in_common_are_not_ranked(trial, figures, rlbus):
    trial({"env": "a"}, 1, name="ppo")
    folder = trial({"env_id": "b"}, 1000, name="dqn")
    assert [(row["mean"], [*row["tasks"]]) for row in figures(folder)] == [
        (None, ["a"]),
        (None, ["b"]),
    ]
    assert "nothing to rank" in rlbus("compare", folder).out


def test_the_best_iqm_with_the_worse_mean_beats_nobody(trial, figures):
    for task in "abcd":
        for seed in range(3):
            trial({"task": task, "seed": seed}, seed + (-1000 if task == "a" else 510), name="x")
            folder = trial({"task": task, "seed": seed}, seed + 500, name="y")
    (table := folder.parent / "ranges").write_text("task low high\n" + " 0 1000\n".join("abcd "))
    x, y = figures(folder, "--normalize", table)
    assert x["iqm"] > y["iqm"] and x["mean"] < y["mean"]
    assert (y["p_value"] < 0.001, y["p_adjusted"]) == (True, 1)


def test_runs_are_scored_where_all_of_them_got_to(trial, figures, rlbus):
    trial({"learner": "slow"}, *range(30))
    trial({"learner": "lost"}, 1, end="failed")
    folder = trial({"learner": "fast"}, 0, 3, 6)

    def found(*options):
        return [(r["config"]["learner"], r["mean"], r["step"]) for r in figures(folder, *options)]

    assert found()[:2] == [("fast", 3, 30), ("slow", 1, 30)]
    assert found("--at=end")[:2] == [("slow", 14.5, 300), ("fast", 3, 30)]
    assert found("--at=25", "--metric=loss")[:2] == [("slow", -1, 25), ("fast", -3, 25)]
    assert found("--at=1e2")[::2] == [("slow", 4.5, 100), ("fast", None, None)]
    printed = rlbus("compare", folder).out
    assert "at step 30." in printed and "ended at step 30, and others went on to 300" in printed
    assert "1 ended before step 100" in rlbus("compare", folder, "--at=100").out
    assert "neither 'end' nor a step" in rlbus("compare", folder, "--at=soon", status=2).err


@pytest.fixture
def logged(process, tmp_path):
    """Write a run that has only results, given as steps and values."""

    def logged(name, values, key="episode_return_mean"):
        with process(tmp_path / "logged" / f"{name}.jsonl") as loop, loop.bus.run(name):
            for step, value in values:
                loop.bus.clock.advance(steps=step - loop.bus.clock.steps)
                loop.bus.emit(TrainResult(result={key: value}))
        return tmp_path / "logged"

    return logged


def test_a_closing_evaluation_counts_though_it_came_a_few_steps_later(logged, figures, rlbus):
    logged("a", [(500, 1), (1003, 7)])
    folder = logged("b", [(500, 2), (1010, 9)], "evaluation/episode_return_mean")
    assert [row["mean"] for row in figures(folder)] == [9, 7]
    assert [row["mean"] for row in figures(folder, "--at=1003")] == [7, 2]
    assert "no value in the last 50%" in rlbus("compare", folder, "--at=1003").out


def test_runs_that_count_no_steps_are_scored_after_as_many_results(logged, figures):
    logged("slow", [(0, value) for value in range(30)])
    rows = figures(logged("fast", [(0, 0), (0, 3)]))
    assert [(r["mean"], r["step"], r["unit"]) for r in rows] == [(3, 2, "result"), (1, 2, "result")]


def test_a_second_run_on_a_bus_counts_its_own_steps(process, path, figures):
    with process() as loop:
        for name, returns in {"first": [1, 2, 300], "second": [5, 7]}.items():
            with loop.bus.run(name):
                loop.iterate(*returns)
    assert [(row["mean"], row["step"]) for row in figures(path)] == [(6, 20), (1.5, 20)]


def test_the_best_that_was_and_the_mean_of_all(trial, logged, figures):
    folder = trial({}, 900, *[0] * 99, *[20] * 100, *[5] * 50)
    scores = {"final": 12.5, "best": 20, "mean": (900 + 2000 + 250) / 250}
    assert {s: figures(folder, "--score", s)[0]["mean"] for s in scores} == pytest.approx(scores)
    assert figures(folder, "--score=best", "--at=1500")[0]["mean"] == 10
    assert figures(folder, "--score=best", "--mode=min")[0]["mean"] == pytest.approx(0.2)
    folder = logged("a", enumerate([math.nan, 1, 8, 3], 1))
    assert [figures(folder, "--score", score)[0]["mean"] for score in scores] == [3, 8, 4]


@pytest.mark.parametrize("end", ["nan", "failed", "killed"])
def test_a_setting_that_breaks_more_often_has_no_sure_lead(sweep, trial, figures, rlbus, end):
    sweep({0.1: [1, 2, 3], 0.2: [101, 102]})
    folder = trial({"lr": 0.2, "seed": 2, "net": {"width": 8}}, 1, end=end)
    printed, is_innocent = rlbus("compare", folder).out, end == "killed"
    assert ("unlikely to be chance" in printed, "worse" in printed) == (is_innocent, is_innocent)
    assert ("1 of its 3 runs diverged or failed" in printed) != is_innocent
    assert (figures(folder)[1]["p_adjusted"] is None) != is_innocent


def test_more_rows_need_more_evidence(sweep, figures, rlbus):
    folder = sweep({0.1: [1, 2, 3], 0.2: [4, 5, 6], 0.3: [3, 4, 5], 0.4: [3, 4, 6]})
    # R: t.test(1:3, 4:6) gives p = 0.02131. Four rows are six pairs.
    last = figures(folder)[-1]
    assert (last["p_value"], last["p_adjusted"]) == pytest.approx((0.02131, 0.1279), rel=1e-3)
    assert "worse" not in rlbus("compare", folder).out


def test_an_array_cannot_score_a_run(trial, rlbus):
    error = rlbus("compare", trial({}, 1, ret=[1.0, 2.0]), "--metric=ret", status=1).err
    assert "'ret' is not one number" in error


def test_the_formats_hold_the_figures_and_keep_text_as_text(trial, rlbus):
    name = r"=a|b_&{\c}%<i>"
    for seed in range(2):
        trial({"seed": seed}, -1 - seed, name=name)
        folder = trial({"seed": seed}, -11 - seed, name="[plain]")

    def printed(form):
        return rlbus("compare", folder, "--format", form).out

    rows = list(csv.DictReader(io.StringIO(printed("csv"))))
    assert [(r["configuration"], r["mean"], r["step"], r["standing"]) for r in rows] == [
        (f"'{name}", "-1.5", "10", "best"),
        ("[plain]", "-11.5", "10", "worse"),
    ]
    markdown, latex = printed("markdown"), printed("latex")
    assert markdown.splitlines()[2].startswith(r"| =a\|b\_&amp;{\\c}%&lt;i&gt; | 2    | -1.5 ")
    assert r"=a\textbar{}b\_\&\{\textbackslash{}c\}\%\textless{}i\textgreater{} & 2 " in latex
    assert "\n{[}plain{]} " in latex and "& $-$11.5 &" in latex
    assert "at step 10" in markdown and "at step 10" in latex


def test_labels_are_short_and_differ():
    long = "https://example.org/" + "models/" * 30
    configs = [
        {
            "algorithm/policy/network/encoder": f"{long}{size}/weights",
            "lr": 1 / 3,
            "note": size * 50,
        }
        for size in ("small", "large")
    ]
    assert config_labels([*configs, {**configs[0], "lr": 1 / 7}]) == (
        ["encoder=small, lr=0.3333", "encoder=large, lr=0.3333", "encoder=small, lr=0.1429"],
        ["note"],
    )
    assert config_labels([{"x": 1}, {"x": "1"}])[0] == ["x=1 #1", "x=1 #2"]


def test_a_pruned_run_that_is_left_out_counts_against_its_setting(trial, figures):
    for seed in range(2):
        trial({"lr": 1, "seed": seed}, seed, seed)
        trial({"lr": 2, "seed": seed}, 100 + seed, 100 + seed)
    folder = trial({"lr": 2, "seed": 2}, 99, end="pruned")
    assert figures(folder)[1]["p_adjusted"] < 0.05
    assert figures(folder, "--at=20")[1]["p_adjusted"] is None


def test_there_is_no_score_where_resets_let_only_short_episodes_end(process, path, figures):
    with process() as loop, loop.bus.run("ppo"):
        for _ in range(3):
            loop.episode(1)
            loop.bus.emit(EpisodesAborted(slots=[0], returns=[50], lengths=[50]))
        loop.iterate(*[7] * 110)
    assert [figures(path, f"--at={at}")[0]["mean"] for at in (30, "end")] == [None, 7]


def test_a_copied_trace_counts_once_and_one_with_repeated_lines_not_at_all(sweep, figures, rlbus):
    folder = sweep({0.1: [1, 2, 30]})
    (folder / "backup.jsonl").write_bytes((folder / "000.jsonl").read_bytes())
    first, *rest, last = (folder / "002.jsonl").read_text().splitlines(keepends=True)
    (folder / "002.jsonl").write_text("".join([first, *rest, *rest, last]))
    assert [(row["n"], row["mean"]) for row in figures(folder)] == [(2, 1.5)]
    printed = rlbus("compare", folder).out
    assert "a copy of another" in printed and "lines repeated or mixed" in printed
