"""Words and numbers as text that is safe in a terminal."""

import difflib
from collections.abc import Iterable


def nearest(name: str, known: Iterable[str], likeness: float = 0) -> str | None:
    """Return the known name that a misspelt one most resembles, if any is so much like it."""
    return next(iter(difflib.get_close_matches(name, list(known), 1, likeness)), None)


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
