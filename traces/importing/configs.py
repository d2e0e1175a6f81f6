"""An imported run's config: from the files beside its logs, and from its folder's name."""

import json
import re
from pathlib import Path
from typing import Any

from rlbus.traces.analysis.configurations import seeds_of
from rlbus.traces.format.reading import TraceError
from rlbus.traces.importing.logs import setting
from rlbus.traces.importing.sheets import read_text
from rlbus.utils.extras import needs_extra

# RLlib, RL Baselines3 Zoo and Isaac Lab write these.
_FILES = ("params.json", "args.yml", "config.yml", "params/agent.yaml")
_FIELD = re.compile(r"\{([^{}]*)\}")


def config_in(folder: Path) -> dict[str, Any]:
    paths = [folder / name for name in _FILES]
    if len(below := [*folder.glob("*/args.yml")]) == 1:  # the Zoo's folder for the environment
        paths += below[0], below[0].with_name("config.yml")
    config: dict[str, Any] = {}
    for path in filter(Path.is_file, paths):
        found = _json(path) if path.suffix == ".json" else _yaml(path)
        if not isinstance(found, dict | None):
            raise TraceError(f"{path} does not hold names and values")
        config |= found or {}
    return config


def config_by_pattern(pattern: str, paths: list[Path]) -> dict[str, Any]:
    """Match the end of the first path that fits.

    >>> config_by_pattern("{algo}_{task}_{seed}_{}", [Path("logs/ppo_Lunar_Lander_3_a_1")])
    {'algo': 'ppo', 'task': 'Lunar_Lander', 'seed': 3}
    """
    texts, keys = _FIELD.split(pattern)[::2], _FIELD.findall(pattern)
    seeds = seeds_of(dict.fromkeys(keys))
    fields = [r"(\d+)" if key in seeds else r"([^/]+?)" for key in keys]
    expression = "".join(re.escape(t) + f for t, f in zip(texts, [*fields, ""], strict=True))
    names = ["/".join(path.parts[-1 - pattern.count("/") :]) for path in paths]
    for name in names:
        if match := re.fullmatch(expression, name):
            return {key: setting(v) for key, v in zip(keys, match.groups(), strict=True) if key}
    tried = " or ".join(map(repr, names))
    raise TraceError(f"the pattern {pattern!r} does not match {tried}; {{}} stands for any part")


def _json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise TraceError(f"{path} is not JSON: {error}") from None


def _yaml(path: Path) -> Any:
    """Read what stands under a tag such as `!!python/object` as the plain data that it is."""
    with needs_extra("import"):
        import yaml  # type: ignore[import-untyped]

    def untagged(loader: Any, tag: str, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return loader.construct_mapping(node, deep=True)
        if isinstance(node, yaml.ScalarNode):
            return node.value or tag.rpartition(":")[2]
        items = loader.construct_sequence(node, deep=True)
        return dict(*items) if tag.endswith("collections.OrderedDict") else items

    loader: Any = type("Untagged", (yaml.SafeLoader,), {})
    loader.add_multi_constructor("", untagged)
    text = read_text(path)
    try:
        return yaml.load(text, loader)
    except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        raise TraceError(f"cannot read {path}: {' '.join(str(error).split())}") from None
