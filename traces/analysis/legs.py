"""One pass over a trace, which splits it into legs and collects their figures.

A leg is a stretch in which the clock only goes forward. The next begins with a new writer, a new
run or a restored checkpoint.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from attrs import Factory, define

from rlbus.traces.analysis.figures import Spans, episode_return, flat_field
from rlbus.traces.analysis.troubles import Troubles
from rlbus.traces.format.encoding import decoded_data
from rlbus.traces.format.reading import Line, Place, Reader

Reading = tuple[int, int, int]
"""The clock's steps, episodes and iterations."""

Wanted = bool | Collection[str]
"""Which numbers of the results to keep: all, none, or those under these keys."""


def _table() -> "array[float]":
    """Rows of numbers, end to end: a million episodes as objects would take 200 MB."""
    return array("d")


@define(eq=False)
class Leg:
    """Each table's rows begin with the number of the line and the clock's steps.

    The episodes that ended together on one step all have the number of the first one's line.
    """

    first_line: Place
    start: Reading
    began: float
    name: str | None
    last: Line
    """The last line that counts towards its clock and duration."""
    inherits: bool = False
    """Whether its clock came from a checkpoint or another writer, not from this bus's last run."""
    continues: bool = False
    """Whether it began by a restore in the middle of the leg before."""
    id: str | None = None
    """The run's identity, which an old trace lacks."""
    resumed: str | None = None
    """What the run was restored from: a `"checkpoint"` that carried its id, or a bare `"clock"`."""
    initialised: bool = False
    config: Any = None
    launch: dict[str, Any] | None = None
    """The command, the commit and the rest of its provenance."""
    transcripts: list[tuple[str, str | None]] = Factory(list)
    """The files that hold its rollouts, each with the run's id there."""
    restored_from: Any = None
    ending: dict[str, Any] | None = None
    last_line: Place = 0
    kept_until: float = math.inf
    """The last line of its work that no resume undid."""
    returns: "array[float]" = Factory(_table)  # ..., return
    iterations: "array[float]" = Factory(_table)  # ..., iteration
    evaluations: "array[float]" = Factory(_table)  # ..., mean return or NaN
    checkpoints: "array[float]" = Factory(_table)  # ..., episodes, iteration
    checkpoint_paths: list[str] = Factory(list)
    other_returns: "defaultdict[str, array[float]]" = Factory(lambda: defaultdict(_table))
    results: "defaultdict[str, array[float]]" = Factory(lambda: defaultdict(_table))
    result_keys: dict[str, bool] = Factory(dict)
    """Whether each key of its results was ever one number. Empty if no results were wanted."""
    spans: "defaultdict[str, array[float]]" = Factory(lambda: defaultdict(_table))  # start, end
    aborted: "array[float]" = Factory(_table)  # ..., count
    cuts: "array[float]" = Factory(_table)  # ..., count; a row for each reset that aborted some
    troubles: Troubles = Factory(Troubles)
    disorder: Place = 0
    """The first line that is out of order, if one is."""

    @property
    def end(self) -> Reading:
        return _reading(self.last)

    @property
    def duration(self) -> float:
        return max(float(self.last["time"]) - self.began, 0.0)

    @property
    def is_resume(self) -> bool:
        """Whether it takes up earlier work. An old trace shows that only by a clock past zero."""
        if self.id is not None and self.resumed != "clock":
            return self.inherits and self.resumed is not None
        return self.inherits and any(self.start)

    @property
    def status(self) -> str:
        return "unfinished" if self.ending is None else str(self.ending.get("status"))

    @property
    def reason(self) -> str | None:
        reason = (self.ending or {}).get("reason")
        return str(reason) if reason else None

    @property
    def stops(self) -> list[dict[str, Any]]:
        """Each request to stop that no restore undid, as `kind` and `reason`."""
        stops = (self.ending or {}).get("stops", ())
        return [{"kind": s["kind"], "reason": str(s["reason"])} for s in stops if not s["undone"]]

    @property
    def diverged(self) -> bool:
        """Whether it was told to stop for a NaN, whatever else stopped it."""
        return any(stop["kind"] == "nan" for stop in self.stops)

    def cut_short_by(self, kind: str) -> bool:
        """Tell whether a stop of this kind came first, and before its work was all done."""
        kinds = [stop["kind"] for stop in self.stops]
        return self.status == "stopped" and kinds[:1] == [kind] and "limit" not in kinds

    @property
    def finished(self) -> bool:
        """Whether it ended as the program meant it to."""
        return self.status in ("completed", "stopped") and not self.cut_short_by("signal")

    @property
    def trained(self) -> bool:
        return bool(self.returns or self.iterations) or self.end != self.start


def _reading(line: Line) -> Reading:
    return line["step"], line["episodes"], line["iteration"]


def read_legs(reader: Reader, *, results: Wanted = False) -> list[Leg]:
    """Read the whole trace."""
    scan = _Scan(results)
    leg = None
    seq = step = iteration = 0
    disorder: Place = 0
    for number, line in reader.lines():
        event = line["event"]
        if leg is None or ("format" in line and not _goes_on(leg, seq, line)):
            scan.identity = {}
            leg = scan.begin(number, line, inherits=True)
        else:
            if line["seq"] <= seq and "format" not in line and not disorder:
                disorder = leg.disorder = number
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
        if "run_id" in line:
            scan.identify(leg, line)
        if event in _COLLECTED:
            scan.collect(leg, number, line)
        if "non_finite" in line:
            leg.troubles.see_non_finite(number, line)
    if disorder:
        reader.warn(
            f"{reader.name}, line {disorder:.0f}: `seq` does not rise, so lines are repeated or "
            "two processes wrote at once, and the figures may be wrong"
        )
    if scan.cut_results:
        reader.warn(
            f"{reader.name}: {scan.cut_results:,} result(s) were too large for a line, and some of "
            "their values were cut when they were recorded"
        )
    return scan.legs


def _goes_on(leg: Leg, seq: int, line: Line) -> bool:
    """Tell whether a line that is marked as a writer's first comes from the same process."""
    if "excerpt" in line:
        return False
    if line["seq"] > seq:  # the write before it was interrupted
        return line.get("run_id") in (None, leg.id) and (not leg.ending or line["seq"] <= seq + 2)
    # Another `Trace` on the same bus.
    is_same = "resumed" not in line and line.get("run_id", "") == leg.id
    return is_same and _reading(line) >= leg.end


_BOUNDS = frozenset({"algorithm_init", "algorithm_end", "checkpoint_loaded"})
_COLLECTED = Spans.EVENTS | {
    *("episode_end", "episodes_ended", "episode_aborted"),
    *("train_result", "checkpoint_saved", "handler_failed", "algorithm_end"),
    *("launched", "stalled", "transcripts_opened"),
}


class _Scan:
    def __init__(self, results: Wanted) -> None:
        self.legs: list[Leg] = []
        self.identity: dict[str, Any] = {}
        self.cut_results = 0
        self._results = results
        self._together: tuple[Place, Any, float] = (0, None, 0)  # first line, step, latest slot
        self._tick = None  # which the batches of several runners share, if they are of one step
        self._aborted_game = None
        self._spans = Spans()
        self._played = [0.0, 0]  # the sum and count of the returns of the evaluation under way

    def begin(self, number: Place, line: Line, **known: Any) -> Leg:
        known |= self.identity
        leg = Leg(number, _reading(line), line["time"], line["run"], line, **known)
        self.legs.append(leg)
        self._spans = Spans()
        return leg

    def identify(self, leg: Leg, line: Line) -> None:
        self.identity = {"id": line["run_id"], "resumed": line.get("resumed")}
        if leg.ending is None or leg.id is None:
            leg.id, leg.resumed = self.identity.values()

    def restore(self, leg: Leg, number: Place, line: Line, clock: Reading) -> Leg:
        if leg.ending is not None:
            leg = self.begin(number, line)
        elif leg.trained:
            if clock == leg.end:
                return leg
            before, leg = leg, self.begin(number, line, continues=True, initialised=leg.initialised)
            leg.began = before.last["time"]
        leg.start, leg.last, leg.inherits = clock, line, True
        return leg

    def bound(self, leg: Leg, number: Place, line: Line) -> Leg:
        data = line["data"]
        if line["event"] == "checkpoint_loaded":
            if not leg.trained:  # or it loaded weights alone, and left the clock as it was
                leg.restored_from = data.get("path")
        elif line["event"] == "algorithm_init":
            # What came before it, such as making environments, is this run's if nothing trained.
            if leg.initialised or leg.trained or leg.ending is not None:
                leg = self.begin(number, line)
            leg.initialised, leg.config = True, decoded_data(line).get("config")
            leg.name, leg.began = line["run"], line["time"]
        elif leg.ending is None:
            leg.ending, leg.last = data, line
        return leg

    def collect(self, leg: Leg, number: Place, line: Line) -> None:
        event, data = line["event"], line["data"]
        if event == "episode_end":
            if (value := episode_return(line)) is not None:
                self._ended(leg, number, line, [value], [data.get("env_index")])
        elif event == "episodes_ended":
            self._ended(leg, number, line, decoded_data(line)["returns"], data["slots"])
        elif event == "episode_aborted":
            if line["source"] == "train" and not data.get("closing"):
                self._aborted(leg, number, line)
        elif event == "train_result":
            if line["source"] == "train" and line["runner"] is None:
                self._result(leg, number, line)
        elif event == "checkpoint_saved":
            leg.checkpoints.extend((number, *_reading(line)))
            leg.checkpoint_paths.append(str(data.get("path") or ""))
        elif event == "launched":
            leg.launch = data
        elif event == "transcripts_opened":
            leg.transcripts.append((str(data.get("path")), self.identity.get("id")))
        elif event == "stalled":
            leg.troubles.see_stall(line)
        elif event == "handler_failed":
            leg.troubles.see_failure(number, line)
        elif event == "algorithm_end":
            if data.get("status") == "failed":
                leg.troubles.see_crash(number, line)
            if data is leg.ending and leg.diverged:
                leg.troubles.see_nan_stop(leg.iterations[-6] if len(leg.iterations) > 3 else 0)
        else:
            self._phase(leg, number, line)

    def _ended(
        self, leg: Leg, number: Place, line: Line, returns: list[float], slots: list[Any]
    ) -> None:
        step = line["step"]
        if line["source"] == "train":
            table = leg.returns
            # One step's episodes come in the order of their slots.
            began, when, slot = self._together
            tick, before = line["data"].get("tick"), self._tick
            self._tick = tick
            follows = when == step and type(slots[0]) is int and slots[0] > slot
            if table and tick == before and (follows or tick is not None):
                number = began
            last = slots[-1] if type(slots[-1]) is int else math.inf
            self._together = number, step, -1 if "more" in line["data"] else last
        else:
            table = leg.other_returns[line["source"]]
            self._played = [self._played[0] + sum(returns), self._played[1] + len(returns)]
        for value in returns:
            table.extend((number, step, value))

    def _aborted(self, leg: Leg, number: Place, line: Line) -> None:
        row = number, line["step"], self._count_aborted(line)
        leg.aborted.extend(row)
        if not row[2] or line["data"].get("reason"):  # a failure is no sign of a long episode
            return
        cuts = leg.cuts
        if cuts and cuts[-2] == line["step"] and not (leg.returns and leg.returns[-3] > cuts[-3]):
            cuts[-1] += row[2]
        else:
            cuts.extend(row)

    def _count_aborted(self, line: Line) -> int:
        """A game counts once, and an episode that took no step only if it failed."""
        episode, reason = line["data"].get("episode"), line["data"].get("reason")
        if not isinstance(episode, dict) or not (episode.get("length") or reason):
            return 0
        before, self._aborted_game = self._aborted_game, episode.get("env_episode_id")
        return int(before is None or before != self._aborted_game)

    def _result(self, leg: Leg, number: Place, line: Line) -> None:
        leg.iterations.extend((number, line["step"], line["iteration"]))
        # In an old trace, a checkpoint's line comes before that of the result which it holds.
        saved = leg.checkpoints
        if saved and (saved[-3], saved[-2], saved[-1]) == _reading(line):
            saved[-4] = number
        if self._results:
            self.cut_results += "cut" in line
            for key, value in flat_field(line, "result").items():
                is_number = type(value) in (int, float, bool)
                leg.result_keys[key] = is_number or leg.result_keys.get(key, False)
                if is_number and (self._results is True or key in self._results):
                    leg.results[key].extend((number, line["step"], line["iteration"], value))

    def _phase(self, leg: Leg, number: Place, line: Line) -> None:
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
