"""Words and numbers as text that is safe in a terminal."""

import difflib
import re
from collections.abc import Iterable


def as_utf8(text: str) -> str:
    """Spell out lone surrogates, which UTF-8 cannot hold."""
    return str.encode(text, errors="backslashreplace").decode()


def nearest(name: str, known: Iterable[str], likeness: float = 0) -> str | None:
    """Return the known name that a misspelt one most resembles, if any is so much like it."""
    return next(iter(difflib.get_close_matches(name, list(known), 1, likeness)), None)


def misspelt(name: str, known: Iterable[str]) -> bool:
    """Tell whether a name is surely a slip for a known one, and not a relative such as `val_loss`.

    >>> misspelt("los", ["loss"]), misspelt("eval/return", ["return", "train/return"])
    (True, False)
    """
    head, _, tail = name.rpartition("/")
    siblings = (one.rpartition("/")[2] for one in known if one.rpartition("/")[0] == head)
    return any(_is_slip(tail, one) for one in siblings)


def _is_slip(name: str, known: str) -> bool:
    """Relatives differ in a number, as `top1` and `top5` do, or in their first word."""
    if name.endswith(known) or re.findall(r"\d+", name) != re.findall(r"\d+", known):
        return False
    first, known_first = name.partition("_")[0], known.partition("_")[0]
    return bool(nearest(name, [known], 0.83) and nearest(first, [known_first], 0.83))


def printable(text: str) -> str:
    r"""Spell out the characters that a terminal would obey or hide.

    >>> print(printable("a\x1b[2Jb"))
    a\x1b[2Jb
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def number(value: float) -> str:
    """Round to four digits, but never within the whole part.

    >>> number(0.123456), number(123456.7), number(500.0)
    ('0.1235', '123,457', '500')
    """
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e15 else f"{value:.4g}"
