import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from rlbus.checkpoints import read_checkpoint
from rlbus.checkpoints.directory import describe_checkpoint, list_checkpoints
from rlbus.utils import check

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "examples" / "full_run.py"
STEPS = 20_000  # 10 iterations or more
SCORE = "evaluation/episode_return_mean"
LONG = ["--steps", str(STEPS), "--every", "1", "--target", "1000", "--patience", "1000"]


# It imports the example once, and forks a life of it for each line that it reads. That life kills
# itself so many operations on its checkpoints after one of a kind, so the test is always the same.
LIVES = """
import json, os, sys
sys.path.insert(0, os.path.dirname(sys.argv[1]))
import full_run

def count(event, arguments):
    global left, awaited
    has_path = event in ("open", "os.rename", "os.mkdir")
    path = str(arguments[1 if event == "os.rename" else 0]) if has_path else ""
    is_ours = path.startswith(sys.argv[3] + "/checkpoints/") and "checkpoint-" in path
    if is_ours and event == awaited and (event != "os.rename" or ".tmp" not in path):
        awaited = None
    elif awaited is None and (is_ours or event in ("os.remove", "os.rmdir")):
        left -= 1
        if not left:
            os.kill(os.getpid(), 9)

for awaited, left in map(json.loads, sys.stdin):
    if not (child := os.fork()):
        sys.stdout = open(os.devnull, "w")
        sys.addaudithook(count)
        full_run.main(full_run.parse(sys.argv[2:]))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def start(out, *options, through=()):
    return subprocess.Popen(
        [sys.executable, *through, SCRIPT, "--out", out, *options],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


def lines(out, event):
    text = (out / "trace.jsonl").read_text() if (out / "trace.jsonl").exists() else ""
    whole = (line for line in text.splitlines() if f'"{event}"' in line and line.endswith("}"))
    return [line for line in map(json.loads, whole) if line["event"] == event]


def wait_for(process, out, event, count):
    while len(lines(out, event)) < count:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.002)


def contents(path):
    """All that a checkpoint holds, but for times."""
    found = read_checkpoint(path, slots=True)
    manifest, state = found.manifest, [found.handlers, found.pipelines]
    del manifest["clock"]["seconds"]
    with np.load(path / "user" / "job.npz") as job:
        user = dict(job)
    return [manifest["clock"], state, user, (path / "user" / "random.json").read_text()]


def results(out):
    found = {line["iteration"]: line["data"]["result"] for line in lines(out, "train_result")}
    for result in found.values():
        del result["steps_per_second"]
    return found


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    finish(start(out, *LONG, "--keep", "1000"))
    return out


def test_twenty_kills_end_in_the_same_run_bit_for_bit(tmp_path, unbroken):
    rng, saved = random.Random(0), tmp_path / "checkpoints"
    expected, reference = list_checkpoints(unbroken / "checkpoints"), results(unbroken)
    resumed_from, half_written = [], 0
    with start(tmp_path, *LONG, through=["-c", LIVES]) as lives:
        # While it publishes and prunes, while it restores, and while it writes.
        for moment in (["os.rename", "open", "os.mkdir"] * 5 + ["open", "os.mkdir"] * 3)[:20]:
            count = rng.randint(1, 25 if moment == "os.mkdir" else 8)
            print(json.dumps([moment, count]), file=lives.stdin, flush=True)
            assert lives.stdout.readline() == f"{-signal.SIGKILL}\n"
            half_written += any(saved.glob("*.tmp"))
            for path in list_checkpoints(saved):
                found = contents(path)
                iteration = found[0]["iterations"]
                check(found, contents(expected[iteration - 1]), atol=0, rtol=0)
            if list_checkpoints(saved):
                resumed_from.append(found[0]["steps"])
                scores = [reference[i + 1][SCORE] for i in range(iteration)]
                assert describe_checkpoint(saved)["best"][0]["value"] == max(scores)

    output = finish(start(tmp_path, *LONG))

    assert f"resumed at step {resumed_from[-1]}" in output
    assert "Warning" not in output
    assert len(set(resumed_from)) > 3 and half_written > 3
    check(contents(list_checkpoints(saved)[-1]), contents(expected[-1]), atol=0, rtol=0)
    assert len(lines(tmp_path, "algorithm_init")) == 21
    assert {line["step"] for line in lines(tmp_path, "checkpoint_loaded")} <= set(resumed_from)
    assert results(tmp_path) == reference
    assert sorted(saved.iterdir()) == list_checkpoints(saved)
    assert len(list_checkpoints(saved)) <= 4


def test_results_hold_every_part_of_the_job(unbroken):
    steps = 0
    for line in lines(unbroken, "train_result"):
        result = line["data"]["result"]
        assert result["rate"] == pytest.approx(1e-3 * (1 - steps / STEPS))
        assert 0 < result["custom/final_offset"] < 2.6
        assert result["episode_return_mean"] == result["episode_len_mean"]
        steps = line["step"]
    assert steps >= STEPS


def test_sigterm_saves_and_the_resumed_run_reaches_its_target_and_stays_finished(tmp_path):
    process = start(tmp_path, "--target", "40")
    wait_for(process, tmp_path, "sample_start", 2)
    process.terminate()
    assert "received SIGTERM" in finish(process)
    (end,) = lines(tmp_path, "algorithm_end")
    output = finish(start(tmp_path, "--target", "40"))
    assert f"resumed at step {end['step']}" in output
    assert "at least 40" in output
    count = len(lines(tmp_path, "train_result"))
    assert "at least 40" in finish(start(tmp_path, "--target", "40"))
    assert len(lines(tmp_path, "train_result")) == count
