"""Reading one row out of the forms in which environments give a batch of infos."""

from typing import Any

from rlbus.utils import arrays


class SingleInfo(dict[Any, Any]):
    """The info of a single environment, whose arrays have no row axis."""

    __slots__ = ()


def info_row(info: Any, row: int, rows: int) -> dict[Any, Any]:
    """Return one row's info as a plain dict."""
    if info is None:
        return {}
    if isinstance(info, SingleInfo):
        return dict(info)
    if not isinstance(info, dict):
        return dict(info[row])
    # Under same-step autoreset, an ending row's top-level entries belong to the next episode.
    if "_final_info" in info and _is_set(info["_final_info"], row):
        info = info["final_info"]
    found = {}
    for key, value in info.items():
        if key == "final_obs" or (isinstance(key, str) and key[:1] == "_" and key[1:] in info):
            continue
        mask = info.get(f"_{key}")
        if mask is not None and not _is_set(mask, row):
            continue
        if isinstance(value, dict):
            found[key] = info_row(value, row, rows)
        elif has_rows(value, rows):
            found[key] = arrays.take(value, row)
        else:
            found[key] = value
    return found


def take_info(info: Any, picked: Any, rows: int) -> Any:
    """Return the info of some rows, in the form that it came in."""
    if info is None or isinstance(info, SingleInfo):
        return info
    if not isinstance(info, dict):
        return [info[row] for row in picked]
    taken = dict(info)
    for key, value in info.items():
        if isinstance(value, dict):
            taken[key] = take_info(value, picked, rows)
        elif has_rows(value, rows):
            taken[key] = arrays.take(value, picked)
    return taken


def has_rows(value: Any, rows: int) -> bool:
    return arrays.is_array(value) and value.shape[:1] == (rows,)


def _is_set(mask: Any, row: int) -> bool:
    return bool(arrays.to_host(mask)[row])
