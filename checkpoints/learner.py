"""What a checkpoint holds that is on no bus: objects, generators and the user's own files."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlbus.checkpoints.format import (
    USER,
    CheckpointError,
    Contents,
    Manifest,
    objects_of,
    read_weights,
    weights_of,
)
from rlbus.checkpoints.generators import Generators
from rlbus.checkpoints.holders import is_sharded, label_of, present_state, refuse_unstorable
from rlbus.checkpoints.loading import Load, all_or_none, is_sure_to_load
from rlbus.events import Bus, Stateful, hooks_of
from rlbus.events.bus.protocols import has_state
from rlbus.utils import arrays
from rlbus.utils.checks import check_flag, check_function, check_instance
from rlbus.utils.trees import is_container, leaves, leaves_with_paths

FolderFunction = Callable[[Path], object]


class Learner:
    """The parts of a run that only the user can name. Its arguments are those of `Checkpoint`."""

    def __init__(
        self,
        objects: Mapping[str, Stateful] | None,
        random_state: bool,
        save: FolderFunction | None,
        load: FolderFunction | None,
        allow_nonfinite: Collection[str],
    ) -> None:
        if objects is not None and not isinstance(objects, Mapping):
            raise TypeError(f"objects must be a dict such as {{'model': model}}: {objects!r:.80}")
        self.objects: dict[str, Any] = dict(objects or {})
        for name, one in self.objects.items():
            check_instance("the name of an object", name, str)
            if not has_state(one) or not callable(getattr(one, "load_state_dict", None)):
                raise TypeError(
                    f"objects[{name!r}] needs state_dict and load_state_dict, which a "
                    f"{type(one).__name__} lacks; write it in save, and read it in load"
                )
        self._unwatched = set(allow_nonfinite)
        if unknown := sorted(self._unwatched - self.objects.keys()):
            raise ValueError(f"allow_nonfinite names {unknown}, and objects has {[*self.objects]}")
        self.random_state = check_flag("random_state", random_state)
        self.save = None if save is None else check_function("save", save)
        self.load = None if load is None else check_function("load", load)
        self._usual: dict[Any, set[str]] = {}  # by leaf, what it may hold that is not finite
        self._added: set[str] = set()  # the labels of the models that were given to `bus.add`

    def meet(self, handler: Any) -> None:
        """Watch an added object that only holds state, as a model does, for tensors turning NaN."""
        if has_state(handler) and not hooks_of(handler) and not _has_nan(present_state(handler)):
            self._added.add(label_of(handler))

    def check(self) -> None:
        """Raise `CheckpointError` now for a state that could not be written later."""
        for name, state in self._present().items():
            refuse_unstorable(state, f"objects[{name!r}]")

    def only_loads(self, manifest: Manifest) -> bool:
        """Tell whether this loads a checkpoint's files and can write none, as a player does."""
        can_write = self.save is not None or bool(self.objects)
        return self.load is not None and not can_write and USER in weights_of(manifest)

    def take_as_healthy(self) -> None:
        """Note which values are not finite now, as a mask's are, so that they break nothing."""
        for place, _, found in self._survey(self._present()):
            self._usual.setdefault(place, set()).update(found)

    def capture(self, contents: Contents, bus: Bus) -> None:
        """Add the objects and generators, and mark the manifest if an object has turned bad."""
        for name, one in self.objects.items():
            if not is_sharded(one) or (bus.ranks is None and one.world_size > 1):
                contents.objects[name] = one.state_dict()  # with no Distributed, the user gathers
                continue
            is_of_all = bus.ranks is None or bus.ranks.size == one.world_size
            for rank in [0] if is_of_all else range(one.world_size):
                one.consolidate_state_dict(rank)
                if rank == one.rank:
                    contents.objects[name] = one.state_dict()
        contents.generators = Generators().state_dict() if self.random_state else None
        contents.manifest["objects"] = list(self.objects)
        added = (f"{one} has nan" for one in self._added if _has_nan(contents.handlers.get(one)))
        turned = self._turned(contents.objects) or min(added, default=None)
        contents.manifest["broken"] = contents.manifest["broken"] or turned
        contents.manifest["masks"] = {place: kinds for place, kinds in self._usual.items() if kinds}

    def apply(
        self, path: Path, contents: Contents, load: Load, optional: Collection[str], is_last: bool
    ) -> None:
        """Load the objects and generators, and call the user's `load`, which cannot be undone.

        `is_last` says that no other load follows, which might fail.
        """
        saved = contents.manifest["objects"]
        absent = [one for one in self.objects if one not in (*contents.objects, *optional)]
        if absent and (saved or USER not in weights_of(contents.manifest) or self.load is None):
            remedy = f"give restore or rlbus.run optional={absent}"
            advice = f"it has {saved}. To start them afresh, {remedy}"
            if not saved:
                advice = "it was written without objects=, so also give load=... to read its files"
            raise CheckpointError(f"it has no state for the objects {absent}; {advice}")
        if self.random_state and contents.generators is not None:
            load(Generators(), contents.generators)
        # A copy for undoing takes as long as all the rest, so the last modules that fit have none.
        names = [name for name in self.objects if name in contents.objects]
        unsure = [n for n in names if not is_sure_to_load(self.objects[n], contents.objects[n])]
        sure = names[names.index(unsure[-1]) + 1 :] if unsure else names
        for name in names:
            is_sure = name in sure and is_last and self.load is None
            load(self.objects[name], contents.objects[name], f"objects[{name!r}]", is_sure)
        if self.load is not None:
            self.load(path / USER)
        if self.random_state and contents.generators is not None:  # those may have drawn
            Generators().load_state_dict(contents.generators)
        for place, kinds in contents.manifest["masks"].items():
            self._usual.setdefault(place, set()).update(kinds)

    def restore_alone(self, path: Path, optional: Collection[str]) -> None:
        """Load the objects and call the user's `load`, with no bus."""
        contents = read_weights(path, self.objects)
        with all_or_none(path) as load:
            self.apply(path, contents, load, optional, is_last=True)

    def unclaimed(self, contents: Contents, bus: Bus) -> dict[str, str]:
        """Return by name what a checkpoint has that this does not load, with the remedy."""
        manifest, others = contents.manifest, contents.manifest["other_ranks"]
        saved = objects_of(manifest, bus.rank)
        found = {name: "add it to objects=" for name in saved if name not in self.objects}
        if USER in weights_of(manifest) and self.load is None:
            found[USER] = "give load= to read what save= wrote"
        size = 1 if bus.ranks is None else bus.ranks.size
        if size != 1 + len(others):
            remedy = f"it differs by rank, so run on {1 + len(others)} ranks, and not {size}"
            found |= {name: remedy for one in others for name, is_own in one.items() if is_own}
        return found

    def _present(self) -> dict[str, Any]:
        holders = self.objects.items()
        return {name: present_state(one) for name, one in holders if not is_sharded(one)}

    def _turned(self, states: Mapping[str, Any]) -> str | None:
        for place, leaf, found in self._survey(states):
            # A new leaf is as it was made, but no one makes an array of NaN, as Adam then does.
            made = found - {"nan"} if arrays.is_array(leaf) else found
            if new := found - self._usual.setdefault(place, made):
                name, *keys = place
                return f"objects[{name!r}]{''.join(f'[{key!r}]' for key in keys)} has {max(new)}"
        return None

    def _survey(self, states: Mapping[str, Any]) -> Iterator[tuple[Any, Any, set[str]]]:
        watched = {name: one for name, one in states.items() if name not in self._unwatched}
        for place, leaf in leaves_with_paths(watched, is_container):
            if leaf is not None:
                yield place, leaf, _not_finite(leaf)


def _has_nan(state: Any) -> bool:
    tensors = filter(arrays.is_tensor, leaves(state, is_container))
    return any("nan" in _not_finite(one) for one in tensors)


def _not_finite(leaf: Any) -> set[str]:
    """Return those of `"nan"`, `"inf"` and `"-inf"` that a number or an array holds."""
    if isinstance(leaf, float | np.floating):
        return set() if math.isfinite(leaf) else {str(float(leaf))}
    has_floats = arrays.is_array(leaf) and any(k in str(leaf.dtype) for k in ("float", "complex"))
    if not has_floats or arrays.is_lazy(leaf):
        return set()
    leaf = arrays.astype(leaf, arrays.dtype_of(leaf))  # the smallest floats have no `isfinite`
    if arrays.all_finite(leaf):
        return set()
    host = np.ma.compressed(arrays.to_host(leaf))
    return {str(float(one)) for one in np.unique(np.real(host[~np.isfinite(host)]))}
