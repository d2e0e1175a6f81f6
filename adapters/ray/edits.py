"""Sending what changed in an episode's `custom_data`, so that both ends can write to it."""

import pickle
from collections.abc import Iterable
from typing import Any, Literal

from rlbus.adapters.ray.messages import pack, unpack

Edit = tuple[Literal["set", "extend", "dict", "delete"], tuple[Any, ...], bytes]

_LONG = 64  # from this length on, a list's earlier items are not pickled again at every step
_PLAIN = (bool, int, float, str, type(None))


def edits_since(
    sent: dict[Any, Any], data: dict[Any, Any], *, thorough: bool, path: tuple[Any, ...] = ()
) -> list[Edit]:
    """Return the edits that bring the other end up to date, and note them in `sent`.

    `sent` holds a value as its pickle, a dict as a dict of such, and a long list as its items.
    A change made inside one of those items is found only when `thorough` is set.
    """
    edits: list[Edit] = [("delete", (*path, key), b"") for key in sent.keys() - data.keys()]
    for _, gone, _ in edits:
        del sent[gone[-1]]
    for key, value in data.items():
        place, before = (*path, key), sent.get(key)
        if type(value) is dict and len(path) < 8:  # the limit stops at a dict that holds itself
            if type(before) is not dict:
                before = sent[key] = {}
                edits.append(("dict", place, b""))
            edits += edits_since(before, value, thorough=thorough, path=place)
        elif type(value) is list and len(value) >= _LONG and not thorough:
            added = _appended(before, value)
            if added is None:
                sent[key] = list(value)
                edits.append(("set", place, _pickled(value, place)))
            elif added:
                edits.append(("extend", place, _pickled(added, place)))
        elif (now := _pickled(value, place)) != before:
            sent[key] = now
            edits.append(("set", place, now))
    return edits


def apply_edits(data: dict[Any, Any], edits: Iterable[Edit]) -> None:
    for kind, place, packed in edits:
        *parents, key = place
        target = data
        for parent in parents:
            target = target.setdefault(parent, {})
        if kind == "delete":
            target.pop(key, None)
        elif kind == "extend":
            target.setdefault(key, []).extend(unpack(packed, _name(place)))
        elif kind == "set":
            target[key] = unpack(packed, _name(place))
        elif type(target.get(key)) is not dict:  # a dict that both ends made is shared
            target[key] = {}


def _appended(before: Any, now: list[Any]) -> list[Any] | None:
    """Extend `before` to `now` and return the new items, or `None` if the old ones differ."""
    if type(before) is not list:
        return None
    added = now[len(before) :]
    before += added
    try:
        return added if before == now else None  # identical items are passed over, uncompared
    except Exception:  # an array was replaced, and arrays do not compare to one truth value
        return None


def _pickled(value: Any, place: tuple[Any, ...]) -> bytes:
    return pickle.dumps(value) if type(value) in _PLAIN else pack(value, _name(place))


def _name(place: tuple[Any, ...]) -> str:
    return "custom_data" + "".join(f"[{key!r}]" for key in place)
