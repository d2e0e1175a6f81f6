import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rlbus import __version__, kernels
from rlbus.cli import main as cli
from rlbus.cli import shared
from rlbus.events import TrainResult

SCRIPT = Path(sys.executable).with_name("rlbus")
posix = pytest.mark.skipif(os.name != "posix", reason="needs pipes and signals")


def test_help_and_version(rlbus):
    assert rlbus("--version").out == f"rlbus {__version__}\nkernels: {kernels.describe()}\n"
    assert "Examples:\n" in rlbus("--help").out
    for command in cli.rlbus.commands:
        assert f"Examples:\n    rlbus {command} " in rlbus(command, "--help").out
    assert "Commands:" in rlbus(status=2).err


def test_the_summary_as_text(resumed, rlbus):
    rows = [" ".join(row.split()) for row in rlbus("summary", resumed).out.splitlines()]
    assert rows.pop(2).startswith("duration 18 s, from 2023-11-1")
    assert rows == [
        f"ppo {resumed}, run 0",
        "ended completed",
        "progress 40 steps, 4 episodes, 2 iterations",
        "rate 3.333 steps/s",
        "return first 1, best 7 (step 30), last 4",
        "▁▂█▅ mean of the last 4: 3.5",
        "evaluations 2; mean return best 15 (step 20), last 12",
        "other sources eval: 3 episodes, mean return 14",
        "checkpoints 2; the last at step 40: saved/2",
        "resumes from step 20; it was unfinished at step 40",
        "20 steps were undone, and count only in time and rate",
        "failures none",
        "non-finite none",
        "time sampling 9 s (50%), learning 6 s (33%), evaluating 3 s (17%), other 0 s (0%)",
        "results first last lowest (step) highest (step)",
        "loss 0.5 0.25 0.25 (40) 0.5 (20)",
    ]


def test_show_filters(resumed, rlbus):
    def shown(*options):
        return [row.split()[1:] for row in rlbus("show", resumed, *options).out.splitlines()]

    assert len(shown()) == len(resumed.read_text().splitlines())
    assert shown("--event", "train_result", "--event", "algorithm_end", "--last", "2") == [
        ["40", "train", "train_result", "loss=0.25"],
        ["40", "train", "algorithm_end", "status=completed"],
    ]
    returns = [row[3] for row in shown("--source", "eval")]
    assert returns == ["return=10", "return=20", "return=999", "return=12"]
    assert "no event 'result'; the trace has" in rlbus("show", resumed, "--event", "result").err


def test_text_stays_text_in_a_terminal(process, path, rlbus, monkeypatch):
    nasty = "[bold]x[/] :smile: \x1b]0;title\x07\x9b2J\r\n\u202e"
    with process() as loop, loop.bus.run(nasty):
        loop.bus.subscribe(TrainResult, lambda e: {}[nasty], on_error="disable", name=nasty)
        loop.episode(1, nasty)
        loop.iterate(**{nasty: float("nan"), "value": nasty})
        loop.bus.request_stop(nasty)
    for command in ("summary", "show"):
        out = rlbus(command, path).out
        assert r"[bold]x[/] :smile: \x1b]0;title\x07\x9b2J\r\n\u202e" in out
        assert out.replace("\n", "").isprintable()
    out = rlbus("summary", path, "--json").out
    assert out.isascii()
    assert json.loads(out)[0]["reason"] == nasty


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        ("summary missing.jsonl", 1, "missing.jsonl: No such file"),
        ("show empty", 1, "the folder empty holds no trace"),
        ("summary trace.jsonl bad.jsonl", 1, "bad.jsonl is not an rlbus trace"),
        ("show trace.jsonl --last -1", 2, "--last"),
        ("export trace.jsonl -o x", 2, "Missing option '--to'"),
        ("export trace.jsonl --to perfetto --table results -o x", 2, "go with --to csv"),
        ("export trace.jsonl --to csv -o trace.jsonl", 1, "is a trace, and would be overwritten"),
        ("export trace.jsonl --to csv -o .", 1, "is a folder"),
        ("export trace.jsonl --to csv -o bad.jsonl/x.csv", 1, "bad.jsonl"),
        ("sumary", 2, "No such command"),
    ],
)
def test_bad_input_gets_one_line(resumed, rlbus, monkeypatch, args, status, cause):
    monkeypatch.chdir(resumed.parent)
    Path("bad.jsonl").write_text("{}\n")
    Path("empty").mkdir()
    printed = rlbus(*args.split(), status=status)
    (line,) = printed.err.splitlines()
    assert line.startswith("rlbus: error: ")
    assert cause in line
    assert printed.out == ""


@pytest.mark.slow
def test_a_missing_extra_is_named(resumed, rlbus, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    error = rlbus("report", resumed, "-o", tmp_path / "r.html", status=1).err
    assert error.startswith("rlbus: error: plotly is not installed")
    assert 'pip install ".[report]"' in error


def test_skip_bad_counts_and_warns_once(resumed, rlbus, summaries, tmp_path):
    resumed.write_text(resumed.read_text().replace('{"event":"learn_end"', "damage"))
    assert "line 8 is not JSON" in rlbus("summary", resumed, status=1).err
    assert summaries("--skip-bad")[0]["skipped_lines"] == 3
    printed = rlbus("export", resumed, "--skip-bad", "--to=csv", "-o", tmp_path / "t.csv")
    (warning,) = printed.err.splitlines()
    assert "skipped 3 damaged line(s); line 8" in warning


def test_a_long_file_shows_progress_on_a_terminal_only(resumed, rlbus, monkeypatch):
    monkeypatch.setattr(shared, "LONG_READ", 1000)
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    assert rlbus("summary", resumed).err == ""
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    printed = rlbus("summary", resumed, "--json")
    assert "reading" in printed.err
    assert json.loads(printed.out)[0]["steps"] == 40


@pytest.mark.thorough
@posix
def test_a_closed_pipe_is_quiet(resumed):
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run([SCRIPT, "show", resumed], stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert done.stderr == b""


@pytest.mark.thorough
@posix
def test_follow_prints_new_lines_once_they_are_whole(resumed):
    last = resumed.read_bytes().splitlines(keepends=True)[-1].replace(b"completed", b"later")
    with open(resumed, "ab", buffering=0) as file:
        file.write(last[:50])
        with subprocess.Popen(
            [SCRIPT, "show", resumed, "--last=1", "--follow"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as child:
            watchdog = threading.Timer(60, child.kill)
            watchdog.start()
            old = child.stdout.readline()
            file.write(last[50:])
            new = child.stdout.readline()
            child.send_signal(signal.SIGINT)
            rest, error = child.communicate()
            watchdog.cancel()
    assert (old.split()[-1], new.split()[-1]) == (b"status=completed", b"status=later")
    assert (rest, error.strip(), child.returncode) == (b"", b"", 130)
