import json
import math
import re
import shutil

import numpy as np
import pytest

from rlbus.events import AlgorithmInit, TrainResult

pytestmark = pytest.mark.slow

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@pytest.fixture
def report(rlbus, tmp_path):
    def report(*traces):
        rlbus("report", *traces, "-o", tmp_path / "new" / "report.html")
        return tmp_path / "new" / "report.html"

    return report


@pytest.fixture
def sweep(trial, report):
    """Two rates. The better has a short run, and one that a NaN stopped."""
    for seed, returns in enumerate([(1, 2, 3, 4), (3, 6, 9)]):
        trial({"lr": 0.1, "seed": seed}, *returns, **{"time/sample": -0.00220078})
    trial({"lr": 0.1, "seed": 2}, 500, end="nan")
    for seed in range(2):
        folder = trial({"lr": 0.2, "seed": seed}, 0, seed, 0, 0, **{"time/learn": 1})
    return report(folder)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def visit(browser):
    """Open a page, and afterwards check that it complained of nothing and fetched nothing."""
    problems, requests, opened, pages = [], [], [], []

    def visit(report, width=1200, height=900, **device):
        size = {"width": width, "height": height}
        pages.append(page := browser.new_page(viewport=size, offline=True, **device))
        page.on("console", lambda said: said.type == "error" and problems.append(said.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: requests.append(request.url))
        opened.append(report.as_uri())
        page.goto(report.as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    yield visit
    for page in pages:
        page.close()
    assert problems == []
    assert requests == opened


def chart(page, key):
    """Scroll to a chart, and return it once it is drawn."""
    plot = page.locator(".chart", has=page.get_by_role("heading", name=key)).locator(".plot")
    plot.evaluate("(plot) => { plot.scrollIntoView({ block: 'center' }); drawVisible(); }")
    page.wait_for_selector("body[data-drawn]")
    return plot


def drawn(page, key, name=None):
    """Return the y values of a chart's means, its bands, or with no name its single runs."""
    traces = chart(page, key).evaluate("(plot) => plot.data")
    return [trace["y"] for trace in traces if trace.get("name") == name]


def hover(page, point):
    point.scroll_into_view_if_needed()
    page.wait_for_timeout(100)  # a scroll hides the tip
    box = point.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.wait_for_selector("#tip")
    return page.text_content("#tip")


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_a_configuration_is_a_mean_and_a_band_that_no_broken_run_enters(sweep, visit):
    page = visit(sweep)
    assert texts(page, "#ranking tbody th") == ["lr=0.1", "lr=0.2"]
    assert texts(page, "#ranking button") == ["2 of 3", "2"]
    assert drawn(page, "Episode return", "mean") == [[2, 4, 6, None], [0, 0.5, 0, 0]]
    assert drawn(page, "Episode return", "rest") == [[None, None, 6, 4]]
    # With two runs, t is 12.706 and the standard error is half their gap.
    band = [2 + 12.706, 4 + 25.412, 6 + 38.119, 6 - 38.119, 4 - 25.412, 2 - 12.706]
    assert drawn(page, "Episode return", "band")[0] == pytest.approx(band, abs=1e-3)
    assert drawn(page, "Episode return") == []
    page.click("#ranking button")
    assert drawn(page, "Episode return") == [[1, 2, 3, 4], [3, 6, 9], [500]]
    colours = chart(page, "Episode return").evaluate(
        "(plot) => plot.data.map((trace) => trace.fillcolor ?? trace.line.color)"
    )
    assert len(set(colours)) == 2


def test_a_nan_stop_is_red_named_and_on_the_timeline(sweep, visit):
    page = visit(sweep)
    assert texts(page, "#status .bad") == ["lr=0.1, seed=2: stopped on NaN: loss is nan"]
    assert texts(page, "#status .good") == ["4 completed"]
    assert re.search(r"loss.*nan.*step 10", page.text_content("#problems li"))
    assert "loss" in hover(page, page.locator(".track .nan"))


def test_a_crash_and_a_kill_that_were_resumed_are_still_told(process, path, report, visit):
    config = {"lr": 0.5, "limit": math.inf, "odd": math.nan, "none": None}
    with process() as loop, pytest.raises(KeyError), loop.bus.run("ppo", config):
        state = loop.iterate(1, save=True)
        raise KeyError("lost")
    with process() as loop:
        loop.restore(state)
        loop.bus.emit(AlgorithmInit(name="ppo", config=config))
        state = loop.iterate(2, save=True)
    with process() as loop:
        loop.restore(state)
        with loop.bus.run("ppo", {**config, "lr": 0.25}):
            loop.iterate(3)
    page = visit(report(path))
    crash, kill = texts(page, "#problems li")
    assert re.search(r"step 10", crash)
    assert 'raise KeyError("lost")' in page.text_content("#problems pre")
    assert kill == "killed, and later resumed, at step 20"
    marks = [page.locator(f".track .{kind}").count() for kind in ("error", "kill", "resume")]
    assert marks == [1, 1, 2]
    changed, *others = texts(page, "#config td")
    assert re.search(r"0\.5.*0\.25.*step 20", changed)
    assert others == ["inf", "nan", "null"]


def test_undone_work_is_not_drawn(resumed, report, visit):
    page = visit(report(resumed))
    assert drawn(page, "Episode return") == [[1, 2, 7, 4]]
    assert drawn(page, "Evaluation return") == [[15, 12]]
    assert "saved/2" in hover(page, page.locator(".track .checkpoint").last)


def test_the_choices_reach_every_chart_and_do_not_undo_each_other(trial, report, visit):
    for rate in (1, 2):
        for seed in (0, 1):
            folder = trial({"lr": rate, "seed": seed}, *[rate * (i % 2) for i in range(40)])
    page = visit(report(folder))
    page.click("#legend >> text=lr=2")
    box = chart(page, "Episode return").locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.3, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.6, box["y"] + 60, steps=4)
    page.mouse.up()
    page.wait_for_selector("#unzoom:enabled")
    zoom = [int(page.input_value(field)) for field in ("#from", "#to")]
    assert zoom == pytest.approx([127, 244], abs=12)
    page.select_option("#smoothing", "0.05")  # 20 steps, so two values
    for key, mean in (("Episode return", 0.5), ("loss", -0.5)):
        assert [set(values) for values in drawn(page, key, "mean")] == [{mean}]
        assert chart(page, key).evaluate("(plot) => plot.layout.xaxis.range") == zoom
    page.click("#unzoom")
    assert drawn(page, "loss", "mean") == [[0] + [-0.5] * 39]


def test_metrics_are_in_sections_and_can_be_found_and_enlarged(sweep, visit):
    page = visit(sweep)
    assert texts(page, "#results summary") == ["Results (1)", "time/ (2)"]
    page.fill("#search", "TIME sam")
    assert texts(page, "#results h3:visible") == ["time/sample"]
    small = chart(page, "time/sample").locator("svg").first.bounding_box()
    page.click("#results button:visible")
    large = chart(page, "time/sample").locator("svg").first.bounding_box()
    assert min(large[side] / small[side] for side in ("width", "height")) > 2


def test_a_value_is_shown_whole_by_mouse_and_by_keyboard(sweep, visit):
    page = visit(sweep, width=360)
    plot = chart(page, "time/sample")
    assert "mean -0.00220078 of 2 runs" in hover(page, plot.locator(".point").nth(1))
    tip = page.locator("#tip").bounding_box()
    assert 0 <= tip["x"] <= 360 - tip["width"]
    chart(page, "Episode return").press("ArrowRight")
    assert page.text_content("#tip").splitlines()[1::2] == ["mean 4 of 2 runs", "step 20"]
    page.focus("#legend button")
    page.keyboard.press("Space")
    assert drawn(page, "loss", "mean") == [[0, -0.5, 0, 0]]


def test_on_a_phone_a_swipe_scrolls_and_a_wide_table_keeps_its_words(trial, report, visit):
    for index in range(12):
        folder = trial({"environment": f"HalfCheetah-{index}"}, 1, 2)
    page = visit(report(folder), 390, 700, has_touch=True, is_mobile=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("#config td .cell").first.bounding_box()["height"] < 25
    box, before = chart(page, "Episode return").bounding_box(), page.evaluate("scrollY")
    touch = page.context.new_cdp_session(page)
    for step, kind in enumerate(["touchStart", *["touchMove"] * 8, "touchEnd"]):
        finger = [{"x": 200, "y": box["y"] + 200 - 15 * step}] * (kind != "touchEnd")
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": finger})
    page.wait_for_function(f"() => scrollY > {before + 50}")
    assert page.is_disabled("#unzoom")


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_the_page_and_its_charts_follow_the_colour_scheme(sweep, visit, scheme, is_dark):
    page = visit(sweep, color_scheme=scheme)
    back = page.evaluate("getComputedStyle(document.body).backgroundColor")
    tick = chart(page, "loss").locator(".xtick text").first.evaluate("(text) => text.style.fill")
    brightness = [int(re.search(r"\d+", colour)[0]) for colour in (back, tick)]
    assert [value < 128 for value in brightness] == [is_dark, not is_dark]


def test_text_stays_text_in_the_page(process, path, trial, report, visit):
    nasty = "</script><img src=x><u>b</u>&lt;%{x}$a$@DATA@<!--"
    with process() as loop, loop.bus.run(nasty, {nasty: nasty}):
        loop.bus.subscribe(TrainResult, lambda event: int(nasty), on_error="log", name=nasty)
        loop.iterate(-50, **{nasty: 1})
        loop.bus.request_stop(nasty)
    page = visit(report(path))
    assert nasty in hover(page, chart(page, "Episode return").locator(".point"))
    assert page.locator("img, u").count() == 0
    for place in ("h1", "#status", "#results h3", "#config td", "#legend", "#problems li"):
        assert nasty in page.text_content(place)


def test_a_run_with_nothing_in_it(process, path, report, visit):
    with process() as loop:
        loop.begin()
    assert "No training episode is recorded." in visit(report(path)).text_content("#returns")


def test_of_a_hundred_runs_only_the_charts_in_sight_are_drawn(trial, report, rlbus, visit):
    for index in range(100):
        folder = trial({"lr": index % 20, "seed": index}, 1, **{f"k{i}": i for i in range(60)})
    page = visit(report(folder))
    assert page.locator(".js-plotly-plot").count() < 5
    swatches = page.locator("#legend .swatch")
    assert len(set(swatches.evaluate_all("(all) => all.map((s) => s.style.background)"))) == 20
    assert drawn(page, "k59", "mean") == [[59]] * 20
    refused = rlbus("report", trial({}, 1), "-o", folder / "more.html", status=1)
    assert "up to 100 runs" in refused.err


def test_a_wide_and_long_trace_is_thinned_and_keeps_its_spikes(process, path, report):
    values = np.random.default_rng(0).random((1500, 300))
    values[700], values[900] = 50, -50
    with process() as loop:
        for row in values.tolist():
            loop.bus.emit(TrainResult(result={f"k{i}": value for i, value in enumerate(row)}))
    page = report(path)
    assert page.stat().st_size < 10_000_000
    data = json.loads(re.search(r'id="data">(.*?)</script>', page.read_text("utf-8"))[1])
    assert (data["unit"], len(data["results"])) == ("iteration", 300)
    for result in data["results"]:
        curve = result["groups"][0]["series"][0]["raw"]
        assert {(701, 50), (901, -50)} <= set(zip(curve["x"], curve["y"], strict=True))
