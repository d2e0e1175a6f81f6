"""Time and peak memory of `rlbus summary` and `rlbus report` on a long trace.

    python benchmarks/long_trace.py [LINES]

The trace is the worst ordinary case: nearly every line ends an episode. Needs a POSIX system.
"""

import json
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path

from rlbus.events import Bus, Episode, EpisodeEnd, SampleEnd, SampleStart, TrainResult
from rlbus.handlers import Trace

SPIKE = 12345.5
ROUND = 100  # lines


def write(path: Path, lines: int) -> None:
    rng = random.Random(0)
    rounds = lines // ROUND
    with Bus() as bus:
        bus.add(Trace(path))
        with bus.run("long"):
            for iteration in range(rounds):
                bus.emit(SampleStart())
                for index in range(ROUND - 3):
                    is_spike = (iteration, index) == (rounds // 3, 50)
                    value = SPIKE if is_spike else rng.gauss(500 * iteration / rounds, 30)
                    episode = Episode.from_summary(episode_return=value, length=100)
                    bus.clock.advance(steps=100, episodes=1)
                    bus.emit(EpisodeEnd(episode=episode))
                bus.emit(SampleEnd())
                bus.emit(TrainResult(result={f"metric_{i}": rng.random() for i in range(20)}))


def measure(*args: object) -> str:
    """Run the command in a process of its own, start-up included."""
    script = Path(sys.executable).with_name("rlbus")
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    start = time.perf_counter()
    pid = os.posix_spawn(script, [script, *map(str, args)], os.environ, file_actions=quiet)
    _, status, usage = os.wait4(pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"rlbus {args[0]} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {peak / 1e6:.0f} MB"


def main() -> None:
    most = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    for lines in (most // 4, most):
        with tempfile.TemporaryDirectory() as folder:
            trace, page = Path(folder, "trace.jsonl"), Path(folder, "report.html")
            write(trace, lines)
            print(f"{lines:,} lines, {trace.stat().st_size / 1e6:.0f} MB")
            print("  summary:", measure("summary", trace))
            print("  report: ", measure("report", trace, "-o", page))
            (data,) = re.findall(r'id="data">(.*?)</script>', page.read_text("utf-8"))
            assert SPIKE in json.loads(data)["returns"][0]["groups"][0]["series"][0]["raw"]["y"]
            print(f"  page:    {page.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
