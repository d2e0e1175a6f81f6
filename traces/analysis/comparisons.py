"""Runs grouped by configuration, and how surely one group beats another."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from attrs import Factory, define, frozen

from rlbus.traces.analysis import inference
from rlbus.traces.analysis.configurations import design_of, identity, seeds_of
from rlbus.traces.analysis.runs import Rows, Run
from rlbus.traces.analysis.scores import Member, Scoring, counted, scored
from rlbus.traces.format.reading import TraceError
from rlbus.utils.text import nearest


@frozen
class Task:
    """A task, whose name is empty if it is the only one. `low` and `high` normalise to 0 and 1."""

    name: str
    step: int | None
    """Where its runs were scored, if that is one step."""
    low: float
    high: float
    shared: bool
    """Whether every group that has a score has one in this task, so that the figures cover it."""

    def normalised(self, scores: Rows | float) -> Any:
        # Where all runs tie, any constant would do.
        return (scores - self.low) / (self.high - self.low or 1)


@frozen
class TaskScore:
    """A group's raw scores in one task."""

    n: int
    mean: float
    low: float | None
    high: float | None
    step: int | None


@define(eq=False)
class Group:
    """The runs of one configuration. A figure that too few runs leave unknown is `None`."""

    config: dict[str, Any]
    members: list[Member]
    tasks: dict[str, TaskScore] = Factory(dict)
    strata: list[list[float]] = Factory(list)
    """The scores behind the figures, for each shared task. With several, they are normalised."""
    step: int | None = None
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    iqm: float | None = None
    iqm_low: float | None = None
    iqm_high: float | None = None
    p_value: float | None = None
    p_adjusted: float | None = None
    p_better: float | None = None

    @property
    def scores(self) -> list[float]:
        return [score for task in self.strata for score in task]

    @property
    def broken(self) -> int:
        return sum(member.broke for member in self.members)

    def breaks_more_than(self, other: "Group") -> bool:
        return self.broken * len(other.members) > other.broken * len(self.members)


@frozen
class Comparison:
    """The groups come best first. `unit` is what their steps count."""

    scoring: Scoring
    groups: list[Group]
    tasks: list[Task]
    ignored: list[str]
    unit: str


def compare(runs: Sequence[Run], scoring: Scoring) -> Comparison:
    """Group, score and rank runs that were read with the results `scoring.keys`."""
    design = design_of(runs, scoring.by, scoring.task)
    members, unit = scored(runs, design.tasks, scoring)
    found: dict[str, Group] = {}
    for config, member in zip(design.configs, members, strict=True):
        found.setdefault(identity(config), Group(config, [])).members.append(member)
    groups = list(found.values())
    for group in groups:
        group.tasks = {name: _task_score(own) for name, own in counted(group.members).items()}
    ranked = [group for group in groups if group.tasks]
    by_task = counted(members)
    tasks = [
        _task(name, by_task.get(name, []), ranked, scoring) for name in sorted(set(design.tasks))
    ]
    if any(task.shared for task in tasks):
        for group in ranked:
            _add_figures(group, tasks)
        _rank(ranked, scoring.mode, is_by_iqm=len(tasks) > 1)
    groups = ranked + [group for group in groups if not group.tasks]
    return Comparison(scoring, groups, tasks, design.ignored, unit)


def repeated_seeds(group: Group, ignored: Sequence[str]) -> list[list[Member]]:
    """Return each set of scored runs with one task and one seed: they are not independent."""
    alike = defaultdict(list)
    for member in group.members:
        seeds = seeds_of(config := member.run.config)
        if not member.left_out and any(seed is not None for seed in seeds.values()):
            kept = {key: value for key, value in config.items() if key not in ignored}
            alike[member.task, identity(kept | seeds)].append(member)
    return [members for members in alike.values() if len(members) > 1]


def _scores(members: list[Member]) -> list[float]:
    return [member.score for member in members if member.score is not None]


def _step(members: Iterable[Member]) -> int | None:
    steps = {member.step for member in members}
    return steps.pop() if len(steps) == 1 else None


def _task_score(members: list[Member]) -> TaskScore:
    scores = [_scores(members)]
    low, high = inference.mean_interval(scores) or (None, None)
    return TaskScore(len(members), inference.mean(scores), low, high, _step(members))


def _task(name: str, members: list[Member], ranked: list[Group], scoring: Scoring) -> Task:
    shared = bool(members) and all(name in group.tasks for group in ranked)
    scores = _scores(members)
    low, high = min(scores, default=math.nan), max(scores, default=math.nan)
    if name and shared and (table := scoring.normalize) is not None:
        if name not in table:
            raise TraceError(
                f"the table of --normalize has no row for the task {name!r}; "
                f"the nearest is {nearest(name, table)!r}"
            )
        low, high = table[name]
    return Task(name, _step(members), low, high, shared)


def _add_figures(group: Group, tasks: list[Task]) -> None:
    own, shared = counted(group.members), [task for task in tasks if task.shared]
    group.step = _step(member for task in shared for member in own[task.name])
    if len(tasks) == 1:
        group.strata = [_scores(own[""])]
    else:
        group.strata = [[*map(task.normalised, _scores(own[task.name]))] for task in shared]
        group.iqm_low, group.iqm_high = inference.iqm_interval(group.strata) or (None, None)
    group.mean, group.iqm = inference.mean(group.strata), inference.iqm(group.strata)
    group.low, group.high = inference.mean_interval(group.strata) or (None, None)


def _rank(groups: list[Group], mode: str, *, is_by_iqm: bool) -> None:
    """Sort groups that have their figures, and test each against the first."""
    sign = 1 if mode == "max" else -1

    def merit(group: Group) -> tuple[float, float]:
        assert group.iqm is not None and group.mean is not None
        return sign * group.iqm * is_by_iqm, sign * group.mean

    groups.sort(key=merit, reverse=True)
    best = groups[0]
    for group in groups[1:]:
        group.p_better = 0.5 + sign * (inference.chance_higher(best.strata, group.strata) - 0.5)
        # The survivors of a setting that breaks are no fair sample of it.
        if not best.breaks_more_than(group):
            group.p_value = inference.welch(best.strata, group.strata)
        if group.p_value is not None:
            leads = merit(best)[1] > merit(group)[1]  # the best IQM may have the worse mean
            group.p_adjusted = inference.adjusted(group.p_value, len(groups)) if leads else 1.0
