"""ale-py and envpool, which step through `send` and `recv`, and may give whichever slots are ready.

With `batch_size` below `num_envs`, a row's slot is `info["env_id"]`, and the slots that `reset` did
not return give their first observation in a later step.
"""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from rlbus.adapters.gymnasium.vector import BusVectorEnv, Step
from rlbus.adapters.scores import LIVES
from rlbus.events.types.infos import take_info
from rlbus.utils import arrays
from rlbus.utils.trees import take_rows
from rlbus.utils.types import Array, Flags, Info, Slots, Space, Tree

_NOTHING_SENT = "no actions are waiting for their results: call send before recv"


def is_envpool(env: VectorEnv[Any, Any, Any]) -> bool:
    return hasattr(env.unwrapped, "all_env_ids") and hasattr(env.unwrapped, "async_reset")


def is_ale(env: VectorEnv[Any, Any, Any]) -> bool:
    return hasattr(env.unwrapped, "send") and hasattr(env.unwrapped, "batch_size")


class BusPool(BusVectorEnv):
    """Knows which slots the last call returned, and which are under way."""

    env: Any
    _repeats_others: bool
    """Whether a partial reset returns the other slots' rows too."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stream.doubts_autoreset = False
        self._is_partial = len(self.first) < self.num_envs
        self._slots: Slots | None = None  # of the last call's rows, if those are not all in order
        self._busy: Flags = np.zeros(self.num_envs, bool)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Tree, dict[str, Any]]:
        """Reset every slot, or those of `options["reset_mask"]`, and abort their open episodes."""
        mask = self._checked_mask(options)
        if not mask.all() and self._is_partial:
            raise ValueError("a partial reset needs batch_size to equal num_envs")
        if not mask.all():
            self._check_idle(None)
        self._drain()
        if not self._is_partial and (mask.all() or self._repeats_others):
            return super().reset(seed=seed, options=options)
        self._is_lost = True
        self._stream.expect_reset(mask.nonzero()[0])
        obs, info = self.env.reset(seed=seed, options=options)
        self._is_lost, self._busy = False, mask.copy()
        slots = self._arrive(info)
        self.first = np.ones(len(info["env_id"]), bool)
        obs = self._stream.reset(obs, info, slots=slots)
        return self._hand_back(obs, self._stream.is_raw), info

    def _check_idle(self, slots: Slots | None) -> None:
        if self._busy[_rows(slots)].any():
            raise RuntimeError("the last actions are still under way: call recv first")

    def _arrive(self, info: Info) -> Slots | None:
        """Return the slots of a result's rows."""
        slots = np.array(info["env_id"], np.intp)
        self._busy[slots] = False
        self._slots = slots if self._is_partial else None
        is_whole = len(slots) == self.num_envs and (slots[1:] > slots[:-1]).all()
        return None if is_whole else slots

    def _drain(self) -> None:
        """Drop the steps under way, which a reset would return as first observations."""
        calls, rest = divmod(np.count_nonzero(self._busy), self._count_rows())
        if rest and self._is_partial:
            raise RuntimeError(
                "steps are under way that would be taken for first observations; a second reset "
                "works only if batch_size divides num_envs"
            )
        for _ in range(calls + bool(rest)):
            self.env.unwrapped.recv()
        self._slots, self._busy = None, np.zeros(self.num_envs, bool)


def _check_settings(settings: dict[str, Any]) -> None:
    """ale-py's vector keeps none of them, so they are known only if `make_vec` built it."""
    if settings.get("reward_clipping", True):
        raise ValueError(
            "ale-py clips rewards by default, and its returns are then no game's score; build it "
            "with gymnasium.make_vec(..., reward_clipping=False), since only that records the "
            "setting, and put ClipReward(sign=True) in the pipeline"
        )
    if settings.get("episodic_life"):
        raise ValueError(f"this emulator is refused, as {LIVES}")
    if settings.get("life_loss_info"):
        raise ValueError("life_loss_info flags a lost life as the game's end, so turn it off")


class BusAtariEnv(BusPool):
    """What `wrap` returns for ale-py's vector. Actions go to the slots of the last rows."""

    _repeats_others = True

    def __init__(self, env: Any, *arguments: Any) -> None:
        if hasattr(env.unwrapped, "ale"):
            _check_settings(getattr(env.unwrapped.spec, "kwargs", {}))
        super().__init__(env, *arguments)

    def step(self, actions: Tree, extras: dict[str, Tree] | None = None) -> Step:
        """Step with the policy's actions. `extras` holds its other outputs, such as its state."""
        self._check_idle(self._slots)
        result = self.env.step(self._act(actions, extras, self._slots))
        self._busy[_rows(self._slots)] = True
        return self._receive(result, self._arrive(result[-1]))

    def send(self, actions: Tree, extras: dict[str, Tree] | None = None) -> None:
        """The first half of `step`."""
        self._check_idle(self._slots)
        self.env.send(self._act(actions, extras, self._slots))
        self._busy[_rows(self._slots)] = True

    def recv(self) -> Step:
        """The second half of `step`."""
        if not self._busy[_rows(self._slots)].all():
            raise RuntimeError(_NOTHING_SENT)
        result = self.env.recv()
        return self._receive(result, self._arrive(result[-1]))

    def _count_rows(self) -> int:
        return self.env.unwrapped.batch_size or self.num_envs


class BusEnvPool(BusPool):
    """What `wrap` returns for envpool. Its partial reset returns those slots' rows alone."""

    _repeats_others = False

    def __init__(self, env: Any, *arguments: Any) -> None:
        config = env.unwrapped.config
        if env is not env.unwrapped and env.unwrapped.is_async:
            raise ValueError(
                f"{type(env).__name__} cannot tell envpool which slots its actions are for; wrap "
                "the pool itself, or let batch_size equal num_envs"
            )
        super().__init__(env, *arguments)
        self._games = None
        if config.get("reward_clip") or config.get("episodic_life"):
            self._games = _Games(self.num_envs)
            self._stream.tracker.expects_reports = True

    def reset(
        self, env_id: Array = None, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Tree, dict[str, Any]]:
        """Reset every slot, or those of `env_id` or `options["reset_mask"]`."""
        if env_id is not None:
            mask = np.zeros(self.num_envs, bool)
            mask[env_id] = True
            options = {**(options or {}), "reset_mask": mask}
        obs, info = super().reset(seed=seed, options=options)
        if self._games is not None and not self.env.unwrapped.config["episodic_life"]:
            self._games.forget(self._checked_mask(options))
        if env_id is None or self._is_partial:
            return obs, info
        order = np.argsort(np.argsort(np.ravel(env_id)))  # a mask gives them in rising order
        return take_rows(obs, order), take_info(info, order, len(order))

    def async_reset(self) -> None:
        """Begin to reset every slot. `recv` then gives their first observations."""
        self._drain()
        self._stream.expect_reset()
        self.env.async_reset()
        self._is_lost, self._busy[:] = False, True
        if self._games is not None and not self.env.unwrapped.config["episodic_life"]:
            self._games.forget(self._busy)

    def step(self, actions: Tree, extras: Any = None, env_id: Array = None) -> Step:
        """Step the slots of `env_id`, which may be second. By default, those of the last rows."""
        if self.env is not self.env.unwrapped:  # a wrapper has only `step`
            return self._take(self.env.step(self._act(actions, extras, None)))
        self.send(actions, extras, env_id)
        return self.recv()

    def send(self, actions: Tree, extras: Any = None, env_id: Array = None) -> None:
        """The first half of `step`."""
        if arrays.is_array(extras):
            extras, env_id = None, extras
        slots = self._slots if env_id is None else np.asarray(env_id, np.intp)
        self._check_idle(slots)
        self.env.send(self._act(actions, extras, slots), slots)
        self._busy[_rows(slots)] = True

    def recv(self) -> Step:
        """The second half of `step`."""
        if np.count_nonzero(self._busy) < (self._count_rows() if self._is_partial else 1):
            raise RuntimeError(_NOTHING_SENT)  # the pool would wait for ever
        return self._take(self.env.recv())

    def _take(self, result: Step) -> Step:
        *_, truncated, info = result
        heard = None if self._games is None else self._games.reported(info, truncated)
        return self._receive(result, self._arrive(info), heard)

    def _count_rows(self) -> int:
        return self.env.unwrapped.config["batch_size"] or self.num_envs

    def _batched(self, space: Space) -> Space:
        return space  # envpool's own spaces are one slot's


class _Games:
    """Sums the scores of envpool's Atari games, whose infos know nothing of clipping or lives."""

    def __init__(self, size: int) -> None:
        self._scores = np.zeros(size)

    def forget(self, mask: Flags) -> None:
        self._scores[mask] = 0

    def reported(self, info: Info, truncated: Flags) -> Info:
        """Return the info with the games that are over, as `RecordEpisodeStatistics` gives them."""
        slots, is_over = info["env_id"], info["terminated"].astype(bool) | truncated
        scores = self._scores[slots] + info["reward"]
        self._scores[slots] = np.where(is_over, 0, scores)
        return {**info, "episode": {"r": scores}, "_episode": is_over}


def _rows(slots: Slots | None) -> Any:
    return slice(None) if slots is None else slots
