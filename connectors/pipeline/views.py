"""Views and copies of a pipeline. Neither gets its histories, and a view shares its statistics."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar, cast

from gymnasium import Space

from rlbus.connectors.base import Connector, setting_names
from rlbus.connectors.pipeline.composite import Composite, load_state, state_of
from rlbus.connectors.registry import is_stock
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.state.history import History
from rlbus.connectors.state.parts import attributes, find_parts
from rlbus.connectors.state.statistics import RunningStats
from rlbus.utils import arrays
from rlbus.utils.trees import is_container, leaves_with_paths

P = TypeVar("P", bound=Composite)


def twin_of(pipeline: P, *, is_view: bool) -> P:
    """Return a view that trains where the pipeline does, or else an independent copy."""
    return _twin(pipeline, is_view, _copies(pipeline.connectors(), is_view))


def frozen_view(pipeline: P) -> P:
    view = twin_of(pipeline, is_view=True)
    view.training = False
    for connector in view.connectors():
        for held in find_parts(connector, Connector).values():  # its statistics are shared too
            held.training = False
    return view


def pass_on(giver: Connector, taker: Connector) -> None:
    """Copy to its twin whatever a user's connector has learnt outside its `RunningStats`."""
    if type(giver).state_dict is not Connector.state_dict:
        load_state(taker, copy.deepcopy(state_of(giver, slots=False)), slots=False)


class Follower:
    """Keeps a view up with its origin. A pipeline among its members has a follower of its own.

    An assigned setting is followed at once. All else waits for a reset, where no history is lost.
    """

    def __init__(self, view: Composite, origin: Composite, is_behind: bool) -> None:
        self.is_behind = is_behind  # the origin's members, at some depth, are not those it copied
        self._origin = origin
        self._version = -1
        self._copied: list[Connector] = []
        self._pairs: list[_Pair] = []
        if vars(origin):  # a pickle fills the view that serves before its origin
            self._pair_up(view, is_abreast=True)

    def follow(self, view: Composite, is_reset: bool) -> None:
        origin = self._origin
        if self._version != origin.version:
            if not self._copied:
                self._pair_up(view, is_abreast=False)
            self._version = origin.version
            self.is_behind |= list(map(id, origin.walk())) != list(map(id, self._copied))
            for pair in self._pairs:
                pair.follow_settings()
        if is_reset and self.is_behind:
            view._replace(frozen_view(origin).members)
            self.is_behind = False
            self._pair_up(view, is_abreast=True)
        elif is_reset:
            for pair in self._pairs:
                pair.catch_up()

    def _pair_up(self, view: Composite, is_abreast: bool) -> None:
        self._version, self._copied = self._origin.version, list(self._origin.walk())
        pairs = () if self.is_behind else zip(view.members, self._origin.members, strict=True)
        self._pairs = [
            _Pair(mine, theirs, is_abreast)
            for mine, theirs in pairs
            if not isinstance(mine, Composite)
        ]


class _Pair:
    """A view's connector and its original, with the original's attributes as they were last seen.

    Only what has changed in the original is copied, so a view may have settings of its own.
    """

    def __init__(self, mine: Connector, theirs: Connector, is_abreast: bool) -> None:
        self._mine, self._theirs, self._is_stock = mine, theirs, is_stock(theirs)
        self._settings, self._spaces = setting_names(theirs), theirs.input_spaces
        names = self._names() if is_abreast else ()
        self._seen = {name: _fingerprint(theirs, name) for name in names}

    def follow_settings(self) -> None:
        for name in self._settings & self._names():
            self._follow(name, is_wanted=True)

    def catch_up(self) -> None:
        """Follow what a user's connector has learnt, or had changed in place."""
        if self._is_stock:
            return
        # What its `setup` worked out for other spaces does not suit the view.
        has_its_spaces = self._spaces is self._theirs.input_spaces
        self._spaces = self._theirs.input_spaces
        for name in self._names():
            is_as_copied = has_its_spaces and _fingerprint(self._mine, name) == self._seen.get(name)
            self._follow(name, is_wanted=is_as_copied or name in self._settings)
        pass_on(self._theirs, self._mine)

    def _names(self) -> set[str]:
        names = attributes(self._theirs).keys() - vars(Connector).keys()
        return names & self._settings if self._is_stock else names

    def _follow(self, name: str, is_wanted: bool) -> None:
        before, self._seen[name] = self._seen.get(name), _fingerprint(self._theirs, name)
        if is_wanted and before != self._seen[name] != _fingerprint(self._mine, name):
            value = copy.deepcopy(getattr(self._theirs, name), _copies([self._theirs], True))
            setattr(self._mine, name, value)


def _fingerprint(connector: Connector, name: str) -> list[Any]:
    """Return what tells an attribute from a changed one: arrays' contents, or else identities."""
    marks = []
    for path, leaf in leaves_with_paths(getattr(connector, name, None), is_container):
        array = arrays.host_view(leaf)
        marks.append((path, id(leaf), leaf) if array is None else (path, hash(array.tobytes())))
    return marks


def _copies(connectors: Iterable[Connector], is_view: bool) -> dict[int, Any]:
    """Tell `deepcopy` what a twin shares, and give it empty histories."""
    shared = (Space, Layout, RunningStats) if is_view else (Space, Layout)
    parts: list[Any] = [
        p for one in connectors for p in find_parts(one, (History, *shared)).values()
    ]
    return {id(part): part.emptied() if isinstance(part, History) else part for part in parts}


def _twin(pipeline: P, is_view: bool, copies: dict[int, Any]) -> P:
    """Fill a new pipeline as a pickle would, with twins for its members."""
    twin: Any = type(pipeline).__new__(type(pipeline))
    copies[id(pipeline)] = twin
    data: Any = pipeline.__getstate__()
    data |= {"members": (), "origin": None, "served": None}
    data = data if is_view else copy.deepcopy(data, copies)
    data["members"] = [
        _twin(one, is_view, copies) if isinstance(one, Composite) else _copied(one, copies)
        for one in pipeline.members
    ]
    data["origin"] = (pipeline.origin or pipeline) if is_view else None
    twin.__setstate__(data)
    return cast(P, twin)


def _copied(connector: Connector, copies: dict[int, Any]) -> Connector:
    if not is_stock(connector):
        return copy.deepcopy(connector, copies)
    twin = type(connector).__new__(type(connector))  # its own way would run `setup` again
    vars(twin).update(copy.deepcopy(vars(connector), copies))
    return twin
