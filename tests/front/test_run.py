"""`rlbus.run`, within one process."""

import json
import math
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import rlbus
from rlbus.checkpoints import CheckpointError
from rlbus.events import CheckpointSaved
from rlbus.handlers import (
    Background,
    Checkpoint,
    Metrics,
    MultiCallback,
    Progress,
    StopAfter,
    Trace,
)
from support.job import Count, train

FAKE = "made-up-0123456789"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


def job(folder, config=None, steps=20, **options):
    model = Count()
    with rlbus.run(folder, config, objects={"model": model}, steps=steps, **options) as bus:
        while not bus.stop_requested:
            train(bus, model)
    return model.count


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(bus):
    return sorted(type(handler).__name__ for handler in bus.handlers)


def test_a_launch_goes_on_where_the_last_stopped(folder, command, capsys):
    assert [job(folder, steps=steps, name="ppo") for steps in (20, 20, 50)] == [2, 2, 5]
    assert capsys.readouterr().err.count(f"rlbus: resuming {folder} at step 20, from ") == 2
    (run,) = json.loads(command("summary", folder, "--json").out)
    assert (run["run"], run["steps"], run["iterations"]) == ("ppo", 50, 5)


def test_a_handler_that_is_added_inside_gets_its_state(folder):
    for before in (0, 1):
        with rlbus.run(folder) as bus:
            bus.add(counted := Count())
            assert counted.count == before
            train(bus, counted)


def test_it_saves_each_minute_on_a_new_best_and_at_the_end(folder):
    saved = []
    with rlbus.run(folder, best="score") as bus:
        bus.subscribe(CheckpointSaved, lambda event: saved.append(bus.clock.iterations))
        for score, seconds in [(5, 1), (4, 2), (6, 3), (1, 61), (1, 62), (1, 63)]:
            bus.clock.hold(seconds)
            bus.emit(rlbus.TrainResult(result={"score": score}))
    assert saved == [1, 3, 4, 6]


def test_another_config_is_refused_and_nothing_changes(folder):
    config = {"seed": 0, "optimiser": {"lr": 0.1, "betas": (0.9, math.nan)}, "old": None}
    job(folder, config | {"token": FAKE})
    before = contents(folder)
    assert not any(FAKE.encode() in content for content in before.values())
    other = {"seed": 0.0, "optimiser": {"lr": 0.2, "betas": [0.9, math.nan]}, "new": 1}
    with pytest.raises(ValueError) as refusal:
        job(folder, other | {"token": "a later one"}, may_change="new")
    assert "optimiser/lr was 0.1, and is 0.2; old was None, and is not set." in str(refusal.value)
    assert str(refusal.value).endswith("may_change=['new', 'optimiser/lr', 'old']")
    assert contents(folder) == before
    assert job(folder, other, 30, may_change=["optimiser", "old", "new", "token"]) == 3
    assert job(folder, other, 40) == 4


def test_a_run_whose_checkpoints_are_gone_is_not_begun_anew(folder, tmp_path):
    job(folder)
    (folder / "checkpoints").rename(tmp_path / "archive")
    before = contents(folder)
    with pytest.raises(ValueError, match=r"has been saved, but .* has no checkpoint"):
        job(folder, steps=30)
    assert contents(folder) == before
    (tmp_path / "archive").rename(folder / "checkpoints")
    assert job(folder, steps=30) == 3


def test_a_run_of_handlers_added_by_hand_is_taken_up(folder, bus):
    bus.add(Trace(folder / "trace.jsonl"))
    bus.add(Checkpoint(folder / "checkpoints", objects={"model": (model := Count())}))
    with bus, bus.run("ppo", {"lr": 1}):
        train(bus, model)
    with pytest.raises(ValueError, match="lr was 1, and is 2"):
        job(folder, {"lr": 2})
    assert job(folder, {"lr": 1}, 30) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "is damaged"), ("[]", "is damaged"), ('{"format": 2}', "needs a newer rlbus")],
)
def test_a_bad_record_of_the_run_is_named(folder, content, message):
    job(folder)
    (folder / "rlbus-run.json").write_text(content)
    with pytest.raises(ValueError, match=f"rlbus-run.json .*{message}"):
        job(folder)
    (folder / "rlbus-run.json").unlink()
    assert job(folder, steps=30) == 3


def test_a_handler_replaces_the_stock_one_of_its_class(folder):
    class Quiet(Progress):
        pass

    with rlbus.run(folder / "stock") as bus:
        stock = "Checkpoint Heartbeat Metrics Progress Provenance StopOnNaN StopOnSignal Trace"
        assert names(bus) == stock.split()
    own = [MultiCallback([Quiet()]), Metrics(source="eval"), Checkpoint(folder / "elsewhere")]
    for steps in (20, 30):
        with rlbus.run(folder, handlers=[*own, StopAfter(seconds=1e6)], steps=steps) as bus:
            found, began = names(bus), bus.clock.steps
            while not bus.stop_requested:
                train(bus, Count())
    assert (began, bus.clock.steps) == (20, 30)
    assert [found.count(name) for name in ("Quiet", "Progress", "Metrics")] == [1, 0, 2]
    assert not (folder / "checkpoints").exists()


def test_one_in_the_background_does_too_and_one_added_later_is_told_how(folder, command):
    job(folder, handlers=[Background(Trace(folder / "trace.jsonl"))])
    assert json.loads(command("summary", folder, "--json").out)[0]["iterations"] == 2
    with pytest.raises(ValueError, match="handlers="), rlbus.run(folder / "late") as bus:
        bus.add(Metrics(by="task"))


def test_a_changed_program_goes_on_once_it_names_what_is_optional(folder):
    job(folder, handlers=[Count()])
    with pytest.raises(CheckpointError, match=r"optional=\['Count'\]"):
        job(folder, steps=30)
    assert job(folder, steps=30, optional=["Count"]) == 3
    objects = {"model": Count(), "new": Count()}
    with pytest.raises(CheckpointError, match=r"optional=\['new'\]"):
        rlbus.run(folder, objects=objects).__enter__()
    with rlbus.run(folder, objects=objects, optional="new"):
        assert [one.count for one in objects.values()] == [3, 0]


def test_objects_that_would_not_be_saved_are_refused(folder):
    with pytest.raises(ValueError, match="give it the objects"):
        job(folder, handlers=[Checkpoint(folder)])
    assert not folder.exists()


def test_it_runs_off_the_main_thread_and_alone_in_its_folder(folder):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(job, folder).result() == 2
        with rlbus.run(folder, objects={"model": Count()}), pytest.raises(RuntimeError):
            pool.submit(job, folder).result()


def test_a_cell_that_failed_can_run_again(folder, command):
    with pytest.raises(KeyError), rlbus.run(folder):
        raise KeyError
    assert json.loads(command("status", folder, "--json").out)[0]["state"] == "failed"
    assert job(folder) == 2


def test_the_program_may_change_its_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with rlbus.run("run") as bus:
        monkeypatch.chdir("run")
        train(bus, Count())
    assert not Path("run").exists()
    assert Checkpoint("checkpoints").latest is not None


def test_every_name_is_that_of_a_subpackage():
    for name in set(rlbus.__all__) - {"__version__", "run"}:
        homes = rlbus.adapters, rlbus.connectors, rlbus.events, rlbus.handlers, rlbus.traces
        (home,) = (home for home in homes if name in home.__all__)
        assert getattr(rlbus, name) is getattr(home, name)
    assert set(rlbus.__all__) <= set(dir(rlbus))
    with pytest.raises(AttributeError, match="no attribute 'Buss'"):
        rlbus.Buss  # noqa: B018


def test_importing_it_imports_nothing_else():
    program = "import sys, rlbus; print([n for n in sys.modules if n[:5] in ('rlbus', 'numpy')])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "['rlbus']\n"


SCRIPT = """
import os, sys, rlbus
def launch(name):
    with rlbus.run(f"{sys.argv[1]}/{name}", {"password": sys.argv[2]}):
        pass
launch("clean")
open(__file__, "a").write("# changed")
launch("dirty")
os.environ["PATH"] = ""
launch("no git")
"""


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_provenance(tmp_path, folder, command, monkeypatch):
    def git(*words):
        line = ["git", "-c", "user.name=a", "-c", "user.email=a@a.invalid", *words]
        return subprocess.check_output(line, cwd=code, text=True).strip()

    (code := tmp_path / "code").mkdir()
    (code / "train.py").write_text(SCRIPT)
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]):
        git(*words)
    (code / "untracked").touch()
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    words = [str(folder), FAKE, "--hf-token", "abc", "--api_key=d e", "--max-tokens", "5"]
    subprocess.run([sys.executable, "code/train.py", *words], cwd=tmp_path, check=True)
    runs = json.loads(command("summary", folder, "--json").out)
    clean, *_ = found = [run["provenance"] for run in runs]
    commit = git("rev-parse", "HEAD")
    expected = [(commit, False), (commit, True), (None, None)]
    assert [(one["commit"], one["dirty"]) for one in found] == expected
    assert clean["command"].endswith(
        f"code/train.py {folder} '<hidden>' --hf-token '<hidden>' '--api_key=<hidden>' "
        "--max-tokens 5"
    )
    assert (runs[0]["run"], clean["python"]) == ("train", sys.version.split()[0])
    assert clean["packages"]["numpy"] == sys.modules["numpy"].__version__
    assert "pytest" not in clean["packages"]
    (launched,) = rlbus.read_trace(folder / "clean" / "trace.jsonl", "launched")
    assert launched["data"]["slurm_job_id"] == "77"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")
def test_a_slow_git_holds_nothing_up(tmp_path, folder, monkeypatch):
    go = tmp_path / "go"
    (git := tmp_path / "git").write_text(
        f"#!/bin/sh\nuntil [ -e {go} ]; do sleep 0.05; done; echo '# branch.oid abc'"
    )
    git.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with rlbus.run(folder):
        go.touch()
    lines = rlbus.read_trace(folder / "trace.jsonl", ["launched", "algorithm_end"])
    assert [line["data"].get("commit") for line in lines] == ["abc", None]
