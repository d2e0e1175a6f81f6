"""An rsl_rl runner's learning as a run on the bus, and its state for checkpoints."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from rsl_rl.runners import OffPolicyRunner, OnPolicyRunner

from rlbus.adapters.rsl_rl import private
from rlbus.adapters.rsl_rl.env import BusVecEnv
from rlbus.connectors import ConnectorError
from rlbus.events import Bus, EnvStep, EvaluateEnd, EvaluateStart, LearnEnd, Priority, TrainResult
from rlbus.utils.checks import check_count, check_instance
from rlbus.utils.types import State


def learn(
    runner: OnPolicyRunner, bus: Bus, iterations: int, *, init_at_random_ep_len: bool = False
) -> None:
    """Run a runner's own learning loop, with a `LearnEnd` and a `TrainResult` for each iteration.

    A result holds the losses, the algorithm's statistics and the means of the environment's
    `extras["log"]`, under the names that rsl_rl logs them by. Outside `bus.run` it opens a run of
    its own. When the bus asks to stop, it returns after that iteration, and the runner's logs and
    last model are finished as if it had been the last.

    Args:
        runner: A runner that was built on `wrap(env, bus)`.
        bus: That environment's bus.
        iterations: The most iterations to run in this call.
        init_at_random_ep_len: As for the runner's own `learn`.

    Raises:
        ValueError: The runner's environment is not on this bus.
        ConnectorError: An off-policy runner has a pipeline whose statistics are not frozen.
    """
    env = check_instance("runner", runner, OnPolicyRunner).env
    iterations = check_count("iterations", iterations, 0)
    if not isinstance(env, BusVecEnv) or env.bus is not bus:
        raise ValueError("build the runner on rlbus.adapters.rsl_rl.wrap(env, bus), with this bus")
    if isinstance(runner, OffPolicyRunner) and env.pipeline and env.pipeline.is_updating:
        raise ConnectorError(
            "the replay buffer would mix observations that were normalised by different "
            "statistics; set pipeline.training = False, or use the models' obs_normalization"
        )

    def report(_: object, iteration: int, losses: dict[str, Any], stats: dict[str, Any]) -> None:
        metrics = {**{f"Loss/{key}": value for key, value in losses.items()}, **stats}
        metrics = bus.emit(LearnEnd(metrics=metrics)).metrics
        bus.emit(TrainResult(result={**env.take_logged(), **metrics}, algorithm=runner))
        runner.alg.train_mode()  # `get_inference_policy`, in an evaluation, turns it off
        if bus.stop_requested:
            private.stop_after_logging(runner)

    with ExitStack() as stack:
        if bus.run_name is None:
            stack.enter_context(bus.run(type(runner.alg).__name__, runner.cfg))
        if bus.stop_requested or not iterations:
            return
        if runner.alg.get_policy().is_recurrent:
            stack.enter_context(bus.add(_KeepMemory(runner.alg.get_policy()), source="eval"))
        runner.iteration_callbacks.append(report)
        stack.callback(runner.iteration_callbacks.remove, report)
        stack.enter_context(private.stoppable(runner))
        runner.learn(iterations, init_at_random_ep_len)


class RunnerState:
    """A runner's networks, optimisers, learning rate and iteration, for `Checkpoint(objects=...)`.

    It holds what `runner.save` would write. A replay buffer is no part of that.

    Args:
        runner: The runner to save and restore.
    """

    def __init__(self, runner: OnPolicyRunner) -> None:
        self._runner = check_instance("runner", runner, OnPolicyRunner)

    def state_dict(self) -> State:
        """Return the runner's state, with its tensors."""
        runner = self._runner
        return {"algorithm": runner.alg.save(), "iteration": runner.current_learning_iteration}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Give the runner what `state_dict` returned."""
        self._runner.alg.load(state["algorithm"], None, True)
        self._runner.current_learning_iteration = state["iteration"]


class _KeepMemory:
    """Gives a recurrent policy a blank memory for each evaluated episode, and then its own back."""

    priority = Priority.CONNECT

    def __init__(self, policy: Any) -> None:
        self._policy, self._memory = policy, None

    def on_evaluate_start(self, event: EvaluateStart) -> None:
        self._memory = self._policy.get_hidden_state()
        self._policy.reset()

    def on_env_step(self, event: EnvStep) -> None:
        if event.slots is None and event.first.all():
            self._policy.reset()
        elif event.slots is None:
            with torch.inference_mode():  # the policy may have made its memory in that mode
                self._policy.reset(torch.as_tensor(event.terminated | event.truncated))

    def on_evaluate_end(self, event: EvaluateEnd) -> None:
        self._policy.reset(hidden_state=self._memory)
