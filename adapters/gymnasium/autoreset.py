"""A translator for each autoreset mode, from the environment's steps to the one form of event."""

from typing import Any

from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from rlbus import kernels
from rlbus.adapters import crossing
from rlbus.adapters.feed import Actions, Feed
from rlbus.adapters.gymnasium.final_steps import FinalSteps
from rlbus.events import EnvReset, EnvStep, EpisodeCreated
from rlbus.utils.trees import take_rows, with_rows
from rlbus.utils.types import Flags, Info, Slots, Tree


class Translator:
    """Emits a step as it came. `memory["due"]` marks the slots whose next row is a first one."""

    mode: AutoresetMode

    def __init__(self, feed: Feed, env: VectorEnv[Any, Any, Any], finals: FinalSteps) -> None:
        self.feed, self.memory, self.env, self.finals = feed, feed.memory, env, finals

    def note_reset(self, mask: Flags) -> None:
        """Hear that the caller resets these slots."""

    def act(self, actions: Tree, extras: Any, slots: Slots | None) -> Actions:
        """Emit what comes before a step, and return its actions."""
        return self.feed.choose(actions, extras, slots)

    def emit(self, step: EnvStep) -> tuple[Tree, Info]:
        """Emit a step, and return the observations and the info that the policy gets."""
        self.memory["due"][_rows_of(step)] = self._ended(step)
        self.feed.emit(step)
        return step.obs, step.info

    def _ended(self, step: EnvStep) -> Flags:
        """Return the rows that end, or raise if the way in which they do belies the mode."""
        done: Flags = step.terminated | step.truncated
        expected = self.mode is AutoresetMode.SAME_STEP
        if self.finals.are_in(step.info) != expected and kernels.any_set(done):
            raise RuntimeError(
                f"the autoreset mode is {self.mode.value}, but an episode ended "
                f"{'without' if expected else 'with'} final_obs in its info; "
                "give wrap the right autoreset_mode"
            )
        return done


class Disabled(Translator):
    """A slot that has ended waits for the caller's reset."""

    mode = AutoresetMode.DISABLED

    def act(self, actions: Tree, extras: Any, slots: Slots | None) -> Actions:
        if ended := self.memory["due"].nonzero()[0].tolist():
            raise ResetNeeded(
                f"slots {ended} have ended and autoreset is disabled: "
                "call reset(options={'reset_mask': ...}) first"
            )
        return super().act(actions, extras, slots)


class NextStep(Translator):
    """The step after an ending drops that slot's action, and gives its first observation."""

    mode = AutoresetMode.NEXT_STEP

    def note_reset(self, mask: Flags) -> None:
        # Without shared memory, a worker may still carry out an autoreset that this one replaces.
        inner, due, doubtful = self.env.unwrapped, self.memory["due"], self.memory["doubtful"]
        if isinstance(inner, AsyncVectorEnv) and not inner.shared_memory and due is not None:
            self.memory["doubtful"] = due & mask | (False if doubtful is None else doubtful)

    def act(self, actions: Tree, extras: Any, slots: Slots | None) -> Actions:
        sent = super().act(actions, extras, slots)
        bus, source, due = self.feed.bus, self.feed.source, self.memory["due"]
        # The tracker always hears `EnvReset`, but for ended slots it only creates episodes.
        if kernels.any_set(due) and (
            bus.count_handlers(EnvReset, source) > 1 or bus.hears(EpisodeCreated, source)
        ):
            resets = due.nonzero()[0] if slots is None else slots[due[slots]]
            if len(resets):
                bus.emit(EnvReset(slots=resets, source=source))
        return sent

    def emit(self, step: EnvStep) -> tuple[Tree, Info]:
        if self.memory["doubtful"] is not None:
            idle = ~(step.terminated | step.truncated) & (step.reward == 0)
            step.first |= self.memory["doubtful"] & idle
            self.memory["doubtful"] = None
        # A wrapper may have added to a reset row's 0.
        step.reward = step.raw_reward = kernels.clear_rows(step.reward, step.first)
        return super().emit(step)


class SameStep(Translator):
    """A row that ends holds the next episode's first observation, so it becomes two rows."""

    mode = AutoresetMode.SAME_STEP

    def emit(self, step: EnvStep) -> tuple[Tree, Info]:
        self.memory["due"][_rows_of(step)] = False
        done, raw, info, finals = self._ended(step), step.obs, step.info, self.finals
        rows = done.nonzero()[0]
        if not rows.size:
            self.feed.emit(step)
            return step.obs, info
        slots = rows if step.slots is None else step.slots[rows]
        first_info = finals.first_info(info, rows, len(done))
        start = EnvStep.start(take_rows(raw, rows), slots, first_info, step.source)
        step.obs = step.raw_obs = finals.last_obs(raw, done, info)
        step.info = finals.last_info(info, done)
        self.feed.emit(step, start)
        if step.obs is step.raw_obs:
            return raw, info
        lasts = crossing.in_kind_of(raw, step.obs)
        return with_rows(lasts, rows, start.obs), finals.with_last_obs(info, lasts, rows)


TRANSLATORS = {cls.mode: cls for cls in (Disabled, NextStep, SameStep)}


def _rows_of(step: EnvStep) -> Any:
    return slice(None) if step.slots is None else step.slots
