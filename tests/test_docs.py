"""The manual's code runs: each page's Python blocks in order, in an empty folder."""

import doctest
import os
import re
import shlex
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


def blocks(page):
    return BLOCK.findall(page.read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", list(filter(blocks, PAGES)), ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_code_runs_and_prints_what_is_shown(page, tmp_path):
    codes, shown = zip(*blocks(page), strict=True)
    (tmp_path / "page.py").write_text(f"\nprint({MARK!r}, flush=True)\n".join(codes))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for expected, printed in zip(shown, done.stdout.split(f"{MARK}\n"), strict=False):
        if expected and not doctest.OutputChecker().check_output(expected, printed, LOOSELY):
            assert printed == expected


@pytest.mark.slow
def test_the_commands_run(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def shell(command):
        env = {**os.environ, "PATH": path}
        return subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True)

    examples = shlex.quote(str(ROOT / "examples"))
    for seed in (0, 1):
        options = f"--seed {seed} --out runs/seed{seed} --max-iterations 2"
        shell(f"python {examples}/ppo_cartpole.py {options}").check_returncode()
    shell(f"python {examples}/full_run.py --steps 3000").check_returncode()
    shown = re.findall(r"^\$ (.*)\n(.*)", (ROOT / "docs/command.md").read_text(), re.MULTILINE)
    assert len(shown) > 5
    for command, first_line in shown:
        done = shell(command)
        assert (done.returncode != 0) == first_line.startswith("rlbus: error"), done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_shows_the_quickstart_and_lists_every_page():
    readme = ROOT / "README.md"
    assert blocks(readme)[0][0] == (ROOT / "examples" / "quickstart.py").read_text()
    links = (f"({page.relative_to(ROOT)})" for page in PAGES[1:])
    assert [link for link in links if link not in readme.read_text()] == []
