"""`read_table` of a long trace, against parsing its lines and no more."""

import random
import tempfile
from pathlib import Path

import orjson
from harness import alternate, rows

from rlbus.events import Bus, TrainResult
from rlbus.handlers import Trace
from rlbus.traces import read_table

RESULTS = 20_000


def compare(path, keys):
    rng = random.Random(0)
    with Bus() as bus:
        bus.add(Trace(path))
        with bus.run("long", {"learning_rate": 3e-4, "seed": 0}):
            for _ in range(RESULTS):
                bus.clock.advance(steps=128)
                bus.emit(TrainResult(result={f"metric_{i}": rng.random() for i in range(keys)}))

    def parse():
        with open(path, "rb") as file:
            return [orjson.loads(line) for line in file]

    assert len(read_table(path)) == RESULTS
    return alternate({"rlbus": lambda: read_table(path), "orjson.loads": parse}, calls=1, rounds=7)


def measure():
    for keys in (5, 20):
        with tempfile.TemporaryDirectory() as folder:
            samples = compare(Path(folder, "trace.jsonl"), keys)
        work = f"read_table, {RESULTS:,} results of {keys} numbers"
        yield from rows(work, samples, {"orjson.loads": 1 / 3})
