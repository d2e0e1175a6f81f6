"""The episodes that ended on one step, in lines of bounded size that lose nothing."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from rlbus import kernels
from rlbus.events import EpisodesEnded
from rlbus.traces.format.encoding import encode_whole

PIECE = "custom_piece"
"""The `event` of the lines that hold, in turn, the JSON of one episode that is too long."""

_ROOM = 40_000  # the bytes of a line that are left beside the longest header
_PIECE_LENGTH = _ROOM // 4  # a character takes up to four bytes

Fields = dict[str, Any]


def split(batch: EpisodesEnded, names: Iterable[str]) -> Iterator[Fields]:
    """Yield the fields that each line has beside its stamp, with these columns and the custom."""
    size, columns = len(batch.slots), {name: getattr(batch, name) for name in names}
    ranges = [(0, size)] if size else []
    while ranges:
        start, stop = ranges.pop()
        data, custom = columns, batch.custom
        if stop - start < size:
            data, custom = _rows(data, start, stop), _rows(custom, start, stop)
        data = data | ties(batch, stop == size)
        fields = _encoded(data, custom)
        length = sum(map(len, fields.values()))
        if length <= _ROOM:
            yield _fragments(fields)
        elif stop - start > 1:
            rows = max((stop - start) // (length // _ROOM + 1), 1)
            ranges += reversed([(at, min(at + rows, stop)) for at in range(start, stop, rows)])
        else:
            whole = orjson.dumps(_fragments(fields)).decode()
            starts = range(0, len(whole), _PIECE_LENGTH)
            for at in starts:
                text = orjson.dumps({"text": whole[at : at + _PIECE_LENGTH]})
                yield {"event": PIECE, "data": orjson.Fragment(text)}
            yield _fragments(_encoded(data, {})) | {"pieces": len(starts)}


def ties(batch: EpisodesEnded, is_last: bool) -> Fields:
    """Return what tells a reader which lines are of one step."""
    fields: Fields = {} if is_last else {"more": True}
    return fields if batch.tick is None else fields | {"tick": batch.tick}


def _rows(columns: Fields, start: int, stop: int) -> Fields:
    return {name: column[start:stop] for name, column in columns.items()}


def _encoded(data: Fields, custom: Fields) -> dict[str, bytes]:
    with suppress(orjson.JSONEncodeError):  # text, gaps or strides
        raw = orjson.dumps(data | {"custom": custom}, option=orjson.OPT_SERIALIZE_NUMPY)
        if all(kernels.in_range(column[None]) for column in (data["returns"], *custom.values())):
            return {"data": raw}  # no NaN has become null
    return encode_whole(_columns(data) | {"custom": _columns(custom)})


def _columns(fields: Fields) -> Fields:
    return {
        key: _column(one) if isinstance(one, np.ndarray) else one for key, one in fields.items()
    }


def _fragments(fields: dict[str, bytes]) -> Fields:
    return {name: orjson.Fragment(value) for name, value in fields.items()}


def _column(values: Any) -> Any:
    kind = values.dtype.kind
    if np.ma.isMaskedArray(values) or kind == "O" or not np.isfinite(values).all():
        return values.tolist()  # for the encoder to note each NaN's place
    values = np.ascontiguousarray(values)
    return orjson.Fragment(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY))
