"""What this adapter needs of a trainer and can get in no public way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rlbus.adapters.patching import replaced


@contextmanager
def hearing_masks(trainer: Any, hear: Callable[[Any], None]) -> Iterator[None]:
    """Tell which tokens of each batch the model wrote itself. A tool's are no part of a length."""
    if not (getattr(trainer, "tools", None) or getattr(trainer, "rollout_func", None)):
        yield
        return
    generate = trainer._generate  # noqa: SLF001

    def generate_and_tell(*args: Any, **options: Any) -> Any:
        generated = generate(*args, **options)
        hear(generated[2])
        return generated

    with replaced(trainer, _generate=generate_and_tell):
        yield


def forget_reward(trainer: Any, name: str) -> None:
    """Take a reward function's column out of the table that `log_completions` prints."""
    trainer._logs["rewards"].pop(name, None)  # noqa: SLF001
