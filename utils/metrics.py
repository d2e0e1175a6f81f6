"""A store of logged values that reduces them, and merges those of other processes."""

import math
import threading
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rlbus.utils.aliases import also_takes
from rlbus.utils.reductions import Reduction, Summary

Path = tuple[Hashable, ...]
Key = str | Path
Snapshot = list[dict[str, Any]]

_CHOOSING = {"ema_coeff", "percentiles"}  # the settings that imply a reduction

MAX_KEYS = 10_000
"""The most keys in one logger. More usually means that an id has become part of a key."""


class MetricsLogger:
    """Logs values under keys (a tuple nests), with RLlib's reductions. Safe from several threads.

    `compile` ends an iteration with its figures. A worker calls `reduce` instead, and sends the
    snapshot to whoever calls `aggregate`, which weighs each by the values behind it.

    >>> driver, worker = MetricsLogger(), MetricsLogger()
    >>> for value in (0, 0, 0):
    ...     worker.log_value(("env", "speed"), value, reduce="mean")
    >>> driver.log_value(("env", "speed"), 4, reduce="mean")
    >>> driver.aggregate([worker.reduce()])
    >>> driver.compile()
    {'env': {'speed': 1.0}}
    """

    def __init__(self) -> None:
        self._summaries: dict[Path, Summary] = {}
        self._branches: set[Path] = set()
        self._lock = threading.RLock()

    def log_value(
        self,
        key: Key,
        value: Any,
        reduce: Reduction | None = None,
        window: int | None = None,
        *,
        ema_coeff: float | None = None,
        percentiles: Sequence[float] | bool | None = None,
        clear_on_reduce: bool | None = None,
        with_throughput: bool | None = None,
        reduce_per_index_on_aggregate: bool | None = None,
    ) -> None:
        """Log one value. The first call fixes a key's settings, and later ones may leave them out.

        Args:
            key: A name, or a tuple of names.
            value: One number, or anything for `"item"` and `"item_series"`.
            reduce: How values are joined: by default `"mean"` with a window, and else `"ema"`.
            window: How many of the latest values count.
            ema_coeff: For `"ema"`, the weight of a new value. By default 0.01.
            percentiles: For `"percentiles"`, which ones, from 0 to 100.
            clear_on_reduce: As in RLlib, `False` makes a `"sum"` a `"lifetime_sum"`.
            with_throughput: Taken for RLlib's callbacks. No rate is kept.
            reduce_per_index_on_aggregate: Taken for RLlib's callbacks, and unused there too.

        Raises:
            TypeError: The value is not one number.
            ValueError: A setting is not valid, or differs from the key's.
        """
        path = _path(key)
        if reduce == "sum" and clear_on_reduce is False:
            reduce = "lifetime_sum"
        if isinstance(percentiles, bool):
            reduce, percentiles = reduce or ("percentiles" if percentiles else None), None
        given: dict[str, Any] = {
            "reduce": reduce,
            "window": (window := None if window == math.inf else window),
            "ema_coeff": ema_coeff,
            "percentiles": None if percentiles is None else list(percentiles),
        }
        with self._lock, _naming(path):
            summary = self._summaries.get(path)
            if summary is not None:
                _check_settings(summary, given)
                summary.push(value)
                return
            if reduce is None:
                default = "ema" if window is None else "mean"
                given["reduce"] = default if percentiles is None else "percentiles"
            summary = Summary(**given)
            summary.push(value)
            _insert(self._summaries, self._branches, path, summary)

    @also_takes(value_dict="values")
    def log_dict(
        self,
        values: Mapping[Any, Any],
        key: Key | None = None,
        reduce: Reduction | None = None,
        window: int | None = None,
        **settings: Any,
    ) -> None:
        """Log each leaf of a nested dict, under `key` if given. New keys default to `"mean"`."""
        prefix = () if key is None else _path(key)
        for name, value in values.items():
            path = (*prefix, name)
            if isinstance(value, Mapping):
                self.log_dict(value, path, reduce, window, **settings)
            else:
                is_new = path not in self._summaries
                by_default = reduce is None and is_new and not settings.keys() & _CHOOSING
                self.log_value(path, value, "mean" if by_default else reduce, window, **settings)

    @contextmanager
    def log_time(
        self, key: Key, reduce: Reduction | None = None, window: int | None = None, **settings: Any
    ) -> Iterator[None]:
        """Log the seconds that the block takes, unless it raises."""
        start = time.perf_counter()
        yield
        self.log_value(key, time.perf_counter() - start, reduce, window, **settings)

    def __contains__(self, key: Key) -> bool:
        return _path(key) in self._summaries or _path(key) in self._branches

    def delete(self, *key: Any, key_error: bool = True) -> None:
        """Forget a key or a branch, with its settings. A missing one raises if `key_error`."""
        path = _path(key[0] if len(key) == 1 else key)
        with self._lock:
            if path not in self and key_error:
                raise KeyError(f"nothing was logged under {path!r}")
            self._replace(pair for pair in self._summaries.items() if pair[0][: len(path)] != path)

    def reset(self) -> None:
        """Forget every key."""
        self._replace(())

    @also_takes(latest_merged_only=None)
    def peek(self, key: Key | None = None, default: Any = None, compile: bool = True) -> Any:
        """Read a key, a branch or everything, and clear nothing. An emptied key reads as NaN.

        A missing key raises `KeyError` unless there is a `default`. Without `compile`, a number
        comes in a list of one, as in RLlib.
        """
        path = () if key is None else _path(key)
        with self._lock:
            if path in self._summaries:
                return _read(self._summaries[path], compile)
            if not path or path in self._branches:
                return _nest(
                    (at[len(path) :], _read(summary, compile))
                    for at, summary in self._summaries.items()
                    if at[: len(path)] == path
                )
        if default is None:
            raise KeyError(f"nothing was logged under {key!r}")
        return default

    def compile(self) -> dict[Any, Any]:
        """Return the nested figures, and empty all but `"ema"` and `"lifetime_sum"`.

        A key is NaN if a NaN was logged under it since the last call. An empty one is left out.
        """
        with self._lock:
            held = [(at, one) for at, one in self._summaries.items() if one.fresh or one.lasts]
            figures = _nest((at, summary.report()) for at, summary in held)
            for _, summary in held:
                summary.clear()
        return figures

    def reduce(self) -> Snapshot:
        """Hand over what is new, as plain data for `aggregate`. Only `"ema"` keeps its value."""
        snapshot = []
        with self._lock:
            for path, summary in self._summaries.items():
                if summary.fresh or summary.reduce == "lifetime_sum":
                    value, weight = summary.folded()
                    if summary.reduce == "lifetime_sum":
                        weight = int(value is not None)  # all of it, even if it was compiled
                        summary.value = None
                    settings = dict(summary.settings)
                    snapshot.append(
                        {"key": path, "settings": settings, "value": value, "weight": weight}
                        | {"has_nan": summary.has_nan}
                    )
                    summary.clear()
        return snapshot

    @also_takes(stats_dicts="snapshots")
    def aggregate(self, snapshots: Iterable[Snapshot], key: Key | None = None) -> None:
        """Merge other loggers' snapshots, under `key` if given: all of them, or on error none."""
        prefix = () if key is None else _path(key)
        with self._lock:
            merged = {
                at: Summary.from_state(one.state_dict()) for at, one in self._summaries.items()
            }
            for snapshot in snapshots:
                if not isinstance(snapshot, list):
                    raise TypeError(
                        f"expected a list of what reduce() returns, found {snapshot!r:.80} in it"
                    )
                for part in snapshot:
                    path = (*prefix, *part["key"])
                    with _naming(path):
                        if path not in merged:
                            merged[path] = Summary(**part["settings"])
                        _check_settings(merged[path], part["settings"])
                        merged[path].merge(part["value"], part["weight"])
                        merged[path].has_nan |= part["has_nan"]
            self._replace(merged.items())

    def state_dict(self) -> dict[str, Any]:
        """Return every key's settings and values."""
        with self._lock:
            return {"keys": [(path, one.state_dict()) for path, one in self._summaries.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""
        self._replace((tuple(path), Summary.from_state(saved)) for path, saved in state["keys"])

    def _replace(self, pairs: Iterable[tuple[Path, Summary]]) -> None:
        summaries: dict[Path, Summary] = {}
        branches: set[Path] = set()
        for path, summary in pairs:
            with _naming(path):
                _insert(summaries, branches, path, summary)
        with self._lock:
            self._summaries, self._branches = summaries, branches


def _insert(summaries: dict[Path, Summary], branches: set[Path], path: Path, new: Summary) -> None:
    above = [path[:depth] for depth in range(1, len(path))]
    if path in branches or any(one in summaries for one in above):
        raise ValueError("a key cannot hold both a value and other keys")
    if len(summaries) >= MAX_KEYS:
        raise ValueError(f"a logger holds at most {MAX_KEYS:,} keys")
    summaries[path] = new
    branches.update(above)


def _read(summary: Summary, compile: bool) -> Any:
    value = summary.read()
    return value if compile or isinstance(value, list | dict) else [value]


def _path(key: Key) -> Path:
    if isinstance(key, str):
        return (key,)
    if not isinstance(key, tuple) or not key:
        raise TypeError(f"a key is a string or a tuple of names, found {key!r}")
    return key


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"cannot log {'/'.join(map(str, path))!r}: {error}") from None


def _check_settings(summary: Summary, given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if value is not None and value != summary.settings[name]:
            raise ValueError(
                f"it was first logged with {name}={summary.settings[name]!r}, "
                f"and now with {name}={value!r}"
            )


def _nest(figures: Iterable[tuple[Path, Any]]) -> dict[Any, Any]:
    nested: dict[Any, Any] = {}
    for (*above, name), value in figures:
        branch = nested
        for part in above:
            branch = branch.setdefault(part, {})
        branch[name] = value
    return nested
