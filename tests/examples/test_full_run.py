import ast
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

from rlbus.checkpoints.directory import describe_checkpoint
from rlbus.checkpoints.format import list_checkpoints, read_checkpoint
from rlbus.utils import check

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "examples" / "full_run.py"
STEPS = 50_000  # 25 iterations or more, and a life that is killed finishes one, rarely two
LONG = ["--steps", str(STEPS), "--every", "1", "--target", "1000", "--patience", "1000"]


def start(out, *options):
    return subprocess.Popen(
        [sys.executable, SCRIPT, "--out", out, *options],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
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
    manifest, state, _ = read_checkpoint(path, slots=True)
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
    resumed_from = []
    for _ in range(20):
        # After a result's evaluation comes the writing, so aim there half of the time.
        event = rng.choice(
            ["evaluate_end"] * 4 + ["algorithm_init", "sample_end"] + ["checkpoint_saved"] * 2
        )
        seen = len(lines(tmp_path, event))
        with start(tmp_path, *LONG) as process:
            try:
                wait_for(process, tmp_path, event, seen + 1)
                time.sleep(rng.uniform(0, 0.02))
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
        for path in list_checkpoints(saved):
            found = contents(path)
            iteration = found[0]["iterations"]
            check(found, contents(expected[iteration - 1]), atol=0, rtol=0)
        if list_checkpoints(saved):
            resumed_from.append(found[0]["steps"])
            scores = [reference[i + 1]["evaluation/episode_return_mean"] for i in range(iteration)]
            assert describe_checkpoint(saved)["best"][0]["value"] == max(scores)

    output = finish(start(tmp_path, *LONG))

    assert f"resumed at step {resumed_from[-1]}" in output
    assert "Warning" not in output
    assert len(set(resumed_from)) > 3
    check(contents(list_checkpoints(saved)[-1]), contents(expected[-1]), atol=0, rtol=0)
    assert len(lines(tmp_path, "algorithm_init")) == 21
    assert {line["step"] for line in lines(tmp_path, "checkpoint_loaded")} <= set(resumed_from)
    ours = results(tmp_path)  # a kill just after a save takes that result's line with it
    assert len(ours) >= len(reference) - 20
    assert ours == {iteration: reference[iteration] for iteration in ours}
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
    process = start(tmp_path, "--target", "100")
    wait_for(process, tmp_path, "sample_start", 2)
    process.terminate()
    assert "received SIGTERM" in finish(process)
    (end,) = lines(tmp_path, "algorithm_end")
    output = finish(start(tmp_path, "--target", "100"))
    assert f"resumed at step {end['step']}" in output
    assert "at least 100" in output
    count = len(lines(tmp_path, "train_result"))
    assert "at least 100" in finish(start(tmp_path, "--target", "100"))
    assert len(lines(tmp_path, "train_result")) == count


def test_the_set_up_takes_at_most_fifteen_lines():
    (set_up,) = [
        n for n in ast.parse(SCRIPT.read_text()).body if getattr(n, "name", "") == "set_up"
    ]
    assert set_up.end_lineno - set_up.body[1].lineno + 1 <= 15
