from xml.etree import ElementTree

import numpy as np
import pytest

from rlbus.cli import shared
from rlbus.cli.ranking import Ranking
from rlbus.traces.analysis.comparisons import compare
from rlbus.traces.analysis.scores import Scoring

pytestmark = pytest.mark.slow


def drawn(folder):
    from rlbus.cli.figure import draw

    ranking = Ranking(compare(shared.runs_of([folder], False), Scoring()))
    return ranking, draw(ranking)


def test_each_task_has_a_panel_and_the_aggregate_is_the_tables(trial):
    for task, scale in {"a": 1, "b": 100}.items():
        for seed in range(2):
            trial({"task": task, "seed": seed}, 0, scale * (2 + 4 * seed), name="good")
            trial({"task": task, "seed": seed}, 0, 0, 0, name="bad")
    ranking, figure = drawn(trial({"task": "a", "seed": 2}, 1, name="bad", end="nan"))
    _, b, aggregate = figure.axes
    assert [axes.get_title() for axes in figure.axes] == ["a", "b", "2 tasks at step 20"]
    bad, good, step = (line.get_xydata().tolist() for line in b.lines)
    assert (good, bad[-1], step[0][0]) == ([[10, 0], [20, 200]], [30, 0], 20)
    interval, centre = (line.get_xdata().tolist() for line in aggregate.lines[:2])
    assert (interval[0], *centre, interval[1]) == ranking.bar(ranking.groups[0])
    keys = [text.get_text() for text in figure.legends[0].get_texts()]
    assert keys == ["good", "bad (4 of 5 runs)"]


def test_nothing_is_drawn_far_outside_the_scores(trial):
    for seed, score in enumerate([10, 500, 500]):
        folder = trial({"seed": seed}, score, score)
    curves, aggregate = drawn(folder)[1].axes
    band = np.concatenate([path.vertices[:, 1] for path in curves.collections[0].get_paths()])
    # All three draws are the 10 once in 27 times, which is more than 2.5%.
    assert (band.min(), band.max()) == pytest.approx((10, 500))
    assert aggregate.get_xlim() == (-39, 549)


def test_the_files_keep_text_as_text(trial, rlbus, tmp_path):
    names = ["_$\\frac{$", "<b>&$x$"]
    for name in names:
        folder = trial({}, 1, name=name)
    for suffix, start in {"pdf": b"%PDF", "png": b"\x89PNG", "svg": b"<?xml"}.items():
        assert "at step 10" in rlbus("plot", folder, "-o", tmp_path / f"f.{suffix}").out
        assert (tmp_path / f"f.{suffix}").read_bytes().startswith(start)
    assert set(names) <= {node.text for node in ElementTree.parse(tmp_path / "f.svg").iter()}
    assert b"/Type3" not in (tmp_path / "f.pdf").read_bytes()


def test_what_cannot_be_drawn_is_refused(trial, rlbus, tmp_path):
    folder = trial({})
    assert "must end in .pdf" in rlbus("plot", folder, "-o", tmp_path / "f.gif", status=2).err
    assert "with --metric" in rlbus("plot", folder, "-o", tmp_path / "f.png", status=1).err
    assert not list(tmp_path.glob("f.*"))
