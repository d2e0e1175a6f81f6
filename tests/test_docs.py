"""The manual's code runs: each page's Python blocks in order, in an empty folder."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page)))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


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
    assert blocks(readme)[0] == (ROOT / "examples" / "quickstart.py").read_text()
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme.read_text()
    ] == []
