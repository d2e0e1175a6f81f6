"""The handler that turns the keys of `info` into figures of episodes."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlbus.events import (
    FILTERS,
    AlgorithmEnd,
    Bus,
    EnvStep,
    EpisodesAborted,
    EpisodesEnded,
    EpisodeTracker,
    Event,
    Priority,
    StepRecorded,
)
from rlbus.handlers.callback import Callback
from rlbus.handlers.results import OnLiveRun
from rlbus.handlers.tallies import Lasts, Sums, Tallies
from rlbus.utils.checks import check_instance
from rlbus.utils.text import misspelt, nearest
from rlbus.utils.types import Flags, Slots, State

Step = EnvStep | StepRecorded


class FromInfo(Callback, OnLiveRun):
    """Makes each episode's sum or last value of some `info` keys its custom numbers.

    It does so for every source, so `Metrics` and `Evaluate` report them as `custom/<key>`. It
    builds no `Episode`, and leaves tensors on their device until episodes end. With `RunnerGroup`,
    add it to each runner. An episode that is under way when it is added gets no sums.

    Args:
        sums: The keys to add up over an episode's steps. A step that lacks one adds nothing.
            `"terms/speed"` means `info["terms"]["speed"]`, and `"terms"` every entry of that dict.
        lasts: The keys whose last value to take, which may be the reset's. It may be text, for
            `Metrics(by=)`. An episode that never had one is left out of its mean.

    Raises:
        ValueError: There is no key, or one is in both. Later, a key has not appeared by the end of
            the run; or by the end of the first episode, if it looks like a misspelling.
    """

    priority = Priority.CONNECT  # so that the handlers of `EpisodeEnd` find the figures
    hears_relayed = {Event: False, EpisodesEnded: True}
    refuses_filters = FILTERS[1:]

    def __init__(self, sums: str | Iterable[str] = (), lasts: str | Iterable[str] = ()) -> None:
        self.sums, self.lasts = _keys("sums", sums), _keys("lasts", lasts)
        if not self.sums + self.lasts:
            raise ValueError("FromInfo needs sums or lasts")
        if both := [key for key in self.sums if key in self.lasts]:
            raise ValueError(f"FromInfo: {both[0]!r} names one figure, so it cannot be in both")
        self.state_key = ", ".join(sorted(self.sums + self.lasts))
        self._sources: dict[str, tuple[Sums, Lasts]] = {}
        # Slots with restored figures. Their next row shows whether their episodes came back too.
        self._restored: dict[str, set[int]] = {}
        self._joined: dict[str, Slots] = {}  # the slots whose episodes began unheard
        self._missing = list(self.sums + self.lasts)
        self._dicts: set[str] = set()  # the keys that have turned out to hold a dict
        self._others: set[str] = set()
        self._has_ended = False

    def attach(self, bus: Bus) -> None:
        """Join a bus."""
        super().attach(bus)
        trackers = (one for one in bus.handlers if isinstance(one, EpisodeTracker))
        self._joined = {one.source: slots for one in trackers if (slots := one.under_way()).size}
        # After the tracker, which aborts the episodes that these starts replace.
        self._starts = bus.subscribe(EnvStep, self._start, Priority.TRACK - 1, name="FromInfo")

    def detach(self, bus: Bus) -> None:
        """Leave the bus."""
        self._starts.cancel()

    def on_env_step(self, event: Step) -> None:
        """Add the step's values to its slots' episodes."""
        sums, lasts = self._tallies(event.source)
        if self._restored.get(event.source):
            self._confirm(event)
        if event.info is not None:
            steps = ~event.first if np.count_nonzero(event.first) else None
            self._add(sums, self.sums, event, steps)
            self._add(lasts, self.lasts, event, steps)

    def on_step_recorded(self, event: StepRecorded) -> None:
        """As `on_env_step`."""
        self.on_env_step(event)
        self._start(event)

    def on_episodes_ended(self, event: EpisodesEnded) -> None:
        """Add the figures to these episodes."""
        if event.runner is None and event.source in self._sources:
            sums, lasts = (tallies.take(event.slots) for tallies in self._sources[event.source])
            for key in self.sums:
                if key not in sums and key not in event.custom and key not in self._dicts:
                    sums[key] = np.zeros(len(event.slots))
            if event.source in self._joined:
                is_partial = self._leave(event.source, event.slots)
                sums = {key: np.ma.array(one, mask=is_partial) for key, one in sums.items()}
            event.custom.update(sums | lasts)
        else:
            self._found(event.custom)
        is_first, self._has_ended = not self._has_ended, True
        for key in self._missing if is_first else ():
            if misspelt(key, self._others):
                self._refuse(key)

    def on_episodes_aborted(self, event: EpisodesAborted) -> None:
        """Forget these episodes, unless a restore has just replaced them."""
        slots = np.setdiff1d(event.slots, list(self._restored.get(event.source, ())))
        self._forget(event.source, slots)

    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        """Raise for a key that never appeared, unless the run was cut short."""
        if event.error is None and all(stop.kind == "limit" for stop in event.stops):
            self.close()
        self._has_ended = False

    def close(self) -> None:
        """Raise for a key that never appeared, unless an error is closing the bus."""
        if self._missing and self._has_ended and sys.exception() is None:
            self._refuse(self._missing[0])

    def state_dict(self) -> State:
        """Return the open episodes' figures so far."""
        tallies = {name: [one.state_dict() for one in two] for name, two in self._sources.items()}
        keys = {"missing": list(self._missing), "dicts": sorted(self._dicts)}
        return {"tallies": tallies, "joined": dict(self._joined), **keys}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""
        self._sources, self._missing, self._dicts = {}, list(state["missing"]), set(state["dicts"])
        self._joined = dict(state["joined"])
        for source, saved in state["tallies"].items():
            for tallies, one in zip(self._tallies(source), saved, strict=True):
                tallies.load_state_dict(one)
            self._restored[source] = set(range(max(map(len, self._sources[source]))))

    def _tallies(self, source: str) -> tuple[Sums, Lasts]:
        if source not in self._sources:
            self._sources[source] = Sums(), Lasts()
        return self._sources[source]

    def _start(self, event: Step) -> None:
        if self.lasts and event.info is not None and event.runner is None and event.first.any():
            self._add(self._tallies(event.source)[1], self.lasts, event, event.first)

    def _confirm(self, event: Step) -> None:
        restored = self._restored[event.source]
        slots = np.arange(len(event.first)) if event.slots is None else event.slots
        begun = np.intersect1d(slots[event.first], list(restored))
        restored.difference_update(slots.tolist())
        self._forget(event.source, begun)

    def _forget(self, source: str, slots: Slots) -> None:
        for tallies in self._sources.get(source, ()):
            tallies.take(slots)
        if source in self._joined:
            self._leave(source, slots)

    def _leave(self, source: str, slots: Slots) -> Flags:
        """These slots' episodes are over. Return which of them had begun unheard."""
        joined = self._joined.pop(source)
        if (others := np.setdiff1d(joined, slots)).size:
            self._joined[source] = others
        return np.isin(slots, joined)

    def _add(
        self, tallies: Tallies, keys: tuple[str, ...], event: Step, rows: Flags | None
    ) -> None:
        if not keys:
            return
        columns = event.info_columns(keys)
        if self._missing:
            self._found(columns)
        if self._missing and not self._has_ended:
            names = event.info_columns()
            self._others.update(names, (name.rpartition("/")[0] for name in names if "/" in name))
        if columns:
            tallies.add(columns, event.slots, len(event.first), rows)

    def _found(self, names: Iterable[str]) -> None:
        for name in names:
            self._dicts.update(key for key in self._missing if name.startswith(f"{key}/"))
            self._missing = [key for key in self._missing if not f"{name}/".startswith(f"{key}/")]

    def _refuse(self, key: str) -> None:
        near, self._missing = nearest(key, self._others), []
        hint = "no step on this bus had one" if near is None else f"the nearest key is {near!r}"
        raise ValueError(f"FromInfo: no info so far has had {key!r}; {hint}")


def _keys(name: str, keys: str | Iterable[str]) -> tuple[str, ...]:
    listed = [keys] if isinstance(keys, str) else keys
    return tuple(dict.fromkeys(check_instance(f"each of {name}", key, str) for key in listed))
