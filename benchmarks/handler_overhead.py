"""What all the stock handlers together add to the run time of examples/full_run.py.

python benchmarks/handler_overhead.py [--repeats 12] [--seed 0] [--every 5]

Copies of the example's run, from its set-up to its stop, take turns in one process, an iteration
each. They share a seed, so they do the same training. Evaluation and imports are left out.
"""

import argparse
import io
import os
import sys
import tempfile
import time
from contextlib import redirect_stderr
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle threads spin, and blur the figure
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import full_run
import numpy as np
from ppo_cartpole import learn, make_pipeline, sample

from rlbus.adapters.gymnasium import wrap
from rlbus.events import (
    Bus,
    EpisodeEnd,
    EpisodeStep,
    EvaluateEnd,
    EvaluateStart,
    SampleStart,
    StepEvent,
    TrainResult,
)
from rlbus.handlers import Background, FlightRecorder, TensorBoard, Trace
from rlbus.utils import LinearSchedule

SETS = ("no handlers", "a trace", "the example's", "all, recording no steps", "all")
NONE, TRACED, EXAMPLE, NO_STEPS, ALL = SETS
COMPARED = [(name, base) for base in (TRACED, NONE) for name in SETS[SETS.index(base) + 1 :]]


class Run:
    def __init__(self, handlers, out, options):
        self.handlers, self.args = handlers, full_run.parse(["--out", str(out), *options])
        self.bus, self.job = Bus(), full_run.Job(self.args.seed)
        self.spent, self.over = np.zeros(2), False
        self.turns = self.play()

    def set_up(self):
        bus, job, args = self.bus, self.job, self.args
        if self.handlers in (NONE, TRACED):
            schedule = LinearSchedule(args.steps, 0.0, initial_p=1e-3)
            bus.subscribe(SampleStart, lambda event: job.set_rate(schedule(bus.clock.steps)))
            if self.handlers == TRACED:
                bus.add(Trace(args.out / "trace.jsonl"))
                bus.subscribe(EpisodeEnd, full_run.note_offset)
            return make_pipeline()
        bus.subscribe(EvaluateStart, lambda event: self.mark(+1), priority=1000)
        bus.subscribe(EvaluateEnd, lambda event: self.mark(-1), priority=-1000)
        if self.handlers != EXAMPLE:
            exclude = EpisodeStep if self.handlers == ALL else (StepEvent, EpisodeStep)
            bus.add(TensorBoard(args.out / "tensorboard"))
            bus.add(FlightRecorder(args.out / "flight.jsonl"), exclude=exclude)
            bus.subscribe(TrainResult, Background(lambda event: None))
        return full_run.set_up(bus, job, args)[0]

    def play(self):
        bus, job = self.bus, self.job
        with bus:
            pipeline = self.set_up()
            with bus.run("overhead"), wrap(job.env, bus, pipeline) as envs:
                job.obs, _ = envs.reset(seed=self.args.seed)
                while not self.over:
                    batch, job.obs = sample(bus, envs, job.agent, job.obs)
                    bus.emit(TrainResult(result=learn(bus, job.agent, batch)))
                    yield

    def mark(self, sign):
        self.spent += (sign * time.perf_counter(), sign * time.process_time())

    def take_turn(self):
        """Return the wall and CPU seconds of an iteration or, once it is over, of the ending."""
        self.spent = np.zeros(2)
        self.mark(-1)
        next(self.turns, None)
        self.mark(+1)
        return self.spent


def time_runs(options, rng):
    """Return each set's seconds, by turn and clock."""
    with tempfile.TemporaryDirectory() as out, redirect_stderr(io.StringIO()):
        runs = {name: Run(name, Path(out, name), options) for name in SETS}
        seconds, over = {name: [] for name in SETS}, False
        while not over:
            over = runs[EXAMPLE].bus.stop_requested
            for name in rng.permutation(SETS):
                runs[name].over = over
                seconds[name].append(runs[name].take_turn())
    if len({run.job.agent.actor.params[0].tobytes() for run in runs.values()}) != 1:
        sys.exit("the runs diverged, so their times cannot be compared")
    return seconds


def added(more, fewer):
    """Take seconds by repeat and turn. A turn's median repeat sheds a busy machine's stalls."""
    return np.median(more - fewer, axis=0).sum() / np.median(fewer, axis=0).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=12)
    parser.add_argument("--seed", default="0")
    parser.add_argument("--every", default="5", help="iterations between checkpoints")
    args = parser.parse_args()
    options, rng = ["--seed", args.seed, "--every", args.every], np.random.default_rng(0)
    time_runs([*options, "--steps", "1"], rng)  # for the imports
    repeats = [time_runs(options, rng) for _ in range(args.repeats)]
    seconds = {name: np.array([repeat[name] for repeat in repeats]) for name in SETS}
    bare = np.median(seconds[NONE][..., 0], axis=0)
    print(f"with no handlers: {len(bare) - 1} iterations in {bare.sum():.2f} s")
    draws = rng.integers(args.repeats, size=(200, args.repeats))
    for pair in COMPARED:
        for clock, label in enumerate(("wall", "CPU")):
            more, fewer = (seconds[name][..., clock] for name in pair)
            resampled = [added(more[draw], fewer[draw]) for draw in draws]
            low, high = np.quantile(resampled, (0.05, 0.95))
            print(
                f"{pair[0]} over {pair[1]}, {label}: {added(more, fewer):+.1%} "
                f"(90% interval {low:+.1%} to {high:+.1%}; "
                f"by plain totals {more.sum() / fewer.sum() - 1:+.1%})"
            )


if __name__ == "__main__":
    main()
