"""Checkpoints that version 0.1 wrote."""

import json
from pathlib import Path

from rlbus.utils import check
from support.released_job import job

RECORDED = Path(__file__).parents[1] / "formats" / "checkpoints-0.1"


def test_a_run_with_every_stateful_handler_goes_on_as_it_did_then(tmp_path):
    found = job(tmp_path, 6, RECORDED / "every-handler")
    expected = json.loads((RECORDED / "continued.json").read_text())
    for iteration, then in zip(found, expected, strict=True):
        for name in ("result", "games"):  # a later version may report more
            iteration[name] = {key: iteration[name][key] for key in then[name]}
    check(found, expected, atol=1e-6, rtol=1e-6)
