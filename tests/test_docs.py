"""The manual's code runs: each page's Python blocks, then its commands, in an empty folder."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/**/*.md")) - {ROOT / "docs/index.md"})]


# A text block right after a Python block is what that block prints, with "..." for what varies.
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
MARK = "-- next block --"
CONSOLE = re.compile(r"^```console\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
# Only these may differ from what a command is shown to print.
VARYING = re.compile(
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \S+"  # a date
    r"|\d+:\d\d:\d\d(\.\d+)?|\b\d{10}\.\d+"  # a time, by the clock or in Unix seconds
    r"|\d[\d.,e-]* (steps/s|s\b( \(\d+%\))?)"  # a rate, or a duration and its share
    r"|\b[0-9a-f]{16}\b"  # a run's id
)
RUN_ELSEWHERE = ROOT / "docs/guides/other-frameworks.md"  # by examples/test_other_frameworks.py


def blocks(page):
    return BLOCK.findall(page.read_text())


def commands(page):
    return [pair for text in CONSOLE.findall(page.read_text()) for pair in COMMAND.findall(text)]


def check(shown, printed):
    if not doctest.OutputChecker().check_output(shown, printed, LOOSELY):
        assert printed == shown


def run_blocks(page, folder):
    codes, shown = zip(*blocks(page), strict=True)
    (folder / "page.py").write_text(f"\nprint({MARK!r}, flush=True)\n".join(codes))
    done = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for expected, printed in zip(shown, done.stdout.split(f"{MARK}\n"), strict=False):
        if expected:
            check(expected, printed)


def run_command(command, shown, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
    options = {"cwd": folder, "env": env, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, shell=True, encoding="utf-8", **options)
    check(VARYING.sub("#", shown), VARYING.sub("#", done.stdout))
    assert (done.returncode != 0) == shown.startswith("rlbus: error"), done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != RUN_ELSEWHERE and (blocks(page) or commands(page))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_the_code_runs_and_prints_what_is_shown(page, tmp_path):
    if blocks(page):
        run_blocks(page, tmp_path)
    for command, shown in commands(page):
        run_command(command, shown, tmp_path)


def released_programs():
    """The code of the released manuals, but for the pages with which one of today's begins."""
    today = [blocks(page) for page in PAGES]
    starts = [found[: count + 1] for found in today for count in range(len(found))]
    return [
        page for page in sorted(ROOT.glob("tests/released/*/*.md")) if blocks(page) not in starts
    ]


@pytest.mark.slow
@pytest.mark.parametrize("page", released_programs(), ids=lambda p: f"{p.parent.name}/{p.name}")
def test_the_programs_of_a_released_manual_still_run(page, tmp_path):
    run_blocks(page, tmp_path)


@pytest.mark.parametrize("shown", ["took 3 s for 21 steps\n", "took 3 s\n", ""])
def test_a_command_that_prints_something_else_is_caught(shown, tmp_path):
    run_command("echo took 0.5 s for 20 steps", "took 3 s for 20 steps\n", tmp_path)
    with pytest.raises(AssertionError):
        run_command("echo took 0.5 s for 20 steps", shown, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_shows_the_quickstart_and_lists_every_page():
    readme = ROOT / "README.md"
    assert blocks(readme)[0][0] == (ROOT / "examples" / "quickstart.py").read_text()
    links = (f"({page.relative_to(ROOT)})" for page in PAGES[1:])
    assert [link for link in links if link not in readme.read_text()] == []
