"""Reading a column out of the forms in which environments give a batch of infos."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlbus.events.types.infos import SingleInfo, has_rows
from rlbus.utils import arrays
from rlbus.utils.checks import as_figure
from rlbus.utils.types import Array, Flags


class InfoColumn(NamedTuple):
    """One value a row, in its own library, and the rows that have one, or `None` for all."""

    values: Array
    given: Flags | None


def info_columns(
    info: Any, keys: Iterable[str] | None, rows: int, *, strict: bool = True
) -> dict[str, InfoColumn]:
    """Return the columns at these keys, or at all. `"a"` also finds `"a/b"`, as `info["a"]["b"]`.

    With `strict`, what is not one number or text a row raises, and otherwise it is left out.
    """
    if info is None:
        return {}
    if type(keys) is tuple and _are_plain(info, keys, rows):
        return {key: InfoColumn(info[key], None) for key in keys}
    reader = _ColumnReader(rows, strict)
    if isinstance(info, SingleInfo) or not isinstance(info, dict):
        return reader.by_row([info] if isinstance(info, SingleInfo) else info, keys)
    columns = reader.by_column(info, keys)
    if "_final_info" in info:  # an ending row's top-level entries belong to the next episode
        ends = np.asarray(arrays.to_host(info["_final_info"]), bool)
        final = info_columns(info["final_info"], keys, rows, strict=strict)
        for name in columns | final:
            columns[name] = _joined(final.get(name), columns.get(name), ends)
    return columns


def _are_plain(info: Any, keys: Iterable[str], rows: int) -> bool:
    """Tell whether each key holds a NumPy number for every row, as in most batched simulators."""
    if type(info) is not dict or "_final_info" in info:
        return False
    for key in keys:
        value: Any = info.get(key)
        is_column = type(value) is np.ndarray and value.shape == (rows,)
        if not is_column or value.dtype.kind not in "biuf" or f"_{key}" in info:
            return False
    return True


def _joined(final: InfoColumn | None, others: InfoColumn | None, ends: Flags) -> InfoColumn:
    given, values = np.zeros(len(ends), bool), []
    for column, rows in ((final, ends), (others, ~ends)):
        if column is not None:
            given |= rows if column.given is None else rows & column.given
            values.append(column.values)
    return InfoColumn(np.where(ends, *arrays.to_host_together(values[0], values[-1])), given)


class _ColumnReader:
    def __init__(self, rows: int, strict: bool) -> None:
        self._rows, self._strict = rows, strict

    def by_column(
        self, info: Mapping[Any, Any], keys: Iterable[str] | None
    ) -> dict[str, InfoColumn]:
        columns = {}
        for name, value, masks in _entries(info, keys):
            if type(value) is np.ndarray and value.dtype.kind in "OU":
                value = value.tolist()
            if has_rows(value, self._rows) and value.shape[1:] in ((), (1,)):
                found = {name: InfoColumn(value if value.ndim == 1 else value[:, 0], None)}
            elif isinstance(value, list) and len(value) == self._rows:
                found = self.by_row([{name: one} for one in value], None)
            else:
                self._refuse(name, value)
                continue
            for key, (values, given) in found.items():
                for mask in masks:
                    mask = np.asarray(arrays.to_host(mask), bool)
                    given = mask if given is None else given & mask
                columns[key] = InfoColumn(values, given)
        return columns

    def by_row(self, infos: Iterable[Any], keys: Iterable[str] | None) -> dict[str, InfoColumn]:
        found: dict[str, list[Any]] = {}
        for row, info in enumerate(infos):
            for name, value, _ in _entries(info or {}, keys):
                plain = value if value is None or isinstance(value, str) else as_figure(value)
                if plain is not None:
                    if name not in found:
                        found[name] = [None] * self._rows
                    found[name][row] = plain
                elif value is not None:
                    self._refuse(name, value)
        columns = {}
        for name, values in found.items():
            dtype = object if any(isinstance(value, str) for value in values) else float
            given = np.array([value is not None for value in values])
            columns[name] = InfoColumn(np.array(values, dtype), given)
        return columns

    def _refuse(self, name: str, value: Any) -> None:
        if self._strict:
            if arrays.is_array(value):
                found = f"shape {tuple(value.shape)}"
            elif type(value) is int and as_figure(value) is None:
                found = f"an integer of {value.bit_length():,} bits, which no float holds"
            else:
                found = f"{value!r:.80}"
            raise ValueError(
                f"info[{name!r}] must be one number or text for each of {self._rows} slot(s), "
                f"found {found}"
            )


def _entries(
    info: Mapping[Any, Any],
    keys: Iterable[str] | None,
    prefix: str = "",
    masks: tuple[Any, ...] = (),
) -> list[tuple[str, Any, tuple[Any, ...]]]:
    """Return the name, the value and gymnasium's masks of each leaf that the keys lead to."""
    found = []
    for key in _unmasked(info) if keys is None else keys:
        head, rest = (key, None) if key in info else _split(info, key)
        if head is None:
            continue
        value, mask = info[head], info.get(f"_{head}")
        within = masks if mask is None else (*masks, mask)
        if isinstance(value, Mapping):
            found += _entries(value, rest, f"{prefix}{head}/", within)
        elif rest is None:
            found.append((f"{prefix}{head}", value, within))
    return found


def _unmasked(info: Mapping[Any, Any]) -> list[Any]:
    return [
        key for key in info if not (isinstance(key, str) and key[:1] == "_" and key[1:] in info)
    ]


def _split(info: Mapping[Any, Any], key: str) -> tuple[str | None, tuple[str] | None]:
    """Part `"a/b/c"` after the start that `info` has: a key may have a slash of its own."""
    for place in (place for place, char in enumerate(key) if char == "/"):
        if key[:place] in info:
            return key[:place], (key[place + 1 :],)
    return None, None
