import math
import statistics

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rlbus.traces.analysis.curves import common_grid, mean_curve, on_grid, thin


@given(st.lists(st.floats(), min_size=1, max_size=200), st.integers(5, 50))
def test_thinning_keeps_the_ends_the_extremes_and_a_gap(values, limit):
    places = thin(np.array(values), limit).tolist()
    kept, finite = [values[place] for place in places], list(filter(math.isfinite, values))
    assert len(places) <= limit
    assert places == sorted({0, *places, len(values) - 1})
    assert {min(finite, default=None), max(finite, default=None)} <= {*kept, None}
    assert all(map(math.isfinite, kept)) == (len(finite) == len(values))


points = st.lists(st.tuples(st.integers(0, 60), st.integers(-9, 9)), min_size=1, max_size=30)


@given(st.lists(points.map(sorted), min_size=1, max_size=3), st.integers(2, 40))
def test_a_curve_on_the_grid_is_its_own_points_and_ends_where_it_ends(curves, limit):
    arrays = [np.array(curve, float).T for curve in curves]
    grid = common_grid([x for x, _ in arrays], limit)
    assert len(grid) <= limit
    for curve, (x, y) in zip(curves, arrays, strict=True):
        start, values = on_grid(x, y, grid)
        covered = [i for i, place in enumerate(grid) if x[0] <= place <= x[-1]]
        assert list(range(start, start + len(values))) == covered
        for i, value in zip(covered, values, strict=True):
            own = [b for a, b in curve if (grid[i - 1] if i else -1) < a <= grid[i]]
            if not own:
                left, right = max(x[x < grid[i]]), min(x[x > grid[i]])
                share = (grid[i] - left) / (right - left)
                own = [(1 - share) * y[x == left].mean() + share * y[x == right].mean()]
            assert math.isclose(value, statistics.fmean(own), abs_tol=1e-9)


def test_a_mean_curve_covers_only_what_all_its_curves_do():
    curves = [(np.array([0.0, 4, 8]), np.array([90.0, 4, 8])), (np.array([2.0, 6]), np.zeros(2))]
    x, mean, low, high = mean_curve(curves, 10)
    assert (x.tolist(), mean.tolist()) == ([2, 4, 6], [23.5, 2, 3])
    assert (low.tolist(), high.tolist()) == ([0, 0, 0], [47, 4, 6])
