"""What `summary` and the report say of a real job, while it lives and after it is killed."""

import json
import platform
import re
import socket
import subprocess
import sys
import time

import pytest

JOB = """
import os, sys, threading, rlbus

def waits_for_the_simulator():
    threading.Event().wait()

with rlbus.run(sys.argv[1], {"data": sys.argv[1] + "/data.npz"}, stall_after=0.5) as bus:
    while not os.path.exists(sys.argv[2]):
        bus.clock.advance(10)
        bus.emit(rlbus.TrainResult(result={"loss": 1.0}))
        threading.Event().wait(0.01)
    waits_for_the_simulator()
"""


@pytest.mark.slow
def test_a_job_is_running_then_stalled_then_dead(rlbus, tmp_path):
    folder, hang, script = tmp_path / "run", tmp_path / "hang", tmp_path / "job.py"
    script.write_text(JOB)

    def summary_once(holds):
        for _ in range(600):
            if (trace := folder / "trace.jsonl").exists() and b"train_result" in trace.read_bytes():
                (found,) = json.loads(rlbus("summary", folder, "--json").out)
                if holds(found):
                    return found
            time.sleep(0.1)
        pytest.fail("the job never came to that state")

    def page():
        rlbus("report", folder, "-o", tmp_path / "report.html")
        return re.search(
            r'id="data">(.*?)</script>', (tmp_path / "report.html").read_text("utf-8")
        )[1]

    with subprocess.Popen([sys.executable, script, folder, hang], stdout=subprocess.DEVNULL) as job:
        try:
            running = summary_once(lambda found: found["state"] == "running")
            hang.touch()
            stalled = summary_once(
                lambda found: found["state"] == "stalled" and "simulator" in str(found["stalls"])
            )
            text = rlbus("summary", folder).out
            hung = json.loads(page())
        finally:
            job.kill()
    assert (running["status"], running["kills"], stalled["kills"]) == ("unfinished", [], [])
    launch = running["provenance"]
    assert launch["command"].endswith(f"{script} {folder} {hang}")
    assert (launch["python"], launch["commit"]) == (platform.python_version(), None)
    assert "numpy" in launch["packages"]
    assert "not yet: it is stalled" in text
    assert f"stalled at step {stalled['steps']:,}: no event for 0.5 s" in text
    assert "in waits_for_the_simulator\n" in text
    assert hung["statuses"] == [["stalled when this page was made", "doubtful"]]

    assert "never: its process is dead" in rlbus("summary", folder).out
    data = page()
    *_, stall, kill = json.loads(data)["runs"][0]["problems"]
    assert kill["text"] == f"killed at step {stalled['steps']:,}"
    assert 'File "…/job.py", line 5, in waits_for_the_simulator' in stall["detail"]
    assert "…/job.py …/run …/hang" in data
    private = [str(tmp_path.parent), sys.prefix, sys.base_prefix + "/", f'"{socket.gethostname()}']
    assert [text for text in private if text in data] == []


def test_a_live_run_is_no_problem_and_an_overtaken_one_is_dead(process, summaries, rlbus, path):
    with process() as loop:
        loop.begin("first")
    with process() as loop, loop.bus.run("second"):
        loop.iterate(1)
        assert [(run["state"], len(run["kills"])) for run in summaries()] == [
            ("dead", 1),
            ("running", 0),
        ]
        assert "not yet: it is running" in rlbus("summary", path).out
    assert summaries()[1]["state"] == "completed"
