"""Putting a trainer on a bus, and taking it off again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from trl import GRPOTrainer, RLOOTrainer

from rlbus.adapters.torch.distributed import Distributed
from rlbus.adapters.trl.callback import BusCallback
from rlbus.adapters.trl.rewards import Rewards
from rlbus.events import Bus
from rlbus.events.rollouts import end_rollouts
from rlbus.utils.checks import check_instance


@contextmanager
def attach(bus: Bus, trainer: GRPOTrainer | RLOOTrainer) -> Iterator[None]:
    """Put a trainer on the bus for the block, in a run of its own unless one is under way.

    Each completion is a rollout. Its scores are the reward functions' own values, and its return
    is their weighted sum. Its task is the dataset's column `task`, or else its prompt without the
    system's part, and its version is the `global_step`.

    Each training log is a result, with TRL's keys. TRL is made to log before it saves or ends, so
    that a checkpoint never holds half a result. An evaluation's rollouts, `EvaluateEnd` and result
    have the source `"eval"`.

    A stop request ends training after the step under way, with a save unless it is for a NaN. TRL's
    checkpoints hold the state of the bus too, so `resume_from_checkpoint` goes on as the same run.

    Among ranks, a `Distributed` is added for the block if the bus has none and no run yet.

    Raises:
        TypeError: It is another kind of trainer.
        RuntimeError: It is attached already, or ranks have begun a run without `Distributed`. From
            `train`, the bus resumes a run and the trainer passes over its checkpoints.
    """
    check_instance("the first argument of attach", bus, Bus)
    if not isinstance(trainer, GRPOTrainer | RLOOTrainer):
        raise TypeError(f"expected a GRPOTrainer or an RLOOTrainer, found {type(trainer).__name__}")
    if any(isinstance(one, BusCallback) for one in trainer.callback_handler.callbacks):
        raise RuntimeError("this trainer is attached already")
    with ExitStack() as stack:
        if trainer.accelerator.num_processes > 1 and bus.ranks is None:
            if bus.run_name is not None:
                raise RuntimeError(
                    "the trainer has several ranks, so the bus needs a Distributed before its run "
                    "begins: give rlbus.adapters.torch.Distributed() to bus.add or rlbus.run"
                )
            stack.enter_context(bus.add(Distributed()))
        if bus.run_name is None:
            stack.enter_context(bus.run(type(trainer).__name__, trainer.args.to_dict()))
        rewards = stack.enter_context(Rewards(trainer).watching())
        trainer.add_callback(callback := BusCallback(bus, trainer, rewards))
        stack.callback(trainer.remove_callback, callback)
        try:
            yield
        except BaseException as error:
            end_rollouts(bus, rewards.take(error))
            raise
