import json
import math

import pytest

from rlbus.cli.ranking import distinctive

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
    assert [row["mean"] for row in figures(folder)] == [79.5, 5]
    assert [row["mean"] for row in figures(folder, "--metric", "loss")] == [-5, -129]
    assert figures(folder, "--metric", "loss", "--mode", "min")[0]["config"] == {"lr": 1}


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
        folder = trial({"lr": seed % 2, "seed": seed, "out": f"runs/{seed}"}, seed)
    assert "they differ in lr, out. Name the keys that matter" in rlbus("compare", folder).out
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
    assert [row["config"] for row in figures(folder)] == [{"run": "ppo"}, {"run": "dqn"}, {}]
    assert "2 runs with one seed" in rlbus("compare", folder).out
    assert [row["n"] for row in figures(folder, "--by", "run")] == [2, 2]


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
