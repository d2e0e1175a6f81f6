"""A pipeline's place in a tree of pipelines, and the ways to look through that tree."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from rlbus.connectors.base import HOOKS, Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.policies import PolicyRouter
from rlbus.connectors.spaces.derived import brief
from rlbus.connectors.state.parts import find_parts
from rlbus.connectors.state.statistics import RunningStats
from rlbus.events import EnvStep, StreamHandler, event_name, hooks_of

if TYPE_CHECKING:
    from rlbus.connectors.pipeline.plan import Plan
    from rlbus.connectors.pipeline.serving import ServedEpisodes
    from rlbus.connectors.pipeline.windows import Replayer

MAX_CONNECTORS = 10_000


class Node:
    """What the modules of this folder know of one pipeline, and its users do not."""

    def __init__(self) -> None:
        self.members: tuple[Connector, ...] = ()
        self.router: PolicyRouter | None = None  # without one, the members run in a row
        self.parents: WeakSet[Branch] = WeakSet()
        self.origin: Branch | None = None  # what a view follows
        self.edits = 0  # at any depth; in a view, how many of its origin's it has followed
        self.outer_action_space: Any = None  # the policy's, if this is inside another pipeline
        self.plan: Plan | None = None
        self.served: ServedEpisodes | None = None
        self.replayer: Replayer | None = None
        self.is_frozen_by_load = False  # which is no choice of the user's, so its state omits it
        self.taps: dict[int, Callable[[EnvStep], object]] = {}  # by the id of a member

    def labels(self) -> list[str]:
        if self.router is not None:
            return [f"{policy!r}:Pipeline" for policy in self.router.places]
        return [f"{index}:{member.name}" for index, member in enumerate(self.members)]


class Branch(Connector, StreamHandler):
    """The type by which the modules that `Pipeline` imports know a pipeline."""

    _node: Node


def node_of(pipeline: Branch) -> Node:
    return pipeline._node  # noqa: SLF001


def walk(connector: Connector) -> Iterator[Connector]:
    """Yield it and all that it holds, each pipeline before its members."""
    yield connector
    for member in node_of(connector).members if isinstance(connector, Branch) else ():
        yield from walk(member)


def connectors_in(connector: Connector) -> list[Connector]:
    return [one for one in walk(connector) if not isinstance(one, Branch)]


def lineage(pipeline: Branch) -> list[Branch]:
    """Return it and the pipelines that hold it, each before its own parents."""
    return [pipeline, *(one for parent in node_of(pipeline).parents for one in lineage(parent))]


def routers_in(connector: Connector) -> list[PolicyRouter]:
    routers = (node_of(one).router for one in walk(connector) if isinstance(one, Branch))
    return [router for router in routers if router is not None]


def router_of(pipeline: Branch) -> PolicyRouter | None:
    """Return the router of its `PerAgent`, at any depth, if it has one."""
    return next(iter(routers_in(pipeline)), None)


def statistics_of(pipeline: Branch) -> dict[str, tuple[Connector, RunningStats]]:
    """Return each `RunningStats` once, with its owner, by keys like `"0:MeanStdFilter.stats"`."""
    found: dict[int, tuple[str, Connector, RunningStats]] = {}
    for path, owner in labelled(pipeline):
        for name, stats in find_parts(owner, RunningStats).items():
            found.setdefault(id(stats), (f"{path}.{name}", owner, stats))
    return {key: (owner, stats) for key, owner, stats in found.values()}


def labelled(pipeline: Branch, path: str = "") -> Iterator[tuple[str, Connector]]:
    """Yield the connectors at every depth, by paths like `"0:Pipeline/1:FrameStack"`."""
    node = node_of(pipeline)
    for label, member in zip(node.labels(), node.members, strict=True):
        if isinstance(member, Branch):
            yield from labelled(member, f"{path}{label}/")
        else:
            yield path + label, member


def outline(connector: Connector) -> Iterator[str]:
    """Yield the lines that describe it, its members and their spaces."""
    if isinstance(connector, Branch):
        yield connector.name + ("" if connector.training else " (frozen)")
        node = node_of(connector)
        for label, member in zip(node.labels(), node.members, strict=True):
            head, *rest = outline(member)
            yield f"  {label.rpartition(':')[0]}: {head}"
            yield from (f"     {line}" for line in rest)
        return
    yield repr(connector)
    if connector.input_spaces is not None:
        obs, act = connector.input_spaces
        if connector.hears("on_env_step"):
            yield f"obs     {brief(obs)} -> {brief(connector.observation_space)}"
        if connector.hears("on_env_action"):
            yield f"action  {brief(connector.action_space)} -> {brief(act)}"


def hold(pipeline: Branch, members: Iterable[Connector]) -> None:
    """Make these its members, so that edits to the pipelines among them reach it."""
    node = node_of(pipeline)
    before, node.members, node.plan = node.members, tuple(members), None
    for member in before:
        if isinstance(member, Branch):
            node_of(member).parents.discard(pipeline)
    for member in node.members:
        if isinstance(member, Branch):
            node_of(member).parents.add(pipeline)
        if pipeline.keep_tensors or not isinstance(member, Branch):  # a pipeline keeps its own
            member.keep_tensors = pipeline.keep_tensors


def tap_before(
    pipeline: Branch, connector: Connector, fn: Callable[[EnvStep], object] | None
) -> None:
    """Show `fn` each step as it reaches this connector, at any depth. `None` ends that."""
    for node in (node_of(one) for one in walk(pipeline) if isinstance(one, Branch)):
        if any(member is connector for member in node.members):
            node.taps.pop(id(connector), None)
            node.taps |= {} if fn is None else {id(connector): fn}
            node.plan = None


def checked_members(pipeline: Branch, connectors: Iterable[Any]) -> tuple[Connector, ...]:
    """Return the connectors, unless one cannot be a member of this pipeline."""
    if isinstance(connectors, Connector) or not isinstance(connectors, Iterable):
        raise TypeError(f"expected a list of connectors, found {connectors!r}")
    members = tuple(connectors)
    for member in members:
        if not isinstance(member, Connector):
            hint = f": pass {member.__name__}(...)" if isinstance(member, type) else ""
            raise TypeError(f"expected a Connector, found {member!r}{hint}")
        if isinstance(member, Branch):
            if any(one is pipeline for one in walk(member)):
                raise ConnectorError("a pipeline cannot be its own member")
        elif unheard := {f"on_{event_name(cls)}" for cls in hooks_of(member)} - set(HOOKS):
            raise TypeError(
                f"{member.name}.{min(unheard)} would never be called: a connector's hooks are "
                f"{', '.join(HOOKS)}"
            )
    return members


def check_tree(pipeline: Branch) -> None:
    seen: set[int] = set()
    for connector in walk(pipeline):
        if id(connector) in seen:
            raise ConnectorError(f"one {connector.name} object is in the pipeline twice; make two")
        seen.add(id(connector))
    if len(seen) > MAX_CONNECTORS:
        raise ConnectorError(f"{len(seen):,} connectors are past the limit of {MAX_CONNECTORS:,}")
    if len(routers_in(pipeline)) > 1:
        raise ConnectorError("a pipeline can hold one PerAgent; join their pipelines")
