"""Writing one line of a trace, against the same line through structlog's own JSON renderer."""

import json
import tempfile
import time
from pathlib import Path

import structlog
from harness import alternate, rows

from rlbus.events import Bus, Episode, EpisodeEnd, TrainResult
from rlbus.handlers import Trace

RESULT = {"episode_return_mean": 212.5, "policy_loss": -0.0123, "value_loss": 0.4567, "epochs": 8}
EPISODE = Episode.from_summary(episode_return=212.5, length=213, terminated=True, duration_s=0.1)
EVENTS = {
    "episode_end": lambda: EpisodeEnd(episode=EPISODE, env_index=3),
    "train_result": lambda: TrainResult(result=RESULT),
}


def compare(make_event, folder):
    """rlbus builds and emits the event; structlog is handed the finished fields."""
    ours, theirs = folder / "ours.jsonl", folder / "theirs.jsonl"
    with Bus() as bus, theirs.open("w") as file, bus.add(Trace(ours)), bus.run("bench"):
        bus.emit(make_event())
        text = ours.read_bytes().splitlines(keepends=True)[-1]
        line = json.loads(text)
        fields = {key: value for key, value in line.items() if key != "time"}
        logger = structlog.wrap_logger(
            structlog.WriteLogger(file),
            [structlog.processors.JSONRenderer()],
            structlog.make_filtering_bound_logger(0),
        ).bind()
        logger.info(time=line["time"], **fields)
        assert json.loads(theirs.read_text()) == line
        with (folder / "floor").open("wb", buffering=0) as bare:
            return alternate(
                {
                    "rlbus": lambda: bus.emit(make_event()),
                    "structlog": lambda: logger.info(time=time.time(), **fields),
                    "floor: one write": lambda: bare.write(text),
                }
            )


def measure():
    for name, make_event in EVENTS.items():
        with tempfile.TemporaryDirectory() as folder:
            samples = compare(make_event, Path(folder))
        yield from rows(f"One trace line, {name}", samples, {"structlog": 1 / 1.1})
