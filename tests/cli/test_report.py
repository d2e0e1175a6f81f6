import json
import math
import re
import shutil
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlbus.events import TrainResult
from rlbus.traces.analysis.curves import thin, trailing_mean

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@given(st.lists(st.integers(-99, 99) | st.just(math.nan), max_size=40), st.integers(1, 12))
def test_the_trailing_mean_is_the_plain_one(values, window):
    windows = [values[max(end - window, 0) : end] for end in range(1, len(values) + 1)]
    expected = [statistics.fmean(part) for part in windows]
    np.testing.assert_allclose(trailing_mean(np.array(values, float), window), expected)


@given(st.lists(st.floats(), min_size=1, max_size=200), st.integers(5, 50))
def test_thinning_keeps_the_ends_the_extremes_and_a_gap(values, limit):
    places = thin(np.array(values), limit).tolist()
    kept, finite = [values[place] for place in places], list(filter(math.isfinite, values))
    assert len(places) <= limit
    assert places == sorted({0, *places, len(values) - 1})
    assert {min(finite, default=None), max(finite, default=None)} <= {*kept, None}
    assert all(map(math.isfinite, kept)) == (len(finite) == len(values))


@pytest.fixture
def report(rlbus, tmp_path):
    pytest.importorskip("plotly")

    def report(*traces):
        rlbus("report", *traces, "-o", tmp_path / "new" / "report.html")
        return tmp_path / "new" / "report.html"

    return report


def data_of(report):
    return json.loads(re.search(r'id="data">(.*?)</script>', report.read_text("utf-8"))[1])


def test_a_wide_and_long_trace_is_thinned_and_keeps_its_spikes(process, path, report):
    values = np.random.default_rng(0).random((1500, 300))
    values[700], values[900] = 50, -50
    with process() as loop:
        for row in values.tolist():
            loop.bus.emit(TrainResult(result={f"k{i}": value for i, value in enumerate(row)}))
    page = report(path)
    assert page.stat().st_size < 10_000_000
    data = data_of(page)
    assert (data["axes"][1], len(data["keys"])) == ("iteration", 300)
    for curve in data["runs"][0]["results"]:
        assert {(701, 50), (901, -50)} <= set(zip(curve["x"], curve["y"], strict=True))


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def visit(browser):
    """Open a page, and afterwards check that it complained of nothing and fetched nothing."""
    page = browser.new_page(viewport={"width": 1200, "height": 900}, offline=True)
    problems, requests, opened = [], [], []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url))

    def visit(report):
        opened.append(report.as_uri())
        page.goto(report.as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    yield visit
    page.close()
    assert problems == []
    assert requests == opened


def hover(page, point):
    point.scroll_into_view_if_needed()
    box = point.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    return point.locator("xpath=ancestor::section").locator(".hovertext").text_content()


def test_the_page_draws_overlays_and_answers_the_mouse(resumed, process, tmp_path, report, visit):
    with process(tmp_path / "other.jsonl") as loop, loop.bus.run("dqn", {"lr": 0.5}):
        loop.iterate(-3.25, -9, loss=2.0, norm=math.nan, note="text")
    page = visit(report(resumed, tmp_path / "other.jsonl"))

    def drawn(chart, axis):
        return page.evaluate(f"byId('{chart}').data.map((trace) => trace.{axis})")

    assert drawn("returns", "y") == [[1, 2, 7, 4], [-3.25, -9], [15, 12], []]
    assert page.locator("#returns .legendtext").all_text_contents() == ["ppo", "dqn"]
    assert hover(page, page.locator("#returns .point").nth(2)) == "pporeturn 7step 30"
    page.select_option("#window", "10")
    assert drawn("returns", "y")[2] == [1, 1.5, 10 / 3, 3.5]
    assert drawn("times", "x") == [[9, 3], [6, 2], [3, None], [0, 0]]
    assert drawn("timeline", "x")[2:] == [[20, 40], [20]]
    assert "saved/2" in hover(page, page.locator("#timeline .scatterlayer .point").nth(1))
    assert page.locator("#results h3").all_text_contents() == ["loss", "norm"]
    assert "0.25step 40" in hover(page, page.locator("#results .point").nth(1))
    assert "1 not finite" in page.text_content("#results")
    assert page.locator("#config .differs td").all_text_contents() == ["0.01", "0.5"]


def test_text_stays_text_in_the_page(resumed, process, report, visit):
    nasty = "</script><img src=x><b>b</b>&lt;%{x}$a$@DATA@<!--"
    with process() as loop, loop.bus.run(nasty, {nasty: nasty}):
        loop.bus.subscribe(TrainResult, lambda event: 1 / 0, on_error="log", name=nasty)
        loop.iterate(-50, **{nasty: 1})
        loop.bus.request_stop(nasty)
    page = visit(report(resumed))
    assert page.locator("main img, main b").count() == 0
    for place in ("#runs h2", "#results h3", "#config th", "#config td", "#returns .legendtext"):
        assert page.locator(place).last.text_content() == nasty
    assert nasty in hover(page, page.locator("#returns .scatterlayer .point").nth(4))
    assert nasty in hover(page, page.locator("#timeline .scatterlayer .point").nth(2))


def test_a_run_with_nothing_in_it(process, path, report, visit):
    with process() as loop:
        loop.begin()
    assert "No training episode is recorded." in visit(report(path)).text_content("#returns")
