"""A restored checkpoint's states, until their owners come."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rlbus.checkpoints.format import CheckpointError, Contents
from rlbus.checkpoints.holders import Holders, held_by, held_label, label_of
from rlbus.checkpoints.loading import Load
from rlbus.events import StreamHandler
from rlbus.events.bus.protocols import has_state


class Waiting:
    """What of a checkpoint has not been loaded yet.

    Attributes:
        handlers: Their states, by label.
        sources: Those whose pipeline or open episodes wait for the environment.
        weights: What the learner has not taken, by name, with the remedy.
    """

    def __init__(
        self, path: Path, contents: Contents, slots: bool, optional: Collection[str]
    ) -> None:
        self.path, self.contents, self.with_slots = path, contents, slots
        self.handlers = contents.handlers
        self.sources = set(contents.pipelines | contents.slots)
        self.weights: dict[str, str] = {}
        self._optional = optional
        self._keyless = {label for label, states in self.handlers.items() if len(states) > 1}
        self._keyless |= self.handlers.keys() & {"RLlibCallbacks"}  # it had no key in format 1
        self._loaded: dict[str, list[tuple[Any, Any]]] = {}  # by source, with the spaces then

    def turn(self, source: str) -> int:
        """Return how many pipelines the source had had before the one whose state this is."""
        return int(self.contents.manifest["turns"].get(source, 0))

    def needed(self) -> set[str]:
        """Return the sources that wait, but for those that the run was done with."""
        return {one for one in self.sources if one not in self.contents.manifest["retired"]}

    def unloaded(self) -> set[str]:
        """Return the sources whose pipeline's state no pipeline has yet."""
        return (self.sources & self.contents.pipelines.keys()) - self._loaded.keys()

    def give_handler(self, handler: Any, load: Load) -> bool:
        """Load a handler and the pipelines that it holds, and tell whether it had a state."""
        for name, pipeline in held_by(handler).items():
            self._give(held_label(name), pipeline, load, slots=False)
        if not has_state(handler) or isinstance(handler, StreamHandler):
            return False
        label = label_of(handler)
        # Format 1 could hold several of one class by their order, which now need keys to go on.
        keyless = re.sub(r"\([^()]*\)", "", label, count=1)
        is_old = label not in self.handlers and keyless in self._keyless
        return self._give(keyless if is_old else label, handler, load)

    def give_pipelines(self, source: str, holders: Holders, load: Load, *, must: bool) -> None:
        """Load a source's pipelines. Unless they `must` be there, more may yet be added."""
        group, states = holders.pipelines.get(source, []), self.contents.pipelines.get(source)
        if states and group and self.contents.manifest["has_replaced_pipelines"]:
            states = states[-len(group) :]
        if states is None or (len(group) != len(states) and not must):
            return
        pairs = _paired("pipeline(s)", source, group, states)
        # Setting a pipeline up for other spaces wipes it, so it is then loaded, or refused, anew.
        if pairs and self._loaded.get(source) != _with_spaces(group):
            for pipeline, state in pairs:
                load(pipeline, state, slots=self.with_slots)
            self._loaded[source] = _with_spaces(group)

    def streams(self, source: str, holders: Holders) -> list[tuple[Any, Any]]:
        """Pair a source's wrapper and tracker with their states."""
        if (states := self.contents.slots.get(source)) is None:
            return []
        return _paired(
            "holder(s) of per-slot state", source, holders.streams.get(source, []), states
        )

    def refuse(self, unclaimed: dict[str, str]) -> None:
        """Raise `CheckpointError` with these names and remedies, unless all are optional."""
        if names := sorted(name for name in unclaimed if name not in self._optional):
            parts = "; ".join(f"{name!r} ({unclaimed[name]})" for name in names)
            raise CheckpointError(
                f"the run cannot go on while some state in {self.path} is not restored: {parts}. "
                f"To do without it, give restore or rlbus.run optional={names}"
            )

    def _give(self, label: str, holder: Any, load: Load, **options: Any) -> bool:
        if label not in self.handlers:
            return False
        state, *rest = self.handlers[label]
        load(holder, state, **options)
        self.handlers[label] = rest
        if not rest:
            del self.handlers[label]
        return True


def _with_spaces(pipelines: list[Any]) -> list[tuple[Any, Any]]:
    return [(one, getattr(one, "input_spaces", None)) for one in pipelines]


def _paired(what: str, source: str, holders: list[Any], states: list[Any]) -> list[tuple[Any, Any]]:
    if len(holders) != len(states):
        raise CheckpointError(
            f"it has {len(states)} {what} for source {source!r}, and the bus has {len(holders)}"
        )
    return list(zip(holders, states, strict=True))
