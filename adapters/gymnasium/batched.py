"""A `gymnasium.Env` that steps a whole batch, as Isaac Lab's does, seen as a vector environment."""

from typing import Any

from gymnasium import Env
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


def is_batched(env: Env[Any, Any]) -> bool:
    """Tell such an environment from a single one, and refuse a batch that does not say it is."""
    core = env.unwrapped
    if getattr(core, "is_vector_env", False):
        return True
    if hasattr(core, "single_action_space") and getattr(core, "num_envs", 1) > 1:
        raise TypeError(
            f"{type(core).__name__} steps a batch, and is no vector environment; put ManiSkill's "
            "in a ManiSkillVectorEnv, and give any other to rlbus.adapters.Stream"
        )
    return False


class BatchedEnv(VectorEnv[Any, Any, Any]):
    """Its infos are those of the step, on the rows that end too. It may give no `final_obs`."""

    def __init__(self, env: Env[Any, Any]) -> None:
        self.env = env
        self.num_envs = env.get_wrapper_attr("num_envs")
        self.single_observation_space = env.get_wrapper_attr("single_observation_space")
        self.single_action_space = env.get_wrapper_attr("single_action_space")
        # Isaac Lab's direct environments declare the policy's part alone, and give the whole dict.
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = env.action_space
        # gymnasium's vectors write their mode into the metadata that all plain environments share.
        self.metadata = {} if env.metadata is Env.metadata else dict(env.metadata)
        self.render_mode = env.render_mode
        if hasattr(env.unwrapped, "episode_length_buf"):  # older releases declare no mode
            self.metadata.setdefault("autoreset_mode", AutoresetMode.SAME_STEP)

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def render(self) -> Any:
        return self.env.render()

    def close_extras(self, **options: Any) -> None:
        self.env.close()  # type: ignore[no-untyped-call]

    def __del__(self) -> None:
        """The environment is not this one's to close."""
