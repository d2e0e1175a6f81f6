"""The wrapper of a vector environment."""

from itertools import zip_longest
from typing import Any, cast

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from rlbus import kernels
from rlbus.adapters import crossing, overwriting
from rlbus.adapters.feed import ClosedOnExit, closed_on_error
from rlbus.adapters.gymnasium import layers
from rlbus.adapters.gymnasium.batched import BatchedEnv
from rlbus.adapters.gymnasium.final_steps import FinalSteps, final_name, split_info, without_finals
from rlbus.adapters.gymnasium.ragged import Ragged
from rlbus.adapters.scores import follow_scores
from rlbus.adapters.stream import Stream, StreamStep
from rlbus.connectors import Pipeline
from rlbus.events import Bus, SubEnvironmentCreated
from rlbus.events.types.infos import take_info
from rlbus.utils import arrays
from rlbus.utils.trees import copy_arrays, is_container, leaves, take_rows, tensor_in, with_rows
from rlbus.utils.types import Array, Flags, Info, Slots, Space, Tree

Step = tuple[Tree, Array, Array, Array, Info]


class BusVectorEnv(ClosedOnExit, VectorWrapper):
    """What `wrap` returns for a vector environment.

    `autoreset_mode` is the mode that it follows. `first` tells which rows of the last `reset` or
    `step` held an episode's first observation in place of a transition: a trajectory's `first`.
    Around ale-py and envpool, it has their `send` and `recv` too.
    """

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        bus: Bus,
        pipeline: Pipeline | None,
        source: str,
        history: int | None,
        mode: AutoresetMode | None,
    ) -> None:
        super().__init__(env)
        self.autoreset_mode, is_doubtful = layers.mode_of(env, mode)
        self._is_same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        self._is_disabled = self.autoreset_mode is AutoresetMode.DISABLED
        self._depends_on_recorder = layers.depends_on_recorder(env, self.autoreset_mode)
        self._is_lost = False  # a reset has failed, so where the episodes stand is not known
        self._stream = stream = Stream(
            bus,
            pipeline,
            observation_space=env.single_observation_space,
            action_space=env.single_action_space,
            num_envs=env.num_envs,
            autoreset=self.autoreset_mode,
            source=source,
            history=history,
            env=env,
        )
        stream.doubts_autoreset = is_doubtful
        # `obs` is the policy's last batch, if that is not raw, which a partial reset repeats.
        stream.memory.update(obs=None, doubtful=None)
        self.single_observation_space = cast(Space, stream.observation_space)
        self.single_action_space = cast(Space, stream.action_space)
        self.first = np.ones(self._count_rows(), bool)
        if self.single_observation_space is not env.single_observation_space:
            self.observation_space = self._batched(self.single_observation_space)
        # ManiSkill gives a vector of one a single environment's action space.
        if self.single_action_space != env.single_action_space or layers.is_maniskill(env):
            self.action_space = self._batched(self.single_action_space)
        self._finals = FinalSteps(env.single_observation_space)
        self._raw_obs = Ragged(env.single_observation_space, "the environment's observation")
        self._obs = Ragged(self.single_observation_space, "the pipeline's observation")
        self._actions = Ragged(self.single_action_space, "the action")
        self._env_actions = Ragged(env.single_action_space, "the environment's action")
        with closed_on_error(stream):
            self._meet_members(bus, source)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Tree, dict[str, Any]]:
        """Reset every slot, and abort the open episodes.

        `options["reset_mask"]`, or ManiSkill's `options["env_idx"]`, resets some slots alone.
        """
        stream, options = self._stream, options and dict(options)  # gymnasium takes the mask out
        mask = self._checked_mask(options)
        slots, due = mask.nonzero()[0], stream.due
        if options and "reset_mask" in options and layers.is_maniskill(self.env):
            del options["reset_mask"]
            options["env_idx"] = arrays.like(slots, tensor_in(stream.raw_obs))
        is_checked = not mask.all() and "env_idx" not in (options or ())
        self._is_lost = True
        stream.expect_reset(slots)
        given, info = self.env.reset(seed=seed, options=options)
        raw = self._raw_obs.for_bus(given)
        if is_checked:
            self._refuse_other_changes(raw, mask)
        self._is_lost, self.first = False, mask.copy()
        self._note_cancelled(due, mask)
        if mask.all():
            return self._hand_back(stream.reset(raw, info), stream.is_raw), info
        rows = stream.reset(take_rows(raw, slots), take_info(info, slots, len(mask)), slots=slots)
        before = stream.memory["obs"]
        obs = with_rows(raw if before is None else before, slots, rows)
        return self._hand_back(obs, stream.is_raw and before is None), info

    def step(self, actions: Tree, extras: dict[str, Tree] | None = None) -> Step:
        """Step with the policy's actions. `extras` holds its other outputs, such as its state."""
        return self._receive(self.env.step(self._act(actions, extras, None)), None)

    def close(self, **kwargs: Any) -> None:
        """Abort the open episodes, leave the bus, and close the environment."""
        try:
            self._stream.close()
        finally:
            self.env.close(**kwargs)

    def __del__(self) -> None:
        """Emit nothing from the garbage collector. The environment closes itself."""

    def _count_rows(self) -> int:
        return self.env.num_envs

    def _batched(self, space: Space) -> Space:
        return batch_space(space, len(self.first))

    def _meet_members(self, bus: Bus, source: str) -> None:
        core, stream = self.env.unwrapped, self._stream
        call = core.call if isinstance(core, SyncVectorEnv | AsyncVectorEnv) else None
        follow_scores(stream, bus, call)
        is_alone = not (call and any(call("has_wrapper_attr", "episode_returns")))
        if self._depends_on_recorder is False and is_alone:
            stream.tracker.expects_reports = False  # at best, it sums what the tracker sums
        if self._is_same_step and isinstance(core, SyncVectorEnv):
            overwriting.keep_last_observations(core.envs, stream.leaving)
        self._may_overwrite = self._is_same_step and isinstance(core, AsyncVectorEnv)
        for index, member in enumerate(getattr(core, "envs", ())):
            bus.emit(SubEnvironmentCreated(env_index=index, sub_environment=member, source=source))

    def _act(self, actions: Tree, extras: dict[str, Tree] | None, slots: Slots | None) -> Tree:
        due = self._stream.due
        if due is None or self._is_lost:
            raise ResetNeeded("no episode is running: call reset before step")
        if self._is_disabled and kernels.any_set(due):
            raise ResetNeeded(
                f"slots {due.nonzero()[0].tolist()} have ended and autoreset is disabled: "
                "call reset(options={'reset_mask': ...}) first"
            )
        given = self._actions.for_bus(actions)
        for_env = self._stream.act(given, extras, slots=slots)
        return actions if for_env is given else self._env_actions.for_gymnasium(for_env)

    def _receive(self, result: Step, slots: Slots | None, heard: Info = None) -> Step:
        """`heard` is the info for the bus, if that is not the environment's."""
        stream = self._stream
        given, reward, terminated, truncated, info = result
        raw = self._raw_obs.for_bus(given)
        if self._is_same_step:
            step, info = self._same_step(raw, result, slots)
        else:
            if stream.memory["doubtful"] is not None:
                self._settle_doubts(reward, terminated, truncated)
            final = final_name(info) if info else None  # any would show the mode to be wrong
            own = heard or info
            step = stream.step(raw, reward, terminated, truncated, final, own, slots=slots)
        self.first = step.first
        return self._hand_back(step.obs, stream.is_raw), step.reward, terminated, truncated, info

    def _same_step(self, raw: Tree, result: Step, slots: Slots | None) -> tuple[StreamStep, Info]:
        outcome, reward, info = result[1:4], result[1], result[4]
        if is_tensor := arrays.is_tensor(reward):  # in one transfer, for here and for the stream
            outcome = crossing.outcome(*outcome, shape=np.shape(reward))
        done = np.logical_or(outcome[1], outcome[2])
        rows, last, own, first_info = done.nonzero()[0], None, info, None
        name = final_name(info) if rows.size else None
        if name is not None:
            last = self._finals.last_obs(raw, rows, info, name)
            if self._may_overwrite:
                self._refuse_overwritten(take_rows(last, rows), take_rows(raw, rows))
        if type(self.env) is BatchedEnv and "final_info" not in info:
            own = without_finals(info)
        elif name is not None:
            own, first_info = split_info(info, done)
        if rows.size and name is None and not self._may_lack_finals():
            raise RuntimeError(
                "the autoreset mode is 'same_step', but an episode ended without final_obs in its "
                "info; give wrap the right autoreset_mode, or if the environment does reset in "
                "that step, use rlbus.adapters.Stream"
            )
        step = self._stream.step(raw, *outcome, last, own, slots=slots, first_info=first_info)
        if is_tensor:
            is_same = np.array_equal(step.reward, outcome[0])
            step.reward = arrays.copy(reward) if is_same else arrays.like(step.reward, reward)
        if name is not None and not self._stream.is_raw:
            info = self._finals.with_last_obs(info, step.next_obs, rows, name)
        return step, info

    def _may_lack_finals(self) -> bool:
        declared = self.env.metadata.get("autoreset_mode")
        return isinstance(self.env, BatchedEnv) and declared is AutoresetMode.SAME_STEP

    def _refuse_overwritten(self, last: Tree, first: Tree) -> None:
        if any(map(_are_equal, leaves(last), leaves(first))):
            overwriting.refuse_overwriting(cast(AsyncVectorEnv, self.env.unwrapped).env_fns[0])
        self._may_overwrite = False

    def _hand_back(self, obs: Tree, is_raw: bool) -> Tree:
        """Return what the caller may write into."""
        self._stream.memory["obs"] = None if is_raw else obs
        return self._obs.for_gymnasium(obs if is_raw else copy_arrays(obs))

    def _checked_mask(self, options: dict[str, Any] | None) -> Flags:
        """Return the slots that a reset covers."""
        options, everyone = options or {}, np.ones(self.num_envs, bool)
        mask: Flags = arrays.to_host(options.get("reset_mask", everyone))
        # gymnasium's own vectors pass any other option on to each of their environments.
        if "env_idx" in options and not hasattr(self.env.unwrapped, "autoreset_mode"):
            mask = ~everyone
            mask[arrays.to_host(options["env_idx"])] = True
        is_flags = isinstance(mask, np.ndarray) and mask.dtype == bool
        if not is_flags or mask.shape != (self.num_envs,) or not mask.any():
            raise ValueError(
                f"reset_mask must be a bool array of shape ({self.num_envs},) with at least one "
                f"slot set, found {mask!r}"
            )
        if not mask.all():
            if self._stream.due is None or self._is_lost:
                raise ResetNeeded("the first reset must cover every slot")
            if self._depends_on_recorder:
                raise ValueError(layers.MISCOUNTED.format("after a partial reset"))
        return mask

    def _refuse_other_changes(self, raw: Tree, mask: Flags) -> None:
        others = (~mask).nonzero()[0]
        if not _are_equal(take_rows(self._stream.raw_obs, others), take_rows(raw, others)):
            raise RuntimeError(
                f"{type(self.env.unwrapped).__name__} changed slots outside reset_mask, so it has "
                "no partial reset; reset every slot, or build it with vectorization_mode='sync'"
            )

    def _note_cancelled(self, due: Flags | None, mask: Flags) -> None:
        """Without shared memory, a worker may still make the autoreset that a reset replaced."""
        core, memory = self.env.unwrapped, self._stream.memory
        is_next_step = self.autoreset_mode is AutoresetMode.NEXT_STEP
        if is_next_step and isinstance(core, AsyncVectorEnv) and not core.shared_memory:
            earlier = False if memory["doubtful"] is None else memory["doubtful"]
            memory["doubtful"] = None if due is None else due & mask | earlier

    def _settle_doubts(self, reward: Array, terminated: Array, truncated: Array) -> None:
        doubtful, self._stream.memory["doubtful"] = self._stream.memory["doubtful"], None
        reward, *flags = crossing.outcome(reward, terminated, truncated, doubtful.shape)
        if (again := doubtful & (reward == 0) & ~np.logical_or(*flags)).any():
            self._stream.expect_reset(again.nonzero()[0])


def _are_equal(one: Tree, other: Tree) -> bool:
    for pair in zip_longest(leaves(one, is_container), leaves(other, is_container)):
        old, new = map(arrays.to_host, pair)
        if not np.array_equal(old, new, equal_nan=np.asarray(old).dtype.kind == "f"):
            return False
    return True
