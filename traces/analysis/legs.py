"""One pass over a trace, which splits it into legs and collects their figures.

A leg is a stretch in which the clock only goes forward. The next begins with a new writer, a new
run or a restored checkpoint.
"""

import math
from array import array
from collections import defaultdict
from typing import Any

from attrs import Factory, define

from rlbus.traces.analysis.figures import Spans, episode_return, flat_field
from rlbus.traces.format.reading import Line, Reader

Reading = tuple[int, int, int]
"""The clock's steps, episodes and iterations."""


def _table() -> "array[float]":
    """Rows of numbers, end to end: a million episodes as objects would take 200 MB."""
    return array("d")


@define
class Failure:
    """The failures of one handler with one type of error."""

    message: str
    event: str
    steps: "array[float]" = Factory(_table)


@define(eq=False)
class Leg:
    """Each table's rows begin with the number of the line and the clock's steps."""

    first_line: int
    start: Reading
    began: float
    name: str | None
    last: Line
    """The last line that counts towards its clock and duration."""
    inherits: bool = False
    """Whether its clock came from a checkpoint or another writer, not from this bus's last run."""
    continues: bool = False
    """Whether it began by a restore in the middle of the leg before."""
    initialised: bool = False
    config: Any = None
    restored_from: Any = None
    ending: dict[str, Any] | None = None
    last_line: int = 0
    kept_until: float = math.inf
    """The last line of its work that no resume undid."""
    returns: "array[float]" = Factory(_table)  # ..., return
    iterations: "array[float]" = Factory(_table)  # ..., iteration
    evaluations: "array[float]" = Factory(_table)  # ..., mean return or NaN
    checkpoints: "array[float]" = Factory(_table)  # ..., episodes, iteration
    checkpoint_paths: list[str] = Factory(list)
    other_returns: "defaultdict[str, array[float]]" = Factory(lambda: defaultdict(_table))
    results: "defaultdict[str, array[float]]" = Factory(lambda: defaultdict(_table))
    spans: "defaultdict[str, array[float]]" = Factory(lambda: defaultdict(_table))  # start, end
    failures: dict[tuple[str, str], Failure] = Factory(dict)
    non_finite: dict[str, Any] | None = None

    @property
    def end(self) -> Reading:
        return _reading(self.last)

    @property
    def duration(self) -> float:
        return max(float(self.last["time"]) - self.began, 0.0)

    @property
    def trained(self) -> bool:
        return bool(self.returns or self.iterations) or self.end != self.start


def _reading(line: Line) -> Reading:
    return line["step"], line["episodes"], line["iteration"]


def read_legs(reader: Reader, *, results: bool = False) -> list[Leg]:
    """Read the whole trace. With `results`, also keep every number of every result."""
    scan = _Scan(results)
    leg = None
    seq = step = iteration = disorder = 0
    for number, line in reader.lines():
        event = line["event"]
        if leg is None or "format" in line:
            leg = scan.begin(number, line, inherits=True)
        else:
            if line["seq"] <= seq and not disorder:
                disorder = number
            if (line["step"] < step or line["iteration"] < iteration) and "restored" not in line:
                leg = scan.restore(leg, number, line, _reading(line))
        if "restored" in line:
            leg = scan.restore(leg, number, line, tuple(line["restored"]))
        seq, step, iteration = line["seq"], line["step"], line["iteration"]
        if event in _BOUNDS and line["runner"] is None:
            leg = scan.bound(leg, number, line)
        if leg.ending is None:
            leg.last = line
        elif _reading(line) != leg.end:  # training goes on outside any run
            ended, leg = leg, scan.begin(number, line)
            leg.start = ended.end
        leg.last_line = number
        if event in _COLLECTED:
            scan.collect(leg, number, line)
        # An infinite bound in a config is no sign of trouble.
        if line.get("non_finite") and leg.non_finite is None and event != "algorithm_init":
            place, value = next(iter(line["non_finite"].items()))
            leg.non_finite = {"event": event, "path": place, "value": value}
            leg.non_finite.update(source=line["source"], step=step, line=number)
    if disorder:
        reader.warn(
            f"{reader.path}, line {disorder}: `seq` does not rise, so lines are repeated or two "
            "processes wrote at once, and the figures may be wrong"
        )
    return scan.legs


_BOUNDS = frozenset({"algorithm_init", "algorithm_end", "checkpoint_loaded"})
_COLLECTED = Spans.EVENTS | {"episode_end", "train_result", "checkpoint_saved", "handler_failed"}


class _Scan:
    def __init__(self, results: bool) -> None:
        self.legs: list[Leg] = []
        self._results = results
        self._spans = Spans()
        self._played = [0.0, 0]  # the sum and count of the returns of the evaluation under way

    def begin(self, number: int, line: Line, **known: Any) -> Leg:
        leg = Leg(number, _reading(line), line["time"], line["run"], line, **known)
        self.legs.append(leg)
        self._spans = Spans()
        return leg

    def restore(self, leg: Leg, number: int, line: Line, clock: Reading) -> Leg:
        if leg.ending is not None:
            leg = self.begin(number, line)
        elif leg.trained:
            if clock == leg.end:
                return leg
            before, leg = leg, self.begin(number, line, continues=True, initialised=leg.initialised)
            leg.began = before.last["time"]
        leg.start, leg.last, leg.inherits = clock, line, True
        return leg

    def bound(self, leg: Leg, number: int, line: Line) -> Leg:
        data = line["data"]
        if line["event"] == "checkpoint_loaded":
            if not leg.trained:  # or it loaded weights alone, and left the clock as it was
                leg.restored_from = data.get("path")
        elif line["event"] == "algorithm_init":
            # What came before it, such as making environments, is this run's if nothing trained.
            if leg.initialised or leg.trained or leg.ending is not None:
                leg = self.begin(number, line)
            leg.initialised, leg.config = True, data.get("config")
            leg.name, leg.began = line["run"], line["time"]
        elif leg.ending is None:
            leg.ending, leg.last = data, line
        return leg

    def collect(self, leg: Leg, number: int, line: Line) -> None:
        event, step, data = line["event"], line["step"], line["data"]
        is_training = line["source"] == "train"
        if event == "episode_end":
            if (value := episode_return(line)) is None:
                return
            if is_training:
                leg.returns.extend((number, step, value))
            else:
                leg.other_returns[line["source"]].extend((number, step, value))
                self._played = [self._played[0] + value, self._played[1] + 1]
        elif event == "train_result":
            if is_training and line["runner"] is None:
                self._result(leg, number, line)
        elif event == "checkpoint_saved":
            leg.checkpoints.extend((number, *_reading(line)))
            leg.checkpoint_paths.append(str(data.get("path") or ""))
        elif event == "handler_failed":
            error = flat_field(line, "error")
            key = str(data.get("handler")), str(error.get("type"))
            if key not in leg.failures:
                during = flat_field(line, "failed_event").get("event")
                leg.failures[key] = Failure(str(error.get("message")), str(during))
            leg.failures[key].steps.append(step)
        else:
            self._phase(leg, number, line)

    def _result(self, leg: Leg, number: int, line: Line) -> None:
        leg.iterations.extend((number, line["step"], line["iteration"]))
        # A checkpoint is saved while its result is being handled, so its line comes first.
        saved = leg.checkpoints
        if saved and (saved[-3], saved[-2], saved[-1]) == _reading(line):
            saved[-4] = number
        if self._results:
            for key, value in flat_field(line, "result").items():
                if type(value) in (int, float, bool):
                    leg.results[key].extend((number, line["step"], line["iteration"], value))

    def _phase(self, leg: Leg, number: int, line: Line) -> None:
        event = line["event"]
        span = self._spans.see(line)
        if span and leg.ending is None and (line["source"] == "train" or span[0] == "evaluating"):
            leg.spans[span[0]].extend(span[1:])
        if event in ("evaluate_start", "evaluate_offline_start"):
            self._played = [0.0, 0]
        elif event in ("evaluate_end", "evaluate_offline_end"):
            (total, count), self._played = self._played, [0.0, 0]
            metrics = flat_field(line, "evaluation_metrics")
            stated = [metrics[key] for key in _MEAN_KEYS if type(metrics.get(key)) in (int, float)]
            mean = stated[0] if stated else total / count if count else math.nan
            leg.evaluations.extend((number, line["step"], mean))


_MEAN_KEYS = [f"{part}episode_return_mean" for part in ("", "evaluation/", "env_runners/")]
