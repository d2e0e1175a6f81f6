"""What a checkpoint holds that is on no bus: objects, generators and the user's own files."""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rlbus.checkpoints import format as disk
from rlbus.checkpoints.format import CheckpointError, Manifest
from rlbus.checkpoints.generators import Generators
from rlbus.checkpoints.holders import Load, refuse_unstorable
from rlbus.events.bus.protocols import Stateful, has_state
from rlbus.utils.checks import check_flag, check_function, check_instance

FolderFunction = Callable[[Path], object]


class Learner:
    """The parts of a run that only the user can name."""

    def __init__(
        self,
        objects: Mapping[str, Stateful] | None,
        random_state: bool,
        save: FolderFunction | None,
        load: FolderFunction | None,
    ) -> None:
        if objects is not None and not isinstance(objects, Mapping):
            raise TypeError(f"objects must be a dict such as {{'model': model}}: {objects!r:.80}")
        self.objects = dict(objects or {})
        for name, one in self.objects.items():
            check_instance("the name of an object", name, str)
            if not has_state(one) or not callable(getattr(one, "load_state_dict", None)):
                raise TypeError(
                    f"objects[{name!r}] needs state_dict and load_state_dict, which a "
                    f"{type(one).__name__} lacks; write it in save, and read it in load"
                )
        self.random_state = check_flag("random_state", random_state)
        self.save = None if save is None else check_function("save", save)
        self.load = None if load is None else check_function("load", load)

    def check(self) -> None:
        """Refuse now what could not be written later."""
        for name, one in self.objects.items():
            refuse_unstorable(one, f"objects[{name!r}]")

    def lacks(self, manifest: Manifest) -> bool:
        """Tell whether that checkpoint has weights which this could not write again."""
        return not disk.parts_of(manifest) <= {*self.objects, *[None] * (self.save is not None)}

    def write(self, draft: Path) -> None:
        if self.objects:
            (draft / disk.OBJECTS).mkdir()
        for name, one in self.objects.items():
            state = one.state_dict()
            disk.write_part(draft / _file(name), state, "checkpoint object", f"objects[{name!r}]")
        if self.save is not None:
            self.save(draft / disk.USER)
        if self.random_state:
            disk.write_part(draft / disk.RANDOM, Generators().state_dict(), "checkpoint generators")

    def restore(self, path: Path, manifest: Manifest, load: Load) -> None:
        """Load the objects, and then call the user's `load`, which alone cannot be undone."""
        if absent := [name for name in self.objects if name not in manifest["objects"]]:
            advice = f"it has {manifest['objects']}"
            if not manifest["objects"]:
                advice = (
                    "it was written without objects=, so read what its save function wrote with "
                    "Checkpoint(directory, load=...), and give objects= from then on"
                )
            raise CheckpointError(f"it has no state for the objects {absent}; {advice}")
        for name, one in self.objects.items():
            state = disk.read_part(path / _file(name), "checkpoint object")
            load(one, _like(one.state_dict(), state), f"objects[{name!r}]")
        if self.load is not None:
            self.load(path / disk.USER)
        elif self.save is not None:
            warnings.warn("Checkpoint has save but no load to undo it", stacklevel=2)

    def restore_generators(self, path: Path, manifest: Manifest, load: Load) -> None:
        if self.random_state and disk.RANDOM in manifest["files"]:
            load(Generators(), disk.read_part(path / disk.RANDOM, "checkpoint generators"))
        elif self.random_state:
            warnings.warn(
                f"{path} was written without random_state=True, so the generators stay as they are",
                stacklevel=2,
            )


def _file(name: str) -> str:
    return f"{disk.OBJECTS}/{quote(name, safe='')}.npz"


def _like(present: Any, saved: Any) -> Any:
    """A torch module notes its layers' versions on its state, and without them loads as old."""
    if not isinstance(present, OrderedDict) or not isinstance(saved, dict):
        return saved
    state = copy.copy(present)
    state.clear()
    state.update(saved)
    return state
