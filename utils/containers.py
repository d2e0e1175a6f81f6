"""Helpers for lists, nested dicts and classes."""

import copy
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any


def force_list(elements: Any = None, to_tuple: bool = False) -> Any:
    """Copy a plain list, tuple, set or deque; wrap anything else. `None` gives an empty list.

    With `to_tuple`, the result is a tuple.

    >>> force_list((1, 2)), force_list("ab"), force_list(None)
    ([1, 2], ['ab'], [])
    """
    is_plain = type(elements) in (list, tuple, set, deque)
    items = elements if is_plain else [] if elements is None else [elements]
    return tuple(items) if to_tuple else list(items)


def force_tuple(elements: Any = None, to_tuple: bool = True) -> Any:
    """As `force_list`, giving a tuple."""
    return force_list(elements, to_tuple)


def add_mixins(base: type, mixins: Sequence[type] | None, reversed: bool = False) -> type:
    """Return a subclass that looks in `[A, B]` in the order A, B, base; reversed, base, B, A."""
    if not mixins:
        return base
    bases = (*mixins, base)
    return type(base.__name__, bases[::-1] if reversed else bases, {"__module__": base.__module__})


def deep_update(
    original: dict[Any, Any],
    new_dict: Mapping[Any, Any],
    new_keys_allowed: bool = False,
    allow_new_subkey_list: Collection[Any] | None = None,
    override_all_if_type_changes: Collection[Any] | None = None,
    override_all_key_list: Collection[Any] | None = None,
) -> dict[Any, Any]:
    """Merge `new_dict` into `original` in place, descending where both hold a dict.

    An unknown key raises `KeyError`, with nothing changed, unless `new_keys_allowed`. The three
    lists name: top-level keys under which new keys are allowed; top-level keys that are replaced
    whole when their `"type"` changes; keys at any depth that are always replaced whole.
    """
    changes: list[tuple[dict[Any, Any], Any, Any]] = []

    def plan(into: dict[Any, Any], new: Mapping[Any, Any], is_open: bool, at: str) -> None:
        for key, value in new.items():
            if key not in into and not is_open:
                raise KeyError(f"unknown key {at}[{key!r}]; the known ones are {list(into)}")
            old = into.get(key)
            if (
                not (isinstance(old, dict) and isinstance(value, dict))
                or key in (override_all_key_list or ())
                or (not at and key in (override_all_if_type_changes or ()) and _retyped(old, value))
            ):
                changes.append((into, key, value))
            else:
                opens = not at and key in (allow_new_subkey_list or ())
                plan(old, value, is_open or opens, f"{at}[{key!r}]")

    plan(original, new_dict, new_keys_allowed, "")
    for into, key, value in changes:
        into[key] = value
    return original


def _retyped(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    return "type" in old and "type" in new and bool(old["type"] != new["type"])


def merge_dicts(d1: dict[Any, Any], d2: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return a deep copy of `d1`, updated from `d2`. The values of `d2` are shared, not copied.

    >>> merge_dicts({"a": {"x": 1}}, {"a": {"y": 2}})
    {'a': {'x': 1, 'y': 2}}
    """
    return deep_update(copy.deepcopy(d1), d2, new_keys_allowed=True)
