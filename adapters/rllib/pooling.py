"""A pipeline's state in a form that RLlib may read, merge and send back as often as it likes."""

import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from rlbus.connectors import Pipeline
from rlbus.connectors.state.statistics import NOTHING, Moments
from rlbus.utils.types import State

_Totals = dict[str, Moments]


class Pool:
    """Each runner reports the total of all that it has ever seen itself, under a name of its own.

    The driver remembers each name's last total and adds only the difference, so a repeated or late
    report counts nothing twice. That memory is no part of the state: after a restore the runners'
    earlier samples are still known to be old.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._name = uuid.uuid4().hex
        self._own: _Totals = {}
        self._merged: dict[str, _Totals] = {}
        pipeline.collect_new_statistics()  # what it came with is in every runner's copy

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, (self.pipeline,)  # a copy is another runner's, and needs another name

    def get(self) -> State:
        self._collect()
        own = {key: total.to_data() for key, total in self._own.items()}
        return {"name": self._name, "own": own, "pipeline": self.pipeline.state_dict()}

    def set(self, state: Mapping[str, Any]) -> None:
        """Take on a state from `get` or `merge`. Frame history belongs to the live episodes."""
        self._collect()
        if "pipeline" in state:
            self.pipeline.load_state_dict(state["pipeline"], slots=False)
        else:
            self.pipeline.set_statistics(state["statistics"])

    def merge(self, states: Iterable[Mapping[str, Any]]) -> State:
        self._collect()
        merged, news = {**self._merged, self._name: self._own}, []
        for state in states:
            before = merged.get(state["name"], {})
            now = _parse(state["own"])
            if _samples(now) > _samples(before):
                merged[state["name"]] = now
                news.append({key: now[key].minus(before.get(key, NOTHING)) for key in now})
        self.pipeline.merge_statistics(
            [{key: _plain(part) for key, part in new.items()} for new in news]
        )
        self.pipeline.collect_new_statistics()  # the others report those themselves
        self._merged = merged
        return {"statistics": self.pipeline.get_statistics()}

    def _collect(self) -> None:
        new = _parse(self.pipeline.collect_new_statistics())
        self._own = {key: self._own.get(key, NOTHING).plus(part) for key, part in new.items()}


def _parse(data: Mapping[str, Any]) -> _Totals:
    return {key: Moments.from_data(part, key) for key, part in data.items()}


def _plain(moments: Moments) -> dict[str, Any]:
    # Rounding can take a difference of squares just below zero.
    return moments._replace(squares=moments.squares.clip(min=0)).to_data()


def _samples(totals: _Totals) -> int:
    return sum(total.samples for total in totals.values())
