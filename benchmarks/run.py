"""Measure rlbus against its peers, print one table, and write it as JSON.

python benchmarks/run.py [--json runs/bench.json] [SUBJECT ...]
"""

import argparse
import dataclasses
import importlib
import json
import os
import platform
import sys
import time
from importlib.metadata import version
from pathlib import Path

from loopback import stay_on_loopback
from rich.console import Console
from rich.table import Table

SUBJECTS = ("handler_overhead", "tracking", "summing", "restoring", "tables", "replaying")
SUBJECTS += ("transforming", "scanning", "emitting", "tracing", "importing", "growth")
PACKAGES = "numpy gymnasium blinker pyee psygnal pluggy pytorch-ignite ray stable-baselines3"
PACKAGES += " rsl-rl-lib torch jax"


def table(rows):
    shown = Table("Work", "Against", "rlbus", "Theirs", "Ratio", "Quartiles", "Target", box=None)
    for before, row in zip([None, *rows], rows, strict=False):
        is_new = before is None or before.work != row.work
        verdict = "holds" if row.holds else "MISSED"
        shown.add_row(
            row.work if is_new else "",
            row.against,
            f"{row.ours:,.2f} {row.unit}" if is_new else "",
            f"{row.theirs:,.2f} {row.unit}",
            f"{row.ratio:.2f}x",
            f"{row.low:.2f}-{row.high:.2f}",
            "" if row.target is None else f"{row.target:.3g}x {verdict}",
        )
    return shown


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("subjects", nargs="*", help=f"any of {', '.join(SUBJECTS)}; all by default")
    parser.add_argument("--json", type=Path, default=Path("runs/bench.json"))
    args = parser.parse_args()
    if unknown := set(args.subjects) - set(SUBJECTS):
        parser.error(f"unknown subjects: {sorted(unknown)}")
    stay_on_loopback()
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    rows = []
    for subject in args.subjects or SUBJECTS:
        print(f"Measuring {subject}", end="", file=sys.stderr, flush=True)
        began = time.perf_counter()
        rows += importlib.import_module(subject).measure()
        print(f": {time.perf_counter() - began:.0f} s", file=sys.stderr)
    Console(width=150).print(table(rows))
    machine = {"python": platform.python_version(), "cores": os.cpu_count()}
    machine |= {name: version(name) for name in PACKAGES.split()}
    results = [{**dataclasses.asdict(row), "holds": row.holds} for row in rows]
    args.json.parent.mkdir(parents=True, exist_ok=True)
    args.json.write_text(json.dumps({"machine": machine, "rows": results}, indent=1) + "\n")
    print(f"{sum(not row.holds for row in rows)} targets missed; written to {args.json}")


if __name__ == "__main__":
    main()
