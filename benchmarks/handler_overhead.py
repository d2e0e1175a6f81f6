"""What all the stock handlers together add to the run time of examples/full_run.py.

python benchmarks/handler_overhead.py [--rounds 12] [--every 5]

Copies of one seeded run, with and without the handlers, take turns in one process, so each
round is the same training work. The time between EvaluateStart and EvaluateEnd is left out.
"""

import argparse
import io
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stderr
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle threads spin, and blur the figure
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import full_run
from ppo_cartpole import learn, make_pipeline, sample

from rlbus.adapters.gymnasium import wrap
from rlbus.events import Bus, EvaluateEnd, EvaluateStart, SampleStart, TrainResult
from rlbus.handlers import Background, FlightRecorder, TensorBoard
from rlbus.utils import LinearSchedule

STEPS, ITERATIONS = 10**7, 5
SETS = ("none", "the example's", "and TensorBoard, Background", "and FlightRecorder")


class Run:
    def __init__(self, stack, out, every, handlers):
        self.bus = bus = stack.enter_context(Bus())
        self.job = job = full_run.Job(seed=0)
        self.evaluating = [0.0, 0.0]
        if handlers == "none":
            pipeline, schedule = make_pipeline(), LinearSchedule(STEPS, 0.0, initial_p=1e-3)
            bus.subscribe(SampleStart, lambda event: job.set_rate(schedule(bus.clock.steps)))
        else:
            options = f"--steps {STEPS} --every {every} --target 1e9 --patience 1000000".split()
            pipeline, _ = full_run.set_up(bus, job, full_run.parse(["--out", str(out), *options]))
            bus.subscribe(EvaluateStart, lambda event: self.mark(-1), priority=1000)
            bus.subscribe(EvaluateEnd, lambda event: self.mark(1), priority=-1000)
        if handlers in SETS[2:]:
            bus.add(TensorBoard(out / "tensorboard"))
            bus.subscribe(TrainResult, Background(lambda event: None))
        if handlers == SETS[3]:
            bus.add(FlightRecorder(out / "flight.jsonl"))
        stack.enter_context(bus.run("overhead"))
        self.envs = stack.enter_context(wrap(job.env, bus, pipeline))
        job.obs, _ = self.envs.reset(seed=0)

    def mark(self, sign):
        self.evaluating[0] += sign * time.perf_counter()
        self.evaluating[1] += sign * time.process_time()

    def iterate(self):
        """Return the wall and CPU seconds of one iteration."""
        bus, job = self.bus, self.job
        self.evaluating = [0.0, 0.0]
        self.mark(1)
        batch, job.obs = sample(bus, self.envs, job.agent, job.obs)
        bus.emit(TrainResult(result=learn(bus, job.agent, batch)))
        self.mark(-1)
        return [-seconds for seconds in self.evaluating]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=12, help=f"of {ITERATIONS} iterations each")
    parser.add_argument("--every", type=int, default=5, choices=(1, ITERATIONS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as out, ExitStack() as stack:
        stack.enter_context(redirect_stderr(io.StringIO()))  # the progress lines
        names = list(SETS)
        runs = {name: Run(stack, Path(out, name), args.every, name) for name in names}
        rounds = []
        for _ in range(args.rounds):
            rounds.append({name: [0.0, 0.0] for name in names})
            for _ in range(ITERATIONS):
                names.append(names.pop(0))
                for name in names:
                    for clock, seconds in enumerate(runs[name].iterate()):
                        rounds[-1][name][clock] += seconds
        if len({run.job.agent.actor.params[0].tobytes() for run in runs.values()}) != 1:
            sys.exit("the runs diverged, so their times cannot be compared")
    bare = statistics.median(one["none"][1] for one in rounds) / ITERATIONS
    print(f"one iteration with no handlers: {1000 * bare:.0f} ms of CPU. Handlers add:")
    for name in SETS[1:]:
        for clock, label in enumerate(("wall", "CPU")):
            added = [one[name][clock] / one["none"][clock] - 1 for one in rounds]
            low, middle, high = statistics.quantiles(added)
            print(f"{name}, {label}: {middle:+.1%} (quartiles {low:+.1%} to {high:+.1%})")


if __name__ == "__main__":
    main()
