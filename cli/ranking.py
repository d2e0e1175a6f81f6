"""A comparison in words: the same labels, table and verdict in every format and in the report."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rlbus.cli.labels import config_labels, run_labels, shortened
from rlbus.cli.text import NAMELESS
from rlbus.traces.analysis.comparisons import Comparison, Group, Task, repeated_seeds
from rlbus.traces.analysis.configurations import differing_keys
from rlbus.traces.analysis.inference import CONFIDENCE
from rlbus.traces.analysis.scores import Member
from rlbus.traces.analysis.summary import RECENT
from rlbus.utils.text import number

_INTERVAL = f"{CONFIDENCE:.0%} interval"
_CHANCE = 1 - CONFIDENCE
_NONE = "-"
_EPISODE_SCORES = {
    "final": f"its mean return over the last {RECENT} episodes",
    "best": f"its best mean return over {RECENT} episodes in a row",
    "mean": "the mean return of all its episodes",
}
_RESULT_SCORES = {"final": "the last value", "best": "the best value", "mean": "the mean"}


class Ranking:
    """`labels` names the groups, and `run_labels` their members."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.groups = comparison, comparison.groups
        self.has_tasks = len(comparison.tasks) > 1
        figures = ["Mean", _INTERVAL, "IQM"]
        if self.has_tasks:
            figures = ["IQM", _INTERVAL, "Mean", "P(best wins)"]
        self.columns = ("Configuration", "Runs", *figures, "p", "")
        self.labels, self._unshown = config_labels([group.config for group in self.groups])
        if len(self.groups) == 1:
            names = {member.run.name or NAMELESS for member in self.groups[0].members}
            self.labels = [shortened(names.pop(), 56) if len(names) == 1 else "all runs"]
        self._label = dict(zip(self.groups, self.labels, strict=True))
        self.run_labels: dict[Member, str] = {}
        for group in self.groups:
            self.run_labels |= self._run_labels(group)
        self._counted = [member for member in self.run_labels if not member.left_out]

    def bar(self, group: Group) -> tuple[float | None, float | None, float | None]:
        """Return the figure that a group is ranked by, between the ends of its interval."""
        if self.has_tasks:
            return group.iqm_low, group.iqm, group.iqm_high
        return group.low, group.mean, group.high

    def cells(self, group: Group) -> list[str]:
        """Return the texts of a group's row, after its label."""
        count, total = len(group.scores), len(group.members)
        low, centre, high = self.bar(group)
        others = [_text(group.iqm)]
        if self.has_tasks:
            others = [_text(group.mean), _text(group.p_better, ".2f")]
        return [
            f"{count}" if count == total else f"{count} of {total}",
            _text(centre),
            _span(low, high),
            *others,
            _text(group.p_adjusted, ".2g"),
            self._standing(group),
        ]

    def table(self) -> list[list[str]]:
        return [[*self.columns], *([self._label[g], *self.cells(g)] for g in self.groups)]

    def task_table(self) -> list[list[str]]:
        """Return the raw scores, with a row for each task and a column for each group."""
        if not self.has_tasks:
            return []
        rows = [["Task", self.comparison.unit.capitalize(), *self.labels]]
        for task in self.comparison.tasks:
            cells = (_task_cell(group, task) for group in self.groups)
            rows.append([task.name, _text(task.step), *cells])
        return rows

    def verdict(self) -> str:
        best, *others = [group for group in self.groups if group.scores] or self.groups[:1]
        label, centre = self.labels[0], self.bar(best)[1]
        if centre is None and best.tasks:
            return (
                "No task has a score for every configuration, so there is nothing to rank. "
                "If settings were tuned for each task, name the keys that matter with --by."
            )
        if centre is None:
            has_none = all(member.left_out == "no episodes" for member in self.run_labels)
            hint = " Name a result to score them by with --metric." * has_none
            return f"No run has a score that counts, so there is nothing to rank.{hint}"
        figure = "normalised IQM" if self.has_tasks else "mean"
        if not others:
            runs = f"over {len(best.scores)} runs" if len(best.scores) > 1 else "in one run"
            verb = f"has a {figure} of" if self.has_tasks else "scores"
            return f"{label} {verb} {number(centre)} {runs}."
        end = "highest" if self.comparison.scoring.mode == "max" else "lowest"
        lead = f"{label} has the {end} {figure}"
        if centre == self.bar(others[0])[1]:
            lead = f"{label} and {self.labels[1]} tie for the best {figure}"
        if steadier := [self._label[g] for g in others if best.breaks_more_than(g)]:
            return (
                f"{lead}, but {best.broken} of its {len(best.members)} runs diverged or failed, "
                f"so it has no sure lead over {_listed(steadier, '; ')}."
            )
        if unsure := [self._label[g] for g in others if self._standing(g) != "worse"]:
            return f"{lead}, but the difference from {_listed(unsure, '; ')} could be chance."
        over = self.labels[1] if len(others) == 1 else "each of the others"
        return f"{lead}, and its lead over {over} is unlikely to be chance."

    def notes(self) -> Iterator[str]:
        """Yield what the table means, and then each warning."""
        yield self.score_note()
        yield self.figures_note()
        if self.comparison.ignored:
            yield self.ignored_note()
        if self._unshown:
            yield f"The configurations also differ in {_listed(self._unshown, most=8)}."
        yield from self.warnings()

    def score_note(self) -> str:
        """Say what a score is, and at which step it was taken."""
        score, unit = self.comparison.scoring.score, self.comparison.unit
        metrics = dict.fromkeys(member.metric for member in self._counted or self.run_labels)
        what = ", or else ".join(
            _EPISODE_SCORES[score] if key is None else f"{_RESULT_SCORES[score]} of {key}"
            for key in sorted(metrics, key=lambda key: key or "")
        )
        if not (steps := sorted({member.step for member in self._counted})):
            return f"A run's score is {what}."
        when = f"{unit} {steps[0]:,}"
        if len(steps) > 1:
            whose = "its own end" if self.comparison.scoring.at == "end" else f"its task's {unit}"
            when = f"{whose} ({unit}s {steps[0]:,} to {steps[-1]:,})"
        why = "" if unit == "step" else ", since not every run counted its steps"
        return f"A run's score is {what}, {'at' if score == 'final' else 'up to'} {when}{why}."

    def ignored_note(self) -> str:
        return f"Ignored in grouping the runs: {_listed(self.comparison.ignored, most=12)}."

    def figures_note(self) -> str:
        rows = sum(bool(group.scores) for group in self.groups)
        text = "IQM is the interquartile mean"
        if self.has_tasks:
            given = self.comparison.scoring.normalize is not None
            bounds = "given low and high" if given else "lowest and highest score"
            text = f"Each task's {bounds} count as 0 and 1, and tasks weigh the same. {text}"
            text += ", with a stratified bootstrap interval"
        if rows > 1:
            text += f"; p is Welch's test{' of the means' * self.has_tasks} against the best"
        return text + (f", adjusted for {rows} rows." if rows > 2 else ".")

    def gaps(self) -> Iterator[str]:
        """Yield which runs and tasks the figures do not cover."""
        members = list(self.run_labels)
        if reasons := Counter(member.left_out for member in members if member.left_out):
            counts = _listed([f"{count} {reason}" for reason, count in reasons.items()], most=8)
            yield f"Left out of the figures: {reasons.total()} of {len(members)} runs ({counts})."
        apart = [task.name for task in self.comparison.tasks if not task.shared]
        if self.has_tasks and apart:
            names = _listed(apart, most=20)
            yield f"Not in the aggregate, since some configuration has no score there: {names}."

    def warnings(self) -> Iterator[str]:
        """Yield whatever a reader of the bare figures would miss."""
        yield from self.gaps()
        if self.comparison.scoring.normalize is not None and not self.has_tasks:
            yield "The runs have one task, so nothing is normalised. --task names the task's key."
        yield from self._step_warnings()
        for group in self.groups:
            if repeats := repeated_seeds(group, self.comparison.ignored):
                yield (
                    f"{self._label[group]} has {len(repeats[0])} runs with one seed, so it is less "
                    "certain than it looks."
                )
        if changed := sum(bool(member.summary["config_changes"]) for member in self._counted):
            yield f"{changed} run(s) changed config at a resume, and count under their last config."
        varied = differing_keys([group.config for group in self.groups])
        if len(self.run_labels) == len(self.groups) > 2 and len(varied) > 1:
            yield (
                f"No two runs share a config: they differ in {', '.join(varied[:8])}. "
                "Name the keys that matter with --by."
            )

    def left_out(self) -> Iterator[str]:
        """Yield a line for each run that is in no figure."""
        for member, label in self.run_labels.items():
            if member.left_out:
                summary, score = member.summary, member.score
                reason = f": {summary['reason']}" if summary["reason"] else ""
                so_far = "" if score is None else f", scoring {number(score)}"
                at = "; it ended at" if self.comparison.unit in member.left_out else " at"
                yield (
                    f"{label} ({member.run.trace}): {member.left_out}"
                    f"{at} step {summary['steps']:,}{so_far}{reason}"
                )

    def _step_warnings(self) -> Iterator[str]:
        unit = self.comparison.unit
        cut = [m for m in self.run_labels if m.step < m.end * (1 if m.left_out else 0.9)]
        if cut and self.comparison.scoring.at is None:
            long = max(cut, key=lambda member: member.end - member.step)
            short = next(m for m in self.run_labels if (m.task, m.end) == (long.task, long.step))
            yield (
                f"{self.run_labels[short]} ended at {unit} {short.end:,}, and others went on to "
                f"{long.end:,}. --at STEP scores later, without the runs that ended sooner."
            )
        for task in self.comparison.tasks:
            ages = [m.age / (m.step or 1) for m in self._counted if m.task == task.name]
            if ages and max(ages) - min(ages) > 0.2:
                yield (
                    f"Some runs{f' of {task.name}' if task.name else ''} have no value in the last "
                    f"{max(ages):.0%} of the scored {unit}s, and count with an earlier one."
                )

    def _run_labels(self, group: Group) -> dict[Member, str]:
        labels = dict.fromkeys(group.members, "")
        for task in {member.task for member in group.members}:
            members = [member for member in group.members if member.task == task]
            for member, own in zip(members, run_labels([m.run for m in members]), strict=True):
                labels[member] = ", ".join(filter(None, (self._label[group], task, own)))
        return labels

    def _standing(self, group: Group) -> str:
        best = self.groups[0]
        if not group.scores:
            return "no shared task" if group.tasks else "no score"
        if group is best:
            if any(best.breaks_more_than(other) for other in self.groups if other.scores):
                return f"{best.broken} diverged or failed"
            return "best" if len(self.groups) > 1 else ""
        if best.breaks_more_than(group):
            return "fails less"
        if group.p_adjusted is not None:
            return "worse" if group.p_adjusted < _CHANCE else "could be chance"
        return "too few runs" if None in (group.low, best.low) else "no spread to test"


def _text(value: float | None, spec: str | None = None) -> str:
    if value is None:
        return _NONE
    return number(value) if spec is None else format(value, spec)


def _span(low: float | None, high: float | None) -> str:
    return _NONE if low is None or high is None else f"{number(low)} to {number(high)}"


def _task_cell(group: Group, task: Task) -> str:
    if (score := group.tasks.get(task.name)) is None:
        return _NONE
    return number(score.mean) + (
        "" if score.high is None else f" ± {number(score.high - score.mean)}"
    )


def _listed(texts: Sequence[str], between: str = ", ", most: int = 3) -> str:
    """
    >>> _listed("abcde")
    'a, b, c and 2 more'
    """
    return between.join(texts[:most]) + (f" and {len(texts) - most} more" * (len(texts) > most))
