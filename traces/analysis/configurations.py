"""Telling from their configs which task each run played, and which runs repeat one another."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from attrs import frozen

from rlbus.traces.analysis.runs import Run
from rlbus.traces.format.reading import TraceError
from rlbus.utils.text import nearest

NAME = "run"
"""The key under which a run's name is part of its configuration."""

TASK_KEYS = ("task", "env", "env_id", "env_name", "game")
NO_TASK = "(none)"

_SEED = re.compile(
    r"seeds|.*seed(_?(\d+|id|idx|index|no|num|number|value))?|random_?state|p?rng(_?key)?"
)
_PATH = r"[/\\]"
# A date, a hexadecimal id, or a counter at the end.
_SERIAL = re.compile(r"[\W_]*(\d{4}[\d_:T-]{4,}|(?<![^\W_])[\da-f]{5,}(?![^\W_])|\d+$)")

Config = dict[str, Any]


@frozen
class Design:
    """What an experiment varied. `tasks` and `configs` have an entry for each run."""

    tasks: list[str]
    configs: list[Config]
    ignored: list[str]


def design_of(runs: Sequence[Run], by: Sequence[str] = (), task: str | None = None) -> Design:
    """Split each run's config into its task, its configuration, and what is neither."""
    own = [run.config for run in runs]
    known = set(_keys(own))
    name = NAME if NAME not in known else f"{NAME}'"
    for key in (*by, *filter(None, [task])):
        require("config key", key, known | {name})
    configs = [{name: run.name, **config} for run, config in zip(runs, own, strict=True)]
    task_keys, tasks = _tasks(configs, task)
    ignored: list[str] = []
    if by:
        kept = [key for key in by if key not in task_keys]
        configs = [{key: one[key] for key in kept if key in one} for one in configs]
    else:
        configs, ignored = _settings(_without(configs, task_keys), tasks, name)
        if known and len({one.get(name) for one in configs}) == 1:
            configs = _without(configs, [name])
    return Design(tasks, configs, ignored)


def seeds_of(config: Config) -> Config:
    """
    >>> seeds_of({"SEED": 1, "env/rngSeed": 2, "seed_steps": 500, "num_seeds": 5, "use_seed": True})
    {'SEED': 1, 'env/rngSeed': 2}
    """
    return {
        key: value for key, value in config.items() if _is_seed(key) and not isinstance(value, bool)
    }


@functools.lru_cache(maxsize=4096)  # the runs of a sweep have the same keys
def _is_seed(key: str) -> bool:
    return any(map(_SEED.fullmatch, re.split(r"[/.]", key.lower().replace("-", "_"))))


def identity(value: Any) -> str:
    """Return a text that equal settings share: NaN equals NaN, 1 equals 1.0, and True neither.

    >>> identity({"a": 1.0, "b": [2]}) == identity({"b": [2.0], "a": 1})
    True
    """
    if isinstance(value, dict):
        return repr(sorted((key, identity(part)) for key, part in value.items()))
    if isinstance(value, list):
        return repr([identity(part) for part in value])
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def differing_keys(configs: Sequence[Config]) -> list[str]:
    return [key for key in _keys(configs) if len(set(_column(configs, key))) > 1]


def require(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        hint = f"the nearest is {nearest(name, known)!r}" if known else "they have none"
        raise TraceError(f"no run has the {kind} {name!r}; {hint}")


def _tasks(configs: list[Config], given: str | None) -> tuple[list[str], list[str]]:
    """Return the keys that name the task, and each run's task. Tools differ in the key they use."""
    found = [key for key in _keys(configs) if re.split(r"[/.]", key.lower())[-1] in TASK_KEYS]
    found = [given] if given else found
    varied = [key for key in found if len(set(_column(configs, key)) - {None}) > 1]
    used = [
        [k for k in varied if k in one] or [k for k in found if k in one][:1] for one in configs
    ]
    tasks = [
        "/".join(dict.fromkeys(str(config[key]) for key in keys))
        for config, keys in zip(configs, used, strict=True)
    ]
    if len(set(tasks) - {""}) < 2:
        return [], [""] * len(configs)
    return [*dict.fromkeys(key for keys in used for key in keys)], [t or NO_TASK for t in tasks]


def _settings(configs: list[Config], tasks: list[str], name: str) -> tuple[list[Config], list[str]]:
    """Return the configs without what is no setting, and those of its keys that vary."""
    seed_keys = seeds_of({key: value for config in configs for key, value in config.items()})
    seeds = [{k: one[k] for k in seed_keys if one.get(k) is not None} for one in configs]
    varied = differing_keys(configs)
    made: dict[str, list[str | None]] = {}
    for key in varied:
        stems = _stems(configs, key, seeds, tasks, is_name=key == name)
        if stems and key not in seed_keys:
            made[key] = stems
    settings = _without(configs, {*seed_keys, *made})
    for key, stems in sorted(made.items(), key=lambda pair: len(set(pair[1]))):
        is_path = any(re.search(_PATH, stem or "") for stem in stems)
        repeats = 1 < len(set(stems)) < len(stems)
        if key == name:
            is_setting = repeats or all(stem and stem.isalnum() for stem in stems)
        else:
            is_setting = repeats and not is_path and not _follows(stems, [*map(identity, settings)])
        # Runs with one seed are not seeds of one another, so what alone parts them is a setting.
        if is_setting or (any(seeds) and _mostly_repeat(zip(settings, seeds, tasks, strict=True))):
            for one, stem in zip(settings, stems, strict=True):
                one.update({} if stem is None else {key: stem})
    differing = differing_keys(settings)
    bound = [key for key in differing if key != name and _follows(_column(settings, key), tasks)]
    if len(bound) < len(differing):  # such as each task's own horizon
        settings = _without(settings, bound)
    kept = _keys(settings)
    return settings, [key for key in varied if key not in kept]


def _stems(
    configs: list[Config], key: str, seeds: list[Config], tasks: list[str], *, is_name: bool
) -> list[str | None] | None:
    """If a key's text was made for each run, return what the texts say besides which run it is."""
    places = [place for place, config in enumerate(configs) if key in config]
    stems = texts = [configs[place][key] for place in places]
    # A key that only a few runs have is a setting of theirs.
    if len(texts) < min(len(configs), 3) or not all(isinstance(text, str) for text in texts):
        return None
    uses = Counter(identity(seeds[place]) for place in places).values()
    is_seeded = len(uses) > 1
    if is_seeded:
        stems = _cut(stems, [str(next(iter(seeds[place].values()), "")) for place in places])
    stems = _cut(stems, [tasks[place] for place in places])
    # Texts such as "a2c" and "td3" may be settings with a run each. More runs make that unlikely.
    mark = rf"{_PATH}|\d" if len(texts) > (2 if is_seeded else 5) else rf"{_PATH}|(\d\D*){{4}}"
    is_grid = is_seeded and min(uses) > 1 and not is_name
    looks_made = is_grid or all(re.search(mark, stem) for stem in stems)
    is_unique = looks_made and len(set(stems)) == len(stems)
    if is_unique and is_name and is_seeded:
        stems = [_SERIAL.sub("", stem).strip("-_ ") for stem in stems]
    elif stems is texts and (is_name or not is_unique):
        return None
    by_place = dict(zip(places, stems, strict=True))
    return [by_place.get(place) for place in range(len(configs))]


def _cut(texts: list[str], words: list[str]) -> list[str]:
    """Take its word out of each text, if all of them hold theirs.

    >>> _cut(["ppo-lr0.1-seed1", "2_dqn"], ["1", "2"]), _cut(["td3", "a2c"], ["3", "2"])
    (['ppo-lr0.1', 'dqn'], ['td3', 'a2c'])
    """
    stems = []
    for text, word in zip(texts, words, strict=True):
        start = r"(?:^|[\W_]+)(?<!\d\.)(?<!\de-)(?:(?:seed|run|s)[-_= ]?)?0*"
        found = list(re.finditer(rf"{start}{re.escape(word)}(?![^\W_]|\.\d)", text, re.I))
        if not word or not found:
            return texts
        match = max(reversed(found), key=lambda match: "seed" in match[0].lower())
        stems.append((text[: match.start()] + text[match.end() :]).strip("-_ "))
    return stems


def _mostly_repeat(entries: Iterable[tuple[Any, ...]]) -> bool:
    counts = Counter(identity(list(entry)) for entry in entries).values()
    return 2 * sum(count for count in counts if count > 1) > sum(counts)


def _follows(values: list[str | None], others: list[str]) -> bool:
    """Tell whether runs that agree in `others` always agree in `values`."""
    return len(set(zip(values, others, strict=True))) == len(set(others))


def _keys(configs: Sequence[Config]) -> dict[str, None]:
    return dict.fromkeys(key for config in configs for key in config)


def _column(configs: Sequence[Config], key: str) -> list[str | None]:
    return [identity(config[key]) if key in config else None for config in configs]


def _without(configs: list[Config], keys: Collection[str]) -> list[Config]:
    return [{key: value for key, value in one.items() if key not in keys} for one in configs]
