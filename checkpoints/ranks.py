"""Bringing to rank 0 what the other ranks have that differs from its own."""

from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128

from rlbus.checkpoints.format import SLOTS, Manifest, object_file, rank_file
from rlbus.events import Ranks
from rlbus.utils.archive import Packed


class _Digests(NamedTuple):
    text: bytes
    text_without_devices: bytes
    members: dict[str, bytes]

    def has_values_of(self, other: "_Digests") -> bool:
        return self[1:] == other[1:]


def add_other_ranks(ranks: Ranks, rank: int, manifest: Manifest, parts: dict[str, Packed]) -> None:
    """Complete rank 0's manifest and parts. Every rank calls this with its own."""
    mine = {file: _digests(part) for file, part in parts.items() if file != SLOTS}
    first = ranks.gather(mine, "a checkpoint")[0]
    differing = {}
    for file, digests in mine.items():
        if digests != first.get(file):
            known = first[file].members if file in first else {}
            members = parts[file].members.items()
            own = {key: one for key, one in members if digests.members[key] != known.get(key)}
            differing[rank_file(rank, file)] = parts[file]._replace(members=own)

    def is_own(file: str) -> bool:
        return file in mine and not (file in first and mine[file].has_values_of(first[file]))

    objects = {name: is_own(object_file(name)) for name in manifest["objects"]}
    share = differing, objects, manifest["broken"]
    for files, objects, broken in ranks.gather(share, "a checkpoint", everywhere=False)[1:]:
        parts.update(files)
        manifest["other_ranks"].append(objects)
        manifest["broken"] = manifest["broken"] or broken


def _digests(part: Packed) -> _Digests:
    text = part.text
    for device in part.devices:
        text = text.replace(f'"{device}"]'.encode(), b"]")
    members = {key: _digest_of_array(array) for key, array in part.members.items()}
    return _Digests(xxh3_128(part.text).digest(), xxh3_128(text).digest(), members)


def _digest_of_array(array: Any) -> bytes:
    digest = xxh3_128(f"{array.dtype} {array.shape}".encode())
    digest.update(array.ravel().view(np.uint8))
    return digest.digest()
