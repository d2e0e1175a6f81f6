"""The wrapper of a vector environment: three autoreset modes in, one form of event out."""

from typing import Any, Self

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from rlbus.adapters.feed import Feed
from rlbus.adapters.gymnasium.final_steps import FinalSteps
from rlbus.connectors import Pipeline
from rlbus.events import Bus, EnvReset, EnvStep, SubEnvironmentCreated
from rlbus.events.types.infos import take_info
from rlbus.utils.trees import copy_arrays, leaves, map_leaves, take_rows, with_rows

Step = tuple[Any, Any, Any, Any, Any]

# Looking up an enum's member is slow enough to show on every step.
_NEXT_STEP, _SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
_DISABLED = AutoresetMode.DISABLED


class BusVectorEnv(VectorWrapper):
    """What `wrap` returns for a vector environment.

    `autoreset_mode` is the mode that it follows. `first` tells which rows of the last `reset` or
    `step` held an episode's first observation in place of a transition: a trajectory's `first`.
    """

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        bus: Bus,
        pipeline: Pipeline | None,
        source: str,
        history: int | None,
        mode: AutoresetMode,
    ) -> None:
        super().__init__(env)
        inner, count = env.unwrapped, env.num_envs
        rows = getattr(inner, "batch_size", None) or count
        self.autoreset_mode = mode
        self.first = np.ones(rows, bool)
        self._by_env_id = rows < count  # ale-py: each call returns whichever slots are ready
        self._resets_twice = (
            isinstance(inner, AsyncVectorEnv)
            and not inner.shared_memory
            and mode is AutoresetMode.NEXT_STEP
        )
        self._finals = FinalSteps(env.single_observation_space)
        self._feed = feed = Feed(
            bus,
            pipeline,
            env=env,
            observation_space=env.single_observation_space,
            action_space=env.single_action_space,
            num_envs=count,
            source=source,
            history=history,
            # `due` marks the slots whose next row is a first observation. `raw` and `obs` are the
            # last observations, which a partial reset repeats for the slots that it leaves alone.
            memory={"due": None, "doubtful": None, "raw": None, "obs": None},
        )
        self._memory = feed.memory
        self._slots: Any = None
        self._sent: Any = None
        self._in_flight = 0  # slots whose results `recv` has yet to return
        self.single_observation_space = feed.observation_space
        self.single_action_space = feed.action_space
        if feed.observation_space is not env.single_observation_space:
            self.observation_space = batch_space(feed.observation_space, rows)
        if feed.action_space != env.single_action_space:
            self.action_space = batch_space(feed.action_space, rows)
        for index, member in enumerate(getattr(inner, "envs", ())):
            bus.emit(SubEnvironmentCreated(env_index=index, sub_environment=member, source=source))

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        feed, memory = self._feed, self._memory
        feed.check_open()
        mask = self._checked_mask(options)
        self._drain(mask)
        slots = np.arange(self.num_envs) if mask is None else mask.nonzero()[0]
        feed.bus.emit(EnvReset(slots=slots, source=feed.source))
        # A copy of the options, as gymnasium takes the mask out of the dict that it is given.
        raw, info = self.env.reset(seed=seed, options=options and dict(options))
        self._in_flight = self.num_envs - len(self.first)
        raw = copy_arrays(raw)
        if mask is not None:
            self._refuse_other_changes(raw, mask)
        if self._resets_twice and memory["due"] is not None:
            due = memory["due"] if mask is None else memory["due"] & mask
            memory["doubtful"] = due if memory["doubtful"] is None else due | memory["doubtful"]
        if mask is not None:
            memory["due"], self.first = memory["due"] & ~mask, mask.copy()
            taken = take_rows(raw, slots), slots, take_info(info, slots, len(mask))
            event = feed.bus.emit(EnvStep.start(*taken, feed.source))
            return self._remember(raw, with_rows(memory["obs"], slots, event.obs)), info
        memory["due"] = np.full(self.num_envs, self._by_env_id)
        self.first = np.ones(len(self.first), bool)
        if self._by_env_id:
            self._slots = np.array(info["env_id"])
            memory["due"][self._slots] = False
        event = feed.bus.emit(EnvStep.start(raw, self._slots, info, feed.source))
        return self._remember(raw, event.obs), info

    def step(self, actions: Any, extras: dict[str, Any] | None = None) -> Step:
        """Step with the policy's actions. `extras` holds its other outputs, such as its state."""
        return self._after(self.env.step(self._before(actions, extras)))

    def send(self, actions: Any, extras: dict[str, Any] | None = None) -> None:
        """The first half of `step`, for an environment that has `send` and `recv`."""
        send = self.env.send  # type: ignore[attr-defined]
        send(self._before(actions, extras))
        self._in_flight = self.num_envs

    def recv(self) -> Step:
        """The second half of `step`."""
        recv = self.env.recv  # type: ignore[attr-defined]
        if self._in_flight < self.num_envs:
            raise RuntimeError("no actions are waiting for their results: call send before recv")
        result = recv()
        self._in_flight -= len(self.first)
        return self._after(result)

    def close(self, **kwargs: Any) -> None:
        try:
            self._feed.close()
        finally:
            self.env.close(**kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self) -> None:
        """Emit nothing from the garbage collector. The environment closes itself."""

    def _before(self, actions: Any, extras: dict[str, Any] | None) -> Any:
        feed, due = self._feed, self._memory["due"]
        if due is None:
            raise ResetNeeded("no episode is running: call reset before step")
        if self._in_flight == self.num_envs:
            raise RuntimeError("the last actions are still under way: call recv first")
        any_due = 1 in due.tobytes()
        if any_due and self.autoreset_mode is _DISABLED:
            raise ResetNeeded(
                f"slots {due.nonzero()[0].tolist()} have ended and autoreset is disabled: "
                "call reset(options={'reset_mask': ...}) first"
            )
        sent = feed.act(actions, extras, self._slots)
        if any_due and self.autoreset_mode is _NEXT_STEP:
            feed.announce_reset(due, self._slots)
        self._sent = self._by_slot((sent, actions)) if self._by_env_id else (sent, actions)
        return sent

    def _after(self, result: Step) -> Step:
        feed, memory = self._feed, self._memory
        raw, reward, terminated, truncated, info = result
        raw = raw.copy("K") if type(raw) is np.ndarray else copy_arrays(raw)
        first, sent, slots = memory["due"], self._sent, None
        if self._by_env_id:
            self._slots = slots = np.array(info["env_id"])
            first, sent = first[slots], take_rows(sent, slots)
        done = np.logical_or(terminated, truncated)
        if memory["doubtful"] is not None:
            first = first | (memory["doubtful"] & ~done & (reward == 0))
            memory["doubtful"] = None
        if 1 in first.tobytes() and any(np.asarray(reward)[first].tobytes()):
            reward = np.where(first, 0, reward)  # a reward wrapper has added to a reset row's 0
        same_step = self.autoreset_mode is _SAME_STEP
        due = np.zeros_like(done) if same_step else done
        if slots is None:
            memory["due"] = due
        else:
            memory["due"][slots] = due
        self.first = first
        ends = 1 in done.tobytes()
        if ends:
            self._finals.check_mode(info, self.autoreset_mode)
        restarts = ends and same_step
        event = EnvStep(
            obs=self._finals.last_obs(raw, done, info) if restarts else raw,
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            first=first,
            action=sent[0],
            policy_action=sent[1],
            info=self._finals.last_info(info, done) if restarts else info,
            slots=slots,
            source=feed.source,
        )
        if not restarts:
            feed.bus.emit(event)
            return self._remember(raw, event.obs), event.reward, terminated, truncated, info
        rows = done.nonzero()[0]
        start = EnvStep.start(
            take_rows(raw, rows),
            rows if slots is None else slots[rows],
            self._finals.first_info(info, rows, len(done)),
            feed.source,
        )
        try:
            feed.bus.emit(event)
        finally:  # the environment has begun new episodes, whatever a handler raised
            feed.bus.emit(start)
        obs = raw
        if event.obs is not event.raw_obs:
            obs = with_rows(event.obs, rows, start.obs)
            info = self._finals.with_last_obs(info, event.obs, rows)
        return self._remember(raw, obs), event.reward, terminated, truncated, info

    def _drain(self, mask: Any) -> None:
        """Drop the steps under way, which ale-py's reset would return as first observations."""
        rows = len(self.first)
        if self._in_flight and mask is not None:
            raise RuntimeError("the last actions are still under way: call recv first")
        if self._in_flight % rows:
            raise RuntimeError(
                "steps are under way that would be taken for first observations; a second reset "
                "works only if batch_size divides num_envs"
            )
        while self._in_flight:
            self.env.recv()  # type: ignore[attr-defined]
            self._in_flight -= rows

    def _remember(self, raw: Any, obs: Any) -> Any:
        # The caller may write into what it is given, so it gets a copy.
        self._memory["raw"], self._memory["obs"] = raw, obs
        return obs.copy("K") if type(obs) is np.ndarray else copy_arrays(obs)

    def _by_slot(self, actions: Any) -> Any:
        """Keep each slot's actions until its own row comes back."""
        actions = map_leaves(np.asarray, actions)
        kept = self._sent or map_leaves(
            lambda leaf: np.zeros((self.num_envs, *leaf.shape[1:]), leaf.dtype), actions
        )
        return with_rows(kept, self._slots, actions)

    def _checked_mask(self, options: dict[str, Any] | None) -> Any:
        """Return the mask of a partial reset, or `None` for a reset of all slots."""
        if not options or "reset_mask" not in options:
            return None
        mask = options["reset_mask"]
        is_flags = isinstance(mask, np.ndarray) and mask.dtype == bool
        if not is_flags or mask.shape != (self.num_envs,) or not mask.any():
            raise ValueError(
                f"reset_mask must be a bool array of shape ({self.num_envs},) with at least one "
                f"slot set, found {mask!r}"
            )
        if mask.all():
            return None
        if self._by_env_id:
            raise ValueError("a partial reset needs batch_size to equal num_envs")
        if self._memory["due"] is None:
            raise ResetNeeded("the first reset must cover every slot")
        return mask

    def _refuse_other_changes(self, raw: Any, mask: Any) -> None:
        others = (~mask).nonzero()[0]
        before, after = take_rows(self._memory["raw"], others), take_rows(raw, others)
        for old, new in zip(leaves(before), leaves(after), strict=True):
            if not np.array_equal(old, new, equal_nan=np.asarray(old).dtype.kind == "f"):
                self._memory["due"] = None  # where the episodes stand is no longer known
                raise RuntimeError(
                    f"{type(self.env.unwrapped).__name__} changed slots outside reset_mask, so it "
                    "has no partial reset; reset every slot, or build it with "
                    "vectorization_mode='sync'"
                )
