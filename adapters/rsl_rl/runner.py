"""An rsl_rl runner's learning as a run on the bus, and its state for checkpoints."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from rsl_rl import runners
from rsl_rl.algorithms import PPO
from rsl_rl.runners import OnPolicyRunner

from rlbus.adapters.patching import replaced
from rlbus.adapters.rsl_rl import private
from rlbus.adapters.rsl_rl.env import BusVecEnv
from rlbus.adapters.rsl_rl.exporting import include_pipeline
from rlbus.adapters.rsl_rl.scaling import RawMirror
from rlbus.connectors import ConnectorError
from rlbus.events import Bus, EnvStep, EvaluateEnd, EvaluateStart, LearnEnd, Priority, TrainResult
from rlbus.utils.checks import check_count, check_instance
from rlbus.utils.types import State

_OFF_POLICY = getattr(runners, "OffPolicyRunner", ())  # from version 6


def learn(
    runner: OnPolicyRunner, bus: Bus, iterations: int, *, init_at_random_ep_len: bool = False
) -> None:
    """Run a runner's own learning loop, with a `LearnEnd` and a `TrainResult` for each iteration.

    A result holds the losses, the algorithm's statistics and the means of the environment's
    `extras["log"]`, under the names that rsl_rl logs them by. Outside `bus.run` it opens a run of
    its own. When the bus asks to stop, it returns after that iteration, and the runner's logs and
    last model are finished as if it had been the last.

    A symmetry function gets the simulator's values, and from now on the runner's exports include
    the pipeline.

    Args:
        runner: A runner that was built on `wrap(env, bus)`.
        bus: That environment's bus.
        iterations: The most iterations to run in this call.
        init_at_random_ep_len: As for the runner's own `learn`. The episodes that it shortens are
            aborted when they end, and not scored.

    Raises:
        ValueError: The runner's environment is not on this bus, or the runner has several ranks
            and the bus has no `Distributed`.
        ConnectorError: An off-policy runner has a pipeline whose statistics are not frozen, or
            the pipeline cannot be undone for a symmetry function.
    """
    env = check_instance("runner", runner, OnPolicyRunner).env
    iterations = check_count("iterations", iterations, 0)
    if not isinstance(env, BusVecEnv) or env.bus is not bus:
        raise ValueError("build the runner on rlbus.adapters.rsl_rl.wrap(env, bus), with this bus")
    if runner.is_distributed and bus.ranks is None:
        raise ValueError(
            "a stop on one of the runner's ranks would leave the others waiting; once it is built, "
            "call bus.add(rlbus.adapters.torch.Distributed())"
        )
    if isinstance(runner, _OFF_POLICY) and env.pipeline and env.pipeline.is_updating:
        raise ConnectorError(
            "the replay buffer would mix observations that were normalised by different "
            "statistics; set pipeline.training = False, or use the models' obs_normalization"
        )

    def goes_on(metrics: dict[str, Any]) -> bool:
        metrics = bus.emit(LearnEnd(metrics=metrics)).metrics
        bus.emit(TrainResult(result={**env.take_logged(), **metrics}, algorithm=runner))
        runner.alg.train_mode()  # `get_inference_policy`, in an evaluation, turns it off
        return not bus.stop_requested

    include_pipeline(runner)
    with ExitStack() as stack:
        symmetry = getattr(runner.alg, "symmetry", None)
        if symmetry is not None and env.pipeline is not None:
            mirror = RawMirror(symmetry.data_augmentation_func, env.pipeline, runner.device)
            stack.enter_context(replaced(symmetry, data_augmentation_func=mirror))
        if bus.run_name is None:
            stack.enter_context(bus.run(type(runner.alg).__name__, runner.cfg))
        if bus.stop_requested or not iterations:
            return
        if runner.alg.get_policy().is_recurrent:
            stack.enter_context(bus.add(_KeepMemory(runner.alg.get_policy()), source="eval"))
        stack.enter_context(private.on_each_iteration(runner, goes_on))
        runner.learn(iterations, init_at_random_ep_len)


class RunnerState:
    """A runner's networks, optimisers, learning rate and iteration, for `Checkpoint(objects=...)`.

    It holds what `runner.save` would write. A replay buffer is no part of that. If a subclass has
    its own `save` or `load`, they are called, on a temporary file. From now on the runner's exports
    include the pipeline.

    Args:
        runner: The runner to save and restore.
    """

    def __init__(self, runner: OnPolicyRunner) -> None:
        self._runner = check_instance("runner", runner, OnPolicyRunner)
        include_pipeline(runner)

    def state_dict(self) -> State:
        """Return the runner's state, with its tensors.

        Raises:
            ValueError: The runner's own `save` spreads its state over several files.
        """
        runner = self._runner
        methods = (getattr(method, "__func__", None) for method in (runner.save, runner.load))
        if tuple(methods) == (OnPolicyRunner.save, OnPolicyRunner.load):
            return {"algorithm": runner.alg.save(), "iteration": runner.current_learning_iteration}
        with tempfile.TemporaryDirectory() as folder, private.without_uploads(runner):
            path = Path(folder, "model_0.pt")
            runner.save(str(path))
            for other in path.parent.glob(f"{path.stem}*"):
                if other != path and ".onnx" not in other.suffixes:
                    raise ValueError(
                        f"{type(runner).__name__}.save writes {other.name} beside {path.name}, "
                        "which a checkpoint would lose; put what it holds in save's infos"
                    )
            # It was written just now, from live objects. The checkpoint refuses all but data.
            return {"file": torch.load(path, weights_only=False)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Give the runner what `state_dict` returned."""
        runner = self._runner
        if "file" in state:
            with tempfile.TemporaryDirectory() as folder:
                torch.save(state["file"], path := Path(folder, "model_0.pt"))
                runner.load(str(path))
        else:
            runner.alg.load(state["algorithm"], None, True)
            runner.current_learning_iteration = state["iteration"]
        if isinstance(runner.alg, PPO):  # or version 5.4 goes back to the config's rate
            runner.alg.learning_rate = runner.alg.optimizer.param_groups[0]["lr"]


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
