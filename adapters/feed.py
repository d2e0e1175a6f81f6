"""One live environment's place on the bus. The adapters' wrappers are built on it."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from rlbus.connectors import Pipeline
from rlbus.events import (
    Bus,
    EnvAction,
    EnvironmentCreated,
    EnvReset,
    EpisodeCreated,
    EpisodeTracker,
    StreamHandler,
)
from rlbus.utils.trees import copy_arrays


class Feed(StreamHandler):
    """Adds a tracker and the pipeline for one source, and announces the environment.

    The spaces that it is given are one slot's, or dicts of them by agent, and the ones it has
    afterwards are the policy's. `memory` is for the wrapper's own per-slot values, which a
    checkpoint restores along with the open episodes.
    """

    def __init__(
        self,
        bus: Bus,
        pipeline: Pipeline | None,
        *,
        env: Any,
        observation_space: Any,
        action_space: Any,
        num_envs: int,
        source: str,
        history: int | None,
        memory: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(bus, Bus):
            raise TypeError(f"expected a Bus after the environment, found {bus!r}")
        if pipeline is not None and not isinstance(pipeline, Pipeline):
            raise TypeError(f"expected a Pipeline, as in Pipeline([...]), found {pipeline!r}")
        self.bus = bus
        self.num_envs = num_envs
        self._pipeline = pipeline
        self.memory = dict(memory or {})
        self.tracker = EpisodeTracker(history, env=env)
        with ExitStack() as stack:
            # The pipeline is first, as its error for a second attachment says more.
            for handler in (pipeline, self.tracker, self):
                if handler is not None:
                    stack.enter_context(bus.add(handler, source=source))
            created = bus.emit(
                EnvironmentCreated(
                    observation_space=observation_space,
                    action_space=action_space,
                    num_envs=num_envs,
                    env=env,
                    source=source,
                )
            )
            self._subscriptions = stack.pop_all()
        self.observation_space = created.policy_observation_space
        self.action_space = created.policy_action_space

    def act(self, action: Any, extras: Any = None, slots: Any = None, agent_ids: Any = None) -> Any:
        """Emit a batch of the policy's actions, and return what the environment should get."""
        self.check_open()
        pipeline = self._pipeline
        idle = pipeline is not None and not pipeline.transforms_actions  # it hears, to no effect
        if self.bus.count_handlers(EnvAction, self.source) <= idle:
            return action
        event = EnvAction(
            action=action, extras=extras, slots=slots, agent_ids=agent_ids, source=self.source
        )
        return self.bus.emit(event).action

    def check_open(self) -> None:
        """Raise once it is closed, since steps would then pass with no pipeline and no count."""
        if self._bus is None:
            raise RuntimeError(f"the environment of source {self.source!r}, or its bus, is closed")

    def announce_reset(self, due: Any, among: Any = None) -> None:
        """Emit `EnvReset` for the slots that `due` marks, or for those of them `among` some."""
        bus, source = self.bus, self.source
        # The tracker always hears it, but for slots that have ended it only creates episodes.
        if bus.count_handlers(EnvReset, source) > 1 or bus.hears(EpisodeCreated, source):
            slots = due.nonzero()[0] if among is None else among[due[among]]
            if len(slots):
                bus.emit(EnvReset(slots=slots, source=source))

    def close(self) -> None:
        """Abort the open episodes and leave the bus."""
        with self._subscriptions:
            self.tracker.close()

    def state_dict(self) -> dict[str, Any]:
        return {"slots": {"num_envs": self.num_envs, "memory": copy_arrays(self.memory)}}

    def load_state_dict(self, state: Mapping[str, Any], *, slots: bool = True) -> None:
        if not slots:
            return
        saved = state["slots"]
        if saved["num_envs"] != self.num_envs or saved["memory"].keys() != self.memory.keys():
            raise ValueError(
                f"source {self.source!r}: expected the per-slot state of {self.num_envs} "
                f"environments of this kind, found that of {saved['num_envs']}"
            )
        self.memory.update(copy_arrays(dict(saved["memory"])))


def attached_pipelines(bus: Bus, source: str) -> list[Pipeline]:
    """Return the pipelines that transform this source now."""
    pipelines = (handler for handler in bus.handlers if isinstance(handler, Pipeline))
    return [one for one in pipelines if one._bus is bus and one.source == source]
