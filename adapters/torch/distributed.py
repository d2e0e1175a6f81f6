"""The handler that makes the ranks of `torch.distributed` one run."""

import datetime
import hashlib
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from rlbus.adapters.torch.endings import Endings, Share
from rlbus.connectors import Pipeline
from rlbus.connectors.state.statistics import NOTHING, Moments
from rlbus.events import (
    FILTERS,
    AlgorithmEnd,
    AlgorithmInit,
    Bus,
    CheckpointLoaded,
    EnvironmentCreated,
    EnvStep,
    EpisodesEnded,
    Pooled,
    Priority,
    Stop,
    TrainResult,
)
from rlbus.events.bus.errors import error_text
from rlbus.utils.checks import check_number

T = TypeVar("T")
_Statistics = dict[str, Moments]

_COUNTS = ("steps", "agent_steps", "episodes")
_AFTER_METRICS = Priority.METRICS - 0.5
_BEFORE_SAVING = Priority.CHECKPOINT + 0.5
_AFTER_RESTORING = Priority.CONNECT - 2  # when a new environment's pipeline has its saved state


class _Share(NamedTuple):
    """What one rank brings to a pooling."""

    clock: dict[str, Any]
    counted: dict[str, int]  # by this rank alone, since the last pooling
    statistics: list[tuple[_Statistics, _Statistics]]  # each pipeline's, then and now
    handlers: list[Any]
    endings: Share
    stops: tuple[Stop, ...]


class Distributed:
    """Gives every rank the same clock, statistics, figures and stop, on each result.

    Add one to each rank's bus, after `torch.distributed.init_process_group` and before any
    restore. Every rank must then emit the same number of results, and call `Checkpoint.restore` or
    `Checkpoint.save` if one does. `bus.request_stop` takes effect with the next result, on all
    ranks at once. Traces, checkpoints and trackers write on rank 0 alone. State that a connector
    keeps outside a `RunningStats` is not pooled.

    Adding it raises `RuntimeError` if there is no process group, or the bus has been restored
    already. A result raises `RuntimeError` if another rank has died, has failed or is out of step.

    Args:
        timeout: The seconds that a rank waits for the others.
    """

    priority = math.inf
    """It pools before any other handler reads the clock or the statistics."""

    hears_source = {TrainResult: "train"}
    hears_relayed = False
    refuses_filters = FILTERS

    def __init__(self, *, timeout: float = 1800.0) -> None:
        seconds = check_number("timeout", timeout, above=0, finite=True)
        self._timeout = datetime.timedelta(seconds=seconds)
        self.endings: Sequence[tuple[int, EpisodesEnded]] = ()
        self._group: Any = None
        self._stack = ExitStack()

    def attach(self, bus: Bus) -> None:
        """Set `bus.rank`, and connect to the other ranks. It waits for them."""
        if not dist.is_initialized():
            raise RuntimeError("Distributed: call torch.distributed.init_process_group first")
        if bus.ranks is not None:
            raise ValueError("this bus has a Distributed already")
        if bus.resumed:
            raise RuntimeError(
                "add Distributed before restoring a checkpoint, or every rank takes on the "
                "objects and the random state of rank 0"
            )
        self._connect()
        self._bus, bus.rank, bus.ranks = bus, dist.get_rank(), self
        self._deferred = dict.fromkeys(bus.current_run.take_stops())
        self._restored: dict[str, Any] | None = None
        self._pooled_clock: Any = dict.fromkeys(_COUNTS, 0)
        self._pooled_statistics: WeakKeyDictionary[Pipeline, _Statistics] = WeakKeyDictionary()
        self._pooling: list[Pooled] = []
        self._result: dict[str, Any] = {}  # the latest, with its values at first and rank 0's
        self._given: dict[str, Any] = {}
        self._taken: dict[str, Any] = {}
        self._is_restoring = False
        self._endings = Endings(bus.clock)
        self._meet()
        own: dict[str, Any] = {"source": "train", "when": lambda event: event.runner is None}
        for subscription in (
            bus.subscribe(EnvironmentCreated, self._meet, _AFTER_RESTORING),
            bus.subscribe(EnvStep, self._meet, Priority.CONNECT + 0.5, "train", once=True),
            bus.subscribe(EpisodesEnded, self._endings.hear, Priority.LOG, "train"),
            bus.subscribe(TrainResult, self._copy_figures, _AFTER_METRICS, **own),
            bus.subscribe(TrainResult, self._agree_to_stop, _BEFORE_SAVING, **own),
            bus.subscribe(AlgorithmInit, self._agree_to_stop, _BEFORE_SAVING, **own),
            bus.subscribe(CheckpointLoaded, self._finish_restore, _BEFORE_SAVING),
        ):
            self._stack.enter_context(subscription)

    def detach(self, bus: Bus) -> None:
        """Leave the other ranks. `bus.rank` stays, so that this one goes on writing nothing."""
        bus.ranks = None
        self._disconnect()
        self._stack.close()
        for stop in tuple(self._deferred):
            bus.current_run.add_stop(stop)

    def on_algorithm_init(self, event: AlgorithmInit) -> None:
        """Forget a request to stop the run before, as the bus does."""
        self._deferred.clear()
        self._meet()

    def on_train_result(self, event: TrainResult) -> None:
        """Pool what each rank has done since the last result."""
        if event.result is self._result:  # a loop uses it again, and old figures would pass for new
            for key, value in self._taken.items():
                if event.result.get(key) is value:
                    del event.result[key]
        self._result, self._given = event.result, dict(event.result)
        self._pool("a result")

    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        """Pool the last steps. After a failure, hang up, so that no other rank waits."""
        if event.status not in ("completed", "stopped"):
            event.stops = (*event.stops, *self._deferred)
            self._disconnect()
            return
        self._pool("the end of the run")
        if self._bus.stop_requested:
            event.status, event.reason = "stopped", self._bus.stop_reason
            event.stops = self._bus.current_run.stops

    @property
    def size(self) -> int:
        """How many ranks there are."""
        return dist.get_world_size()

    def gather(self, value: T, moment: str = "a gather", *, everywhere: bool = True) -> list[T]:
        """Return every rank's value, in order of rank, as `Ranks.gather` describes."""
        found: list[Any] = [None] * self.size
        with self._talking() as group:
            dist.all_gather_object(found, (moment, value if everywhere else None), group)
        for rank, (theirs, _) in enumerate(found):
            if theirs != moment:
                self._disconnect()
                raise RuntimeError(
                    f"Distributed: rank {self._bus.rank} is at {moment}, and rank {rank} is at "
                    f"{theirs}. All ranks need the same pipelines and stock handlers, and must "
                    "run, restore, save and emit results together"
                )
        if everywhere:
            return [value for _, value in found]
        is_first = self._bus.rank == 0
        with self._talking() as group:
            dist.gather_object(value, found if is_first else None, 0, group)
        return found if is_first else []

    def defer_stop(self, stop: Stop) -> None:
        """Keep a request for the next result. `bus.request_stop` calls this."""
        self._deferred[stop] = None

    @contextmanager
    def shared(self, find: Callable[[], Path | None]) -> Iterator[Path | None]:
        """Give every rank the folder that `find` gives on rank 0. `Checkpoint.restore` calls this.

        A rank whose disk lacks those very files gets a copy, which lasts until the bus closes. If
        the block raises on one rank, it raises on all.
        """
        with self._together("a restore"):
            folder = find() if self._bus.rank == 0 else None
        folder = self.gather(folder and folder.absolute(), "a restore")[0]
        with self._together("a restore"):
            digests = {} if folder is None else _digests(folder)
        found = self.gather(digests, "a restore")
        if folder is not None and any(one != found[0] for one in found):
            folder = self._send(folder, list(found[0]), is_lacking=digests != found[0])
        with self._together("a restore"):
            self._is_restoring = folder is not None
            yield folder

    def _pool(self, moment: str) -> None:
        pipelines, clock = self._pipelines(), self._bus.clock
        self._meet_handlers()
        if clock.restored is not self._restored:  # what was loaded is no rank's own work
            self._restored = self._pooled_clock = clock.restored
        now = clock.state_dict()
        share = _Share(
            now,
            {name: now[name] - self._pooled_clock[name] for name in _COUNTS},
            [self._then_and_now(pipeline) for pipeline in pipelines],
            [handler.take_share() for handler in self._pooling],
            self._endings.take_share(self._pooled_clock["steps"]),
            tuple(self._deferred),
        )
        names = [type(handler).__name__ for handler in self._pooling]
        outline = [list(now) for _, now in share.statistics], names
        shares = self.gather(share, f"{moment}, with the statistics and handlers {outline}")
        self._pool_clock(shares)
        for index, pipeline in enumerate(pipelines):
            pooled = _pooled([one.statistics[index] for one in shares])
            pipeline.collect_new_statistics()  # or it would keep those on top of the pooled ones
            pipeline.set_statistics({key: part.to_data() for key, part in pooled.items()})
            self._pooled_statistics[pipeline] = pooled
        for index, handler in enumerate(self._pooling):
            handler.merge_shares([one.handlers[index] for one in shares])
        self.endings = self._endings.merge_shares([one.endings for one in shares], self._bus.rank)
        self._stop_for([one.stops for one in shares])

    def _pool_clock(self, shares: Sequence[_Share]) -> None:
        clock, total = self._bus.clock, dict(shares[0].clock)
        for name in _COUNTS:
            total[name] += sum(one.counted[name] for one in shares[1:])
        own = shares[self._bus.rank].clock  # other threads may have counted more since
        behind = {name: total[name] - own[name] for name in _COUNTS}
        if clock.iterations == total["iterations"] and min(behind.values()) >= 0:
            clock.advance(**behind)
            clock.hold(total["seconds"])
            clock.hold(None)
        else:  # the clocks were set apart by hand, and rank 0 has the say
            clock.load_state_dict(total)
        self._restored, self._pooled_clock = clock.restored, total

    def _then_and_now(self, pipeline: Pipeline) -> tuple[_Statistics, _Statistics]:
        now = _statistics(pipeline)
        return self._pooled_statistics.get(pipeline, {} if pipeline.is_updating else now), now

    def _meet(self, event: object = None) -> None:
        """Note what each new pipeline comes with: it counts once, if every rank has the same."""
        self._meet_handlers()
        for pipeline in self._pipelines():
            if pipeline not in self._pooled_statistics:
                self._pooled_statistics[pipeline] = _statistics(pipeline)

    def _meet_handlers(self) -> None:
        handlers = [one for one in self._bus.handlers if isinstance(one, Pooled)]
        for handler in handlers:
            if handler not in self._pooling:
                handler.begin_pooling()
        # By class, so that the ranks may add them in any order.
        self._pooling = sorted(handlers, key=lambda one: type(one).__name__)

    def _pipelines(self) -> list[Pipeline]:
        return [one for one in self._bus.handlers if isinstance(one, Pipeline) and not one.is_view]

    def _copy_figures(self, event: TrainResult) -> None:
        """Evaluations and timings differ by rank, so all take the numbers that rank 0 has added."""
        added = {
            key: value
            for key, value in event.result.items()
            if isinstance(value, int | float) and value is not self._given.get(key)
        }
        first = self.gather(added, "a result's figures")[0]
        self._taken = {key: value for key, value in first.items() if value != added.get(key)}
        event.result.update(self._taken)

    def _agree_to_stop(self, event: Any) -> None:
        moment = f"the end of {type(event).__name__}"
        self._stop_for(self.gather(tuple(self._deferred), moment))

    def _finish_restore(self, event: CheckpointLoaded) -> None:
        self._pooled_statistics.clear()
        self._meet()
        if self._is_restoring:  # or one rank alone may be emitting this
            self._is_restoring = False
            self._agree_to_stop(event)

    def _stop_for(self, by_rank: Sequence[Sequence[Stop]]) -> None:
        for stops in by_rank:
            for stop in stops:
                self._bus.current_run.add_stop(stop)
                self._deferred.pop(stop, None)  # a signal may have brought another meanwhile

    def _send(self, folder: Path, names: Sequence[str], *, is_lacking: bool) -> Path:
        """Copy rank 0's files, one at a time, to the ranks that lack them."""
        target = folder
        if is_lacking:
            target = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), folder.name)
        for name in names:
            content = (folder / name).read_bytes() if self._bus.rank == 0 else b""
            box = [content]
            with self._talking() as group:
                dist.broadcast_object_list(box, 0, group)
            if is_lacking:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (target / name).write_bytes(box[0])
        return target

    @contextmanager
    def _together(self, moment: str) -> Iterator[None]:
        """Make a block that raises on one rank raise on all."""
        try:
            yield
        except Exception as error:
            if self._group is not None:  # or the error is the loss of the others
                self.gather(error_text(error), moment)
            raise
        for rank, text in enumerate(self.gather(None, moment)):
            if text is not None:
                raise RuntimeError(f"Distributed: {moment} failed on rank {rank} with {text}")

    @contextmanager
    def _talking(self) -> Iterator[Any]:
        try:
            yield self._connect()
        except RuntimeError as error:
            self._disconnect()
            raise RuntimeError(
                "Distributed: another rank has died, has failed, or has not answered within "
                f"timeout={self._timeout.total_seconds():g} s"
            ) from error

    def _connect(self) -> Any:
        # A group of its own: on the CPU under any backend, and apart from the gradients' traffic.
        if self._group is None:
            self._group = dist.new_group(backend="gloo", timeout=self._timeout)
        return self._group

    def _disconnect(self) -> None:
        group, self._group = self._group, None
        if group is not None and dist.is_initialized():
            dist.destroy_process_group(group)


def _statistics(pipeline: Pipeline) -> _Statistics:
    return {key: Moments.from_data(data, key) for key, data in pipeline.get_statistics().items()}


def _pooled(ranks: Sequence[tuple[_Statistics, _Statistics]]) -> _Statistics:
    """Add to rank 0's statistics what each other rank has and it has not."""
    (common, pooled), *others = ranks
    pooled = dict(pooled)
    for then, now in others:
        for key, moments in now.items():
            known = then.get(key, NOTHING)
            is_common = known.equals(common.get(key, NOTHING)) and known.samples <= moments.samples
            pooled[key] = pooled[key].plus(moments.minus(known) if is_common else moments)
    return pooled


def _digests(folder: Path) -> dict[str, bytes]:
    digests = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "blake2b").digest()
        digests[path.relative_to(folder).as_posix()] = digest
    return digests
