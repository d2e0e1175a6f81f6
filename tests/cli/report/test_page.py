import contextlib
import itertools
import json
import math
import re
import shutil

import numpy as np
import pytest

from rlbus.events import AlgorithmInit, Bus, Episode, EpisodeAborted, Launched, Stalled, TrainResult
from rlbus.handlers import StopOnNaN, Trace, Transcripts
from support.rollouts import chat, play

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


@pytest.fixture
def dozen(trial, report):
    """Twelve configurations with long names and two seeds, of 400 steps and with many metrics."""
    for index in range(24):
        config = {"optimiser": f"a long name {index // 2}", "seed": index % 2}
        folder = trial(config, *range(index, index + 40), **{f"k{i}": i for i in range(9)})
    return report(folder)


def chart(page, key):
    """Scroll to a chart, and return it once it is drawn."""
    heading = page.get_by_role("heading", name=key, exact=True)
    plot = page.locator(".chart", has=heading).locator(".plot")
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


def press(page, selector):
    """Click where an element is, as a hand does: Playwright's own click would scroll to it."""
    box = page.locator(selector).first.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def is_on_screen(page, selector):
    box, size = page.locator(selector).first.bounding_box(), page.viewport_size
    sides = (("x", "width"), ("y", "height"))
    return all(0 <= box[start] <= size[side] - box[side] for start, side in sides)


def data_of(report):
    return json.loads(re.search(r'id="data">(.*?)</script>', report.read_text("utf-8"))[1])


def test_a_configuration_is_a_mean_and_a_band_that_no_broken_run_enters(sweep, visit):
    page = visit(sweep)
    assert "Rollouts" not in texts(page, "nav a")
    assert texts(page, "#ranking tbody th") == ["lr=0.1", "lr=0.2"]
    assert texts(page, "#ranking button") == ["2 of 3", "2"]
    assert drawn(page, "Episode return", "mean") == [[2, 4, 6, None], [0, 0.5, 0, 0]]
    assert drawn(page, "Episode return", "rest") == [[None, None, 6, 4]]
    # Two runs' interval is far wider than they are apart, so the band is cut to them.
    assert drawn(page, "Episode return", "band")[0] == [3, 6, 9, 3, 2, 1]
    assert drawn(page, "Episode return") == []
    page.click("#ranking button")
    assert drawn(page, "Episode return") == [[1, 2, 3, 4], [3, 6, 9], [500]]
    colours = chart(page, "Episode return").evaluate(
        "(plot) => plot.data.map((trace) => trace.fillcolor ?? trace.line.color)"
    )
    assert len(set(colours)) == 2
    # The run that a NaN stopped is red, named, and on the timeline.
    assert texts(page, "#status .bad") == ["lr=0.1, seed=2: stopped on NaN: loss is nan"]
    assert texts(page, "#status .good") == ["4 completed"]
    assert re.search(r"loss.*nan.*step 10", page.text_content("#problems li"))
    assert "loss" in hover(page, page.locator(".track .nan"))


def test_one_seed_can_be_followed_and_shown_alone(sweep, visit):
    page = visit(sweep)
    rows = [" ".join(row.split()) for row in page.locator(".run .lane").all_inner_texts()]
    assert rows[1].startswith("lr=0.1, seed=1 completed score 6, 30 steps, 15 s")
    assert "score 500 (not counted)" in rows[2]
    page.locator(".run > button").nth(1).click()
    assert page.locator("#follow option:checked").text_content() == "lr=0.1, seed=1"
    assert drawn(page, "Episode return") == [[3, 6, 9]]
    assert len(drawn(page, "Episode return", "mean")) == 2
    page.check("#alone")
    assert chart(page, "loss").evaluate("(plot) => plot.data.map((t) => t.y)") == [[-3, -6, -9]]
    page.select_option("#follow", "")
    assert (len(drawn(page, "loss", "mean")), drawn(page, "loss")) == (2, [])


def test_the_verdict_is_that_of_compare_with_a_chart_for_each_task(trial, report, rlbus, visit):
    for task, scale in (("Small", 1), ("Large", 1000)):
        for rate, seed in itertools.product((1, 2), range(6)):
            value = scale * (10 * rate + seed)
            folder = trial({"env": task, "lr": rate, "seed": seed}, value, value + scale)
    page = visit(report(folder, "--score", "best"))
    printed = " ".join(rlbus("compare", folder, "--score", "best").out.split())
    parts = page.locator("#verdict, #notes p, #ranking tbody tr, #tasks tbody tr").all_inner_texts()
    assert len(parts) >= 6
    assert [part for part in parts if " ".join(part.split()) not in printed] == []
    assert drawn(page, "Episode return Small", "mean") == [[22.5, 23.5], [12.5, 13.5]]
    assert drawn(page, "Episode return Large", "mean") == [[22500, 23500], [12500, 13500]]
    # Of 20 to 25, the variance is 3.5, and t for six runs is 2.5706.
    half = 2.5706 * math.sqrt(3.5 / 6)
    band = [22.5 + half, 23.5 + half, 23.5 - half, 22.5 - half]
    assert drawn(page, "Episode return Small", "band")[0] == pytest.approx(band, abs=1e-3)
    for task, value in (("Large", -22500), ("Small", -22.5)):
        page.select_option("#task", label=task)
        assert drawn(page, f"loss {task}", "mean")[0][0] == value


def test_every_problem_is_told_once_and_briefly(process, path, report, visit):
    def counting(event):
        raise ValueError(f"bad batch {next(batches)}")

    state, batches = None, itertools.count()
    for end in ("signal", "ctrl-c", "nan", "nan"):
        with process() as loop:
            if state:
                loop.restore(state)
            loop.bus.subscribe(TrainResult, counting, on_error="log", name="counting")
            loop.bus.add(StopOnNaN())
            with contextlib.suppress(KeyboardInterrupt), loop.bus.run("ppo"):
                for _ in range(5):
                    state = loop.iterate(1, save=True, loss=1)
                    episode = Episode.from_summary(episode_return=0, length=3)
                    loop.bus.emit(EpisodeAborted(episode=episode))
                if end == "signal":
                    loop.bus.emit(Stalled(reason="no event for 9 s", stacks={"Main": "  File"}))
                    loop.bus.request_stop("received SIGTERM", kind="signal")
                elif end == "nan":
                    loop.iterate(1, loss=math.nan, **{f"k{i}": math.nan for i in range(59)})
                else:
                    raise KeyboardInterrupt
    path.write_text(path.read_text().replace('{"event":"sample_start"', "damage"))
    page = visit(report(path, "--skip-bad"))
    told = page.locator("#problems li").evaluate_all("(all) => all.map((li) => li.firstChild.data)")
    expected = [
        "ValueError: bad batch 0; 22 times, first at step 10 and last at 210, in counting",
        "stalled at step 50: no event for 9 s",
        "interrupted, and later resumed, at step 50: received SIGTERM",
        "interrupted, and later resumed, at step 100: KeyboardInterrupt",
        "loss, k0, k1, k2 and 56 more keys = nan in train_result 2 times, first at step 160 and "
        "last at 210; a resume undid the one at step 160; NaN ended the run at step 210",
        "17 of 38 episodes were aborted",
        "22 damaged line(s)",
    ]
    assert [text[: len(start)] for text, start in zip(told, expected, strict=True)] == expected
    assert page.locator(".track .nan").count() == page.locator(".track .interruption").count() == 2
    # A traceback keeps its indentation, under the problem and in the run's summary.
    page.click("#problems summary")
    assert "\n    raise ValueError" in page.inner_text("#problems pre")
    assert re.search(r"\t {6}raise ValueError", page.inner_text("#timeline table"))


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
    assert texts(page, "#status .doubtful") == ["completed, after problems"]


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


def test_the_controls_with_many_configurations(dozen, visit):
    page = visit(dozen, width=800)
    # The legend says how many it leaves out, and shows them when asked.
    entries = "#legend [aria-pressed]:visible"
    assert page.inner_text("#more") == f"and {12 - page.locator(entries).count()} more"
    page.click("#more")
    assert page.locator(entries).count() == 12
    assert page.eval_on_selector("#legend", "(node) => node.scrollHeight == node.clientHeight")

    # No control moves the chart that is being read.
    plot = chart(page, "k5")
    place = plot.bounding_box()["y"]
    for control in (entries, "#more", "#seeds", "#seeds", "#from", "#to", "#smoothing"):
        press(page, control)
        page.wait_for_selector("body[data-drawn]")
        assert plot.bounding_box()["y"] == pytest.approx(place, abs=1), control
    page.keyboard.press("Escape")

    # Each field holds what was typed, and a range that cannot be is refused in words.
    for field, typed in (("#from", "50"), ("#to", "100")):
        press(page, field)
        page.keyboard.type(typed)
    page.keyboard.press("Enter")
    assert [page.input_value(field) for field in ("#from", "#to")] == ["50", "100"]
    for start, end, zoom, complaint in [
        ("50", "100", [50, 100], ""),
        ("300", "100", [50, 100], "300 is not before 100"),
        ("5,000", "", [50, 100], "the steps go from 0 to 400"),
        ("1,5", "", [50, 100], "give numbers"),
        ("0.2k", "", [200, 400], ""),
    ]:
        page.fill("#from", start)
        page.fill("#to", end)
        page.keyboard.press("Enter")
        page.wait_for_selector("body[data-drawn]")
        assert plot.evaluate("(plot) => plot.layout.xaxis.range") == zoom
        said = page.text_content("#wrong")
        assert (complaint in said, bool(said)) == (True, bool(complaint))
    assert plot.bounding_box()["y"] == pytest.approx(place, abs=1)


def test_metrics_are_in_sections_and_can_be_found_and_enlarged(sweep, visit):
    page = visit(sweep)
    assert texts(page, "#results summary") == ["Results (1)", "time/ (2)"]
    page.fill("#search", "TIME sam")
    assert texts(page, "#results h3:visible") == ["time/sample"]
    small = chart(page, "time/sample").locator("svg").first.bounding_box()
    page.click("#results button:visible >> text=Enlarge")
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


def test_on_a_phone_the_verdict_and_the_controls_are_in_reach(dozen, visit):
    page = visit(dozen, 390, 700, has_touch=True, is_mobile=True)
    best = ["#verdict", "#ranking .range", *(f"#ranking td:nth-of-type({n})" for n in range(1, 7))]
    assert [part for part in best if not is_on_screen(page, part)] == []
    plot = chart(page, "k5")
    assert page.locator("#controls").bounding_box()["height"] < 100
    press(page, "#unfold")
    controls = ["#legend button", "#follow", "#smoothing", "#to"]
    assert [part for part in controls if not is_on_screen(page, part)] == []
    assert 250 < plot.bounding_box()["y"] + 100 < 700
    press(page, "#unfold")
    # A wide table keeps its words whole, and a swipe across a chart scrolls.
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


def test_a_single_run_shows_its_figures_while_it_is_live(process, path, report, visit):
    with process() as loop, loop.bus.run("ppo"):
        loop.bus.emit(Launched(command="python /home/ann/ppo.py --peer node7", host="node7.lab"))
        for value in (1, 10, 1000):
            loop.iterate(value, loss=-value)
        page = visit(report(path))
    assert texts(page, "#status .live") == ["running when this page was made"]
    assert page.text_content("#problems").startswith("No.")
    assert page.get_by_text("python …/ppo.py --peer (host)").is_visible()
    facts = dict(zip(texts(page, "#facts dt"), texts(page, "#facts dd"), strict=True))
    assert facts.items() >= {("Mean return, last 3", "337"), ("Steps", "30"), ("Duration", "15 s")}
    assert is_on_screen(page, "#facts")
    assert page.get_by_text("30 steps, 3 episodes").is_visible()
    # A log axis puts 10 a third of the way from 1 to 1,000, and says what it cannot draw.
    for button in page.get_by_role("button", name="Log").all():
        button.click()
    points = chart(page, "Episode return").locator(".point").all()
    low, middle, high = (point.bounding_box()["y"] for point in points)
    assert (low - middle) / (low - high) == pytest.approx(1 / 3, abs=0.01)
    chart(page, "loss")
    assert texts(page, ".chart .note") == ["", "A log axis leaves out values of 0 or less."]


def test_runs_with_results_alone_have_a_mean(process, tmp_path, report, visit):
    for seed in (0, 1):
        with process(tmp_path / f"{seed}.jsonl") as loop, loop.bus.run("sft", {"seed": seed}):
            for loss in (4, 2):
                loop.iterate(loss=loss + seed)
    page = visit(report(tmp_path))
    assert drawn(page, "loss", "mean") == [[4.5, 2.5]]


def test_a_run_with_nothing_in_it(process, path, report, visit):
    with process() as loop:
        loop.begin()
    assert "No training episode is recorded." in visit(report(path)).text_content("#returns")


def test_a_page_takes_a_thousand_runs(process, tmp_path, report, rlbus, visit):
    for index in range(1000):
        config = {"task": f"t{index % 10}", "lr": index // 50, "seed": index}
        with process(tmp_path / f"{index:04}.jsonl") as loop, loop.bus.run("ppo", config):
            loop.episode(index)
            loop.bus.emit(TrainResult(result={f"k{i}": i for i in range(12)}))
    page = visit(report(tmp_path))
    assert page.text_content("h1") == "1,000 runs of 20 configurations on 10 tasks"
    assert page.locator(".js-plotly-plot").count() < 8
    swatches = page.locator("#legend .swatch")
    assert len(set(swatches.evaluate_all("(all) => all.map((s) => s.style.background)"))) == 20
    assert drawn(page, "k11 t0", "mean") == [[11]] * 20
    assert page.locator(".run:visible").count() == 12
    page.fill("#find-run", "seed=777")
    assert texts(page, ".run:visible .score") == ["score 777"]
    shutil.copy(tmp_path / "0000.jsonl", tmp_path / "1000.jsonl")
    refused = rlbus("report", tmp_path, "-o", tmp_path / "more.html", status=1)
    assert "up to 1,000 runs" in refused.err


def test_a_wide_and_long_trace_is_thinned_and_keeps_its_spikes(process, path, report):
    values = np.random.default_rng(0).random((1500, 300))
    values[700], values[900] = 50, -50
    with process() as loop:
        for row in values.tolist():
            loop.bus.emit(TrainResult(result={f"k{i}": value for i, value in enumerate(row)}))
    page = report(path)
    assert page.stat().st_size < 10_000_000
    data = data_of(page)
    assert (data["unit"], len(data["results"])) == ("iteration", 300)
    for result in data["results"]:
        curve = result["groups"][0]["series"][0]["raw"]
        assert {(701, 50), (901, -50)} <= set(zip(curve["x"], curve["y"], strict=True))


@contextlib.contextmanager
def transcribed(folder, **config):
    with Bus() as bus:
        bus.add(Trace(folder / "trace.jsonl"))
        bus.add(Transcripts(folder / "rollouts.jsonl"))
        with bus.run("agent", config):
            yield bus


def test_one_tasks_best_and_worst_are_shown_early_and_late_as_text(tmp_path, report, visit):
    attack = "</script><img src=x onerror=alert(1)> <b>@DATA@</b>\n  <!-- &amp;"
    with transcribed(tmp_path / "runs") as bus:
        for turn, returns in enumerate([(1, 0, 2), (-9, 9), (5, 4), (3, 7, None, math.nan)]):
            play(bus, 1, 1, task="always solved", tokens=10)
            for value in returns:
                messages = chat("2 + 2?", f"{value} {attack}")
                play(bus, {"<i>": value}, task=attack, group=turn, tokens=10, messages=messages)
            play(bus, 1, 1, task="always solved", tokens=10)
        play(bus, 0, 0, 0, error=TimeoutError("<b>slow</b>"))
        play(bus, 0, error=KeyError("answer"))
    page = visit(report(tmp_path / "runs"), width=360)
    assert "Rollouts" in texts(page, "nav a")
    assert " ".join(texts(page, ".period h3, .rollout h4")) == "Early Best Worst Late Best Worst"
    assert texts(page, ".period .task") == 2 * [f"Task: {attack}"]
    assert texts(page, ".turn.model .said") == [f"{value} {attack}" for value in (2, 0, 7, 3)]
    assert texts(page, ".rollout .role")[:2] == ["user", "assistant"]
    assert texts(page, ".rollout .facts")[0] == "step 50, group 0, 10 tokens, return 2 (<i> 2)"
    assert texts(page, ".failures td") == [
        *("TimeoutError", "3", "<b>slow</b>", "KeyError", "1", "'answer'")
    ]
    assert page.locator("#rollouts :is(img, b, i, script)").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_long_rollouts_leave_the_page_small_and_each_run_has_its_own(tmp_path, rlbus, visit):
    token = "hf_" + 17 * "aB"
    with transcribed(tmp_path / "runs" / "a", seed=0) as bus:
        for task in range(6):  # none comes again
            middle = 200 * [{"role": "tool", "content": 1000 * "x"}]
            question, answer = chat(f"question {task}", f"{token} in /home/ann/work/a.py")
            play(bus, 0, task % 5, task=task, messages=[question, *middle, answer])
    with transcribed(tmp_path / "runs" / "b", seed=1) as bus:
        play(bus, 1)
    (tmp_path / "runs" / "b" / "rollouts.jsonl").unlink()
    printed = rlbus("report", tmp_path / "runs", "-o", report := tmp_path / "report.html")
    assert "the report shows none" in printed.err
    assert len(json.dumps(data_of(report)["rollouts"])) < 40_000
    page = visit(report)
    assert texts(page, ".period .task") == ["Task: 1", "Task: 4"]
    said = page.locator(".rollout").first.locator(".said").all_text_contents()
    assert (said[0], said[-1]) == ("question 1", "<hidden> in …/a.py")
    assert f"[… {202 - len(said) + 1} messages cut …]" in said
    page.select_option("#rollouts-of", index=1)
    assert page.text_content("#conversations") == "Its transcripts were not found."
