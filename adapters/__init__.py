"""One module per outside system. Import the one that you need."""

from rlbus.utils import moved  # noqa: F401  (keeps the released module paths importable)
