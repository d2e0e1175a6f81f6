import numpy as np
import pytest

from rlbus.traces.analysis import inference

stats = pytest.importorskip("scipy.stats")


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_one_task_gives_scipys_figures(random):
    for size in (2, 3, 7, 20):
        a, b = random.normal(size=size).tolist(), random.normal(1, 5, size=9).round().tolist()
        assert inference.welch([a], [b]) == pytest.approx(stats.ttest_ind(a, b, equal_var=False)[1])
        interval = stats.ttest_1samp(a, 0).confidence_interval()
        assert inference.mean_interval([a]) == pytest.approx(tuple(interval))
        assert inference.iqm([a]) == pytest.approx(stats.trim_mean(a, 0.25))
        tied = b[:size]
        wins = stats.mannwhitneyu(tied, b).statistic
        assert inference.chance_higher([tied], [b]) == pytest.approx(wins / len(tied) / len(b))


def test_the_iqm_and_its_interval_are_scipys_for_a_full_matrix(random):
    tasks = random.normal([[0], [1], [5]], size=(3, 7))

    def iqm(*tasks, axis=-1):
        return stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)

    expected = stats.bootstrap(tasks, iqm, method="percentile", random_state=1).confidence_interval
    assert inference.iqm(tasks.tolist()) == pytest.approx(iqm(*tasks))
    found = inference.iqm_interval(tasks.tolist())
    assert found == pytest.approx(tuple(expected), abs=0.03)
    assert found == inference.iqm_interval(tasks[:, ::-1].tolist())


def test_a_task_with_fewer_runs_weighs_as_much():
    few, many = [1, 10], [2, 3, 4, 5, 6, 70]
    assert inference.iqm([few, many]) == pytest.approx(stats.trim_mean(few * 3 + many, 0.25))
    assert inference.iqm_interval([[1], many]) is inference.mean_interval([[1], many]) is None


def calls_any_worse(rows):
    best, *others = sorted(rows.tolist(), key=inference.mean, reverse=True)
    return any(inference.adjusted(inference.welch(best, row), len(rows)) < 0.05 for row in others)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "draw"), [((2, 1, 8), "normal"), ((20, 1, 5), "uniform"), ((4, 3, 4), "normal")]
)
def test_about_one_sweep_in_twenty_calls_an_equal_row_worse(random, shape, draw):
    sweeps = getattr(random, draw)(size=(400, *shape))
    assert 0.015 < np.mean([*map(calls_any_worse, sweeps)]) < 0.08
    sweeps[:, 0] -= 6 * sweeps.std()
    assert np.mean([*map(calls_any_worse, sweeps[:40])]) > 0.9


@pytest.mark.slow
def test_the_interval_over_tasks_covers_the_true_mean(random):
    def covers():
        tasks = [random.normal(0, 1, 3).tolist(), random.normal(4, 3, 8).tolist()]
        low, high = inference.mean_interval(tasks)
        return low < 2 < high

    assert np.mean([covers() for _ in range(1000)]) == pytest.approx(0.95, abs=0.02)
