"""Short names for configurations and for their runs."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rlbus.cli.text import NAMELESS, setting_text
from rlbus.traces.analysis.configurations import NAME, differing_keys, identity, seeds_of
from rlbus.traces.analysis.runs import Run

_LONG_TEXT, _LONG_LABEL = 24, 48  # characters


def config_labels(configs: Sequence[dict[str, Any]]) -> tuple[list[str], list[str]]:
    """Name each config by the settings in which they differ, and list those that did not fit."""
    keys = sorted(differing_keys(configs), key=lambda key: key != NAME)
    ends = Counter(key.rpartition("/")[2] for key in keys)
    parts = {key: _parts(configs, key, ends) for key in keys}
    shown = keys
    if keys and max(map(len, _joined(parts, keys))) > _LONG_LABEL:
        shown = _enough(configs, keys)
        while len(shown) > 1 and max(map(len, _joined(parts, shown))) > _LONG_LABEL:
            shown.pop()
    labels = _joined(parts, shown) if keys else [""] * len(configs)
    return _numbered([label or "the rest" for label in labels]), [k for k in keys if k not in shown]


def run_labels(runs: Sequence[Run]) -> list[str]:
    """Tell runs of one configuration and task apart: by seed, name, file or place in the file."""
    if len(runs) == 1:
        return [""]
    seeds = [seeds_of(run.config) for run in runs]
    if len(set(map(identity, seeds))) == len(runs):
        return config_labels(seeds)[0]
    files = distinctive([run.trace for run in runs], 0)
    choices = (distinctive([run.name or "" for run in runs]), files)
    unique = (labels for labels in choices if len(set(labels)) == len(runs))
    return next(unique, [f"{file} #{run.index}" for file, run in zip(files, runs, strict=True)])


def shortened(text: str, longest: int = _LONG_TEXT) -> str:
    """
    >>> shortened("abcdefghij", 7)
    'abc…hij'
    """
    half = (longest - 1) // 2
    return text if len(text) <= longest else f"{text[: longest - 1 - half]}…{text[-half:]}"


def distinctive(texts: Sequence[str], longest: int = _LONG_TEXT) -> list[str]:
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


def _parts(configs: Sequence[dict[str, Any]], key: str, ends: Counter[str]) -> list[str]:
    """Return each config's `key=value`, which is empty where it lacks the key."""
    values = {identity(config[key]): config[key] for config in configs if key in config}
    if key == NAME:
        values = {same: NAMELESS if value is None else value for same, value in values.items()}
    texts = [setting_text(value) for value in values.values()]
    rounded = [
        f"{value:.4g}" if isinstance(value, float) and len(text) > 10 else text
        for value, text in zip(values.values(), texts, strict=True)
    ]
    texts = distinctive(rounded if len(set(rounded)) == len(set(texts)) else texts)
    end = key.rpartition("/")[2]
    name = shortened(end if len(key) > _LONG_TEXT and ends[end] == 1 else key)
    parts = {
        same: shortened(text) if key == NAME else f"{name}={shortened(text)}"
        for same, text in zip(values, texts, strict=True)
    }
    return [parts[identity(config[key])] if key in config else "" for config in configs]


def _joined(parts: dict[str, list[str]], keys: list[str]) -> list[str]:
    return [", ".join(filter(None, row)) for row in zip(*map(parts.__getitem__, keys), strict=True)]


def _enough(configs: Sequence[dict[str, Any]], keys: list[str]) -> list[str]:
    """Return the keys that each tell more configs apart than those before them do."""
    needed: list[str] = []
    count = 1
    for key in keys:
        tried = [*needed, key]
        now = len({identity({k: one[k] for k in tried if k in one}) for one in configs})
        if now > count:
            needed, count = tried, now
    return needed


def _numbered(labels: list[str]) -> list[str]:
    counts, seen = Counter(labels), Counter[str]()
    numbered = []
    for label in labels:
        seen[label] += 1
        numbered.append(label if counts[label] == 1 else f"{label} #{seen[label]}")
    return numbered
