"""A comparison in words: the same labels, table and verdict in the terminal and the report."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rlbus.cli.text import NAMELESS, setting_text
from rlbus.traces.analysis.comparisons import (
    CONFIDENCE,
    NAME,
    Group,
    Member,
    identity,
    is_seed,
    repeated_seeds,
)
from rlbus.traces.analysis.summary import RECENT
from rlbus.utils.text import number

COLUMNS = ("Configuration", "Runs", "Mean", f"{CONFIDENCE:.0%} interval", "IQM", "p", "")

_CHANCE = 1 - CONFIDENCE
_LONG = 32  # characters; longer names lose what they all share
_NONE = "-"


class Ranking:
    """`labels` names the groups, and `run_labels` their members."""

    def __init__(self, groups: list[Group], metric: str | None, mode: str) -> None:
        self.groups, self._metric, self._mode = groups, metric, mode
        self._varied = differing_keys([group.config for group in groups])
        self.labels = _settings_labels([group.config for group in groups])
        if len(groups) == 1:
            names = dict.fromkeys(member.run.name or NAMELESS for member in groups[0].members)
            self.labels = [next(iter(names)) if len(names) == 1 else "all runs"]
        self.run_labels: dict[Member, str] = {}
        for group, label in zip(groups, self.labels, strict=True):
            for member, own in zip(group.members, _own_labels(group.members), strict=True):
                self.run_labels[member] = f"{label}, {own}" if own else label

    def cells(self, group: Group) -> list[str]:
        """Return the texts of a group's row, after its label."""
        count, total = len(group.scores), len(group.members)
        low, high, p = group.low, group.high, group.p_value
        return [
            f"{count}" if count == total else f"{count} of {total}",
            _NONE if group.mean is None else number(group.mean),
            _NONE if low is None or high is None else f"{number(low)} to {number(high)}",
            _NONE if group.iqm is None else number(group.iqm),
            _NONE if p is None else f"{p:.2g}",
            self._standing(group),
        ]

    def verdict(self) -> str:
        best, *others = scored = [group for group in self.groups if group.scores] or self.groups[:1]
        if best.mean is None:
            return "No run has a score that counts, so there is nothing to rank."
        label = self.labels[0]
        if not others:
            runs = f"over {len(best.scores)} runs" if best.low is not None else "in one run"
            return f"{label} scores {number(best.mean)} {runs}."
        lead = f"{label} has the {'highest' if self._mode == 'max' else 'lowest'} mean"
        if best.mean == others[0].mean:
            lead = f"{label} and {self.labels[1]} tie for the best mean"
        labels = dict(zip(scored, self.labels, strict=False))
        unsure = [labels[g] for g in others if g.p_value is None or g.p_value >= _CHANCE]
        if not unsure:
            over = labels[others[0]] if len(others) == 1 else "each of the others"
            return f"{lead}, and its lead over {over} is unlikely to be chance."
        rest = f" and {len(unsure) - 3} more" if len(unsure) > 3 else ""
        return f"{lead}, but the difference from {'; '.join(unsure[:3])}{rest} could be chance."

    def notes(self) -> Iterator[str]:
        """Yield what the table means, and then each warning."""
        score = f"its mean return over the last {RECENT} episodes"
        if self._metric is not None:
            score = f"the last value of {self._metric}"
        test = "; p is Welch's test against the best" if len(self.groups) > 1 else ""
        yield f"A run's score is {score}. IQM is the interquartile mean{test}."
        yield from self.warnings()

    def warnings(self) -> Iterator[str]:
        """Yield whatever a reader of the bare figures would miss."""
        members = [member for group in self.groups for member in group.members]
        if left_out := [member for member in members if member.left_out]:
            reasons = Counter(member.left_out for member in left_out)
            counts = ", ".join(f"{count} {reason}" for reason, count in reasons.items())
            yield f"Left out of the figures: {len(left_out)} of {len(members)} runs ({counts})."
        for group, label in zip(self.groups, self.labels, strict=True):
            if repeats := repeated_seeds(group):
                yield (
                    f"{label} has {len(repeats[0])} runs with one seed, so it is less certain than "
                    f"it looks. If they are different experiments, try --by {NAME}."
                )
        if changed := sum(bool(m.summary["config_changes"]) for m in members if not m.left_out):
            yield f"{changed} run(s) changed config at a resume, and count under their last config."
        if len(members) == len(self.groups) > 2 and len(self._varied) > 1:
            yield (
                f"No two runs share a config: they differ in {', '.join(self._varied[:8])}. "
                "Name the keys that matter with --by."
            )

    def _standing(self, group: Group) -> str:
        best = self.groups[0]
        if not group.scores:
            return "no score"
        if group is best:
            return "best" if len(self.groups) > 1 else ""
        if group.p_value is not None:
            return "worse" if group.p_value < _CHANCE else "could be chance"
        return "too few runs" if None in (group.low, best.low) else "no spread to test"


def differing_keys(configs: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [
        key
        for key in keys
        if len({identity(config[key]) if key in config else None for config in configs}) > 1
    ]


def distinctive(texts: Sequence[str], longest: int = _LONG) -> list[str]:
    """Cut the words that all texts begin and end with, if any text is long.

    >>> distinctive(["runs/ppo-small/trace.jsonl", "runs/ppo-large/trace.jsonl"], 10)
    ['small', 'large']
    """
    if len(set(texts)) < 2 or max(map(len, texts)) <= longest:
        return list(texts)
    # A number such as 0.001 or 3e-4 is one word, or a label would show a part of it.
    words = [re.findall(r"(?:\d[\d.]*e-)?(?:[^\W_]|(?<=\d)\.(?=\d))+|.", t, re.S) for t in texts]
    spare = min(map(len, words)) - 1
    head = min(len(os.path.commonprefix(words)), spare)  # noqa: RUF071
    tail = min(len(os.path.commonprefix([one[::-1] for one in words])), spare - head)  # noqa: RUF071
    if head > 0 and words[0][head - 1] == "-" and any(one[head][0].isdigit() for one in words):
        head -= 1  # it may be a minus sign
    return ["".join(one[max(head, 0) : len(one) - max(tail, 0)]) for one in words]


def _settings_labels(configs: Sequence[dict[str, Any]]) -> list[str]:
    """Name each config by the settings in which they differ."""
    parts: list[list[str]] = [[] for _ in configs]
    for key in differing_keys(configs):
        texts = distinctive([setting_text(config.get(key)) for config in configs])
        for part, config, text in zip(parts, configs, texts, strict=True):
            if key not in config:
                continue
            if key == NAME:
                part.append(NAMELESS if config[key] is None else text)
            else:
                part.append(f"{key}={text}")
    return [", ".join(part) or "the rest" for part in parts]


def _own_labels(members: list[Member]) -> list[str]:
    """Tell one group's runs apart: by seed, or else by name, file or place in the file."""
    runs = [member.run for member in members]
    if len(runs) == 1:
        return [""]
    files = distinctive([run.trace for run in runs], 0)
    choices = (
        _settings_labels([{k: v for k, v in run.config.items() if is_seed(k)} for run in runs]),
        distinctive([run.name or "" for run in runs]),
        files,
    )
    unique = (labels for labels in choices if len(set(labels)) == len(runs))
    return next(unique, [f"{file} #{run.index}" for file, run in zip(files, runs, strict=True)])
