"""Cutting what is too large in its middle, since the question is first and the answer last."""

import itertools
from typing import Any

import orjson

from rlbus.utils.trees import is_container, leaves, map_leaves

_SHORTEST = 64  # characters; a role or a tool's name stays whole


def size_of(value: Any) -> int:
    return len(orjson.dumps(value))


def cut_text(text: str, length: int) -> str:
    """
    >>> cut_text("question" + 100 * "." + "answer", 12)
    'questi[… 102 characters cut …]answer'
    """
    half = length // 2
    cut = f"{text[:half]}[… {len(text) - 2 * half:,} characters cut …]{text[-half:]}"
    return cut if len(cut) < len(text) else text


def cut_value(value: Any, size: int) -> Any:
    """Return plain data in about so many bytes, with its shape if cutting its texts is enough."""
    if size_of(value) <= size:
        return value
    long = sum(isinstance(one, str) and len(one) > _SHORTEST for one in leaves(value, is_container))
    length = long and size // long
    while (length := length * 3 // 4) > _SHORTEST:
        if size_of(cut := _with_texts_cut(value, length)) <= size:
            return cut
        length //= 2
    return cut_text(orjson.dumps(value).decode(), size // 5)  # a character takes up to four bytes


def cut_messages(messages: list[Any], size: int) -> list[Any]:
    """Return the list itself if it fits. Otherwise, its two ends with a note between them."""
    if size_of(messages) <= size:
        return messages
    # Each of the longest gets a quarter, so that no one message can push all the others out.
    kept = [cut_value(one, size // min(len(messages) + 1, 4)) for one in messages]
    sizes = [size_of(one) + 1 for one in kept]
    if sum(sizes) <= size:
        return kept
    head, tail = (
        sum(total <= size // 2 - _SHORTEST for total in itertools.accumulate(side))
        for side in (sizes, reversed(sizes))
    )
    note = {"role": "cut", "content": f"[… {len(kept) - head - tail:,} messages cut …]"}
    return [*kept[:head], note, *kept[len(kept) - tail :]]


def _with_texts_cut(value: Any, length: int) -> Any:
    return map_leaves(
        lambda leaf: cut_text(leaf, length) if isinstance(leaf, str) else leaf,
        value,
        branch=is_container,
    )
