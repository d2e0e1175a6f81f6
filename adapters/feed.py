"""One live environment's place on the bus. `Stream` and a game's wrapper are built on it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from rlbus.connectors import Pipeline
from rlbus.connectors.state.verdicts import Verdicts
from rlbus.events import Bus, EnvAction, EnvironmentCreated, EnvStep, EpisodeTracker, StreamHandler
from rlbus.utils.checks import check_instance
from rlbus.utils.trees import copy_arrays
from rlbus.utils.types import Spaces, State, Tree


class ClosedOnExit:
    """Lets a wrapper be used in a `with` block, which ends with its `close`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self: Any, *exc_info: object) -> None:
        self.close()


@contextmanager
def closed_on_error(opened: Any) -> Iterator[None]:
    """Give a block for the rest of a wrapper's set-up, which frees the source if it fails."""
    try:
        yield
    except BaseException:
        opened.close()
        raise


class Feed(StreamHandler):
    """Adds a tracker and the pipeline for one source, and announces the environment.

    The spaces that it is given are one slot's, or dicts of them by agent, and the ones it has
    afterwards are the policy's. `remember` gives its owner's per-slot values, and `recall` takes
    them back when a checkpoint restores the open episodes. A callback on `leaving` runs before
    those are aborted, whoever closes it.
    """

    def __init__(
        self,
        bus: Bus,
        pipeline: Pipeline | None,
        *,
        env: Any,
        observation_space: Spaces | None,
        action_space: Spaces | None,
        num_envs: int,
        source: str,
        history: int | None,
        remember: Callable[[], State],
        recall: Callable[[State], None],
    ) -> None:
        self.bus = check_instance("bus", bus, Bus)
        if pipeline is not None and not isinstance(pipeline, Pipeline):
            raise TypeError(f"expected a Pipeline, as in Pipeline([...]), found {pipeline!r}")
        self.num_envs = num_envs
        self.pipeline = pipeline
        self._remember, self._recall = remember, recall
        self._keeps_tensors = pipeline is not None and pipeline.keep_tensors
        self._verdicts = Verdicts()
        self.tracker = EpisodeTracker(history, env=env, copies=False)  # the wrappers make them
        created = EnvironmentCreated(
            observation_space=observation_space,
            action_space=action_space,
            num_envs=num_envs,
            env=env,
            source=source,
        )
        with ExitStack() as stack:
            # The pipeline is first, as its error for a second attachment says more.
            for handler in (pipeline, self.tracker, self):
                if handler is not None:
                    stack.enter_context(bus.add(handler, source=source))
            bus.emit(created)
            stack.callback(self.tracker.close)
            self.leaving = stack.pop_all()
        self.observation_space = created.policy_observation_space
        self.action_space = created.policy_action_space

    def expect_tensors(self) -> None:
        """Let the pipelines leave the observations on their device, if they can."""
        for pipeline in attached_pipelines(self.bus, self.source):
            pipeline.expect_tensors()
            self._keeps_tensors |= pipeline.keep_tensors

    def act(
        self, action: Tree, extras: Any = None, slots: Any = None, agent_ids: Any = None
    ) -> Tree:
        """Emit a batch of the policy's actions, and return what the environment should get."""
        idle = self.pipeline is not None and not self.pipeline.transforms_actions
        if self.bus.count_handlers(EnvAction, self.source) <= idle:  # nobody would notice
            return action
        event = EnvAction(
            action=action, extras=extras, slots=slots, agent_ids=agent_ids, source=self.source
        )
        return self.bus.emit(event).action

    def choose(
        self, action: Tree, extras: Any = None, slots: Any = None
    ) -> tuple[Tree, Tree, Tree]:
        """Do `act` on a copy, since an environment may edit its actions in place.

        It returns the environment's actions, and then the `action` and `policy_action` of the
        step, which nobody else holds. Follow it with `emit`, which reads the checks on a device.
        """
        chosen = copy_arrays(action)
        if self._keeps_tensors:
            with self._verdicts.gathering(read=False):
                sent = self.act(chosen, extras, slots)
        else:
            sent = self.act(chosen, extras, slots)
        return action if sent is chosen else copy_arrays(sent), sent, chosen

    def emit(self, step: EnvStep, start: EnvStep | None = None) -> None:
        """Emit a step, and then the first observations of any slots that it ended."""
        if self._keeps_tensors:  # on a device, all the checks of one step share a transfer
            with self._verdicts.gathering():
                self._emit(step, start)
        elif start is None:
            self.bus.emit(step)
        else:
            self._emit(step, start)

    def _emit(self, step: EnvStep, start: EnvStep | None) -> None:
        try:
            self.bus.emit(step)
        finally:  # the environment has begun new episodes, whatever a handler raised
            if start is not None:
                self.bus.emit(start)

    def check_open(self) -> None:
        """Raise once it is closed, since steps would then pass with no pipeline and no count."""
        if self.bound_bus is None:
            raise RuntimeError(f"the environment of source {self.source!r}, or its bus, is closed")

    def close(self) -> None:
        """Abort the open episodes and leave the bus."""
        self.leaving.close()

    def state_dict(self) -> State:
        return {"slots": {"num_envs": self.num_envs, "memory": copy_arrays(self._remember())}}

    def load_state_dict(self, state: Mapping[str, Any], *, slots: bool = True) -> None:
        if not slots:
            return
        saved = state["slots"]
        if saved["num_envs"] != self.num_envs or saved["memory"].keys() != self._remember().keys():
            raise ValueError(
                f"source {self.source!r}: expected the per-slot state of {self.num_envs} "
                f"environments of this kind, found that of {saved['num_envs']}"
            )
        self._recall(copy_arrays(dict(saved["memory"])))


def attached_pipelines(bus: Bus, source: str) -> list[Pipeline]:
    """Return the pipelines that transform this source now."""
    pipelines = (handler for handler in bus.handlers if isinstance(handler, Pipeline))
    return [one for one in pipelines if one.bound_bus is bus and one.source == source]
