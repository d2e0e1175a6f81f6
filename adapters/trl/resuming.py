"""The state of the bus inside the trainer's own, so that a checkpoint holds both or neither."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from rlbus.checkpoints import CheckpointError
from rlbus.checkpoints.format import pack_part
from rlbus.checkpoints.holders import Holders, states_of
from rlbus.checkpoints.loading import all_or_none
from rlbus.checkpoints.upgrading import FORMAT, upgrade
from rlbus.events import Bus, CheckpointLoaded
from rlbus.utils.archive import read_numbered
from rlbus.utils.types import State

_KEY = "rlbus"
_KIND = "checkpoint state"


class TrainerStart:
    """The state that the bus had before any training.

    A `Checkpoint` on the bus, as in `rlbus.run`, may save before the trainer first does. After a
    kill the weights then start afresh, and so must the bus. It stays there for that one to save.
    """

    def __init__(self) -> None:
        self.text: str | None = None

    def state_dict(self) -> State:
        return {"text": self.text}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.text = state["text"]


def keep(bus: Bus, state: Any, folder: str) -> None:
    """Put the bus's state where the trainer's next checkpoint will have it."""
    state.stateful_callbacks[_KEY] = {"path": folder, "state": _captured(bus)}


def begin(bus: Bus, state: Any, output_dir: str) -> None:
    """Bring the bus to where the trainer begins."""
    is_first = not any(isinstance(one, TrainerStart) for one in bus.handlers)
    if is_first:
        bus.add(start := TrainerStart())  # which gets its restored state, if it has one
        if start.text is None:
            start.text = _captured(bus)
        elif not state.global_step:
            if (last := get_last_checkpoint(output_dir)) is not None:
                raise RuntimeError(
                    f"the bus resumes a run, and the trainer would start afresh and overwrite "
                    f"{last}. Call train(resume_from_checkpoint=True), or give both new folders"
                )
            _apply(bus, start.text, Path(output_dir))
    if (saved := state.stateful_callbacks.get(_KEY)) is not None:
        _apply(bus, saved["state"], Path(saved["path"]))


def _holders(bus: Bus) -> dict[str, list[Any]]:
    handlers = Holders(bus).handlers
    return {label: group for label, group in handlers.items() if label != TrainerStart.__name__}


def _captured(bus: Bus) -> str:
    handlers = states_of(_holders(bus))
    data = {"run_id": bus.run_id, "clock": bus.clock.state_dict(), "handlers": handlers}
    pack_part(data, _KIND, "state").write(file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def _apply(bus: Bus, text: str, path: Path) -> None:
    try:
        file: Any = io.BytesIO(base64.b64decode(text))
        number, found = read_numbered(file, kind=_KIND, version=FORMAT)
    except ValueError as error:
        cause = str(error).rpartition(">: ")[2]
        raise CheckpointError(f"cannot read the state of the bus in {path}: {cause}") from None
    data = upgrade(_KIND, found, number)
    with all_or_none(path) as load:
        load(bus.clock, data["clock"])
        for label, group in _holders(bus).items():
            for handler, state in zip(group, data["handlers"].get(label, ()), strict=False):
                load(handler, state)
    bus.current_run.resume(data["run_id"])
    bus.emit(CheckpointLoaded(path=path))
