"""What a runner's environments were given and gave, before RLlib's connectors rewrite it.

RLlib's hooks show only rewritten observations and rewards, never the action that reached the
environment, and not every reward of a multi-agent game. So `step` and `reset` are watched, on the
one environment object, and the hooks read the latest values here.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from rlbus.utils.trees import copy_arrays, take_rows


class Raw(NamedTuple):
    """One environment's latest step or reset. In a multi-agent one, each is a dict by agent."""

    obs: Any
    info: Any
    action: Any = None
    reward: Any = None
    terminated: Any = None
    truncated: Any = None


class Tap:
    """Watches a vector environment, or with `is_vector=False` one of its members."""

    def __init__(self, env: Any, *, is_vector: bool, is_multi_agent: bool) -> None:
        self.is_multi_agent = is_multi_agent
        self._is_vector = is_vector
        self._latest = Raw(None, None)
        self._read: dict[int, Raw] = {}
        self._points: dict[int, float] = defaultdict(float)
        self._ended: set[int] = set()
        # Only a vector in this process has `envs`.
        for index, member in enumerate(getattr(env.unwrapped, "envs", ()) if is_vector else [env]):
            if hasattr(emulator := getattr(member, "unwrapped", None), "ale"):
                self._count_points(emulator, index)
        step, reset = env.step, env.reset

        # Copied, since environments reuse their buffers and connectors may write into them.
        def watched_step(action: Any) -> Any:
            given = copy_arrays(action)
            self._points.clear()
            self._ended.clear()
            obs, reward, terminated, truncated, info = result = step(action)
            self._latest = Raw(copy_arrays(obs), info, given, reward, terminated, truncated)
            return result

        def watched_reset(**options: Any) -> Any:
            self._points.clear()
            self._ended.clear()
            obs, info = result = reset(**options)
            self._latest = Raw(copy_arrays(obs), info)
            return result

        env.step, env.reset = watched_step, watched_reset

    def points(self, env_index: int) -> float | None:
        """Return what an Atari emulator paid in the latest call, or `None` if its game ended."""
        index = env_index if self._is_vector else 0
        return None if index in self._ended else self._points[index]

    def has_unread_step(self, env_index: int) -> bool:
        return self._latest.action is not None and self._read.get(env_index) is not self._latest

    def read(self, env_index: int) -> Raw:
        raw = self._read[env_index] = self._latest
        if self._is_vector:
            raw = Raw(*(take_rows(batch, env_index) for batch in raw))
        return raw._replace(obs=copy_arrays(raw.obs), info=copy_arrays(raw.info or {}))

    def _count_points(self, emulator: Any, index: int) -> None:
        """Wrappers such as `EpisodicLifeEnv` take steps within `reset`, and drop their rewards."""
        step = emulator.step

        def counted_step(action: Any) -> Any:
            _, reward, terminated, truncated, _ = result = step(action)
            self._points[index] += float(reward)
            if terminated or truncated:
                self._ended.add(index)
            return result

        emulator.step = counted_step
